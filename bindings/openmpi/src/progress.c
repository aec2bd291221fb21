#include "progress.h"

#include "cache.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/runtime/mpiruntime.h"

enum {
    /* Completions that one call of the library gives. */
    BATCH = 16,
    /* About a microsecond's worth. */
    OWN_POLLS = 64,
    /* How long MPI_Finalize waits for a message for a receive that was freed. */
    SETTLE_SECONDS = 1,
};

/* A wait asks the library about its own request this many more times, before Open MPI's progress and
 * all that it drives get a turn. It stays 0 where threads share the endpoint or ranks yield. */
static int polls_left;

/* The requests that the library has, by eagerlink_request_index(). */
static request_t **tracked;
static size_t tracked_room;
/* Requests whose end runs code of others, which may call the component: so it runs outside the lock. */
static request_t *first_ended, **last_ended = &first_ended;
static ompi_request_wait_fn_t open_mpi_wait;

COLD static void make_room(size_t index)
{
    size_t room = 2 * index + 64;

    tracked = realloc(tracked, room * sizeof *tracked);
    if (!tracked)
        abort_for_memory();
    memset(tracked + tracked_room, 0, (room - tracked_room) * sizeof *tracked);
    tracked_room = room;
}

APART static void run_epilogue(request_t *request, size_t received)
{
    switch (request->epilogue) {
    case UNPACK_COPY:
        data_unpack(request->data, request->bytes, received);
        /* fall through */
    case FREE_COPY:
        copy_free(request->bytes);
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

INLINED int request_track(request_t *request, eagerlink_result result)
{
    if (OPAL_UNLIKELY(result != EAGERLINK_OK)) {
        int error = report_failure(result);
        run_epilogue(request, 0);
        return error;
    }
    size_t index = request->index = eagerlink_request_index(request->handle);
    if (OPAL_UNLIKELY(index >= tracked_room))
        make_room(index);
    tracked[index] = request;
    request->is_running = true;
    return MPI_SUCCESS;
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
INLINED void request_end(request_t *request, eagerlink_result result, const eagerlink_status *message)
{
    describe(message, &request->super.req_status);
    request->super.req_status.MPI_ERROR = MPI_SUCCESS;
    if (OPAL_UNLIKELY(result != EAGERLINK_OK))
        describe_failure(request, result);
    if (OPAL_UNLIKELY(request->epilogue != NOTHING))
        run_epilogue(request, request->super.req_status._ucount);

    if (OPAL_UNLIKELY(request->is_orphan || request->super.req_complete_cb)) {
        request->next = NULL;
        *last_ended = request;
        last_ended = &request->next;
    } else {
        request->is_running = false;
        ompi_request_complete(&request->super, true);
    }
}

/* Takes one at a time, since a callback may wait for the next. Called and left with the lock held. */
APART static void hand_over_ended(void)
{
    for (request_t *request; (request = first_ended);) {
        if (!(first_ended = request->next))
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

int progress(void)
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
        for (size_t at = 0; at < count; at++) {
            request_t **slot = &tracked[eagerlink_request_index(completions[at].request)], *request = *slot;
            *slot = NULL;
            request_end(request, completions[at].result, &messages[at]);
        }
        all += count;
    } while (count == BATCH || (count != 0 && completions[count - 1].result != EAGERLINK_OK));
    if (OPAL_UNLIKELY(first_ended != NULL))
        hand_over_ended();
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    if (!opal_using_threads() && !opal_progress_yield_when_idle)
        polls_left = OWN_POLLS;
    return all;
}

INLINED bool poll_for(eagerlink_request handle, eagerlink_completion *completion, eagerlink_status *message)
{
    for (bool done = false; polls_left > 0;) {
        polls_left--;
        eagerlink_test(endpoint, handle, &done, completion, message);
        if (done)
            return true;
    }
    return false;
}

/* For a request without a callback. */
static void await(request_t *request)
{
    eagerlink_completion completion;
    eagerlink_status message;

    if (opal_using_threads())
        return ompi_request_wait_completion(&request->super);
    while (!REQUEST_COMPLETE(&request->super)) {
        if (poll_for(request->handle, &completion, &message)) {
            tracked[request->index] = NULL;
            return request_end(request, completion.result, &message);
        }
        opal_progress();
    }
}

HOT void copy_status(const ompi_request_t *request, ompi_status_public_t *status)
{
    if (status != MPI_STATUS_IGNORE)
        OMPI_COPY_STATUS(status, request->req_status, false);
}

int request_finish(request_t *request, ompi_status_public_t *status)
{
    await(request);
    int error = request->super.req_status.MPI_ERROR;
    copy_status(&request->super, status);
    request_release(request);
    return error;
}

APART static int wait_in_full(ompi_request_t **handle, ompi_status_public_t *status)
{
    await((request_t *)*handle);
    return open_mpi_wait(handle, status);
}

/* A request that ends well while its only owner watches needs no status or completion of its own. */
APART static int wait_for_plain(ompi_request_t **handle, ompi_status_public_t *status)
{
    request_t *request = (request_t *)*handle;
    eagerlink_completion completion;
    eagerlink_status message;

    if (OPAL_UNLIKELY(!poll_for(request->handle, &completion, status == MPI_STATUS_IGNORE ? NULL : &message)))
        return wait_in_full(handle, status);
    tracked[request->index] = NULL;
    if (OPAL_UNLIKELY(completion.result != EAGERLINK_OK)) {
        request_end(request, completion.result, status == MPI_STATUS_IGNORE ? &(eagerlink_status){0} : &message);
        return open_mpi_wait(handle, status);
    }
    if (status != MPI_STATUS_IGNORE)
        describe(&message, status);
    *handle = MPI_REQUEST_NULL;
    request_release_unshared(request);
    return MPI_SUCCESS;
}

/* MPI_Wait, and the waits of Open MPI's collectives. */
static int wait_for_any_kind(ompi_request_t **handle, ompi_status_public_t *status)
{
    ompi_request_t *request = *handle;

    if (request == &ompi_request_empty) {
        copy_status(request, status);
        *handle = MPI_REQUEST_NULL;
        return MPI_SUCCESS;
    }
    if (request->req_free != request_free || REQUEST_COMPLETE(request) || request->req_complete_cb)
        return open_mpi_wait(handle, status);
    if (OPAL_UNLIKELY(((request_t *)request)->epilogue != NOTHING || request->req_persistent))
        return wait_in_full(handle, status);
    return wait_for_plain(handle, status);
}

void progress_open(void)
{
    open_mpi_wait = ompi_request_wait;
    ompi_request_wait = wait_for_any_kind;
}

void progress_close(void)
{
    opal_progress_unregister(progress);
    ompi_request_wait = open_mpi_wait;
    free(tracked);
}

void discard_messages(uint64_t tag, uint64_t mask)
{
    for (bool found = true; found;) {
        /* The messages' own communicator is gone. */
        request_t *request = request_new(&ompi_mpi_comm_null.comm);
        eagerlink_claim claim;

        request->len = 0;
        OPAL_THREAD_LOCK(&endpoint_lock);
        found = !eagerlink_matched_probe(endpoint, EAGERLINK_ANY_PEER, tag, mask, &found, &claim, NULL) && found &&
                !request_track(request, eagerlink_start_recv_claimed(endpoint, claim, NULL, 0, &request->handle));
        OPAL_THREAD_UNLOCK(&endpoint_lock);
        request_free(&(ompi_request_t *){&request->super});
    }
}

void settle_orphans(void)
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
