/* What Open MPI loads: opening and closing the endpoint, and meeting processes and communicators. */
#include "cache.h"
#include "calls.h"
#include "progress.h"

#include "ompi/mca/pml/base/base.h"
#include "opal/mca/pmix/pmix.h"

enum { CLOSE_TIMEOUT_MS = 30000 };

eagerlink_endpoint *endpoint;
opal_mutex_t endpoint_lock = OPAL_MUTEX_STATIC_INIT;

static const mca_base_component_t *const key = &mca_pml_eagerlink_component.pmlm_version;

static eagerlink_result add_address(ompi_proc_t *proc, const void *address, size_t len)
{
    eagerlink_peer peer;

    OPAL_THREAD_LOCK(&endpoint_lock);
    eagerlink_result result = eagerlink_add_peer(endpoint, address, len, &peer);
    if (result == EAGERLINK_OK)
        proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_PML] = (void *)(uintptr_t)~peer;
    OPAL_THREAD_UNLOCK(&endpoint_lock);
    return result;
}

static void add_proc(ompi_proc_t *proc)
{
    void *address;
    size_t len;
    int error;

    OPAL_MODEX_RECV(error, key, &proc->super.proc_name, &address, &len);
    if (error != OPAL_SUCCESS) {
        report_unreachable(proc, "it has published no address; start every rank with --mca pml eagerlink");
        return;
    }
    if (add_address(proc, address, len) != EAGERLINK_OK)
        report_unreachable(proc, eagerlink_last_error());
    free(address);
}

APART eagerlink_peer peer_add(ompi_communicator_t *comm, int rank)
{
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);

    if (peer_of_proc(proc) == EAGERLINK_ANY_PEER)
        add_proc(proc);
    comm->c_pml_comm->inverted_peers[rank] = ~peer_of_proc(proc);
    return peer_of_proc(proc);
}

/* A process becomes a peer at its first use, so that starting costs the same in a job of any size. */
static int add_procs(ompi_proc_t **procs, size_t count)
{
    return mca_pml_base_pml_check_selected(key->mca_component_name, procs, count);
}

/* Only MPI_Finalize calls this, and closing the endpoint leaves all peers at once. */
static int del_procs(ompi_proc_t **procs, size_t count)
{
    (void)procs, (void)count;
    return OMPI_SUCCESS;
}

static int enable(bool enables)
{
    if (enables)
        cache_open();
    return OMPI_SUCCESS;
}

static int add_comm(ompi_communicator_t *comm)
{
    uint64_t context = comm->c_contextid, rank = comm->c_my_rank;
    size_t peers = comm->c_remote_group->grp_proc_count;

    if (context > mca_pml.pml_max_contextid ||
        !(comm->c_pml_comm = calloc(1, sizeof *comm->c_pml_comm + peers * sizeof(eagerlink_peer))))
        return OMPI_ERR_OUT_OF_RESOURCE;
    comm->c_pml_comm->tag = context << CONTEXT_SHIFT | rank % RANK_LIMIT << RANK_SHIFT;
    comm->c_pml_comm->flags = rank < RANK_LIMIT ? 0 : EAGERLINK_HAS_DATA;
    return OMPI_SUCCESS;
}

static int del_comm(ompi_communicator_t *comm)
{
    match_t match;

    /* MPI_Finalize destroys this one first, while those of the other requests still exist. */
    if (comm == &ompi_mpi_comm_self.comm)
        settle_orphans();
    /* Messages that were never received must not turn up in the next communicator with this context. */
    match_for(comm, MPI_ANY_SOURCE, MPI_ANY_TAG, &match);
    discard_messages(match.tag, match.mask);
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}

static int dump(ompi_communicator_t *comm, int verbose)
{
    (void)comm, (void)verbose;
    return OMPI_ERR_NOT_SUPPORTED;
}

static mca_pml_base_module_t module = {
    .pml_add_procs = add_procs,
    .pml_del_procs = del_procs,
    .pml_enable = enable,
    .pml_progress = progress,
    .pml_add_comm = add_comm,
    .pml_del_comm = del_comm,
    .pml_irecv_init = pml_irecv_init,
    .pml_irecv = pml_irecv,
    .pml_recv = pml_recv,
    .pml_isend_init = pml_isend_init,
    .pml_isend = pml_isend,
    .pml_send = pml_send,
    .pml_iprobe = pml_iprobe,
    .pml_probe = pml_probe,
    .pml_start = requests_start,
    .pml_improbe = pml_improbe,
    .pml_mprobe = pml_mprobe,
    .pml_imrecv = pml_imrecv,
    .pml_mrecv = pml_mrecv,
    .pml_dump = dump,
    .pml_max_contextid = CONTEXT_MASK >> CONTEXT_SHIFT,
    .pml_max_tag = INT_MAX,
};

static eagerlink_result open_endpoint(void)
{
    eagerlink_config *config = NULL;
    eagerlink_result result;

    /* The ranks of a job trust each other, so a registered buffer keeps one key. */
    if (!(result = eagerlink_config_new(&config)) && !(result = eagerlink_config_set_default(config, "trusted_peers", "1")))
        result = eagerlink_open(config, &endpoint);
    eagerlink_config_free(config);
    return result;
}

/* Open MPI calls this only if the component was asked for by name. */
static mca_pml_base_module_t *init(int *priority, bool has_progress_threads, bool has_threads)
{
    char address[EAGERLINK_ADDRESS_LEN];
    eagerlink_result result;
    int error = OPAL_ERROR;

    (void)has_progress_threads, (void)has_threads;
    if ((result = open_endpoint()) || (result = eagerlink_address(endpoint, address)) ||
        (result = add_address(ompi_proc_local(), address, sizeof address)))
        report_failure(result);
    else
        OPAL_MODEX_SEND(error, OPAL_PMIX_GLOBAL, key, address, sizeof address);
    if (error != OPAL_SUCCESS) {
        eagerlink_close(endpoint, 0);
        return NULL;
    }
    progress_open();
    *priority = 100;
    return &module;
}

static int finalize(void)
{
    /* Their senders would wait for a receive until the timeout. */
    discard_messages(0, EAGERLINK_ANY_TAG);
    cache_close();
    eagerlink_result result = eagerlink_close(endpoint, CLOSE_TIMEOUT_MS);
    if (result != EAGERLINK_OK)
        report_failure(result);
    progress_close();
    requests_close();
    copies_close();
    return OMPI_SUCCESS;
}

mca_pml_base_component_t mca_pml_eagerlink_component = {
    .pmlm_version =
        {
            MCA_PML_BASE_VERSION_2_0_0,
            .mca_component_name = "eagerlink",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
            .mca_register_component_params = cache_register_parameters,
        },
    .pmlm_data = {MCA_BASE_METADATA_PARAM_NONE},
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};
