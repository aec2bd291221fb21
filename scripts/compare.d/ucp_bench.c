/* The patterns of patterns.h through UCP. As in MPI, the sender is a part of the tag. */
#define _GNU_SOURCE
#include <ucp/api/ucp.h>

/* NULL for a call that was complete at once. */
typedef ucs_status_ptr_t request;
#define ACCESSES
#include "patterns.h"

#define FROM(sender) ((ucp_tag_t)(sender) << 32)

static const ucp_request_param_t defaults;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h peer;
static ucp_tag_t mask;
static ucp_rkey_h remote_key;
static uint64_t remote_start;

static inline void check(ucs_status_t status)
{
    if (status != UCS_OK)
        errx(1, "%s", ucs_status_string(status));
}

static void open_library(void)
{
    ucp_params_t features = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = one_sided ? UCP_FEATURE_RMA | UCP_FEATURE_AMO64 : UCP_FEATURE_TAG,
    };
    ucp_worker_params_t one_thread = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};

    fork_pair();
    check(ucp_init(&features, NULL, &context));
    check(ucp_worker_create(context, &one_thread, &worker));
    check(ucp_worker_query(worker, &own));
    if (own.address_length > sizeof boards->address)
        errx(1, "an address of %zu bytes is too long; set UCX_TLS", own.address_length);
    memcpy(boards[rank].address, own.address, own.address_length);
    barrier(NULL);
    ucp_ep_params_t other = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (ucp_address_t *)boards[!rank].address,
    };
    check(ucp_ep_create(worker, &other, &peer));
    mask = any_source ? UINT32_MAX : UINT64_MAX;
}

static void close_library(void)
{
    if (remote_key)
        ucp_rkey_destroy(remote_key);
    request closing = ucp_ep_close_nbx(peer, &defaults);
    finish(&closing);
    barrier(progress);
    ucp_worker_destroy(worker);
}

static void *map(size_t len, ucp_mem_h *handle)
{
    ucp_mem_map_params_t wanted = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = len,
        .flags = UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};

    check(ucp_mem_map(context, &wanted, handle));
    check(ucp_mem_query(*handle, &mapped));
    return mapped.address;
}

static void *allocate(size_t len)
{
    ucp_mem_h kept_until_exit;
    return registered ? map(len, &kept_until_exit) : malloc(len);
}

static void progress(void)
{
    ucp_worker_progress(worker);
}

static inline void start_send(const void *buffer, size_t len, int tag, request *started)
{
    *started = ucp_tag_send_nbx(peer, buffer, len, FROM(rank) | tag, &defaults);
}

static inline void start_recv(void *buffer, size_t len, int tag, request *started)
{
    *started = ucp_tag_recv_nbx(worker, buffer, len, FROM(!rank) | tag, mask, &defaults);
}

static inline void finish(request *started)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(*started)) {
        check(UCS_PTR_STATUS(*started));
        return;
    }
    while ((status = ucp_request_check_status(*started)) == UCS_INPROGRESS)
        progress();
    check(status);
    ucp_request_free(*started);
}

/* UCX has no blocking calls. */
static inline void blocking_send(const void *buffer, size_t len, int tag)
{
    request send;
    start_send(buffer, len, tag, &send);
    finish(&send);
}

static inline void blocking_recv(void *buffer, size_t len, int tag)
{
    request recv;
    start_recv(buffer, len, tag, &recv);
    finish(&recv);
}

static void *open_windows(void)
{
    ucp_mem_h kept_until_exit;
    void *start = memset(map(sizeof(uint64_t), &kept_until_exit), 0, sizeof(uint64_t)), *key;
    size_t len;

    check(ucp_rkey_pack(context, kept_until_exit, &key, &len));
    if (len > sizeof boards->key)
        errx(1, "a key of %zu bytes is too long; set UCX_TLS", len);
    memcpy(boards[rank].key, key, len);
    boards[rank].start = (uintptr_t)start;
    barrier(progress);
    check(ucp_ep_rkey_unpack(peer, boards[!rank].key, &remote_key));
    remote_start = boards[!rank].start;
    return start;
}

static inline void start_put(const uint64_t *word, request *started)
{
    *started = ucp_put_nbx(peer, word, sizeof *word, remote_start, remote_key, &defaults);
}

static inline void blocking_put(const uint64_t *word)
{
    request started;
    start_put(word, &started);
    finish(&started);
}

static inline uint64_t fetch_add_by_request(void)
{
    static const uint64_t one = 1;
    static uint64_t old;
    static const ucp_request_param_t fetching = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(sizeof one),
        .reply_buffer = &old,
    };
    request started = ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, remote_start, remote_key, &fetching);
    finish(&started);
    return old;
}

static inline uint64_t blocking_fetch_add(void)
{
    return fetch_add_by_request();
}
