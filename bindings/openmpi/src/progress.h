/* Following requests through the library, to their ends. */
#ifndef PML_EAGERLINK_PROGRESS_H
#define PML_EAGERLINK_PROGRESS_H

#include "request.h"

void progress_open(void);
void progress_close(void);
int progress(void);

/* Polls one request until Open MPI's progress is due. Returns whether it has ended. */
bool poll_for(eagerlink_request handle, eagerlink_completion *completion, eagerlink_status *message);

/* Follows the library's call that gave `result` and set the handle, under the same hold of the lock.
 * Returns an MPI error class. */
int request_track(request_t *request, eagerlink_result result);
/* For a request whose completion has been taken from the library. */
void request_end(request_t *request, eagerlink_result result, const eagerlink_status *message);
/* Waits for a blocking call's request, releases it, and returns its error class. */
int request_finish(request_t *request, ompi_status_public_t *status);

/* Receives into nothing the unexpected messages with this tag. */
void discard_messages(uint64_t tag, uint64_t mask);
/* Gives the requests that were freed while they ran a last chance to end. */
void settle_orphans(void);

#endif
