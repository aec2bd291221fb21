/* The life of a request. */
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
    size_t index;
    /* From its start until it is completed for MPI. */
    bool is_running;
    /* It was freed while it ran. */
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

    struct request *next;
} request_t;

extern size_t orphans;

void requests_close(void);

/* A request that has not started. */
request_t *request_new(ompi_communicator_t *comm);
/* The same, where no threads share the endpoint. */
request_t *request_new_unshared(ompi_communicator_t *comm);
/* As `request_new`. `start` returns an MPI error class, and on success has tracked or completed it. */
request_t *request_new_persistent(ompi_communicator_t *comm, data_t data, int rank, int tag, int (*start)(request_t *));
void request_keep_data(request_t *request, data_t data);
int requests_start(size_t count, ompi_request_t **requests);
/* Completes a request that never went to the library. */
void request_complete_now(request_t *request, int error);

/* MPI_Request_free: it releases the request, or leaves one that is running to its end. */
int request_free(ompi_request_t **handle);
void request_release(request_t *request);
/* The same, where no threads share the endpoint, for a request that is not persistent, has had no
 * epilogue and was never completed. */
void request_release_unshared(request_t *request);

#endif
