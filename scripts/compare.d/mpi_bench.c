/* The patterns of patterns.h through MPI. Run it on two ranks. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>

typedef MPI_Request request;
#define ALLREDUCE(from, to, len) MPI_Allreduce(from, to, (len) / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD)
#include "patterns.h"

static int source;

/* MPI's own shared windows would depend on the components under test. */
static void share_boards(void)
{
    char name[32];
    int owner = getpid(), file = -1;

    MPI_Bcast(&owner, 1, MPI_INT, 0, MPI_COMM_WORLD);
    snprintf(name, sizeof name, "/dev/shm/mpi_bench.%d", owner);
    if (rank == 0)
        file = open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) {
        file = open(name, O_RDWR);
        unlink(name);
    }
    if (file < 0 || ftruncate(file, 2 * sizeof *boards))
        err(1, "cannot share %s", name);
    map_boards(file);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void open_library(void)
{
    int ranks;

    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2)
        errx(2, "this needs mpirun -np 2");
    source = any_source ? MPI_ANY_SOURCE : !rank;
    if (with_floor)
        share_boards();
}

static void close_library(void)
{
    MPI_Finalize();
}

static void *allocate(size_t len)
{
    void *start;
    if (!registered)
        return malloc(len);
    MPI_Alloc_mem(len, MPI_INFO_NULL, &start);
    return start;
}

static void progress(void)
{
    int found;
    MPI_Iprobe(!rank, DATA + 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static inline void blocking_send(const void *buffer, size_t len, int tag)
{
    MPI_Send(buffer, len, MPI_BYTE, !rank, tag, MPI_COMM_WORLD);
}

static inline void blocking_recv(void *buffer, size_t len, int tag)
{
    MPI_Recv(buffer, len, MPI_BYTE, source, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static inline void start_send(const void *buffer, size_t len, int tag, request *started)
{
    MPI_Isend(buffer, len, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, started);
}

static inline void start_recv(void *buffer, size_t len, int tag, request *started)
{
    MPI_Irecv(buffer, len, MPI_BYTE, source, tag, MPI_COMM_WORLD, started);
}

static inline void finish(request *started)
{
    MPI_Wait(started, MPI_STATUS_IGNORE);
}
