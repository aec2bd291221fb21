/* Notes the order of a stepped thread's fences, doorbells, and accesses to chosen memory. The memory's
 * pages are closed between instructions, so each access traps once. */
#include <string.h>
#include <sys/mman.h>

#include "../mlx5rig.h"
#include "shim.h"

enum { PAGE = 4096, FAULT_WAS_A_WRITE = 2 };

static THREAD_LOCAL struct watch {
    const struct mlx5rig_region *regions;
    size_t count, room;
    char *order;
} watch;

static uintptr_t page_of(const void *address)
{
    return (uintptr_t)address / PAGE * PAGE;
}

static void protect(int protection)
{
    for (const struct mlx5rig_region *it = watch.regions; it < watch.regions + watch.count; it++)
        mprotect((void *)page_of(it->start), (uintptr_t)it->start % PAGE + it->length, protection);
}

void order_note(char letter)
{
    if (letter && watch.room > 1)
        *watch.order++ = letter, watch.room--;
}

void order_open_pages(void)
{
    protect(PROT_READ | PROT_WRITE);
}

void order_before(const uint8_t *code)
{
    if (code[0] == 0x0f && code[1] == 0xae)
        order_note(code[2] == 0xf8 ? 'S' : code[2] == 0xe8 ? 'L' : 0);
    protect(PROT_NONE);
}

/* False if the fault was not on a watched page. */
bool order_access(const void *address, const ucontext_t *thread)
{
    bool is_watched = false;
    for (const struct mlx5rig_region *it = watch.regions; it < watch.regions + watch.count; it++) {
        if ((uintptr_t)address - (uintptr_t)it->start < it->length) {
            order_note(thread->uc_mcontext.gregs[REG_ERR] & FAULT_WAS_A_WRITE ? it->store : it->load);
            return true;
        }
        is_watched |= page_of(address) >= page_of(it->start) &&
                      page_of(address) <= page_of((const char *)it->start + it->length - 1);
    }
    return is_watched;
}

EXPORT void mlx5rig_order(void (*function)(void *), void *argument, const struct mlx5rig_region *regions,
                          size_t count, char *order, size_t room)
{
    memset(order, 0, room);
    watch = (struct watch){regions, count, room, order};
    mlx5rig_count(function, argument, NULL, 0);
    watch = (struct watch){0};
}
