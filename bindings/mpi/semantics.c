/* Checks MPI's point-to-point rules, and what is built on them, on any even number of ranks.
 *
 * It is plain MPI. With the argument "threads" it asks for MPI_THREAD_MULTIPLE, and also checks that. */
#include "check.h"

/* Every rank sends every size to rank 0, which must see each sender's in order. */
static void wildcards(void)
{
    MPI_Request sends[COUNT_OF(counts)];
    int *next = calloc(ranks, sizeof *next);
    fill(out, LONG, rank);
    for (int tag = 0; tag < COUNT_OF(counts); tag++)
        MPI_Isend(out, counts[tag], MPI_INT, 0, tag, WORLD, &sends[tag]);
    for (int left = rank == 0 ? ranks * COUNT_OF(counts) : 0; left > 0; left--) {
        MPI_Status status;
        MPI_Recv(in, LONG, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == next[status.MPI_SOURCE]++);
        CHECK(count_in(&status) == counts[status.MPI_TAG]);
        CHECK(holds(in, counts[status.MPI_TAG], status.MPI_SOURCE));
    }
    MPI_Waitall(COUNT_OF(sends), sends, MPI_STATUSES_IGNORE);
    free(next);
}

/* A receive that names its source passes over the others' messages. */
static void directed_receives(void)
{
    MPI_Request send;
    MPI_Isend(&rank, 1, MPI_INT, 0, 0, WORLD, &send);
    MPI_Barrier(WORLD);
    for (int source = ranks - 1; rank == 0 && source >= 0; source--) {
        MPI_Recv(in, 1, MPI_INT, source, 0, WORLD, IGNORE);
        CHECK(in[0] == source);
    }
    MPI_Wait(&send, IGNORE);
}

static void probes(void)
{
    for (int size = 0; size < COUNT_OF(counts); size++) {
        int count = counts[size], found;
        MPI_Request sends[2];
        MPI_Message message;
        MPI_Status status;
        fill(out, count, rank);
        MPI_Isend(out, count, MPI_INT, partner, 1, WORLD, &sends[0]);
        MPI_Isend(&size, 1, MPI_INT, partner, 1, WORLD, &sends[1]);

        MPI_Iprobe(partner, 2, WORLD, &found, &status);
        CHECK(!found);
        MPI_Probe(MPI_ANY_SOURCE, 1, WORLD, &status);
        CHECK(status.MPI_SOURCE == partner && count_in(&status) == count);
        MPI_Mprobe(partner, 1, WORLD, &message, &status);
        CHECK(status.MPI_TAG == 1 && count_in(&status) == count);
        /* The claimed message is out of matching, so this takes the one behind it. */
        MPI_Recv(in, 1, MPI_INT, partner, 1, WORLD, IGNORE);
        CHECK(in[0] == size);
        MPI_Mrecv(in, LONG, MPI_INT, &message, &status);
        CHECK(count_in(&status) == count && holds(in, count, partner));
        MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    }
}

static void synchronous_sends(void)
{
    for (int size = 0; size < COUNT_OF(counts); size++) {
        int count = counts[size], done;
        MPI_Request send;
        fill(out, count, rank);
        MPI_Issend(out, count, MPI_INT, partner, 1, WORLD, &send);
        MPI_Probe(partner, 1, WORLD, IGNORE);
        MPI_Barrier(WORLD);
        MPI_Test(&send, &done, IGNORE);
        CHECK(!done);
        MPI_Barrier(WORLD);
        MPI_Recv(in, count, MPI_INT, partner, 1, WORLD, IGNORE);
        MPI_Wait(&send, IGNORE);
        CHECK(holds(in, count, partner));
        if (leads)
            MPI_Ssend(out, count, MPI_INT, partner, 2, WORLD);
        else
            MPI_Recv(in, count, MPI_INT, MPI_ANY_SOURCE, 2, WORLD, IGNORE);
    }
}

static void cancelled_receives(void)
{
    MPI_Request recv;
    MPI_Status status;
    int untouched = -1, cancelled;
    MPI_Irecv(&untouched, 1, MPI_INT, partner, 1, WORLD, &recv);
    MPI_Cancel(&recv);
    MPI_Wait(&recv, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
    MPI_Barrier(WORLD);

    /* The next message goes to the next receive, which it is then too late to cancel. */
    MPI_Irecv(in, 1, MPI_INT, partner, 1, WORLD, &recv);
    MPI_Ssend(&rank, 1, MPI_INT, partner, 1, WORLD);
    MPI_Barrier(WORLD);
    MPI_Cancel(&recv);
    MPI_Wait(&recv, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(!cancelled && in[0] == partner && untouched == -1);
}

static void truncation(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int size = 1; size < COUNT_OF(counts); size++) {
        int count = counts[size], class;
        MPI_Request send;
        fill(out, count, rank);
        in[count - 1] = -1;
        MPI_Isend(out, count, MPI_INT, partner, 1, WORLD, &send);
        MPI_Error_class(MPI_Recv(in, count - 1, MPI_INT, partner, 1, WORLD, IGNORE), &class);
        CHECK(class == MPI_ERR_TRUNCATE && holds(in, count - 1, partner) && in[count - 1] == -1);
        CHECK(MPI_Wait(&send, IGNORE) == MPI_SUCCESS);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void put_with_fence(void)
{
    MPI_Win window;
    int before = (rank + ranks - 1) % ranks;
    MPI_Win_create(in, sizeof in, sizeof *in, MPI_INFO_NULL, WORLD, &window);
    for (int size = 1; size < COUNT_OF(counts); size++) {
        fill(out, counts[size], rank + size);
        MPI_Win_fence(0, window);
        MPI_Put(out, counts[size], MPI_INT, (rank + 1) % ranks, 0, counts[size], MPI_INT, window);
        MPI_Win_fence(0, window);
        CHECK(holds(in, counts[size], before + size));
    }
    MPI_Win_free(&window);
}

static void derived_datatypes(void)
{
    for (int count = 10; count <= LONG / 3; count *= 50) {
        MPI_Datatype every_second, every_third;
        MPI_Type_vector(count, 1, 2, MPI_INT, &every_second);
        MPI_Type_vector(count, 1, 3, MPI_INT, &every_third);
        MPI_Type_commit(&every_second);
        MPI_Type_commit(&every_third);
        for (int at = 0; at < LONG; at++)
            out[at] = at + partner, in[at] = -1;
        MPI_Sendrecv(out, 1, every_second, partner, 1, in, 1, every_third, partner, 1, WORLD, IGNORE);
        for (int at = 0; at < 3 * count; at++)
            CHECK(in[at] == (at % 3 ? -1 : at / 3 * 2 + rank));
        MPI_Type_free(&every_second);
        MPI_Type_free(&every_third);
    }
}

static void collectives(void)
{
    const int shares[] = {1, LONG / ranks};
    for (int size = 0; size < COUNT_OF(shares); size++) {
        int share = shares[size];
        fill(in, share, rank);
        MPI_Bcast(in, share, MPI_INT, ranks - 1, WORLD);
        CHECK(holds(in, share, ranks - 1));

        for (int at = 0; at < share; at++)
            out[at] = at + rank;
        MPI_Request sum;
        MPI_Iallreduce(out, in, share, MPI_INT, MPI_SUM, WORLD, &sum);
        MPI_Wait(&sum, IGNORE);
        for (int at = 0; at < share; at++)
            CHECK(in[at] == at * ranks + ranks * (ranks - 1) / 2);

        fill(out, share, rank);
        MPI_Allgather(out, share, MPI_INT, in, share, MPI_INT, WORLD);
        for (int other = 0; other < ranks; other++)
            CHECK(holds(in + other * share, share, other));

        for (int other = 0; other < ranks; other++)
            fill(out + other * share, share, rank * 2 + other);
        MPI_Alltoall(out, share, MPI_INT, in, share, MPI_INT, WORLD);
        for (int other = 0; other < ranks; other++)
            CHECK(holds(in + other * share, share, other * 2 + rank));
    }
}

/* The same tag between the same processes, on communicators that number them differently. */
static void communicators(void)
{
    MPI_Comm copy, reversed;
    MPI_Request sends[2];
    MPI_Status status;
    int *largest_tag, known, words[] = {1, 2};
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest_tag, &known);
    MPI_Comm_dup(WORLD, &copy);
    MPI_Comm_split(WORLD, rank / 2, -rank, &reversed);
    MPI_Isend(&words[0], 1, MPI_INT, partner, *largest_tag, copy, &sends[0]);
    MPI_Isend(&words[1], 1, MPI_INT, !leads, *largest_tag, reversed, &sends[1]);
    MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &status);
    CHECK(in[0] == 2 && status.MPI_SOURCE == !leads && status.MPI_TAG == *largest_tag);
    MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copy, &status);
    CHECK(in[0] == 1 && status.MPI_SOURCE == partner);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&reversed);
}

/* MPI does not promise this much buffering, yet programs count on it: the receiver first wants
 * the message that was sent last. */
static void flood(void)
{
    enum { MESSAGES = 500, EACH = 1024 };
    for (int message = 0; leads && message <= MESSAGES; message++) {
        fill(out, EACH, message);
        MPI_Send(out, EACH, MPI_INT, partner, message == MESSAGES, WORLD);
    }
    if (!leads)
        MPI_Recv(in, EACH, MPI_INT, partner, 1, WORLD, IGNORE);
    for (int message = 0; !leads && message < MESSAGES; message++) {
        MPI_Recv(in, EACH, MPI_INT, partner, 0, WORLD, IGNORE);
        CHECK(holds(in, EACH, message));
    }
}

static void *converse(void *argument)
{
    enum { MOST = 3000 };
    int tag = *(int *)argument, mine[MOST], theirs[MOST];
    for (int round = 0; round < 60; round++) {
        int count = round % 10 ? SHORT : MOST;
        fill(mine, count, round * 10 + tag + leads);
        MPI_Sendrecv(mine, count, MPI_INT, partner, tag, theirs, count, MPI_INT, partner, tag, WORLD,
                     IGNORE);
        CHECK(holds(theirs, count, round * 10 + tag + !leads));
    }
    return NULL;
}

static void threads(void)
{
    int tags[] = {0, 2, 4, 6};
    pthread_t running[COUNT_OF(tags)];
    for (int at = 0; at < COUNT_OF(tags); at++)
        CHECK(pthread_create(&running[at], NULL, converse, &tags[at]) == 0);
    for (int at = 0; at < COUNT_OF(tags); at++)
        pthread_join(running[at], NULL);
}

int main(int argc, char **argv)
{
    int threaded = argc > 1 && !strcmp(argv[1], "threads");
    join_world(threaded);

    RUN(wildcards);
    RUN(directed_receives);
    RUN(probes);
    RUN(synchronous_sends);
    RUN(cancelled_receives);
    RUN(truncation);
    RUN(derived_datatypes);
    RUN(collectives);
    RUN(communicators);
    RUN(flood);
    /* Open MPI's windows over messages refuse MPI_THREAD_MULTIPLE. */
    if (threaded)
        RUN(threads);
    else
        RUN(put_with_fence);
    MPI_Finalize();
    return 0;
}
