/* Checks the corners of MPI's point-to-point, on any even number of ranks: those that semantics.c
 * leaves out because Open MPI's libfabric route fails some of them above the provider.
 *
 * It is plain MPI. With the argument "threads" it asks for MPI_THREAD_MULTIPLE, and also checks that. */
#include "check.h"

#include <limits.h>

#define EACH_COUNT(count) for (int size = 0, count; size < COUNT_OF(counts) && (count = counts[size], 1); size++)

static int class_of(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static int was_cancelled(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

/* Every second int. */
static MPI_Datatype strided(int count)
{
    MPI_Datatype type;
    MPI_Type_vector(count, 1, 2, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

static void attach(int ints, int messages)
{
    int len = messages * (ints * sizeof(int) + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(malloc(len), len);
}

static void detach(void)
{
    void *buffer;
    int len;
    MPI_Buffer_detach(&buffer, &len);
    free(memset(buffer, 0, len));
}

/* Each ends before its receive is posted, and leaves its buffer free. */
static void buffered_sends(void)
{
    EACH_COUNT(count) {
        MPI_Request sends[2];
        MPI_Datatype gaps = strided(count / 2);
        attach(count, 4);
        MPI_Bsend_init(out, count, MPI_INT, partner, 1, WORLD, &sends[1]);
        for (int way = 0; way < 3; way++) {
            fill(out, count, rank + way);
            if (way == 0)
                MPI_Bsend(out, count, MPI_INT, partner, 1, WORLD);
            else if (way == 1)
                MPI_Ibsend(out, count, MPI_INT, partner, 1, WORLD, &sends[0]), MPI_Wait(&sends[0], IGNORE);
            else
                MPI_Start(&sends[1]), MPI_Wait(&sends[1], IGNORE);
        }
        MPI_Bsend(out, 1, gaps, partner, 1, WORLD);
        MPI_Type_free(&gaps);
        MPI_Request_free(&sends[1]);
        memset(out, 0, sizeof out);
        MPI_Barrier(WORLD);
        for (int way = 0; way < 3; way++) {
            MPI_Recv(in, count, MPI_INT, partner, 1, WORLD, IGNORE);
            CHECK(holds(in, count, partner + way));
        }
        MPI_Recv(in, count / 2, MPI_INT, partner, 1, WORLD, IGNORE);
        for (int at = 0; at < count / 2; at++)
            CHECK(in[at] == (partner + 2) * 1000003 + 2 * at);
        detach();
    }
}

static void attached_buffer_is_reused_and_has_an_end(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Bsend(out, LONG, MPI_INT, partner, 1, WORLD)) == MPI_ERR_BUFFER);
    attach(LONG / 2, 1);
    CHECK(class_of(MPI_Bsend(out, LONG, MPI_INT, partner, 1, WORLD)) == MPI_ERR_BUFFER);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    for (int round = 0; round < 10; round++) {
        MPI_Bsend(out, LONG / 2, MPI_INT, partner, 1, WORLD);
        MPI_Recv(in, LONG, MPI_INT, partner, 1, WORLD, IGNORE);
        MPI_Barrier(WORLD);
    }
    detach();
}

static void persistent_requests_in_every_mode(void)
{
    __typeof__(MPI_Send_init) *inits[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init};
    EACH_COUNT(count) {
        for (int mode = 0; mode < COUNT_OF(inits); mode++) {
            MPI_Request both[2];
            MPI_Status statuses[2];
            MPI_Recv_init(in, LONG, MPI_INT, mode ? partner : MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &both[0]);
            inits[mode](out, count, MPI_INT, partner, mode, WORLD, &both[1]);
            MPI_Waitall(2, both, statuses);
            CHECK(statuses[0].MPI_TAG == MPI_ANY_TAG && count_in(&statuses[0]) == 0);
            for (int round = 0; round < 3; round++) {
                fill(out, count, rank + round);
                MPI_Start(&both[0]);
                MPI_Barrier(WORLD);
                MPI_Startall(1, &both[1]);
                MPI_Waitall(2, both, statuses);
                CHECK(statuses[0].MPI_SOURCE == partner && statuses[0].MPI_TAG == mode);
                CHECK(count_in(&statuses[0]) == count && holds(in, count, partner + round));
            }
            MPI_Request_free(&both[0]);
            MPI_Request_free(&both[1]);
        }
    }
}

/* The program frees a datatype and a communicator as soon as it has named them. */
static void requests_outlive_their_arguments(void)
{
    MPI_Request both[2];
    MPI_Datatype gaps = strided(LONG / 2);
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Recv_init(in, 1, gaps, partner, 1, copy, &both[0]);
    MPI_Send_init(out, 1, gaps, partner, 1, copy, &both[1]);
    MPI_Type_free(&gaps);
    MPI_Comm_free(&copy);
    gaps = strided(1);
    for (int round = 0; round < 2; round++) {
        fill(out, LONG, rank + round);
        memset(in, 0, sizeof in);
        MPI_Startall(2, both);
        MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
        for (int at = 0; at < LONG; at++)
            CHECK(in[at] == (at % 2 ? 0 : (partner + round) * 1000003 + at));
    }
    MPI_Type_free(&gaps);
    MPI_Request_free(&both[0]);
    MPI_Request_free(&both[1]);
}

static void matched_probes_of_synchronous_sends(void)
{
    EACH_COUNT(count) {
        MPI_Request both[2];
        MPI_Message message;
        MPI_Status status;
        int found = 0;
        fill(out, count, rank);
        MPI_Issend(out, count, MPI_INT, partner, size, WORLD, &both[0]);
        while (!found)
            MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &message, &status);
        CHECK(status.MPI_SOURCE == partner && status.MPI_TAG == size && count_in(&status) == count);
        MPI_Imrecv(in, LONG, MPI_INT, &message, &both[1]);
        CHECK(message == MPI_MESSAGE_NULL);
        MPI_Wait(&both[1], &status);
        CHECK(status.MPI_SOURCE == partner && count_in(&status) == count && holds(in, count, partner));
        MPI_Wait(&both[0], IGNORE);
    }
}

/* A cancelled send is never received, and any other is. */
static void cancelled_sends(void)
{
    enum { SENDS = 2000 };
    static MPI_Request sends[SENDS];
    static int is_sent[SENDS], was_sent[SENDS];
    int found;
    for (int at = 0; at < SENDS; at++)
        MPI_Isend(out, 1000, MPI_INT, partner, at, WORLD, &sends[at]);
    for (int at = SENDS - 1; at >= 0; at--)
        MPI_Cancel(&sends[at]);
    for (int at = 0; at < SENDS; at++)
        is_sent[at] = !was_cancelled(&sends[at]);
    MPI_Sendrecv(is_sent, SENDS, MPI_INT, partner, SENDS, was_sent, SENDS, MPI_INT, partner, SENDS, WORLD, IGNORE);
    for (int at = 0; at < SENDS; at++) {
        MPI_Status status;
        if (was_sent[at]) {
            MPI_Recv(in, 1000, MPI_INT, partner, MPI_ANY_TAG, WORLD, &status);
            CHECK(status.MPI_TAG == at);
        }
    }
    MPI_Iprobe(partner, MPI_ANY_TAG, WORLD, &found, IGNORE);
    CHECK(!found);
}

/* Cancelling ends the wait for a receive that never comes, but not once a probe has claimed the message. */
static void cancelled_synchronous_sends(void)
{
    EACH_COUNT(count) {
        MPI_Request send;
        MPI_Message message;
        fill(out, count, rank);
        MPI_Issend(out, count, MPI_INT, partner, 1, WORLD, &send);
        MPI_Probe(partner, 1, WORLD, IGNORE);
        MPI_Barrier(WORLD);
        MPI_Cancel(&send);
        CHECK(was_cancelled(&send));
        MPI_Barrier(WORLD);

        MPI_Issend(out, count, MPI_INT, partner, 2, WORLD, &send);
        MPI_Mprobe(partner, MPI_ANY_TAG, WORLD, &message, IGNORE);
        MPI_Barrier(WORLD);
        MPI_Cancel(&send);
        MPI_Barrier(WORLD);
        MPI_Mrecv(in, count, MPI_INT, &message, IGNORE);
        CHECK(!was_cancelled(&send) && holds(in, count, partner));
    }
}

static void one_test_tells_of_a_cancelled_send_to_oneself(void)
{
    EACH_COUNT(count) {
        MPI_Request send;
        int done, found;
        MPI_Issend(out, count, MPI_INT, rank, 1, WORLD, &send);
        if (size % 2)
            MPI_Probe(rank, 1, WORLD, IGNORE);
        MPI_Cancel(&send);
        MPI_Request_get_status(send, &done, IGNORE);
        MPI_Iprobe(rank, 1, WORLD, &found, IGNORE);
        CHECK(done && !found && was_cancelled(&send));
    }
}

/* A library that bounds its unexpected messages holds the last one back at its sender. */
static void probes_look_past_a_flood(void)
{
    enum { MANY = 5000 };
    static MPI_Request sends[MANY + 1];
    MPI_Status status;
    for (int at = 0; at <= MANY; at++)
        MPI_Isend(out, at == MANY ? SHORT : 100, MPI_INT, partner, at == MANY, WORLD, &sends[at]);
    MPI_Probe(partner, 1, WORLD, &status);
    CHECK(count_in(&status) == SHORT);
    for (int at = MANY; at >= 0; at--)
        MPI_Recv(in, 100, MPI_INT, partner, at == MANY, WORLD, IGNORE);
    MPI_Waitall(MANY + 1, sends, MPI_STATUSES_IGNORE);
}

static void a_cancelled_persistent_receive_starts_again(void)
{
    MPI_Request recv;
    MPI_Datatype gaps = strided(2);
    in[0] = in[2] = -1;
    MPI_Recv_init(in, 1, gaps, partner, 1, WORLD, &recv);
    MPI_Cancel(&recv);
    MPI_Start(&recv);
    MPI_Cancel(&recv);
    CHECK(was_cancelled(&recv) && in[0] == -1);
    MPI_Barrier(WORLD);
    MPI_Start(&recv);
    MPI_Send((int[]){5, 6}, 2, MPI_INT, partner, 1, WORLD);
    CHECK(!was_cancelled(&recv) && in[0] == 5 && in[2] == 6);
    MPI_Request_free(&recv);
    MPI_Type_free(&gaps);
}

static void truncation_leaves_a_status(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH_COUNT(count) {
        for (int way = 0; count != 0 && way < 4; way++) {
            int room = count / 3, stride = way == 3 ? 2 : 1, code;
            MPI_Datatype gaps = strided(room);
            MPI_Request send, recv;
            MPI_Message message;
            MPI_Status status;
            fill(out, count, rank);
            memset(in, 0, sizeof in);
            MPI_Isend(out, count, MPI_INT, partner, 7, WORLD, &send);
            if (way == 0) {
                code = MPI_Recv(in, room, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
            } else if (way == 1) {
                MPI_Mprobe(partner, 7, WORLD, &message, IGNORE);
                code = MPI_Mrecv(in, room, MPI_INT, &message, &status);
            } else {
                MPI_Irecv(in, way == 3 ? 1 : room, way == 3 ? gaps : MPI_INT, partner, 7, WORLD, &recv);
                code = MPI_Wait(&recv, &status);
            }
            CHECK(class_of(code) == MPI_ERR_TRUNCATE && status.MPI_SOURCE == partner && status.MPI_TAG == 7);
            CHECK(count_in(&status) == room && in[room * stride] == 0);
            for (int at = 0; at < room; at++)
                CHECK(in[at * stride] == partner * 1000003 + at);
            CHECK(MPI_Wait(&send, IGNORE) == MPI_SUCCESS);
            MPI_Type_free(&gaps);
        }
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void swap(const void *from, int count, MPI_Datatype type, void *to, int room, MPI_Datatype room_type, int ints)
{
    MPI_Status status;
    int elements;
    memset(in, 0, sizeof in);
    MPI_Sendrecv(from, count, type, partner, 1, to, room, room_type, partner, 1, WORLD, &status);
    MPI_Get_elements(&status, MPI_INT, &elements);
    CHECK(elements == ints);
}

static void odd_datatypes(void)
{
    MPI_Datatype types[6];
    MPI_Aint places[2];
    MPI_Get_address(out + 3, &places[0]);
    MPI_Get_address(in + 5, &places[1]);
    MPI_Type_create_hindexed_block(1, 4, &places[0], MPI_INT, &types[0]);
    MPI_Type_create_hindexed_block(1, 4, &places[1], MPI_INT, &types[1]);
    MPI_Type_create_resized(MPI_INT, 0, 3 * sizeof(int), &types[2]);
    MPI_Type_create_resized(MPI_INT, 0, -(MPI_Aint)sizeof(int), &types[3]);
    MPI_Type_contiguous(0, MPI_INT, &types[4]);
    MPI_Type_vector(10, 2, 3, MPI_INT, &types[5]);
    for (int at = 0; at < COUNT_OF(types); at++)
        MPI_Type_commit(&types[at]);
    fill(out, LONG, 0);

    swap(MPI_BOTTOM, 1, types[0], MPI_BOTTOM, 1, types[1], 4);
    CHECK(in[4] == 0 && in[5] == 3 && in[8] == 6 && in[9] == 0);
    swap(MPI_BOTTOM, 2, types[0], in, 8, MPI_INT, 8);
    CHECK(in[0] == 3 && in[7] == 10);
    /* One element has no gap, and several have. */
    swap(out + 1, 1, types[2], in, 3, types[2], 1);
    CHECK(in[0] == 1 && in[3] == 0);
    swap(out + 1, 3, types[2], in, 3, MPI_INT, 3);
    CHECK(in[0] == 1 && in[1] == 4 && in[2] == 7);
    swap(out + 9, 3, types[3], in, 3, MPI_INT, 3);
    CHECK(in[0] == 9 && in[1] == 8 && in[2] == 7);
    swap(NULL, 5, types[4], NULL, 0, types[5], 0);
    /* The message ends within a block. */
    swap(out + 1, 3, MPI_INT, in, 2, types[5], 3);
    CHECK(in[0] == 1 && in[1] == 2 && in[2] == 0 && in[3] == 3 && in[4] == 0);
    for (int at = 0; at < COUNT_OF(types); at++)
        MPI_Type_free(&types[at]);
}

/* Many at once and of many lengths, so that no two may share a packed copy. */
static void long_messages_with_gaps(void)
{
    enum { MANY = 20 };
    int *all = malloc(MANY * sizeof in);
    for (int round = 0; round < 3; round++) {
        MPI_Request requests[2 * MANY];
        fill(out, LONG, rank + round);
        for (int at = 0; at < MANY; at++) {
            MPI_Datatype gaps = strided(LONG / 2 - 800 * at);
            MPI_Irecv(all + at * LONG, 1, gaps, partner, at, WORLD, &requests[at]);
            MPI_Isend(out + at, 1, gaps, partner, at, WORLD, &requests[MANY + at]);
            MPI_Type_free(&gaps);
        }
        MPI_Waitall(2 * MANY, requests, MPI_STATUSES_IGNORE);
        for (int at = 0; at < MANY; at++)
            for (int word = 0; word < LONG - 1600 * at; word += 2)
                CHECK(all[at * LONG + word] == (partner + round) * 1000003 + at + word);
    }
    free(all);
}

static void nobody_and_oneself(void)
{
    MPI_Request both[2];
    MPI_Message message;
    MPI_Status status;
    MPI_Sendrecv(out, 1, MPI_INT, MPI_PROC_NULL, 1, in, 1, MPI_INT, MPI_PROC_NULL, 1, WORLD, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL && count_in(&status) == 0);
    MPI_Mprobe(MPI_PROC_NULL, 1, WORLD, &message, IGNORE);
    MPI_Mrecv(in, 1, MPI_INT, &message, &status);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL);
    MPI_Send_init(out, 1, MPI_INT, MPI_PROC_NULL, 1, WORLD, &both[0]);
    MPI_Recv_init(in, 1, MPI_INT, 0, 1, MPI_COMM_SELF, &both[1]);
    MPI_Startall(2, both);
    MPI_Ssend(&rank, 1, MPI_INT, 0, 1, MPI_COMM_SELF);
    MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
    CHECK(in[0] == rank);
    MPI_Request_free(&both[0]);
    MPI_Request_free(&both[1]);

    EACH_COUNT(count) {
        fill(out, count, size);
        if (count == LONG)
            MPI_Isend(out, count, MPI_INT, rank, 1, WORLD, &both[0]);
        else
            MPI_Send(out, count, MPI_INT, rank, 1, WORLD);
        MPI_Recv(in, LONG, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &status);
        CHECK(status.MPI_SOURCE == rank && count_in(&status) == count && holds(in, count, size));
        MPI_Wait(&both[0], IGNORE);
    }
}

static void the_whole_range_of_tags(void)
{
    MPI_Request recv;
    MPI_Status status;
    int *largest, known;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest, &known);
    CHECK(*largest == INT_MAX);
    for (int bit = 0; bit < 31; bit++)
        MPI_Send(&bit, 1, MPI_INT, partner, 1 << bit, WORLD);
    for (int bit = 30; bit >= 0; bit--) {
        MPI_Recv(in, 1, MPI_INT, partner, 1 << bit, WORLD, &status);
        CHECK(in[0] == bit && status.MPI_TAG == 1 << bit);
    }
    /* The messages of collectives pass a wildcard by. */
    MPI_Irecv(in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &recv);
    MPI_Allreduce(MPI_IN_PLACE, &known, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Send(&rank, 1, MPI_INT, partner, INT_MAX, WORLD);
    MPI_Wait(&recv, &status);
    CHECK(status.MPI_TAG == INT_MAX && in[0] == partner);
}

static void inter_communicators(void)
{
    MPI_Comm half, between, merged;
    MPI_Status status;
    int mine, sum;
    MPI_Comm_split(WORLD, leads, -rank, &half);
    MPI_Comm_rank(half, &mine);
    MPI_Intercomm_create(half, 0, WORLD, leads ? ranks - 1 : ranks - 2, 9, &between);
    EACH_COUNT(count) {
        fill(out, count, rank);
        MPI_Sendrecv(out, count, MPI_INT, mine, 1, in, LONG, MPI_INT, size % 2 ? mine : MPI_ANY_SOURCE, 1, between, &status);
        CHECK(status.MPI_SOURCE == mine && holds(in, count, partner));
    }
    MPI_Allreduce(&leads, &sum, 1, MPI_INT, MPI_SUM, between);
    CHECK(sum == (leads ? 0 : ranks / 2));
    MPI_Intercomm_merge(between, leads, &merged);
    MPI_Allreduce(&leads, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == ranks / 2);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&between);
    MPI_Comm_free(&half);
}

static void many_communicators(void)
{
    enum { MANY = 5000 };
    static MPI_Comm comms[MANY];
    static MPI_Request sends[MANY];
    fill(out, MANY, 0);
    for (int at = 0; at < MANY; at++) {
        MPI_Comm_dup(MPI_COMM_SELF, &comms[at]);
        MPI_Isend(out + at, 1, MPI_INT, 0, 0, comms[at], &sends[at]);
    }
    for (int at = MANY - 1; at >= 0; at--) {
        MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[at], IGNORE);
        CHECK(in[0] == at);
        MPI_Wait(&sends[at], IGNORE);
        MPI_Comm_free(&comms[at]);
    }
}

/* Open MPI gives a new communicator the context of one that was freed. */
static void a_new_communicator_starts_empty(void)
{
    for (int round = 0; round < 3; round++) {
        MPI_Comm copy;
        int found;
        MPI_Comm_dup(WORLD, &copy);
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, copy, &found, IGNORE);
        CHECK(!found);
        MPI_Barrier(copy);
        MPI_Send(out, SHORT, MPI_INT, partner, 1, copy);
        MPI_Probe(partner, 1, copy, IGNORE);
        MPI_Comm_free(&copy);
    }
}

static void freed_requests_go_on(void)
{
    EACH_COUNT(count) {
        MPI_Request request;
        MPI_Datatype gaps = strided(count / 2);
        memset(in, 0, sizeof in);
        fill(out, LONG, rank);
        MPI_Irecv(in, 1, gaps, partner, 1, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Issend(out, 1, gaps, partner, 1, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Type_free(&gaps);
        /* Nothing tells that a freed receive has ended, but its bytes. */
        for (int last = count / 2 * 2 - 2, found; last > 0 && ((volatile int *)in)[last] == 0;)
            MPI_Iprobe(partner, 2, WORLD, &found, IGNORE);
        for (int at = 2; at < count - 1; at += 2)
            CHECK(in[at] == partner * 1000003 + at);
        MPI_Barrier(WORLD);
    }
}

/* One test sees every message that has arrived. */
static void many_requests(void)
{
    enum { MANY = 20000 };
    static MPI_Request recvs[MANY], sends[MANY];
    int done;
    fill(out, MANY, rank);
    for (int at = MANY - 1; at >= 0; at--)
        MPI_Irecv(in + at, 1, MPI_INT, partner, at, WORLD, &recvs[at]);
    for (int at = 0; at < MANY; at++)
        MPI_Isend(out + at, 1, MPI_INT, partner, at, WORLD, &sends[at]);
    MPI_Sendrecv(NULL, 0, MPI_INT, partner, MANY, NULL, 0, MPI_INT, partner, MANY, WORLD, IGNORE);
    MPI_Test(&recvs[MANY - 1], &done, IGNORE);
    CHECK(done);
    MPI_Testall(MANY, recvs, &done, MPI_STATUSES_IGNORE);
    CHECK(done && holds(in, MANY, partner));
    MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE);
}

/* The follower waits in one call or another, and the leader needs it to advance a collective. */
static void every_wait_makes_progress(void)
{
    for (int way = 0; way < 4; way++) {
        MPI_Request sum, recv;
        int found = 0;
        MPI_Iallreduce(out, in, LONG, MPI_INT, MPI_MAX, WORLD, &sum);
        if (leads) {
            MPI_Wait(&sum, IGNORE);
            if (way == 3)
                MPI_Recv(NULL, 0, MPI_INT, partner, 1, WORLD, IGNORE);
            else
                MPI_Send(NULL, 0, MPI_INT, partner, 1, WORLD);
        } else if (way == 3) {
            MPI_Ssend(NULL, 0, MPI_INT, partner, 1, WORLD);
        } else if (way == 2) {
            MPI_Irecv(NULL, 0, MPI_INT, partner, 1, WORLD, &recv);
            MPI_Wait(&recv, IGNORE);
        } else {
            while (way == 1 && !found)
                MPI_Iprobe(partner, 1, WORLD, &found, IGNORE);
            MPI_Recv(NULL, 0, MPI_INT, partner, 1, WORLD, IGNORE);
        }
        MPI_Wait(&sum, IGNORE);
    }
}

enum { THREADS = 4, ROUNDS = 100, MOST = 5000 };

/* All threads take from one stream, and each message says which it is. */
static void *compete(void *argument)
{
    int *seen = argument, mine[MOST], theirs[MOST];
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 10 ? SHORT : MOST;
        MPI_Request send, dropped;
        MPI_Message message;
        MPI_Status status;
        fill(mine, count, round);
        (round % 3 ? MPI_Isend : MPI_Issend)(mine, count, MPI_INT, partner, round, WORLD, &send);
        MPI_Irecv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &dropped);
        MPI_Cancel(&dropped);
        MPI_Request_free(&dropped);
        if (round % 2) {
            MPI_Mprobe(partner, MPI_ANY_TAG, WORLD, &message, IGNORE);
            MPI_Mrecv(theirs, MOST, MPI_INT, &message, &status);
        } else {
            MPI_Recv(theirs, MOST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        }
        CHECK(holds(theirs, count_in(&status), status.MPI_TAG));
        __atomic_fetch_add(&seen[status.MPI_TAG], 1, __ATOMIC_RELAXED);
        MPI_Wait(&send, IGNORE);
    }
    return NULL;
}

static void threads_share_one_stream(void)
{
    pthread_t running[THREADS];
    int seen[ROUNDS] = {0};
    for (int at = 0; at < THREADS; at++)
        CHECK(pthread_create(&running[at], NULL, compete, seen) == 0);
    for (int at = 0; at < THREADS; at++)
        pthread_join(running[at], NULL);
    for (int round = 0; round < ROUNDS; round++)
        CHECK(seen[round] == THREADS);
}

int main(int argc, char **argv)
{
    int threaded = argc > 1 && !strcmp(argv[1], "threads");
    join_world(threaded);
    RUN(buffered_sends);
    RUN(attached_buffer_is_reused_and_has_an_end);
    RUN(persistent_requests_in_every_mode);
    RUN(requests_outlive_their_arguments);
    RUN(matched_probes_of_synchronous_sends);
    RUN(cancelled_sends);
    RUN(cancelled_synchronous_sends);
    RUN(one_test_tells_of_a_cancelled_send_to_oneself);
    RUN(probes_look_past_a_flood);
    RUN(a_cancelled_persistent_receive_starts_again);
    RUN(truncation_leaves_a_status);
    RUN(odd_datatypes);
    RUN(long_messages_with_gaps);
    RUN(nobody_and_oneself);
    RUN(the_whole_range_of_tags);
    RUN(inter_communicators);
    RUN(many_communicators);
    RUN(a_new_communicator_starts_empty);
    RUN(freed_requests_go_on);
    RUN(many_requests);
    RUN(every_wait_makes_progress);
    if (threaded)
        RUN(threads_share_one_stream);
    MPI_Finalize();
    if (rank == 0)
        puts("all passed");
    return 0;
}
