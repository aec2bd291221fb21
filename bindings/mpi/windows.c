/* Checks every kind of MPI window under every kind of synchronisation. It is plain MPI, for any even
 * number of ranks. */
#include "check.h"

enum { ROUNDS = 10, SUMS = 3000, LONGEST = LONG - 1 };

static int left, right;

static MPI_Win win;
static int *memory;
/* What names the first int of each rank's memory. Displacements are in bytes. */
static MPI_Aint *bases;

static MPI_Aint at(int target, int index)
{
    return MPI_Aint_add(bases[target], index * (MPI_Aint)sizeof(int));
}

/* Zeroes every rank's memory, once all have finished with it. */
static void clear(void)
{
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
    memset(memory, 0, LONG * sizeof *memory);
    MPI_Win_unlock(rank, win);
    MPI_Barrier(WORLD);
}

static int own(int index)
{
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
    int value = memory[index];
    MPI_Win_unlock(rank, win);
    return value;
}

/* The counts lie on both sides of one packet, and of what is sent without a receive. */
static void fences(void)
{
    const int steps[] = {0, 1, 2040, 2041, 2048, 10000, LONGEST};
    for (int step = 0; step < COUNT_OF(steps); step++) {
        int count = steps[step];
        fill(out, count, rank + step);
        MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
        MPI_Put(out, count, MPI_INT, right, at(right, 0), count, MPI_INT, win);
        MPI_Win_fence(0, win);
        CHECK(holds(memory, count, left + step) && memory[count] == 0);
        in[count] = -1;
        MPI_Get(in, count, MPI_INT, right, at(right, 0), count, MPI_INT, win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        CHECK(holds(in, count, rank + step) && in[count] == -1);
    }
}

static void posts_and_starts_with_a_strided_type(void)
{
    MPI_Group world, origin, target;
    MPI_Datatype every_third;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &left, &origin);
    MPI_Group_incl(world, 1, &right, &target);
    MPI_Type_vector(40, 1, 3, MPI_INT, &every_third);
    MPI_Type_commit(&every_third);
    fill(out, 40, rank + 1);
    MPI_Win_post(origin, 0, win);
    MPI_Win_start(target, 0, win);
    MPI_Put(out, 40, MPI_INT, right, at(right, 0), 1, every_third, win);
    MPI_Win_complete(win);
    MPI_Win_wait(win);
    for (int index = 0; index < 120; index++)
        CHECK(memory[index] == (index % 3 ? 0 : (left + 1) * 1000003 + index / 3));
    MPI_Type_free(&every_third);
    MPI_Group_free(&origin), MPI_Group_free(&target), MPI_Group_free(&world);
}

/* A lock that excluded nobody would lose increments. */
static void exclusive_locks(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        int value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&value, 1, MPI_INT, 0, at(0, 0), 1, MPI_INT, win);
        MPI_Win_flush(0, win);
        value++;
        MPI_Put(&value, 1, MPI_INT, 0, at(0, 0), 1, MPI_INT, win);
        MPI_Win_unlock(0, win);
    }
    CHECK(own(0) == (rank == 0 ? ranks * ROUNDS : 0));
}

static void fetches_and_swaps(void)
{
    int one = 1, zero = 0, mine = rank + 1, ticket, winner, sums[2] = {0};
    MPI_Win_lock_all(0, win);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_INT, 0, at(0, 0), MPI_SUM, win);
        MPI_Win_flush(0, win);
        sums[0] += ticket;
    }
    MPI_Compare_and_swap(&mine, &zero, &winner, MPI_INT, 0, at(0, 1), win);
    MPI_Win_unlock_all(win);
    sums[1] = winner == 0;
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT, MPI_SUM, WORLD);
    int tickets = ranks * ROUNDS;
    CHECK(sums[0] == tickets * (tickets - 1) / 2 && sums[1] == 1);
}

/* All add to the last rank, and those of one origin to one place take effect in order. */
static void accumulates(void)
{
    static double terms[SUMS], totals[SUMS];
    const int last = ranks - 1;
    int values[] = {7, 5, 3}, seen;
    for (int index = 0; index < SUMS; index++)
        terms[index] = index + 0.5;
    MPI_Win_lock_all(0, win);
    MPI_Accumulate(terms, SUMS, MPI_DOUBLE, last, at(last, 2), SUMS, MPI_DOUBLE, MPI_SUM, win);
    MPI_Accumulate(&values[0], 1, MPI_INT, right, at(right, 0), 1, MPI_INT, MPI_REPLACE, win);
    MPI_Accumulate(&values[1], 1, MPI_INT, right, at(right, 0), 1, MPI_INT, MPI_MIN, win);
    MPI_Accumulate(&values[2], 1, MPI_INT, right, at(right, 0), 1, MPI_INT, MPI_PROD, win);
    MPI_Fetch_and_op(NULL, &seen, MPI_INT, right, at(right, 0), MPI_NO_OP, win);
    MPI_Win_flush_all(win);
    MPI_Barrier(WORLD);
    MPI_Get_accumulate(NULL, 0, MPI_DOUBLE, totals, SUMS, MPI_DOUBLE, last, at(last, 2), SUMS,
                       MPI_DOUBLE, MPI_NO_OP, win);
    MPI_Win_unlock_all(win);
    CHECK(seen == 15);
    for (int index = 0; index < SUMS; index++)
        CHECK(totals[index] == ranks * terms[index]);
}

static void requests(void)
{
    MPI_Request request;
    fill(out, LONGEST, rank + 20);
    MPI_Win_lock_all(0, win);
    MPI_Rput(out, LONGEST, MPI_INT, right, at(right, 0), LONGEST, MPI_INT, win, &request);
    MPI_Wait(&request, IGNORE);
    fill(out, LONGEST, -1);
    MPI_Win_flush(right, win);
    MPI_Rget(in, LONGEST, MPI_INT, right, at(right, 0), LONGEST, MPI_INT, win, &request);
    MPI_Wait(&request, IGNORE);
    CHECK(holds(in, LONGEST, rank + 20));
    MPI_Win_unlock_all(win);
}

/* Runs every check on `win`, in which `base` names this rank's memory. */
static void check_window(const char *name, MPI_Aint base)
{
    void (*const checks[])(void) = {fences,          posts_and_starts_with_a_strided_type,
                                    exclusive_locks, fetches_and_swaps,
                                    accumulates,     requests};
    MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    for (int index = 0; index < COUNT_OF(checks); index++) {
        clear();
        checks[index]();
    }
    MPI_Barrier(WORLD);
    if (rank == 0)
        printf("ok %s\n", name);
    fflush(stdout);
}

int main(void)
{
    join_world(0);
    left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    MPI_Aint size = LONG * sizeof(int), address;
    int *heap = malloc(size);
    bases = calloc(ranks, sizeof *bases);

    MPI_Win_create(memory = heap, size, 1, MPI_INFO_NULL, WORLD, &win);
    check_window("create", 0);
    MPI_Win_free(&win);

    MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &memory, &win);
    check_window("allocate", 0);
    MPI_Win_free(&win);

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_attach(win, memory = heap, size);
    MPI_Get_address(memory, &address);
    check_window("dynamic", address);
    MPI_Win_detach(win, memory);
    MPI_Win_free(&win);

    /* A library may be told to treat each rank as a host of its own. */
    MPI_Comm host;
    int here, place, unit;
    int *neighbour;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &here);
    MPI_Comm_rank(host, &place);
    MPI_Win_allocate_shared(size, 1, MPI_INFO_NULL, host, &memory, &win);
    MPI_Win_shared_query(win, (place + 1) % here, &address, &unit, &neighbour);
    MPI_Win_fence(0, win);
    fill(neighbour, LONGEST, place);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(address >= size && holds(memory, LONGEST, (place + here - 1) % here));
    if (here == ranks)
        check_window("shared", 0);
    else if (rank == 0)
        puts("ok shared");
    MPI_Win_free(&win);
    MPI_Comm_free(&host);

    free(heap), free(bases);
    MPI_Finalize();
    return 0;
}
