/* Takes the stores to UAR pages, one by one, and checks the rules of BlueFlame. */
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../mlx5rig.h"
#include "shim.h"

enum { MOST_PAGES = 4096, REGISTERS = (UAR_BYTES - BLUEFLAME_START) / BLUEFLAME_REGISTER };

/* The last doorbell on a register, and the copy that may be following it. */
struct blueflame {
    size_t start, written, wqe_bytes;
    uint32_t qp, previous_qp;
    pid_t thread;
    bool repeats_half, changes_thread;
    uint8_t wqe[BLUEFLAME_HALF];
};

static struct page {
    void *_Atomic address;
    int fd;
    uint32_t number, pause_us;
    bool takes_copies, checks_copies;
    struct blueflame registers[REGISTERS];
} pages[MOST_PAGES];
static _Atomic size_t pages_used;
static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;

static THREAD_LOCAL struct mlx5rig_store stores[MLX5RIG_STORES];
static THREAD_LOCAL size_t store_count;

EXPORT size_t mlx5rig_take_stores(struct mlx5rig_store to[static MLX5RIG_STORES])
{
    size_t count = store_count;
    memcpy(to, stores, count * sizeof *stores);
    store_count = 0;
    return count;
}

static void keep(const char *address, const struct store *store)
{
    for (size_t at = 0; at < store->size && store_count < MLX5RIG_STORES; at += 8) {
        stores[store_count].address = (uintptr_t)address + at;
        memcpy(&stores[store_count++].value, store->bytes + at, 8);
    }
}

static struct page *find(void *address)
{
    for (size_t i = 0; i < pages_used; i++)
        if (pages[i].address == address)
            return &pages[i];
    return NULL;
}

void uar_add(void *address, int fd, const struct reply *mapped)
{
    pthread_mutex_lock(&table);
    struct page *page = find(address) ?: find(NULL);
    if (!page && pages_used == MOST_PAGES) {
        fputs("mlx5 rig: too many UAR pages in one process\n", stderr);
        abort();
    }
    page = page ?: &pages[pages_used++];
    page->fd = fd, page->number = mapped->uar, page->takes_copies = mapped->blueflame;
    page->checks_copies = strcmp(getenv("MLX5_RIG_CHECK_BLUEFLAME") ?: "", "0");
    page->pause_us = strtoul(getenv("MLX5_RIG_PAUSE_US") ?: "", NULL, 10);
    memset(page->registers, 0, sizeof page->registers);
    page->address = address;
    pthread_mutex_unlock(&table);
}

void uar_forget(int fd)
{
    pthread_mutex_lock(&table);
    for (size_t i = 0; i < pages_used; i++)
        if (pages[i].fd == fd)
            pages[i].address = NULL;
    pthread_mutex_unlock(&table);
}

/* The adapter has said what was wrong. Aborting here leaves the guilty store on the stack. */
static void ask(const struct page *page, struct request *request, struct reply *reply)
{
    request->uar = page->number;
    int error = device_ask(page->fd, request, reply);
    if (error == EACCES)
        fputs("mlx5 rig: FAULT: a forked child wrote to its parent's UAR page\n", stderr);
    if (error)
        abort();
}

__attribute__((format(printf, 2, 3), noreturn)) static void fault(const struct page *page, const char *format,
                                                                  ...)
{
    static struct request request = {.kind = REQUEST_FAULT}; /* signal stacks are small */
    static struct reply reply;
    va_list rest;
    va_start(rest, format);
    vsnprintf(request.text, sizeof request.text, format, rest);
    va_end(rest);
    ask(page, &request, &reply);
    abort();
}

/* Two plain doorbells may follow each other in one half. A copy and anything else may not. */
static void check_alternation(const struct page *page, const struct blueflame *last)
{
    if (last->repeats_half)
        fault(page,
              "BlueFlame halves must alternate: QP %#x wrote to the half that QP %#x had just written%s",
              last->qp, last->previous_qp, last->changes_thread ? ", from another thread" : "");
}

static void ring(const struct page *page, struct blueflame *last, size_t offset, const uint8_t *bytes)
{
    struct request request = {.kind = REQUEST_DOORBELL, .counted = step_is_counting()};
    struct reply reply;
    memcpy(&request.value, bytes, sizeof request.value);
    step_saw_doorbell();
    ask(page, &request, &reply);
    if (page->pause_us)
        usleep(page->pause_us);
    last->repeats_half = last->start == offset && !reply.first_doorbell;
    last->previous_qp = last->qp, last->qp = be64toh(request.value) >> 8 & 0xffffff;
    last->changes_thread = last->thread != gettid(), last->thread = gettid();
    if (last->written > 8)
        check_alternation(page, last);
    last->start = offset, last->written = 8, last->wqe_bytes = reply.wqe_bytes;
    memcpy(last->wqe, reply.wqe, sizeof last->wqe);
}

static void copy(const struct page *page, struct blueflame *last, size_t offset, const uint8_t *bytes)
{
    size_t at = last->written;
    if (!page->checks_copies)
        return;
    if (!page->takes_copies)
        fault(page, "a BlueFlame copy went to a register whose bf.size is 0");
    if (offset != last->start + at)
        fault(page, "a BlueFlame copy must start at a half and go on in order: a store went to %#zx", offset);
    check_alternation(page, last);
    if (last->wqe_bytes > BLUEFLAME_HALF)
        fault(page, "a WQE of %zu bytes does not fit a BlueFlame half", last->wqe_bytes);
    if (at >= (last->wqe_bytes + 63) / 64 * 64)
        fault(page, "a BlueFlame copy runs past its WQE of %zu bytes", last->wqe_bytes);
    if (at < last->wqe_bytes && memcmp(bytes, last->wqe + at, 8))
        fault(page, "a BlueFlame copy differs from the WQE in the send queue at byte %zu", at);
    last->written += 8;
}

/* Carries out the store that trapped, and moves the thread past it. False if it was not to a UAR page. */
bool uar_store(void *address, ucontext_t *thread)
{
    size_t offset = (uintptr_t)address % UAR_BYTES;
    struct page *page = (uintptr_t)address < UAR_BYTES ? NULL : find((char *)address - offset);
    struct store store;
    if (!page)
        return false;
    if (!decode_store(thread, &store) || offset % store.size)
        fault(page, "a UAR page takes only aligned mov stores of 8 to 64 bytes; the access is at %#llx",
              thread->uc_mcontext.gregs[REG_RIP]);

    keep(address, &store);
    if (offset == MLX5_CQ_DOORBELL && store.size == 8) {
        struct request request = {.kind = REQUEST_ARM};
        memcpy(&request.value, store.bytes, sizeof request.value);
        ask(page, &request, &(struct reply){0});
    } else if (offset >= BLUEFLAME_START) {
        struct blueflame *last = &page->registers[(offset - BLUEFLAME_START) / BLUEFLAME_REGISTER];
        for (size_t at = 0; at < store.size; at += 8)
            ((offset + at) % BLUEFLAME_HALF ? copy : ring)(page, last, offset + at, store.bytes + at);
    } else {
        fault(page, "a UAR page has no register for %zu bytes at %#zx", store.size, offset);
    }
    thread->uc_mcontext.gregs[REG_RIP] += store.instruction_bytes;
    return true;
}
