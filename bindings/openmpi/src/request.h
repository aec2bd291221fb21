/* The life of a request, and progress. */
#ifndef PML_EAGERLINK_REQUEST_H
#define PML_EAGERLINK_REQUEST_H

#include "datatype.h"

#include "ompi/request/request.h"

/* What is left to do with a request's bytes when the library has finished with them. */
typedef enum {
    NOTHING,
    FREE_COPY,
    UNPACK_COPY,
    /* The copy lies in the buffer of MPI_Buffer_attach. */
    RETURN_COPY,
    /* The buffer was too large to register before the message's length was known. */
    REGISTER,
} epilogue_t;

typedef struct request {
    ompi_request_t super;
    eagerlink_request handle;
    /* From its start until it is completed for MPI. */
    bool is_running;
    /* It was freed while it ran, or never had an owner. */
    bool is_orphan;
    bool is_send;
    epilogue_t epilogue;
    /* What the library reads or writes. */
    void *bytes;
    size_t len;
    /* If its datatype is set, the request holds a reference to that. */
    data_t data;

    /* For each start of a persistent request. */
    int (*start)(struct request *);
    int rank, tag;
    mca_pml_base_send_mode_t mode;

    struct request *next_ended;
} request_t;

void requests_open(void);
/* Gives the requests that were freed while they ran a last chance to end. */
void requests_settle(void);
void requests_close(void);

/* A request that has not started, or NULL if memory is short. */
request_t *request_new(ompi_communicator_t *comm);
/* As `request_new`. `start` returns an MPI error class, and on success has tracked or completed it. */
request_t *request_new_persistent(ompi_communicator_t *comm, data_t data, int rank, int tag, int (*start)(request_t *));
void request_keep_data(request_t *request, data_t data);
void request_release(request_t *request);

/* Follows the library's call that gave `result` and set the handle, under the same hold of the lock.
 * Returns an MPI error class. */
int request_track(request_t *request, eagerlink_result result);
/* Completes a request that never went to the library. */
void request_complete_now(request_t *request, int error);
/* Waits for a blocking call's request, releases it, and returns its error class. */
int request_finish(request_t *request, ompi_status_public_t *status);

/* Receives into nothing the unexpected messages with this tag. */
void requests_discard(uint64_t tag, uint64_t mask);

int requests_start(size_t count, ompi_request_t **requests);
int requests_progress(void);

#endif
