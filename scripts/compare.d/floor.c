/* What the machine can do with no library at all.
 *
 *   floor latency CPU CPU    half the round trip of one cache line each way, in nanoseconds
 *   floor bandwidth CPU SIZE one memcpy of SIZE bytes after another, in bytes a second
 */
#include "pair.h"

static double bandwidth(size_t size)
{
    /* A call through this pointer cannot be optimised away. */
    void *(*volatile copy)(void *, const void *, size_t) = memcpy;
    char *from = malloc(size + 1), *to = malloc(size + 1);
    long copies = 0;

    if (!from || !to)
        errx(1, "out of memory");
    memset(from, 1, size);
    copy(to, from, size);
    double start = now();
    do {
        for (int i = 0; i < 16; i++, copies++)
            copy(to, from, size);
    } while (now() - start < 0.02);
    return copies * (double)size / (now() - start);
}

int main(int argc, char **argv)
{
    if (argc == 4 && !strcmp(argv[1], "latency")) {
        fork_pair();
        pin(argv[2 + rank]);
        double floor = measure_floor();
        if (rank == 0)
            printf("%f\n", floor);
    } else if (argc == 4 && !strcmp(argv[1], "bandwidth")) {
        pin(argv[2]);
        printf("%f\n", bandwidth(strtoul(argv[3], NULL, 10)));
    } else {
        errx(2, "usage: floor latency CPU CPU | floor bandwidth CPU SIZE");
    }
    return 0;
}
