#include "request.h"

#include "cache.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/runtime/mpiruntime.h"

#include <sched.h>

enum {
    /* Completions that one call of the library gives. */
    BATCH = 16,
    /* Open MPI yields only if it knows that ranks share cores. A yield this rare costs nothing if they do not. */
    IDLE_POLLS_PER_YIELD = 1024,
    /* How long MPI_Finalize waits for a message for a receive that was freed. */
    SETTLE_SECONDS = 1,
};

static opal_free_list_t spare;
/* The requests that the library has, by eagerlink_request_index(). */
static request_t **tracked;
static size_t tracked_room;
static size_t orphans;
/* Requests whose end runs code of others, which may call the component: so it runs outside the lock. */
static request_t *first_ended, **last_ended = &first_ended;
static unsigned idle_polls;

static void abandon(request_t *request)
{
    request->is_orphan = true;
    orphans++;
}

static int free_request(ompi_request_t **handle)
{
    request_t *request = (request_t *)*handle;

    *handle = MPI_REQUEST_NULL;
    OPAL_THREAD_LOCK(&endpoint_lock);
    bool is_running = request->is_running;
    if (OPAL_UNLIKELY(is_running))
        abandon(request);
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    if (!is_running)
        request_release(request);
    return OMPI_SUCCESS;
}

static int cancel_request(ompi_request_t *handle, int flag)
{
    request_t *request = (request_t *)handle;

    (void)flag;
    OPAL_THREAD_LOCK(&endpoint_lock);
    if (request->is_running)
        eagerlink_cancel(endpoint, request->handle, NULL);
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return OMPI_SUCCESS;
}

static void construct(request_t *request)
{
    request->super.req_type = OMPI_REQUEST_PML;
    request->super.req_start = requests_start;
    request->super.req_free = free_request;
    request->super.req_cancel = cancel_request;
    request->is_running = request->is_orphan = false;
    request->epilogue = NOTHING;
    request->data.datatype = NULL;
}

static OBJ_CLASS_INSTANCE(request_t, ompi_request_t, construct, NULL);

void requests_open(void)
{
    OBJ_CONSTRUCT(&spare, opal_free_list_t);
    opal_free_list_init(&spare, sizeof(request_t), opal_cache_line_size, OBJ_CLASS(request_t), 0, 0, 0, -1, 64, NULL, 0,
                        NULL, NULL, NULL);
}

void requests_close(void)
{
    OBJ_DESTRUCT(&spare);
    free(tracked);
}

inline __attribute__((always_inline)) request_t *request_new(ompi_communicator_t *comm)
{
    request_t *request = (request_t *)opal_free_list_get(&spare);
    if (OPAL_UNLIKELY(!request))
        return NULL;
    OMPI_REQUEST_INIT(&request->super, false);
    request->super.req_state = OMPI_REQUEST_ACTIVE;
    /* Its context must not be given to a new communicator meanwhile. */
    OBJ_RETAIN(comm);
    request->super.req_mpi_object.comm = comm;
    return request;
}

request_t *request_new_persistent(ompi_communicator_t *comm, data_t data, int rank, int tag, int (*start)(request_t *))
{
    request_t *request = request_new(comm);
    if (!request)
        return NULL;
    OMPI_REQUEST_INIT(&request->super, true);
    request->super.req_status = ompi_status_empty;
    request_keep_data(request, data);
    request->start = start;
    request->rank = rank;
    request->tag = tag;
    return request;
}

void request_keep_data(request_t *request, data_t data)
{
    if (!request->data.datatype) {
        OMPI_DATATYPE_RETAIN(data.datatype);
        request->data = data;
    }
}

inline __attribute__((always_inline)) void request_release(request_t *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;

    if (OPAL_UNLIKELY(request->data.datatype != NULL)) {
        OMPI_DATATYPE_RELEASE(request->data.datatype);
        request->data.datatype = NULL;
    }
    OMPI_REQUEST_FINI(&request->super);
    opal_free_list_return(&spare, &request->super.super);
    OBJ_RELEASE(comm);
}

COLD static void make_room(size_t index)
{
    size_t room = 2 * index + 64;

    tracked = realloc(tracked, room * sizeof *tracked);
    /* The operation has started, and nothing could ever complete it. */
    if (!tracked)
        ompi_rte_abort(1, "eagerlink: no memory for %zu requests", room);
    memset(tracked + tracked_room, 0, (room - tracked_room) * sizeof *tracked);
    tracked_room = room;
}

__attribute__((noinline)) static void run_epilogue(request_t *request, size_t received)
{
    switch (request->epilogue) {
    case UNPACK_COPY:
        data_unpack(request->data, request->bytes, received);
        /* fall through */
    case FREE_COPY:
        free(request->bytes);
        break;
    case RETURN_COPY:
        mca_pml_base_bsend_request_free(request->bytes);
        break;
    case REGISTER:
        cache_prepare(request->super.req_mpi_object.comm, request->super.req_status.MPI_SOURCE, request->bytes, received);
        break;
    case NOTHING:
        break;
    }
    request->epilogue = NOTHING;
}

inline __attribute__((always_inline)) int request_track(request_t *request, eagerlink_result result)
{
    if (OPAL_UNLIKELY(result != EAGERLINK_OK)) {
        int error = report_failure(result);
        run_epilogue(request, 0);
        return error;
    }
    size_t index = eagerlink_request_index(request->handle);
    if (OPAL_UNLIKELY(index >= tracked_room))
        make_room(index);
    tracked[index] = request;
    request->is_running = true;
    return MPI_SUCCESS;
}

void request_complete_now(request_t *request, int error)
{
    request->super.req_status = ompi_status_empty;
    request->super.req_status.MPI_ERROR = error;
    ompi_request_complete(&request->super, true);
}

int requests_start(size_t count, ompi_request_t **requests)
{
    for (size_t at = 0; at < count; at++) {
        request_t *request = (request_t *)requests[at];
        if (!request || request->super.req_type != OMPI_REQUEST_PML)
            continue;
        if (request->is_running)
            return MPI_ERR_REQUEST;
        request->super.req_complete = REQUEST_PENDING;
        request->super.req_state = OMPI_REQUEST_ACTIVE;
        /* MPI_Startall ignores what this returns, so an error goes in the status. */
        int error = request->start(request);
        if (error != MPI_SUCCESS)
            request_complete_now(request, error);
    }
    return OMPI_SUCCESS;
}

COLD static void describe_failure(request_t *request, eagerlink_result result)
{
    ompi_status_public_t *status = &request->super.req_status;

    if (result == EAGERLINK_ERR_TRUNCATED) {
        status->_ucount = request->len;
        status->MPI_ERROR = MPI_ERR_TRUNCATE;
        return;
    }
    *status = ompi_status_empty;
    if (result == EAGERLINK_ERR_CANCELLED)
        status->_cancelled = true;
    /* A receive that the program has left behind ends when a quicker rank finalizes. */
    else if (result != EAGERLINK_ERR_PEER_CLOSED || ompi_mpi_state < OMPI_MPI_STATE_FINALIZE_STARTED)
        status->MPI_ERROR = report_failure(result);
}

/* Under the lock, so that no other thread frees the request halfway. */
HOT void end(const eagerlink_completion *completion, const eagerlink_status *message)
{
    request_t **slot = &tracked[eagerlink_request_index(completion->request)], *request = *slot;

    *slot = NULL;
    describe(message, &request->super.req_status);
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    if (OPAL_UNLIKELY(completion->result != EAGERLINK_OK))
        describe_failure(request, completion->result);
    if (OPAL_UNLIKELY(request->epilogue != NOTHING))
        run_epilogue(request, request->super.req_status._ucount);

    if (OPAL_UNLIKELY(request->is_orphan || request->super.req_complete_cb)) {
        request->next_ended = NULL;
        *last_ended = request;
        last_ended = &request->next_ended;
    } else {
        request->is_running = false;
        ompi_request_complete(&request->super, true);
    }
}

/* Takes one at a time, since a callback may wait for the next. Called and left with the lock held. */
__attribute__((noinline)) static void hand_over_ended(void)
{
    for (request_t *request; (request = first_ended);) {
        if (!(first_ended = request->next_ended))
            last_ended = &first_ended;
        bool is_orphan = request->is_orphan;
        request->is_running = request->is_orphan = false;
        orphans -= is_orphan;
        OPAL_THREAD_UNLOCK(&endpoint_lock);
        if (is_orphan)
            request_release(request);
        else
            ompi_request_complete(&request->super, true);
        OPAL_THREAD_LOCK(&endpoint_lock);
    }
}

int requests_progress(void)
{
    eagerlink_completion completions[BATCH];
    eagerlink_status messages[BATCH];
    size_t count, all = 0;

    if (OPAL_THREAD_TRYLOCK(&endpoint_lock))
        return 0;
    do {
        eagerlink_result result = eagerlink_test_some(endpoint, completions, messages, BATCH, &count);
        /* No request would ever end again. */
        if (OPAL_UNLIKELY(result != EAGERLINK_OK))
            ompi_rte_abort(report_failure(result), NULL);
        for (size_t at = 0; at < count; at++)
            end(&completions[at], &messages[at]);
        all += count;
    } while (count == BATCH || (count != 0 && completions[count - 1].result != EAGERLINK_OK));
    if (OPAL_UNLIKELY(first_ended != NULL))
        hand_over_ended();
    idle_polls = all == 0 ? idle_polls + 1 : 0;
    bool yields = idle_polls % IDLE_POLLS_PER_YIELD == IDLE_POLLS_PER_YIELD - 1;
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    if (OPAL_UNLIKELY(yields))
        sched_yield();
    return all;
}

inline __attribute__((always_inline)) int request_finish(request_t *request, ompi_status_public_t *status)
{
    ompi_request_wait_completion(&request->super);
    int error = request->super.req_status.MPI_ERROR;
    if (status != MPI_STATUS_IGNORE)
        OMPI_COPY_STATUS(status, request->super.req_status, false);
    request_release(request);
    return error;
}

void requests_discard(uint64_t tag, uint64_t mask)
{
    eagerlink_claim claim;
    request_t *request;
    bool found;

    OPAL_THREAD_LOCK(&endpoint_lock);
    /* The messages' own communicator is gone. */
    while (eagerlink_matched_probe(endpoint, EAGERLINK_ANY_PEER, tag, mask, &found, &claim, NULL) == EAGERLINK_OK &&
           found && (request = request_new(&ompi_mpi_comm_null.comm))) {
        request->is_send = false;
        request->len = 0;
        if (request_track(request, eagerlink_start_recv_claimed(endpoint, claim, NULL, 0, &request->handle)) == MPI_SUCCESS)
            abandon(request);
    }
    OPAL_THREAD_UNLOCK(&endpoint_lock);
}

void requests_settle(void)
{
    /* Every rank is in MPI_Finalize, so every message has been started. */
    for (double deadline = PMPI_Wtime() + SETTLE_SECONDS; orphans != 0 && PMPI_Wtime() < deadline;)
        opal_progress();
    /* A receive that has matched cannot be cancelled, and gets the rest. Closing waits for the sends. */
    for (size_t index = 0; index < tracked_room; index++) {
        request_t *request = tracked[index];
        if (request && request->is_orphan && !request->is_send) {
            ompi_request_cancel(&request->super);
            while (tracked[index] == request)
                opal_progress();
        }
    }
}
