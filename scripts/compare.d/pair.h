/* Two pinned processes that share a page, and the floor: a bare cache-line ping-pong between them. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int rank;

/* An entry for each rank, which only that rank writes. */
static struct board {
    _Alignas(128) atomic_long ball;
    _Alignas(128) atomic_long barriers;
    char address[8192];
    /* To its window. */
    char key[1024];
    uint64_t start;
} *boards;

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Threads that exist already stay free to move. */
static inline void pin(const char *cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(cpu), &set);
    if (sched_setaffinity(0, sizeof set, &set))
        err(1, "cannot run on CPU %s", cpu);
}

/* `file` is -1 for memory that a fork passes on. */
static inline void map_boards(int file)
{
    int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
    boards = mmap(NULL, 2 * sizeof *boards, PROT_READ | PROT_WRITE, flags, file, 0);
    if (boards == MAP_FAILED)
        err(1, "mmap");
}

static inline void fail_with_child(int signal)
{
    int status;
    (void)signal;
    if (waitpid(-1, &status, WNOHANG) > 0 && status != 0)
        _exit(1);
}

/* Becomes two ranks, neither of which is left spinning if the other fails. */
static inline void fork_pair(void)
{
    map_boards(-1);
    signal(SIGCHLD, fail_with_child);
    pid_t child = fork();
    if (child < 0)
        err(1, "fork");
    rank = child == 0;
    if (rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* `meanwhile` may be NULL. */
static inline void barrier(void (*meanwhile)(void))
{
    long reached = ++boards[rank].barriers;
    while (boards[!rank].barriers < reached)
        if (meanwhile)
            meanwhile();
}

static inline int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Half a round trip in nanoseconds, which both ranks call for together. It is the median of short
 * batches, so that one preemption does not look like a moved floor. */
static inline double measure_floor(void)
{
    enum { BATCHES = 101, BOUNCES = 200 };
    atomic_long *mine = &boards[rank].ball, *theirs = &boards[!rank].ball;
    long value = *mine;
    double batches[BATCHES];

    for (int batch = 0; batch < BATCHES; batch++) {
        double start = now();
        for (int bounce = 0; bounce < BOUNCES; bounce++) {
            value++;
            if (rank == 0)
                atomic_store_explicit(mine, value, memory_order_release);
            while (atomic_load_explicit(theirs, memory_order_acquire) < value)
                ;
            if (rank == 1)
                atomic_store_explicit(mine, value, memory_order_release);
        }
        batches[batch] = (now() - start) / BOUNCES / 2 * 1e9;
    }
    qsort(batches, BATCHES, sizeof *batches, ascending);
    return batches[BATCHES / 2];
}
