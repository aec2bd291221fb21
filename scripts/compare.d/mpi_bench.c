/* The work of `eagerlink bench`, through MPI, on two ranks.
 *
 *   mpi_bench latency|stream SIZE WARMUP ITERATIONS CPU CPU
 *
 * It prints the nanoseconds for one message: half a round trip, or its share of a one-way stream.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW 32
#define DATA 1
#define DONE 2

static int rank, size;
static char *outgoing, *incoming;

static void ping_pong(long count)
{
    for (long i = 0; i < count; i++) {
        if (rank == 0)
            MPI_Send(outgoing, size, MPI_BYTE, 1, DATA, MPI_COMM_WORLD);
        MPI_Recv(incoming, size, MPI_BYTE, !rank, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(outgoing, size, MPI_BYTE, 0, DATA, MPI_COMM_WORLD);
    }
}

/* As in ucx_perftest, all requests of the window use one buffer. */
static void stream(long count)
{
    MPI_Request requests[WINDOW];

    for (int i = 0; i < WINDOW; i++)
        requests[i] = MPI_REQUEST_NULL;
    for (long i = 0; i < count; i++) {
        MPI_Request *request = &requests[i % WINDOW];
        MPI_Wait(request, MPI_STATUS_IGNORE);
        if (rank == 0)
            MPI_Isend(outgoing, size, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, request);
        else
            MPI_Irecv(incoming, size, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, request);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 1, DONE, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Send(NULL, 0, MPI_BYTE, 0, DONE, MPI_COMM_WORLD);
}

static void fail(const char *why)
{
    fprintf(stderr, "mpi_bench: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 2);
}

int main(int argc, char **argv)
{
    int ranks;
    cpu_set_t cpus;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 7 || ranks != 2)
        fail("usage: mpirun -np 2 mpi_bench latency|stream SIZE WARMUP ITERATIONS CPU CPU");
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[5 + rank]), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus))
        fail("cannot run on that CPU");

    int is_latency = !strcmp(argv[1], "latency");
    void (*run)(long) = is_latency ? ping_pong : stream;
    long iterations = atol(argv[4]);
    size = atoi(argv[2]);
    outgoing = malloc(size + 1);
    incoming = malloc(size + 1);
    if (!outgoing || !incoming)
        fail("out of memory");
    memset(outgoing, 1, size);

    run(atol(argv[3]));
    double start = MPI_Wtime();
    run(iterations);
    if (rank == 0)
        printf("%f\n", (MPI_Wtime() - start) * 1e9 / iterations / (is_latency ? 2 : 1));
    MPI_Finalize();
    return 0;
}
