/* The library finds registered memory by its address, and an operation keeps alive the registration
 * that it uses. So no request holds an entry of the cache: it is enough that the entry exists. */
#include "cache.h"

#include "opal/mca/rcache/base/base.h"
#include "opal/runtime/opal_params.h"

#include <sys/resource.h>

/* Overlapping parts of one array are entries of their own, and an adapter has only so many keys. */
enum { MOST_ENTRIES = 4096 };

typedef struct {
    mca_rcache_base_registration_t super;
    eagerlink_memory *memory;
} entry_t;

volatile size_t cache_threshold = SIZE_MAX;

static mca_rcache_base_module_t *cache;
static mca_rcache_base_module_invalidate_range_fn_t invalidate;
/* Whether the ranks of this host, too, are reached through an adapter. */
static bool serves_this_host;
/* Whether a lookup that misses may register. */
static bool may_register;
static size_t entries, held, limit;

int cache_register_parameters(void)
{
    struct rlimit locked;

    /* The other half is left for queues and rings. Root is not held to the limit. */
    bool is_limited = geteuid() != 0 && getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY;
    limit = is_limited ? locked.rlim_cur / 2 : SIZE_MAX;
    mca_base_component_var_register(&mca_pml_eagerlink_component.pmlm_version, "cache_limit",
                                    "The most bytes of message buffers that stay registered with an adapter",
                                    MCA_BASE_VAR_TYPE_SIZE_T, NULL, 0, 0, OPAL_INFO_LVL_4, MCA_BASE_VAR_SCOPE_LOCAL, &limit);
    return OMPI_SUCCESS;
}

/* After OPAL_ERR_OUT_OF_RESOURCE the cache evicts its oldest entry, and tries again. */
static int register_entry(void *context, void *start, size_t len, mca_rcache_base_registration_t *entry)
{
    (void)context;
    if (!may_register || len > limit)
        return OPAL_ERR_NOT_AVAILABLE;
    if (held > limit - len || entries == MOST_ENTRIES)
        return OPAL_ERR_OUT_OF_RESOURCE;
    switch (eagerlink_register(endpoint, start, len, &((entry_t *)entry)->memory)) {
    case EAGERLINK_OK:
        entries++;
        held += len;
        return OPAL_SUCCESS;
    case EAGERLINK_ERR_EXHAUSTED:
        /* The true limit is lower, and the library needs some of it. */
        limit = (held + len) / 2;
        return OPAL_ERR_OUT_OF_RESOURCE;
    default:
        /* Read-only memory, for one. The library finds another way for each message. */
        return OPAL_ERROR;
    }
}

static int deregister_entry(void *context, mca_rcache_base_registration_t *entry)
{
    (void)context;
    eagerlink_memory_free(((entry_t *)entry)->memory);
    entries--;
    held -= entry->bound + 1 - entry->base;
    return OPAL_SUCCESS;
}

/* Runs within munmap() and its kin, on any thread, where nothing can be freed. The cache only marks the
 * entries, and drops them at its next lookup. That must come before the next operation, however short,
 * or the library would take one of them for the new memory at the same address. */
static int note_release(mca_rcache_base_module_t *module, void *start, size_t len)
{
    int result = invalidate(module, start, len);
    opal_atomic_mb();
    cache_threshold = 0;
    return result;
}

static bool uses_adapter(eagerlink_peer peer)
{
    bool answer = false;
    eagerlink_uses_adapter(endpoint, peer, &answer);
    return answer;
}

void cache_open(void)
{
    mca_rcache_base_resources_t resources = {
        .cache_name = "eagerlink",
        .sizeof_reg = sizeof(entry_t),
        .register_mem = register_entry,
        .deregister_mem = deregister_entry,
    };
    bool spans_hosts = (int)ompi_process_info.num_local_peers + 1 < ompi_proc_world_size();

    serves_this_host = uses_adapter(peer_of_proc(ompi_proc_local()));
    if (!serves_this_host && !(spans_hosts && uses_adapter(EAGERLINK_ANY_PEER)))
        return;
    cache = mca_rcache_base_module_create("grdma", NULL, &resources);
    /* Without memory hooks, or with mpi_leave_pinned 0, it would keep nothing. */
    if (!cache || (opal_leave_pinned != 1 && !opal_leave_pinned_pipeline)) {
        cache_close();
        return;
    }
    invalidate = cache->rcache_invalidate_range;
    opal_atomic_wmb();
    cache->rcache_invalidate_range = note_release;
    cache_threshold = 0;
}

void cache_close(void)
{
    if (cache)
        mca_rcache_base_module_destroy(cache);
    cache = NULL;
    cache_threshold = SIZE_MAX;
}

/* On shm the library chooses between copying and reading, and a registration would choose for it. */
static bool crosses_adapter(ompi_communicator_t *comm, int rank)
{
    if (rank == MPI_ANY_SOURCE)
        return true;
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);
    return proc != ompi_proc_local() && (serves_this_host || !OPAL_PROC_ON_LOCAL_NODE(proc->super.proc_flags));
}

void cache_prepare(ompi_communicator_t *comm, int rank, const void *start, size_t len)
{
    mca_rcache_base_registration_t *entry;
    bool has_stale = cache_threshold == 0;

    may_register = len > EAGERLINK_EAGER_LIMIT && crosses_adapter(comm, rank);
    if (!cache || !(may_register || has_stale))
        return;
    if (has_stale) {
        cache_threshold = EAGERLINK_EAGER_LIMIT + 1;
        opal_atomic_mb();
    }
    if (!may_register)
        start = &cache, len = 1;
    if (cache->rcache_register(cache, (void *)start, len, 0, MCA_RCACHE_ACCESS_ANY, &entry) == OPAL_SUCCESS)
        cache->rcache_deregister(cache, entry);
}
