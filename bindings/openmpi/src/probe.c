#include "calls.h"

#include "ompi/message/message.h"

enum { ANSWER_WAIT_MS = 100 };

/* Looks once. With `claim`, it takes the message that it finds out of matching. */
static int look(int rank, int tag, ompi_communicator_t *comm, int *matched, eagerlink_claim *claim,
                ompi_status_public_t *status)
{
    match_t match;
    eagerlink_status message;
    bool found = false;

    *matched = false;
    if (!match_for(comm, rank, tag, &match))
        return MPI_ERR_OTHER;
    OPAL_THREAD_LOCK(&endpoint_lock);
    eagerlink_result result =
        claim ? eagerlink_matched_probe(endpoint, match.peer, match.tag, match.mask, &found, claim, &message)
              : eagerlink_probe(endpoint, match.peer, match.tag, match.mask, &found, &message);
    /* A flood holds the message back at its sender, which has just said so and can be asked for more. */
    if (result == EAGERLINK_ERR_EXHAUSTED && !claim) {
        result = eagerlink_wait_probe(endpoint, match.peer, match.tag, match.mask, ANSWER_WAIT_MS, &message);
        found = result == EAGERLINK_OK;
        if (result == EAGERLINK_ERR_TIMED_OUT)
            result = EAGERLINK_OK;
    }
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    if (result != EAGERLINK_OK)
        return report_failure(result);

    *matched = found;
    /* Programs poll with a probe to keep windows and non-blocking collectives going. */
    if (!found)
        opal_progress();
    else if (status != MPI_STATUS_IGNORE)
        describe(&message, status);
    return MPI_SUCCESS;
}

int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *matched, ompi_status_public_t *status)
{
    return look(rank, tag, comm, matched, NULL, status);
}

int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    int matched, error;
    do
        error = pml_iprobe(rank, tag, comm, &matched, status);
    while (error == MPI_SUCCESS && !matched);
    return error;
}

int pml_improbe(int rank, int tag, ompi_communicator_t *comm, int *matched, ompi_message_t **handle,
                ompi_status_public_t *status)
{
    /* First, because a claim cannot be undone. */
    ompi_message_t *message = ompi_message_alloc();
    ompi_status_public_t found;
    eagerlink_claim claim;

    *handle = MPI_MESSAGE_NULL;
    if (!message)
        return MPI_ERR_NO_MEM;
    int error = look(rank, tag, comm, matched, &claim, &found);
    if (!*matched) {
        ompi_message_return(message);
        return error;
    }
    OBJ_RETAIN(comm);
    message->comm = comm;
    message->req_ptr = (void *)(uintptr_t)claim;
    message->peer = found.MPI_SOURCE;
    message->count = found._ucount;
    *handle = message;
    if (status != MPI_STATUS_IGNORE)
        OMPI_COPY_STATUS(status, found, false);
    return MPI_SUCCESS;
}

int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **handle, ompi_status_public_t *status)
{
    int matched, error;
    do
        error = pml_improbe(rank, tag, comm, &matched, handle, status);
    while (error == MPI_SUCCESS && !matched);
    return error;
}
