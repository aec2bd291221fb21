#include "request.h"

static opal_free_list_t spare;
size_t orphans;

void request_abandon(request_t *request)
{
    request->is_orphan = true;
    orphans++;
}

int request_free(ompi_request_t **handle)
{
    request_t *request = (request_t *)*handle;

    *handle = MPI_REQUEST_NULL;
    OPAL_THREAD_LOCK(&endpoint_lock);
    bool is_running = request->is_running;
    if (OPAL_UNLIKELY(is_running))
        request_abandon(request);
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
    request->super.req_free = request_free;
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
}

INLINED request_t *request_new(ompi_communicator_t *comm)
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

INLINED void request_release(request_t *request)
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
