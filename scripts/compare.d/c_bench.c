/* The patterns of patterns.h through eagerlink's C library, in its default configuration.
 * BENCH_GID_INDEX chooses a GID. After the figures it prints the path that most messages took. */
#define _GNU_SOURCE
#include <eagerlink.h>

typedef eagerlink_request request;
#define ACCESSES
#include "patterns.h"

static eagerlink_endpoint *endpoint;
static eagerlink_envelope envelope = EAGERLINK_INIT(eagerlink_envelope);
static eagerlink_peer source;
static eagerlink_remote_window *remote;

static inline void check(eagerlink_result result)
{
    if (result != EAGERLINK_OK)
        errx(1, "%s", eagerlink_last_error());
}

static void open_library(void)
{
    const char *gid_index = getenv("BENCH_GID_INDEX");
    eagerlink_config *config;

    fork_pair();
    check(eagerlink_config_new(&config));
    if (gid_index)
        check(eagerlink_config_set_gid_index(config, atoi(gid_index)));
    check(eagerlink_open(config, &endpoint));
    eagerlink_config_free(config);
    check(eagerlink_address(endpoint, boards[rank].address));
    barrier(NULL);
    check(eagerlink_add_peer(endpoint, boards[!rank].address, EAGERLINK_ADDRESS_LEN, &envelope.peer));
    source = any_source ? EAGERLINK_ANY_PEER : envelope.peer;
}

static void close_library(void)
{
    static const char *const names[] = {
        [EAGERLINK_PATH_EAGER_RDMA] = "eager-rdma",
        [EAGERLINK_PATH_SEND_RECV] = "send-recv",
        [EAGERLINK_PATH_RENDEZVOUS] = "rendezvous",
        [EAGERLINK_PATH_DATAGRAM] = "datagram",
    };
    eagerlink_traffic traffic = EAGERLINK_INIT(eagerlink_traffic);
    const char *main_path = "-";
    uint64_t most = 0;

    for (size_t path = 0; path < sizeof names / sizeof *names; path++) {
        check(eagerlink_count_traffic(endpoint, envelope.peer, path, &traffic));
        if (traffic.messages_sent > most)
            most = traffic.messages_sent, main_path = names[path];
    }
    if (rank == 0)
        printf("path %s\n", main_path);
    barrier(progress);
    check(eagerlink_close(endpoint, 10000));
}

static void *allocate(size_t len)
{
    void *start;
    eagerlink_memory *kept_until_exit;
    if (!registered)
        return malloc(len);
    check(eagerlink_alloc(endpoint, len, &start, &kept_until_exit));
    return start;
}

static void progress(void)
{
    check(eagerlink_progress(endpoint, NULL));
}

static inline void blocking_send(const void *buffer, size_t len, int tag)
{
    check(eagerlink_send(endpoint, envelope.peer, tag, buffer, len));
}

static inline void blocking_recv(void *buffer, size_t len, int tag)
{
    eagerlink_status status;
    check(eagerlink_recv(endpoint, source, tag, EAGERLINK_EXACT_TAG, buffer, len, EAGERLINK_FOREVER, &status));
}

static inline void start_send(const void *buffer, size_t len, int tag, request *started)
{
    envelope.tag = tag;
    check(eagerlink_start_send(endpoint, &envelope, buffer, len, started));
}

static inline void start_recv(void *buffer, size_t len, int tag, request *started)
{
    check(eagerlink_start_recv(endpoint, source, tag, EAGERLINK_EXACT_TAG, buffer, len, started));
}

static inline void finish(request *started)
{
    eagerlink_completion completion;
    eagerlink_status status;
    check(eagerlink_wait(endpoint, *started, EAGERLINK_FOREVER, &completion, &status));
    check(completion.result);
}

static void *open_windows(void)
{
    eagerlink_window *kept_until_exit;
    void *start;

    check(eagerlink_window_create(endpoint, sizeof(uint64_t), &kept_until_exit));
    check(eagerlink_window_key(kept_until_exit, boards[rank].key));
    check(eagerlink_window_start(kept_until_exit, &start));
    barrier(progress);
    check(eagerlink_remote_window_open(endpoint, boards[!rank].key, EAGERLINK_WINDOW_KEY_LEN, &remote, NULL));
    return start;
}

static inline void blocking_put(const uint64_t *word)
{
    check(eagerlink_put(endpoint, remote, 0, word, sizeof *word));
}

static inline void start_put(const uint64_t *word, request *started)
{
    check(eagerlink_start_put(endpoint, remote, 0, word, sizeof *word, started));
}

static inline uint64_t blocking_fetch_add(void)
{
    uint64_t old;
    check(eagerlink_fetch_add(endpoint, remote, 0, 1, &old));
    return old;
}

static inline uint64_t fetch_add_by_request(void)
{
    request started;
    eagerlink_completion completion;
    eagerlink_status status;
    check(eagerlink_start_atomic(endpoint, remote, 0, EAGERLINK_FETCH_ADD, 1, 0, &started));
    check(eagerlink_wait(endpoint, started, EAGERLINK_FOREVER, &completion, &status));
    check(completion.result);
    return status.data;
}
