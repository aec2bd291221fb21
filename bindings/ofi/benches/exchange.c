/* Two domains on one thread pass 8 bytes back and forth, by the calls that an MPI library makes.
 *
 *   exchange inject|send ROUNDS
 *
 * Open MPI 5 injects, and reads once. Open MPI 4's MPI_Isend is a send with a completion of its own,
 * and it reads until there is nothing. */
#include <unistd.h>
#include <valgrind/callgrind.h>

#include "../tests/ofi/ends.h"

/* What callgrind counts, by the start of each name. Each is one jump into the provider. */
#define COUNTED __attribute__((noipa)) static ssize_t

COUNTED counted_recv(struct fid_ep *ep, void *buffer, size_t len, void *desc, fi_addr_t from,
                     uint64_t tag, uint64_t ignore, void *context)
{
    return fi_trecv(ep, buffer, len, desc, from, tag, ignore, context);
}

COUNTED counted_inject(struct fid_ep *ep, const void *buffer, size_t len, uint64_t data,
                       fi_addr_t to, uint64_t tag)
{
    return fi_tinjectdata(ep, buffer, len, data, to, tag);
}

COUNTED counted_send(struct fid_ep *ep, const void *buffer, size_t len, void *desc, uint64_t data,
                     fi_addr_t to, uint64_t tag, void *context)
{
    return fi_tsenddata(ep, buffer, len, desc, data, to, tag, context);
}

COUNTED counted_read(struct fid_cq *cq, void *entries, size_t count)
{
    return fi_cq_read(cq, entries, count);
}

static struct end open_rank(void)
{
    open_domain();
    return open_end(FI_MSG | FI_TAGGED | FI_DIRECTED_RECV, 0);
}

static void introduce(struct end *end, struct fid_av *to)
{
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    CHECK(fi_getname(&end->ep->fid, name, &len) == 0);
    CHECK(fi_av_insert(to, name, 1, &end->address, 0, NULL) == 1);
}

static int injects;

static void await(struct end end)
{
    struct fi_cq_tagged_entry entries[16];
    ssize_t read;
    while ((read = counted_read(end.cq, entries, COUNT_OF(entries))) == -FI_EAGAIN)
        ;
    CHECK(read == 1 && (injects || counted_read(end.cq, entries, 1) == -FI_EAGAIN));
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    injects = !strcmp(argv[1], "inject");
    int rounds = atoi(argv[2]);
    a = open_rank();
    struct fid_av *first_av = av;
    b = open_rank();
    introduce(&a, av), introduce(&b, first_av);

    /* The first rounds connect, and leave the control threads time to map the rings. */
    for (long round = -rounds, got; round < rounds; round++) {
        if (round < 0)
            usleep(500);
        if (round == 0)
            CALLGRIND_ZERO_STATS;
        CHECK(counted_recv(b.ep, &got, sizeof got, NULL, a.address, 7, 0, &first) == 0);
        if (injects) {
            RETRY(counted_inject(a.ep, &round, sizeof round, 1, b.address, 7));
        } else {
            CHECK(counted_send(a.ep, &round, sizeof round, NULL, 1, b.address, 7, &second) == 0);
            await(a);
        }
        await(b);
        CHECK(got == round);
        struct end sender = a;
        a = b, b = sender;
    }
    return 0;
}
