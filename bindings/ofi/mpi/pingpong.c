/* pingpong SIZE ITERATIONS: prints the mean half round trip between ranks 0 and 1, in nanoseconds.
 *
 * It is plain MPI, so one binary measures any transport that mpirun selects. A tenth as many round
 * trips run first and are not timed. */
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The number in `text`, or -1. */
static long count_in(const char *text)
{
    char *end;
    long count = strtol(text, &end, 10);
    return end == text || *end || count > INT_MAX ? -1 : count;
}

static void bounce(int rank, const char *out, char *in, int size, long rounds)
{
    while (rounds--) {
        if (rank == 0)
            MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(out, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long size = argc == 3 ? count_in(argv[1]) : -1;
    long iterations = argc == 3 ? count_in(argv[2]) : -1;
    if (ranks != 2 || size < 0 || iterations < 1) {
        if (rank == 0)
            fprintf(stderr, "usage: mpirun -np 2 %s SIZE ITERATIONS\n", argv[0]);
        MPI_Finalize();
        return 2;
    }
    size_t room = (size / 4096 + 1) * 4096;
    char *out = aligned_alloc(4096, room), *in = aligned_alloc(4096, room);
    if (!out || !in) {
        fprintf(stderr, "cannot allocate two buffers of %ld bytes\n", size);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    memset(out, 1 + rank, room);
    memset(in, 0, room);

    bounce(rank, out, in, size, iterations / 10 + 100);
    double start = MPI_Wtime();
    bounce(rank, out, in, size, iterations);
    double seconds = MPI_Wtime() - start;

    for (long at = 0; at < size; at++) {
        if (in[at] != 2 - rank) {
            fprintf(stderr, "byte %ld arrived damaged at rank %d\n", at, rank);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    if (rank == 0)
        printf("%.1f\n", seconds * 1e9 / (2.0 * iterations));
    free(out);
    free(in);
    MPI_Finalize();
    return 0;
}
