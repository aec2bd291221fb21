/* What the MPI test programs share. Rank 0 names each check as it passes, and a failure aborts the job. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                         \
    do {                                                                         \
        if (!(condition)) {                                                      \
            fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
            MPI_Abort(WORLD, 1);                                                 \
        }                                                                        \
    } while (0)
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

/* Counts of ints, on both sides of the eager limit. */
enum { SHORT = 3, LONG = 100000 };
static const int counts[] = {0, SHORT, 2048, 2049, LONG};

/* Even ranks lead, and each is paired with the next. */
static int rank, ranks, partner, leads;
__attribute__((unused)) static int out[LONG], in[LONG];

static inline void fill(int *words, int count, int seed)
{
    for (int at = 0; at < count; at++)
        words[at] = seed * 1000003 + at;
}

static inline int holds(const int *words, int count, int seed)
{
    for (int at = 0; at < count; at++)
        if (words[at] != seed * 1000003 + at)
            return 0;
    return 1;
}

static inline int count_in(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static inline void run(void (*check)(void), const char *name)
{
    check();
    MPI_Barrier(WORLD);
    if (rank == 0)
        printf("ok %s\n", name);
    fflush(stdout);
}
#define RUN(check) run(check, #check)

static inline void join_world(int threaded)
{
    int provided;
    MPI_Init_thread(NULL, NULL, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks % 2 == 0 && (!threaded || provided == MPI_THREAD_MULTIPLE));
    partner = rank ^ 1, leads = rank < partner;
}
