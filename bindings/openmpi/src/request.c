#include "request.h"

enum { TURNS_FOR_OWN_ANSWER = 32 };

/* Each is as `reset` leaves it, so that taking one costs next to nothing. */
static request_t *spare;
size_t orphans;

int request_free(ompi_request_t **handle)
{
    request_t *request = (request_t *)*handle;

    *handle = MPI_REQUEST_NULL;
    OPAL_THREAD_LOCK(&endpoint_lock);
    bool is_running = request->is_running;
    if (OPAL_UNLIKELY(is_running)) {
        request->is_orphan = true;
        orphans++;
    }
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    if (!is_running)
        request_release(request);
    return OMPI_SUCCESS;
}

static int cancel_request(ompi_request_t *handle, int flag)
{
    request_t *request = (request_t *)handle;
    bool is_in_time = false;

    (void)flag;
    OPAL_THREAD_LOCK(&endpoint_lock);
    if (request->is_running)
        eagerlink_recall(endpoint, request->handle, &is_in_time);
    /* The receiver decides about a send that has left. If that is this process, programs expect the
     * answer at their next test, as mpi4py's tests do. */
    for (int turn = 0; is_in_time && request->is_send && turn < TURNS_FOR_OWN_ANSWER; turn++)
        eagerlink_progress(endpoint, NULL);
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return OMPI_SUCCESS;
}

static void reset(request_t *request)
{
    OMPI_REQUEST_INIT(&request->super, false);
    request->super.req_state = OMPI_REQUEST_ACTIVE;
    request->is_running = request->is_orphan = request->is_send = false;
    request->epilogue = NOTHING;
    request->data.datatype = NULL;
}

APART static void add_spare(void)
{
    if (!(spare = malloc(sizeof *spare)))
        abort_for_memory();
    OBJ_CONSTRUCT(&spare->super, ompi_request_t);
    spare->super.req_type = OMPI_REQUEST_PML;
    spare->super.req_start = requests_start;
    spare->super.req_free = request_free;
    spare->super.req_cancel = cancel_request;
    spare->next = NULL;
    reset(spare);
}

void requests_close(void)
{
    for (request_t *request; (request = spare); free(request)) {
        spare = request->next;
        OMPI_REQUEST_FINI(&request->super);
        OBJ_DESTRUCT(&request->super);
    }
}

HOT request_t *take_spare(ompi_communicator_t *comm)
{
    if (OPAL_UNLIKELY(!spare))
        add_spare();
    request_t *request = spare;
    spare = request->next;
    request->super.req_mpi_object.comm = comm;
    return request;
}

HOT void return_spare(request_t *request)
{
    request->next = spare;
    spare = request;
}

/* A request holds its communicator, whose context must not be given to a new one meanwhile. */
HOT int32_t *references(ompi_communicator_t *comm)
{
    return (int32_t *)&((opal_object_t *)comm)->obj_reference_count;
}

INLINED request_t *request_new_unshared(ompi_communicator_t *comm)
{
    ++*references(comm);
    return take_spare(comm);
}

request_t *request_new(ompi_communicator_t *comm)
{
    OBJ_RETAIN(comm);
    OPAL_THREAD_LOCK(&endpoint_lock);
    request_t *request = take_spare(comm);
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return request;
}

request_t *request_new_persistent(ompi_communicator_t *comm, data_t data, int rank, int tag, int (*start)(request_t *))
{
    request_t *request = request_new(comm);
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

APART void request_release(request_t *request)
{
    ompi_communicator_t *comm = request->super.req_mpi_object.comm;

    if (request->data.datatype)
        OMPI_DATATYPE_RELEASE(request->data.datatype);
    OMPI_REQUEST_FINI(&request->super);
    reset(request);
    OPAL_THREAD_LOCK(&endpoint_lock);
    return_spare(request);
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    OBJ_RELEASE(comm);
}

INLINED void request_release_unshared(request_t *request)
{
    int32_t *count = references(request->super.req_mpi_object.comm);

    if (OPAL_UNLIKELY(*count == 1 || request->super.req_f_to_c_index != MPI_UNDEFINED))
        return request_release(request);
    --*count;
    request->is_running = request->is_send = false;
    return_spare(request);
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
