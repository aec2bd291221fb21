/* Keeping the buffers of long messages registered, through Open MPI's registration cache. */
#ifndef PML_EAGERLINK_CACHE_H
#define PML_EAGERLINK_CACHE_H

#include "pml.h"

/* An operation of at least this many bytes must call `cache_prepare` before it starts. */
extern volatile size_t cache_threshold;

int cache_register_parameters(void);
/* Makes the cache, if this job has a use for it. */
void cache_open(void);
void cache_close(void);

/* Drops stale registrations, and registers this buffer if that pays for messages to or from `rank`.
 * The caller holds the lock. */
void cache_prepare(ompi_communicator_t *comm, int rank, const void *start, size_t len);

#endif
