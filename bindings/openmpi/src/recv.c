#include "cache.h"
#include "calls.h"
#include "progress.h"

#include "ompi/message/message.h"

/* Registering touches every page, and a huge buffer is often posted for a short message. */
#define LONGEST_REGISTERED_AHEAD ((size_t)16 << 20)

static bool receive_into_copy(request_t *request, data_t data)
{
    if (!(request->bytes = copy_new(request->len)))
        return false;
    request->epilogue = UNPACK_COPY;
    request_keep_data(request, data);
    return true;
}

/* Chooses where the library puts up to `len` bytes. Returns false if memory is short. */
static bool place(request_t *request, data_t data, size_t len)
{
    request->len = len;
    request->bytes = data_start(data);
    return data_is_contiguous(data) || len == 0 || receive_into_copy(request, data);
}

static void register_buffer(request_t *request, int rank)
{
    bool waits = request->len > LONGEST_REGISTERED_AHEAD;
    cache_prepare(request->super.req_mpi_object.comm, rank, request->bytes, waits ? 0 : request->len);
    if (waits && request->epilogue == NOTHING)
        request->epilogue = REGISTER;
}

static int start(request_t *request, data_t data, int rank, int tag, ompi_communicator_t *comm)
{
    match_t match;

    if (!match_for(comm, rank, tag, &match))
        return MPI_ERR_OTHER;
    if (!place(request, data, data_len(data)))
        return MPI_ERR_NO_MEM;
    OPAL_THREAD_LOCK(&endpoint_lock);
    if (request->len >= cache_threshold)
        register_buffer(request, rank);
    int error = request_track(request, eagerlink_start_recv(endpoint, match.peer, match.tag, match.mask, request->bytes,
                                                            request->len, &request->handle));
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return error;
}

APART static int irecv_in_full(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag,
                               ompi_communicator_t *comm, ompi_request_t **handle)
{
    request_t *request = request_new(comm);
    int error = start(request, (data_t){base, count, datatype}, rank, tag, comm);
    if (error != MPI_SUCCESS)
        request_release(request);
    else
        *handle = &request->super;
    return error;
}

APART static int recv_in_full(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag,
                              ompi_communicator_t *comm, ompi_status_public_t *status)
{
    ompi_request_t *request;
    int error = irecv_in_full(base, count, datatype, rank, tag, comm, &request);
    return error != MPI_SUCCESS ? error : request_finish((request_t *)request, status);
}

/* Whether a receive needs no lock, copy, registration or address. It can then start without a request,
 * which it needs only once Open MPI's progress may meet it. */
HOT bool is_plain(data_t data, int rank, ompi_communicator_t *comm)
{
    return !opal_using_threads() && data_is_dense(data) && data_len(data) < cache_threshold &&
           (rank == MPI_ANY_SOURCE || comm->c_pml_comm->inverted_peers[rank] != 0);
}

HOT eagerlink_result start_plain(data_t data, int rank, int tag, ompi_communicator_t *comm, eagerlink_request *started)
{
    match_t match;
    if (!match_for(comm, rank, tag, &match))
        __builtin_unreachable();
    return eagerlink_start_recv(endpoint, match.peer, match.tag, match.mask, data_start(data), data_len(data), started);
}

HOT request_t *request_for_plain(eagerlink_request started, size_t len, ompi_communicator_t *comm)
{
    request_t *request = request_new_unshared(comm);
    request->handle = started;
    request->len = len;
    return request;
}

int pml_irecv(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
              ompi_request_t **handle)
{
    data_t data = {base, count, datatype};
    size_t len = data_len(data);
    eagerlink_request started;

    if (OPAL_UNLIKELY(!is_plain(data, rank, comm)))
        return irecv_in_full(base, count, datatype, rank, tag, comm, handle);
    eagerlink_result result = start_plain(data, rank, tag, comm, &started);
    if (OPAL_UNLIKELY(result != EAGERLINK_OK))
        return report_failure(result);
    request_t *request = request_for_plain(started, len, comm);
    *handle = &request->super;
    return request_track(request, EAGERLINK_OK);
}

/* For a receive that has failed, or without a `completion` is still running. */
APART static int finish_plain(eagerlink_request started, size_t len, const eagerlink_completion *completion,
                              const eagerlink_status *message, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    request_t *request = request_for_plain(started, len, comm);
    if (completion)
        request_end(request, completion->result, message);
    else
        request_track(request, EAGERLINK_OK);
    return request_finish(request, status);
}

int pml_recv(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
             ompi_status_public_t *status)
{
    data_t data = {base, count, datatype};
    size_t len = data_len(data);
    eagerlink_request started;
    eagerlink_completion completion;
    eagerlink_status message;

    if (OPAL_UNLIKELY(!is_plain(data, rank, comm)))
        return recv_in_full(base, count, datatype, rank, tag, comm, status);
    eagerlink_result result = start_plain(data, rank, tag, comm, &started);
    if (OPAL_UNLIKELY(result != EAGERLINK_OK))
        return report_failure(result);
    bool has_ended = poll_for(started, &completion, &message);
    if (OPAL_UNLIKELY(!has_ended || completion.result != EAGERLINK_OK))
        return finish_plain(started, len, has_ended ? &completion : NULL, &message, comm, status);
    if (status != MPI_STATUS_IGNORE)
        describe(&message, status);
    return MPI_SUCCESS;
}

static int start_persistent(request_t *request)
{
    return start(request, request->data, request->rank, request->tag, request->super.req_mpi_object.comm);
}

int pml_irecv_init(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
                   ompi_request_t **handle)
{
    request_t *request = request_new_persistent(comm, (data_t){base, count, datatype}, rank, tag, start_persistent);
    *handle = &request->super;
    return MPI_SUCCESS;
}

static int start_claimed(request_t *request, data_t data, const ompi_message_t *message)
{
    if (!place(request, data, data_len(data) < message->count ? data_len(data) : message->count))
        return MPI_ERR_NO_MEM;
    OPAL_THREAD_LOCK(&endpoint_lock);
    if (request->len >= cache_threshold)
        cache_prepare(message->comm, message->peer, request->bytes, request->len);
    int error = request_track(request, eagerlink_start_recv_claimed(endpoint, (uintptr_t)message->req_ptr,
                                                                    request->bytes, request->len, &request->handle));
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return error;
}

int pml_imrecv(void *base, size_t count, ompi_datatype_t *datatype, ompi_message_t **message, ompi_request_t **handle)
{
    request_t *request = request_new((*message)->comm);
    int error = start_claimed(request, (data_t){base, count, datatype}, *message);
    if (error != MPI_SUCCESS) {
        request_release(request);
        return error;
    }
    OBJ_RELEASE((*message)->comm);
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    *handle = &request->super;
    return MPI_SUCCESS;
}

int pml_mrecv(void *base, size_t count, ompi_datatype_t *datatype, ompi_message_t **message,
              ompi_status_public_t *status)
{
    ompi_request_t *request;
    int error = pml_imrecv(base, count, datatype, message, &request);
    return error != MPI_SUCCESS ? error : request_finish((request_t *)request, status);
}
