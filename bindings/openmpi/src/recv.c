#include "cache.h"
#include "calls.h"
#include "request.h"

#include "ompi/message/message.h"

/* Registering touches every page, and a huge buffer is often posted for a short message. */
#define LONGEST_REGISTERED_AHEAD ((size_t)16 << 20)

__attribute__((noinline)) static bool receive_into_copy(request_t *request, data_t data)
{
    if (!(request->bytes = malloc(request->len)))
        return false;
    request->epilogue = UNPACK_COPY;
    request_keep_data(request, data);
    return true;
}

/* Chooses where the library puts up to `len` bytes. Returns false if memory is short. */
HOT bool place(request_t *request, data_t data, size_t len)
{
    request->is_send = false;
    request->len = len;
    request->bytes = data_start(data);
    return data_is_contiguous(data) || len == 0 || receive_into_copy(request, data);
}

__attribute__((noinline)) static void register_buffer(request_t *request, int rank)
{
    bool waits = request->len > LONGEST_REGISTERED_AHEAD;
    cache_prepare(request->super.req_mpi_object.comm, rank, request->bytes, waits ? 0 : request->len);
    if (waits && request->epilogue == NOTHING)
        request->epilogue = REGISTER;
}

HOT int start(request_t *request, data_t data, int rank, int tag, ompi_communicator_t *comm)
{
    match_t match;

    if (!match_for(comm, rank, tag, &match))
        return MPI_ERR_OTHER;
    if (!place(request, data, data_len(data)))
        return MPI_ERR_NO_MEM;
    OPAL_THREAD_LOCK(&endpoint_lock);
    if (OPAL_UNLIKELY(request->len >= cache_threshold))
        register_buffer(request, rank);
    int error = request_track(request, eagerlink_start_recv(endpoint, match.peer, match.tag, match.mask, request->bytes,
                                                            request->len, &request->handle));
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return error;
}

int pml_irecv(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
              ompi_request_t **handle)
{
    request_t *request = request_new(comm);
    if (OPAL_UNLIKELY(!request))
        return MPI_ERR_NO_MEM;
    int error = start(request, (data_t){base, count, datatype}, rank, tag, comm);
    if (OPAL_UNLIKELY(error != MPI_SUCCESS))
        request_release(request);
    else
        *handle = &request->super;
    return error;
}

int pml_recv(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
             ompi_status_public_t *status)
{
    ompi_request_t *request;
    int error = pml_irecv(base, count, datatype, rank, tag, comm, &request);
    return error != MPI_SUCCESS ? error : request_finish((request_t *)request, status);
}

static int start_persistent(request_t *request)
{
    return start(request, request->data, request->rank, request->tag, request->super.req_mpi_object.comm);
}

int pml_irecv_init(void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag, ompi_communicator_t *comm,
                   ompi_request_t **handle)
{
    request_t *request = request_new_persistent(comm, (data_t){base, count, datatype}, rank, tag, start_persistent);
    if (!request)
        return MPI_ERR_NO_MEM;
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
    if (!request)
        return MPI_ERR_NO_MEM;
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
