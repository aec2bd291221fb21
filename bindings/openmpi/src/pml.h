/* What the files of the component share: the endpoint, and how MPI's envelope maps to eagerlink's. */
#ifndef PML_EAGERLINK_H
#define PML_EAGERLINK_H

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/proc/proc.h"

#include <eagerlink.h>

#if OMPI_MAJOR_VERSION != 4 || OMPI_MINOR_VERSION != 1
#error "the component is for Open MPI 4.1; other versions use the libfabric provider"
#endif
#if OPAL_ENABLE_HETEROGENEOUS_SUPPORT || OPAL_CUDA_SUPPORT
#error "the component sends host memory as it is: use an Open MPI without heterogeneous or CUDA support"
#endif
_Static_assert(sizeof(void *) == sizeof(uint64_t), "peers and claims are kept in Open MPI's pointers");

#define HOT static inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))

OMPI_MODULE_DECLSPEC extern mca_pml_base_component_t mca_pml_eagerlink_component;

extern eagerlink_endpoint *endpoint;
/* Under MPI_THREAD_MULTIPLE it guards the endpoint, the cache and the requests in flight. */
extern opal_mutex_t endpoint_lock;

/* A tag holds, from the top: the communicator's context, the sender's rank in it, and MPI's tag.
 * Receives match on the peer and not on the rank, which is there for the status. A rank that does not
 * fit goes in the envelope's data, so only those ranks pay 8 bytes more. */
#ifndef RANK_BITS
#define RANK_BITS 16
#endif
#define RANK_SHIFT 32
#define RANK_LIMIT (1u << RANK_BITS)
#define CONTEXT_SHIFT 48
#define CONTEXT_MASK (UINT64_MAX << CONTEXT_SHIFT)
/* MPI_ANY_TAG must not take the negative tags of collectives. */
#define SIGN_MASK (UINT64_C(1) << 31)

typedef struct {
    eagerlink_peer peer;
    uint64_t tag, mask;
} match_t;

/* Gets a rank's address from the launcher. Returns EAGERLINK_ANY_PEER if it cannot be reached. */
COLD eagerlink_peer peer_add(ompi_communicator_t *comm, int rank);

/* The peer of a process, or EAGERLINK_ANY_PEER before its first use: a zeroed slot gives that. */
HOT eagerlink_peer peer_of_proc(const ompi_proc_t *proc)
{
    return ~(uintptr_t)proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_PML];
}

HOT bool peer_find(ompi_communicator_t *comm, int rank, eagerlink_peer *peer)
{
    ompi_proc_t *proc = ompi_group_peer_lookup_existing(comm->c_remote_group, rank);
    return OPAL_LIKELY(proc && (*peer = peer_of_proc(proc)) != EAGERLINK_ANY_PEER) ||
           (*peer = peer_add(comm, rank)) != EAGERLINK_ANY_PEER;
}

/* This and `match_for` return false if the rank cannot be reached. */
HOT bool envelope_for(ompi_communicator_t *comm, int rank, int tag, eagerlink_envelope *envelope)
{
    uint64_t sender = (uint32_t)comm->c_my_rank;
    envelope->size = sizeof *envelope;
    envelope->tag = (uint64_t)comm->c_contextid << CONTEXT_SHIFT | sender % RANK_LIMIT << RANK_SHIFT | (uint32_t)tag;
    envelope->flags = sender < RANK_LIMIT ? 0 : EAGERLINK_HAS_DATA;
    envelope->data = sender;
    return peer_find(comm, rank, &envelope->peer);
}

HOT bool match_for(ompi_communicator_t *comm, int rank, int tag, match_t *match)
{
    match->tag = (uint64_t)comm->c_contextid << CONTEXT_SHIFT | (tag == MPI_ANY_TAG ? 0 : (uint32_t)tag);
    match->mask = CONTEXT_MASK | (tag == MPI_ANY_TAG ? SIGN_MASK : UINT32_MAX);
    match->peer = EAGERLINK_ANY_PEER;
    return rank == MPI_ANY_SOURCE || peer_find(comm, rank, &match->peer);
}

/* Fills all but MPI_ERROR, which calls that give one status leave alone. */
HOT void describe(const eagerlink_status *message, ompi_status_public_t *status)
{
    status->MPI_SOURCE = message->flags & EAGERLINK_HAS_DATA ? message->data : (uint16_t)(message->tag >> RANK_SHIFT);
    status->MPI_TAG = (int32_t)message->tag;
    status->_ucount = message->len;
    status->_cancelled = false;
}

/* report.c */

/* Prints a line that starts with this rank. */
COLD void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Prints the library's last error, with ranks in place of peers, and returns MPI's class for `result`. */
COLD int report_failure(eagerlink_result result);
/* For a process that cannot become a peer. */
COLD void report_unreachable(ompi_proc_t *proc, const char *why);

#endif
