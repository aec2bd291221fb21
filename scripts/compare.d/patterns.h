/* The loops of `eagerlink bench` in C, so that every library is given the same work.
 *
 *   PROGRAM latency|stream|exchange|allreduce|put|fetch-add SIZE WARMUP ITERATIONS CPU CPU [WORD...]
 *
 *   posted      start each receive before its message is sent; the default is blocking calls
 *   window=N    the requests of a posted stream, after which its receiver replies; default 64
 *   any-source  wildcard receives
 *   touch       write each payload before it is sent, and read it when it has arrived
 *   registered  buffers from the library, if it offers any
 *   floor       also print the floor just before and just after the timed part; needs one host
 *
 * It prints the nanoseconds for one iteration: half a round trip of messages or puts, a message of a
 * stream, or a whole exchange, allreduce or fetch-and-add. The file that includes this one defines
 * `request`, the functions declared below, and if its library has them, ALLREDUCE(from, to, len)
 * and ACCESSES.
 */
#include "pair.h"

enum { REPLY, DATA };

static bool posted, any_source, touch, registered, with_floor;
#ifdef ACCESSES
static bool one_sided;
#endif
static long window = 64;
static size_t size;
static char **buffers;

/* Sets `rank`, and `boards` if the floor is wanted. */
static void open_library(void);
static void close_library(void);
static void *allocate(size_t len);
static void progress(void);
static void blocking_send(const void *buffer, size_t len, int tag);
static void blocking_recv(void *buffer, size_t len, int tag);
static void start_send(const void *buffer, size_t len, int tag, request *started);
static void start_recv(void *buffer, size_t len, int tag, request *started);
static void finish(request *started);

static inline char *written(char *buffer)
{
    static unsigned char filler;
    return touch ? memset(buffer, ++filler, size) : buffer;
}

static inline void read_payload(const char *buffer)
{
    if (!touch)
        return;
    uint64_t sum = 0, word;
    size_t at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, buffer + at, sizeof word);
        sum += word;
    }
    for (; at < size; at++)
        sum += buffer[at];
    __asm__ volatile("" : : "r"(sum));
}

static inline void send_by_request(char *buffer)
{
    request send;
    start_send(written(buffer), size, DATA, &send);
    finish(&send);
}

static void posted_ping_pong(long count)
{
    for (long leg = 0; leg < count; leg++) {
        request recv;
        start_recv(buffers[1], size, DATA, &recv);
        if (leg > 0 || rank == 0)
            send_by_request(buffers[0]);
        finish(&recv);
        read_payload(buffers[1]);
    }
    if (count > 0 && rank == 1)
        send_by_request(buffers[0]);
}

static void blocking_ping_pong(long count)
{
    for (long leg = 0; leg < count; leg++) {
        if (rank == 0)
            blocking_send(written(buffers[0]), size, DATA);
        blocking_recv(buffers[1], size, DATA);
        read_payload(buffers[1]);
        if (rank == 1)
            blocking_send(written(buffers[0]), size, DATA);
    }
}

static void exchange(long count)
{
    for (long i = 0; i < count; i++) {
        request recv;
        start_recv(buffers[1], size, DATA, &recv);
        send_by_request(buffers[0]);
        finish(&recv);
        read_payload(buffers[1]);
    }
}

#ifdef ALLREDUCE
static void allreduce(long count)
{
    for (long i = 0; i < count; i++) {
        ALLREDUCE(written(buffers[0]), buffers[1], size);
        read_payload(buffers[1]);
    }
}
#else
#define allreduce NULL
#endif

#ifdef ACCESSES
#include "accesses.h"
#endif

static void reply(void)
{
    if (rank == 0)
        blocking_recv(NULL, 0, REPLY);
    else
        blocking_send(NULL, 0, REPLY);
}

/* The receiver replaces each receive as it completes, so a whole window is posted at every reply. */
static void posted_stream(long count)
{
    request requests[window];

    for (long i = 0; rank == 1 && i < window && i < count; i++)
        start_recv(buffers[i], size, DATA, &requests[i]);
    for (; count > 0; count -= window) {
        long batch = count < window ? count : window;
        reply();
        if (rank == 0) {
            for (long i = 0; i < batch; i++)
                start_send(written(buffers[i]), size, DATA, &requests[i]);
            for (long i = 0; i < batch; i++)
                finish(&requests[i]);
            continue;
        }
        for (long i = 0; i < batch; i++) {
            finish(&requests[i]);
            read_payload(buffers[i]);
            if (i + window < count)
                start_recv(buffers[i], size, DATA, &requests[i]);
        }
    }
    reply();
}

static void blocking_stream(long count)
{
    for (long i = 0; rank == 0 && i < count; i++)
        blocking_send(written(buffers[0]), size, DATA);
    for (long i = 0; rank == 1 && i < count; i++) {
        blocking_recv(buffers[0], size, DATA);
        read_payload(buffers[0]);
    }
    reply();
}

static void take_word(const char *word)
{
    if (!strcmp(word, "posted"))
        posted = true;
    else if (!strcmp(word, "any-source"))
        any_source = true;
    else if (!strcmp(word, "touch"))
        touch = true;
    else if (!strcmp(word, "registered"))
        registered = true;
    else if (!strcmp(word, "floor"))
        with_floor = true;
    else if (sscanf(word, "window=%ld", &window) != 1 || window < 1 || window > 65536)
        errx(2, "cannot use `%s`; patterns.h lists the words", word);
}

/* The floor can move between one program's start and the next, so it is taken here. */
static double floor_now(void)
{
    if (!with_floor)
        return 0;
    barrier(progress);
    return measure_floor();
}

int main(int argc, char **argv)
{
    void (*run)(long) = NULL;

    for (int word = 7; word < argc; word++)
        take_word(argv[word]);
    const char *pattern = argc < 7 ? "" : argv[1];
    bool is_latency = !strcmp(pattern, "latency");
    if (is_latency)
        run = posted ? posted_ping_pong : blocking_ping_pong;
    else if (!strcmp(pattern, "stream"))
        run = posted ? posted_stream : blocking_stream;
    else if (!strcmp(pattern, "exchange"))
        run = exchange;
    else if (!strcmp(pattern, "allreduce"))
        run = allreduce;
#ifdef ACCESSES
    else if (!strcmp(pattern, "put"))
        run = put_ping_pong, one_sided = is_latency = true;
    else if (!strcmp(pattern, "fetch-add"))
        run = fetch_adds, one_sided = true;
#endif
    if (!run || atol(argv[4]) < 1 || (size = strtoul(argv[2], NULL, 10)) > INT32_MAX)
        errx(2, "usage: PATTERN SIZE WARMUP ITERATIONS CPU CPU [WORD...]; see patterns.h");
    long warmup = atol(argv[3]), iterations = atol(argv[4]);

    open_library();
#ifdef ACCESSES
    if (one_sided)
        own_word = open_windows();
#endif
    pin(argv[5 + rank]);
    long count = run == posted_stream ? window : 2;
    buffers = calloc(count, sizeof *buffers);
    for (long i = 0; i < count; i++) {
        if (!buffers || !(buffers[i] = allocate(size ? size : 1)))
            errx(1, "out of memory");
        /* Untouched memory would all be one page of zeros, which is faster to read. */
        memset(buffers[i], 0xa5, size);
    }

    run(warmup);
    double before = floor_now(), start = now();
    run(iterations);
    double each = (now() - start) * 1e9 / iterations / (is_latency ? 2 : 1), after = floor_now();
    if (rank == 0)
        printf(with_floor ? "%f %f %f\n" : "%f\n", each, before, after);
    close_library();
    return 0;
}
