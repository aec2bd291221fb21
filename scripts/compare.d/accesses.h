/* The one-sided patterns of patterns.h, which includes this. They work on the first word of a window.
 *
 * The file that defines ACCESSES also defines the functions declared below.
 */

/* Each rank makes a zeroed window and finds the other's. Gives its own. */
static void *open_windows(void);
static void blocking_put(const uint64_t *word);
static void start_put(const uint64_t *word, request *started);
/* These add 1, and give the old value. */
static uint64_t blocking_fetch_add(void);
static uint64_t fetch_add_by_request(void);

static _Atomic uint64_t *own_word;

static inline void put(uint64_t word)
{
    request started;
    if (!posted) {
        blocking_put(&word);
        return;
    }
    start_put(&word, &started);
    finish(&started);
}

static void put_ping_pong(long count)
{
    static uint64_t ball;

    for (long leg = 0; leg < count; leg++) {
        ball++;
        if (rank == 0)
            put(ball);
        while (atomic_load_explicit(own_word, memory_order_acquire) != ball)
            progress();
        if (rank == 1)
            put(ball);
    }
}

/* The target leaves the word alone. */
static void fetch_adds(long count)
{
    static uint64_t sum;

    for (long i = 0; rank == 0 && i < count; i++)
        if ((posted ? fetch_add_by_request() : blocking_fetch_add()) != sum++)
            errx(1, "a fetch-and-add found a wrong value");
    barrier(progress);
}
