/* Checks what happens when processes come and go. It is plain MPI, for two ranks.
 *
 *   lives freed      both ranks free their requests and finalize; the messages arrive all the same
 *   lives leftovers  both finalize with receives that nothing matches, and messages that nobody wants
 *   lives spawn      they start two more processes, twice, and talk to them
 *   lives killed     rank 1 kills itself while rank 0 waits for it
 *   lives file PATH  they write a file together, and read each other's part */
#include "check.h"

#include <signal.h>

static void freed(void)
{
    enum { BURST = 1000 };
    static int words[BURST], sent[BURST];
    MPI_Request request;
    fill(out, LONG, rank);
    fill(sent, BURST, rank);
    MPI_Irecv(in, LONG, MPI_INT, partner, 1, WORLD, &request), MPI_Request_free(&request);
    for (int at = 0; at < BURST; at++)
        MPI_Irecv(words + at, 1, MPI_INT, partner, 2, WORLD, &request), MPI_Request_free(&request);
    for (int at = 0; at < BURST; at++)
        MPI_Isend(sent + at, 1, MPI_INT, partner, 2, WORLD, &request), MPI_Request_free(&request);
    MPI_Isend(out, LONG, MPI_INT, partner, 1, WORLD, &request), MPI_Request_free(&request);
    MPI_Finalize();
    exit(!holds(in, LONG, partner) || !holds(words, BURST, partner));
}

static void leftovers(void)
{
    MPI_Request request;
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Irecv(in, 1, MPI_INT, partner, 1, copy, &request);
    MPI_Irecv(in + 1, 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &request), MPI_Request_free(&request);
    MPI_Send(out, SHORT, MPI_INT, partner, 2, WORLD);
    MPI_Isend(out, LONG, MPI_INT, partner, 2, WORLD, &request), MPI_Request_free(&request);
    MPI_Isend(out, LONG, MPI_INT, partner, 2, copy, &request);
}

static void talk_across(MPI_Comm between, int is_parent)
{
    for (int size = 0; size < COUNT_OF(counts); size++) {
        MPI_Status status;
        fill(out, counts[size], rank + is_parent);
        MPI_Sendrecv(out, counts[size], MPI_INT, partner, 1, in, LONG, MPI_INT, MPI_ANY_SOURCE, 1, between, &status);
        CHECK(status.MPI_SOURCE == partner && holds(in, counts[size], partner + !is_parent));
    }
    MPI_Comm_disconnect(&between);
}

static void spawn(char **argv)
{
    MPI_Comm between;
    MPI_Comm_get_parent(&between);
    if (between != MPI_COMM_NULL)
        return talk_across(between, 0);
    for (int round = 0; round < 2; round++) {
        MPI_Comm_spawn(argv[0], argv + 1, 2, MPI_INFO_NULL, 0, WORLD, &between, MPI_ERRCODES_IGNORE);
        talk_across(between, 1);
    }
}

static void killed(void)
{
    MPI_Barrier(WORLD);
    if (rank == 1)
        raise(SIGKILL);
    MPI_Recv(in, 1, MPI_INT, 1, 1, WORLD, IGNORE);
}

static void file(const char *path)
{
    MPI_File shared;
    MPI_Datatype gaps;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &gaps);
    MPI_Type_commit(&gaps);
    fill(out, LONG, rank);
    CHECK(MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &shared) == MPI_SUCCESS);
    MPI_File_set_view(shared, rank * sizeof(int), MPI_INT, gaps, "native", MPI_INFO_NULL);
    MPI_File_write_all(shared, out, LONG, MPI_INT, IGNORE);
    MPI_File_sync(shared);
    MPI_Barrier(WORLD);
    MPI_File_set_view(shared, partner * sizeof(int), MPI_INT, gaps, "native", MPI_INFO_NULL);
    MPI_File_read_all(shared, in, LONG, MPI_INT, IGNORE);
    CHECK(holds(in, LONG, partner));
    MPI_File_close(&shared);
}

int main(int argc, char **argv)
{
    join_world(0);
    CHECK(ranks == 2 && argc > 1);
    if (!strcmp(argv[1], "freed"))
        freed();
    else if (!strcmp(argv[1], "leftovers"))
        leftovers();
    else if (!strcmp(argv[1], "spawn"))
        spawn(argv);
    else if (!strcmp(argv[1], "killed"))
        killed();
    else if (!strcmp(argv[1], "file") && argc == 3)
        file(argv[2]);
    else
        CHECK(!"a known argument");
    MPI_Finalize();
    return 0;
}
