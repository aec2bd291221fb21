/* What the machine can do with no library at all.
 *
 *   floor latency CPU CPU    half the round trip of one cache line each way, in nanoseconds
 *   floor bandwidth CPU SIZE one memcpy of SIZE bytes after another, in bytes a second
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SECONDS 0.02
#define BATCH 200
#define MAX_BATCHES 4096
#define STOP (-1L)

static _Alignas(128) atomic_long ping;
static _Alignas(128) atomic_long pong;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void pin(const char *cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(cpu), &set);
    if (sched_setaffinity(0, sizeof set, &set)) {
        fprintf(stderr, "floor: cannot run on CPU %s\n", cpu);
        exit(1);
    }
}

static void *echo(void *cpu)
{
    pin(cpu);
    for (long last = 0; last != STOP;) {
        long seen = atomic_load_explicit(&ping, memory_order_acquire);
        if (seen != last)
            atomic_store_explicit(&pong, last = seen, memory_order_release);
    }
    return NULL;
}

static void bounce(long value)
{
    atomic_store_explicit(&ping, value, memory_order_release);
    while (atomic_load_explicit(&pong, memory_order_acquire) != value)
        ;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The median of short batches, so that one preemption does not look like a moved floor. */
static double latency(char *first_cpu, char *second_cpu)
{
    static double batches[MAX_BATCHES];
    pthread_t thread;
    long value = 1;
    int count = 0;

    if (pthread_create(&thread, NULL, echo, second_cpu)) {
        fprintf(stderr, "floor: cannot start a thread\n");
        exit(1);
    }
    pin(first_cpu);
    bounce(value);
    for (double end = now() + SECONDS; count == 0 || (count < MAX_BATCHES && now() < end);) {
        double start = now();
        for (int i = 0; i < BATCH; i++)
            bounce(++value);
        batches[count++] = (now() - start) / BATCH / 2 * 1e9;
    }
    bounce(STOP);
    pthread_join(thread, NULL);
    qsort(batches, count, sizeof *batches, ascending);
    return batches[count / 2];
}

static double bandwidth(char *cpu, size_t size)
{
    /* A call through this pointer cannot be optimised away. */
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    char *from = malloc(size + 1), *to = malloc(size + 1);
    long copies = 0;

    if (!from || !to) {
        fprintf(stderr, "floor: out of memory\n");
        exit(1);
    }
    pin(cpu);
    memset(from, 1, size);
    copy(to, from, size);
    double start = now();
    do {
        for (int i = 0; i < 16; i++, copies++)
            copy(to, from, size);
    } while (now() - start < SECONDS);
    return copies * (double)size / (now() - start);
}

int main(int argc, char **argv)
{
    if (argc == 4 && !strcmp(argv[1], "latency"))
        printf("%f\n", latency(argv[2], argv[3]));
    else if (argc == 4 && !strcmp(argv[1], "bandwidth"))
        printf("%f\n", bandwidth(argv[2], strtoul(argv[3], NULL, 10)));
    else {
        fprintf(stderr, "usage: floor latency CPU CPU | floor bandwidth CPU SIZE\n");
        return 2;
    }
    return 0;
}
