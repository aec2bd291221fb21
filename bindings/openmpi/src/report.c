/* Errors in words. MPI passes on only a class, so the cause goes to standard error. */
#include "pml.h"

#include <ctype.h>

enum { LINE = 1024 };

void report(const char *format, ...)
{
    static opal_mutex_t lock = OPAL_MUTEX_STATIC_INIT;
    static char last[LINE];
    char text[LINE];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    /* A lost rank ends many requests with the same words, which are worth one line. */
    OPAL_THREAD_LOCK(&lock);
    if (strcmp(text, last) != 0)
        fprintf(stderr, "eagerlink: rank %u: %s\n", OMPI_PROC_MY_NAME->vpid, strcpy(last, text));
    OPAL_THREAD_UNLOCK(&lock);
}

/* By its rank in its own MPI_COMM_WORLD, as mpirun does. */
static void name(const ompi_proc_t *proc, char *text, size_t room)
{
    opal_process_name_t it = proc->super.proc_name;
    if (it.jobid == OMPI_PROC_MY_NAME->jobid)
        snprintf(text, room, "rank %u", it.vpid);
    else
        snprintf(text, room, "rank %u of job %s", it.vpid, OPAL_JOBID_PRINT(it.jobid));
}

/* Fails for a peer that only wildcard receives have met. */
static bool name_peer(eagerlink_peer peer, char *text, size_t room)
{
    size_t count = 0;
    ompi_proc_t **procs = peer == EAGERLINK_ANY_PEER ? NULL : ompi_proc_all(&count);
    bool is_known = false;

    for (size_t at = 0; procs && at < count; at++) {
        if (peer_of_proc(procs[at]) == peer) {
            name(procs[at], text, room);
            is_known = true;
        }
        OBJ_RELEASE(procs[at]);
    }
    free(procs);
    return is_known;
}

int report_failure(eagerlink_result result)
{
    static const char peer[] = "peer ";
    char rank[64], text[LINE];
    bool has_rank = name_peer(eagerlink_last_error_peer(), rank, sizeof rank);
    size_t len = 0;

    /* The library numbers its peers in the order of first contact, which would pass for ranks. */
    for (const char *rest = eagerlink_last_error(); *rest && len < sizeof text - sizeof rank;) {
        if (has_rank && !strncmp(rest, peer, strlen(peer)) && isdigit((unsigned char)rest[strlen(peer)])) {
            len = stpcpy(text + len, rank) - text;
            rest += strlen(peer);
            rest += strspn(rest, "0123456789");
        } else {
            text[len++] = *rest++;
        }
    }
    report("%.*s", (int)len, text);

    switch (result) {
    case EAGERLINK_ERR_EXHAUSTED:
        return MPI_ERR_NO_MEM;
    case EAGERLINK_ERR_INVALID:
    case EAGERLINK_ERR_INTERNAL:
        return MPI_ERR_INTERN;
    default:
        return MPI_ERR_OTHER;
    }
}

void report_unreachable(ompi_proc_t *proc, const char *why)
{
    char rank[64];
    name(proc, rank, sizeof rank);
    report("cannot reach %s on %s: %s", rank, opal_get_proc_hostname(&proc->super), why);
}

void abort_for_memory(void)
{
    report("no memory for another request");
    ompi_rte_abort(MPI_ERR_NO_MEM, NULL);
}
