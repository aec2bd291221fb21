/* Checks that started sends arrive while their sender computes, and that two ranks may both send first.
 *
 *   mpirun -np 2 overlap EMPTY_FOLDER
 *
 * It is plain MPI on one host. A rank that computes may make no MPI call, so the ranks tell each other
 * how far they are by files in the folder. Rank 0 names each check as it passes. */
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

enum { ROW = 128, LONGEST = 4 << 20, PATIENCE_S = 30 };

static int rank;
static unsigned char out[LONGEST], in[LONGEST];
static char under_way[128];

static void give_up(int signal)
{
    (void)signal;
    _exit(write(STDERR_FILENO, under_way, strlen(under_way)) < 0 ? 2 : 1);
}

/* Ends the job unless the next call of this comes in time. */
static void expect(const char *what, int count, int len)
{
    alarm(0);
    snprintf(under_way, sizeof under_way, "rank %d is stuck: %s, %d of %d bytes\n", rank, what, count, len);
    alarm(PATIENCE_S);
}

/* A barrier that makes no MPI call. */
static void meet(void)
{
    static int meetings;
    char name[32];

    snprintf(name, sizeof name, "%d.%d", ++meetings, rank);
    if (close(open(name, O_CREAT | O_EXCL | O_WRONLY, 0600))) {
        perror("overlap needs an empty folder");
        MPI_Abort(WORLD, 2);
    }
    snprintf(name, sizeof name, "%d.%d", meetings, !rank);
    while (access(name, F_OK))
        usleep(1000);
}

static void fill(int len, int seed)
{
    for (int at = 0; at < len; at++)
        out[at] = at % 251 + seed;
}

static void check(int len, int seed)
{
    for (int at = 0; at < len; at++) {
        if (in[at] != (unsigned char)(at % 251 + seed)) {
            fprintf(stderr, "rank %d: byte %d of %d is wrong\n", rank, at, len);
            MPI_Abort(WORLD, 1);
        }
    }
}

/* Rank 0 starts the sends, and calls MPI again only when rank 1 has them all. */
static void while_computing(int count, int len)
{
    static int seed;
    MPI_Request sends[ROW];

    expect("started sends", count, len);
    fill(count * len, ++seed);
    for (int at = 0; rank == 0 && at < count; at++)
        MPI_Isend(out + at * len, len, MPI_BYTE, 1, at, WORLD, &sends[at]);
    meet();
    for (int at = 0; rank == 1 && at < count; at++)
        MPI_Recv(in + at * len, len, MPI_BYTE, 0, at, WORLD, MPI_STATUS_IGNORE);
    meet();
    for (int at = 0; rank == 0 && at < count; at++)
        MPI_Wait(&sends[at], MPI_STATUS_IGNORE);
    if (rank == 1)
        check(count * len, seed);
}

/* Enough traffic for each rank to have a ring at the other. */
static void greet(void)
{
    for (int round = 0; round < 100; round++)
        MPI_Sendrecv(out, 8, MPI_BYTE, !rank, 0, in, 8, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
}

static void first_message(void)
{
    while_computing(1, 64);
}

static void small_messages(void)
{
    for (int len = 4; len <= 256; len *= 8) {
        greet();
        while_computing(ROW, len);
    }
}

static void long_messages(void)
{
    const int lengths[] = {8193, 64 << 10, 1 << 20, LONGEST};
    for (int round = 0; round < 16; round++)
        while_computing(1, lengths[round % 4]);
}

static void both_send_first(void)
{
    const int lengths[] = {8192, 8193, 32 << 10, 64 << 10};
    for (int round = 0; round < 40; round++) {
        int len = lengths[round % 4];
        expect("both send first", 1, len);
        fill(len, round + rank);
        MPI_Send(out, len, MPI_BYTE, !rank, 0, WORLD);
        memset(out, 0, len);
        MPI_Recv(in, len, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        check(len, round + !rank);
    }
}

static void run(void (*step)(void), const char *name)
{
    step();
    if (rank == 0)
        printf("ok %s\n", name);
    fflush(stdout);
}
#define RUN(step) run(step, #step)

int main(int argc, char **argv)
{
    int ranks;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc != 2 || ranks != 2 || chdir(argv[1])) {
        fprintf(stderr, "usage: mpirun -np 2 overlap EMPTY_FOLDER\n");
        MPI_Abort(WORLD, 2);
    }
    signal(SIGALRM, give_up);

    /* No message may come before this one. */
    RUN(first_message);
    RUN(small_messages);
    RUN(long_messages);
    RUN(both_send_first);
    MPI_Finalize();
    return 0;
}
