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
/* As HOT, across files: the link-time optimiser does it. */
#define INLINED inline __attribute__((always_inline))
#define APART __attribute__((noinline))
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

/* What the component keeps for a communicator. */
struct mca_pml_comm_t {
    /* Of this rank's envelopes. */
    uint64_t tag, flags;
    /* By rank, and inverted, so that zeroed memory says EAGERLINK_ANY_PEER: not yet used. */
    eagerlink_peer inverted_peers[];
};

/* A process has its peer in the same way. */
HOT eagerlink_peer peer_of_proc(const ompi_proc_t *proc)
{
    return ~(uintptr_t)proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_PML];
}

/* Gets a rank's address from the launcher. Returns EAGERLINK_ANY_PEER if it cannot be reached. */
eagerlink_peer peer_add(ompi_communicator_t *comm, int rank);

/* This and the next two return false if the rank cannot be reached. */
HOT bool peer_find(ompi_communicator_t *comm, int rank, eagerlink_peer *peer)
{
    *peer = ~comm->c_pml_comm->inverted_peers[rank];
    if (OPAL_UNLIKELY(*peer == EAGERLINK_ANY_PEER))
        *peer = peer_add(comm, rank);
    return OPAL_LIKELY(*peer != EAGERLINK_ANY_PEER);
}

HOT bool envelope_for(ompi_communicator_t *comm, int rank, int tag, eagerlink_envelope *envelope)
{
    envelope->size = sizeof *envelope;
    envelope->tag = comm->c_pml_comm->tag | (uint32_t)tag;
    envelope->flags = comm->c_pml_comm->flags;
    envelope->data = (uint32_t)comm->c_my_rank;
    return peer_find(comm, rank, &envelope->peer);
}

HOT bool match_for(ompi_communicator_t *comm, int rank, int tag, match_t *match)
{
    match->peer = EAGERLINK_ANY_PEER;
    if (rank != MPI_ANY_SOURCE && !peer_find(comm, rank, &match->peer))
        return false;
    match->tag = (uint64_t)comm->c_contextid << CONTEXT_SHIFT | (tag == MPI_ANY_TAG ? 0 : (uint32_t)tag);
    match->mask = CONTEXT_MASK | (tag == MPI_ANY_TAG ? SIGN_MASK : UINT32_MAX);
    return true;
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
/* For want of a request. Its operation may have started, and nothing could ever complete it. */
COLD _Noreturn void abort_for_memory(void);
/* For a process that cannot become a peer. */
COLD void report_unreachable(ompi_proc_t *proc, const char *why);

#endif
