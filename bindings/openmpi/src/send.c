#include "cache.h"
#include "calls.h"
#include "progress.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

APART static void try_send_locked(const eagerlink_envelope *envelope, const void *bytes, size_t len, bool *sent)
{
    opal_mutex_lock(&endpoint_lock);
    eagerlink_try_send(endpoint, envelope, bytes, len, sent);
    opal_mutex_unlock(&endpoint_lock);
}

/* Sends a short message that needs no request, if nothing stands in its way. Whatever does, an error
 * included, is met again by `start`. */
HOT bool send_at_once(data_t data, const eagerlink_envelope *envelope, mca_pml_base_send_mode_t mode)
{
    size_t len = data_len(data);
    bool sent = false;

    if (OPAL_UNLIKELY(len > EAGERLINK_EAGER_LIMIT || mode == MCA_PML_BASE_SEND_SYNCHRONOUS || !data_is_contiguous(data)))
        return false;
    if (OPAL_UNLIKELY(opal_using_threads()))
        try_send_locked(envelope, data_start(data), len, &sent);
    else
        eagerlink_try_send(endpoint, envelope, data_start(data), len, &sent);
    return sent;
}

static void *room_in_attached_buffer(size_t len)
{
    void *copy = mca_pml_base_bsend_request_alloc_buf(len);
    /* A refusal makes progress, which may have ended earlier sends. */
    return copy ? copy : mca_pml_base_bsend_request_alloc_buf(len);
}

static int start(request_t *request, data_t data, eagerlink_envelope *envelope, int rank, mca_pml_base_send_mode_t mode)
{
    request->is_send = true;
    request->len = data_len(data);
    request->bytes = data_start(data);
    bool is_buffered = mode == MCA_PML_BASE_SEND_BUFFERED && request->len != 0;
    if (is_buffered || !data_is_contiguous(data)) {
        request->bytes = is_buffered ? room_in_attached_buffer(request->len) : copy_new(request->len);
        if (!request->bytes)
            return is_buffered ? MPI_ERR_BUFFER : MPI_ERR_NO_MEM;
        request->epilogue = is_buffered ? RETURN_COPY : FREE_COPY;
        data_pack(data, request->bytes);
    }
    if (mode == MCA_PML_BASE_SEND_SYNCHRONOUS)
        envelope->flags |= EAGERLINK_SYNCHRONOUS;

    OPAL_THREAD_LOCK(&endpoint_lock);
    if (request->len >= cache_threshold)
        cache_prepare(request->super.req_mpi_object.comm, rank, request->bytes, request->len);
    int error =
        request_track(request, eagerlink_start_send(endpoint, envelope, request->bytes, request->len, &request->handle));
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return error;
}

/* Starts a send on a new request. A buffered one goes on by itself, and the caller's has ended. */
APART static int start_new(data_t data, eagerlink_envelope *envelope, int rank,
                                               mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                                               ompi_request_t **handle)
{
    request_t *request = request_new(comm);
    int error = start(request, data, envelope, rank, mode);
    if (error != MPI_SUCCESS) {
        request_release(request);
        return error;
    }
    *handle = &request->super;
    if (mode == MCA_PML_BASE_SEND_BUFFERED) {
        ompi_request_free(handle);
        *handle = &ompi_request_empty;
    }
    return MPI_SUCCESS;
}

int pml_isend(const void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag,
              mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    data_t data = {(void *)base, count, datatype};
    eagerlink_envelope envelope;

    if (!envelope_for(comm, rank, tag, &envelope))
        return MPI_ERR_OTHER;
    if (OPAL_UNLIKELY(!send_at_once(data, &envelope, mode)))
        return start_new(data, &envelope, rank, mode, comm, handle);
    *handle = &ompi_request_empty;
    return MPI_SUCCESS;
}

APART static int send_and_wait(data_t data, eagerlink_envelope *envelope, int rank,
                                                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    ompi_request_t *request;
    int error = start_new(data, envelope, rank, mode, comm, &request);
    if (error != MPI_SUCCESS || request == &ompi_request_empty)
        return error;
    return request_finish((request_t *)request, MPI_STATUS_IGNORE);
}

int pml_send(const void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag,
             mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    data_t data = {(void *)base, count, datatype};
    eagerlink_envelope envelope;

    if (!envelope_for(comm, rank, tag, &envelope))
        return MPI_ERR_OTHER;
    return OPAL_LIKELY(send_at_once(data, &envelope, mode)) ? MPI_SUCCESS
                                                            : send_and_wait(data, &envelope, rank, mode, comm);
}

static int start_persistent(request_t *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;
    eagerlink_envelope envelope;
    ompi_request_t *ended;
    int error = MPI_SUCCESS;

    if (!envelope_for(comm, request->rank, request->tag, &envelope))
        return MPI_ERR_OTHER;
    if (!send_at_once(request->data, &envelope, request->mode)) {
        if (request->mode != MCA_PML_BASE_SEND_BUFFERED)
            return start(request, request->data, &envelope, request->rank, request->mode);
        error = start_new(request->data, &envelope, request->rank, request->mode, comm, &ended);
    }
    request_complete_now(request, error);
    return MPI_SUCCESS;
}

int pml_isend_init(const void *base, size_t count, ompi_datatype_t *datatype, int rank, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    request_t *request = request_new_persistent(comm, (data_t){(void *)base, count, datatype}, rank, tag, start_persistent);
    request->mode = mode;
    *handle = &request->super;
    return MPI_SUCCESS;
}
