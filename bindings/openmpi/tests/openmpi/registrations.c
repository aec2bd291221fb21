/* Counts how often a buffer is registered, on two ranks with an adapter between them. It takes the place
 * of ioctl(), and so sees what libibverbs asks of the kernel. Each line that it prints has the count at
 * the sender and at the receiver. */
#define _GNU_SOURCE
#include "../../../mpi/check.h"

#include <dlfcn.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/mman.h>

static int *buffer;
static size_t buffer_len;
static int registrations, offset;

static const struct ib_uverbs_reg_mr *as_registration(const struct ib_uverbs_ioctl_hdr *call)
{
    const struct ib_uverbs_reg_mr *arguments = NULL;
    int registers = 0;
    if (call->object_id != UVERBS_OBJECT_DEVICE || call->method_id != UVERBS_METHOD_INVOKE_WRITE)
        return NULL;
    for (const struct ib_uverbs_attr *it = call->attrs; it < call->attrs + call->num_attrs; it++) {
        if (it->attr_id == UVERBS_ATTR_WRITE_CMD)
            registers = it->data == IB_USER_VERBS_CMD_REG_MR;
        else if (it->attr_id == UVERBS_ATTR_CORE_IN)
            arguments = (void *)(uintptr_t)it->data;
    }
    return registers ? arguments : NULL;
}

int ioctl(int file, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    const struct ib_uverbs_reg_mr *region = request == RDMA_VERBS_IOCTL ? as_registration(argument) : NULL;
    if (region && region->start - (uintptr_t)buffer < buffer_len)
        registrations++;
    return ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(file, request, argument);
}

/* New pages, at the same address each time. */
static void remap(size_t len)
{
    if (buffer)
        munmap(buffer, buffer_len);
    buffer = mmap(buffer, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (buffer ? MAP_FIXED_NOREPLACE : 0), -1, 0);
    CHECK(buffer != MAP_FAILED);
    buffer_len = len;
}

static void transfer(int count, int room)
{
    static int seed;
    MPI_Request request;
    seed++;
    if (leads) {
        fill(buffer + offset, count, seed);
        MPI_Isend(buffer + offset, count, MPI_INT, partner, 1, WORLD, &request);
    } else {
        MPI_Irecv(buffer + offset, room, MPI_INT, seed % 2 ? partner : MPI_ANY_SOURCE, 1, WORLD, &request);
    }
    CHECK(MPI_Wait(&request, IGNORE) == (leads || count <= room ? MPI_SUCCESS : MPI_ERR_TRUNCATE));
    CHECK(holds(buffer + offset, count < room ? count : room, seed));
}

static void print_count(const char *name)
{
    int both[2];
    MPI_Gather(&registrations, 1, MPI_INT, both, 1, MPI_INT, 0, WORLD);
    if (leads)
        printf("%s %d %d\n", name, both[0], both[1]);
    registrations = 0;
}

int main(void)
{
    enum { ROUNDS = 10, MEDIUM = 8000, HUGE = 5 << 20 };
    join_world(0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);

    remap(HUGE * sizeof(int));
    for (int round = 0; round < ROUNDS; round++)
        transfer(LONG, HUGE);
    print_count("roomy");

    remap(buffer_len);
    for (int round = 0; round < ROUNDS; round++)
        transfer(MEDIUM, MEDIUM);
    print_count("medium");

    remap(buffer_len);
    for (int round = 0; round < ROUNDS; round++)
        transfer(LONG, LONG);
    print_count("long");

    remap(buffer_len);
    for (int round = 0; round < ROUNDS; round++, offset = LONG - offset)
        transfer(LONG, LONG);
    print_count("alternating");

    for (int round = 0; round < ROUNDS; round++) {
        remap(buffer_len);
        transfer(LONG, LONG);
    }
    print_count("remapped");

    /* A receive that is too short for the cache must not meet the old pages' registration either. */
    remap(buffer_len);
    transfer(LONG, SHORT);
    MPI_Finalize();
    return 0;
}
