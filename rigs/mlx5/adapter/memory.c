/* DMA, and the keys that guard it. */
#include <inttypes.h>
#include <sys/uio.h>

#include "adapter.h"

static bool moved(struct context *context, ssize_t done, uint64_t address, size_t length)
{
    if (done == (ssize_t)length)
        return true;
    if (done < 0 && errno == ESRCH)
        context->dead = true;
    else
        fault(context, "DMA of %zu bytes at %#" PRIx64 " failed: %s", length, address,
              done < 0 && errno == EPERM ? "the system forbids process_vm_readv"
                                         : "the memory was unmapped or protected while in use");
    return false;
}

bool dma_read(struct context *context, uint64_t address, void *to, size_t length)
{
    struct iovec here = {to, length}, there = {(void *)address, length};
    if (!length || !is_alive(context))
        return !context->dead;
    return moved(context, process_vm_readv(context->pid, &here, 1, &there, 1, 0), address, length);
}

/* The last byte is a copy of its own, which the kernel makes after the rest. */
bool dma_write(struct context *context, uint64_t address, const void *from, size_t length)
{
    struct iovec here = {(void *)from, length};
    struct iovec there[] = {{(void *)address, length - 1}, {(void *)(address + length - 1), 1}};
    if (!length || !is_alive(context))
        return !context->dead;
    return moved(context, process_vm_writev(context->pid, &here, 1, there, 2, 0), address, length);
}

bool dma_write_backwards(struct context *context, uint64_t address, const void *from, size_t length)
{
    return !length || (dma_write(context, address + length - 1, (const char *)from + length - 1, 1) &&
                       dma_write(context, address, from, length - 1));
}

uint32_t read_record(struct context *context, uint64_t address)
{
    __be32 record = 0;
    dma_read(context, address, &record, sizeof record);
    return be32toh(record);
}

/* Checks a segment's key, rights and bounds, and turns its address into one of the owner's process. */
bool translate(const struct object *pd, struct segment *segment, uint32_t access)
{
    const struct mr *mr = object_find(MR, segment->key >> 8);
    if (!mr || mr->key != segment->key || mr->pd != pd || (mr->access & access) != access)
        return false;
    uint64_t offset = segment->address - mr->iova;
    if (offset > mr->length || segment->length > mr->length - offset)
        return false;
    segment->address = mr->start + offset;
    return true;
}

static bool is_mapped(const struct context *context, uint64_t address)
{
    char byte;
    struct iovec here = {&byte, 1}, there = {(void *)address, 1};
    return process_vm_readv(context->pid, &here, 1, &there, 1, 0) == 1;
}

int mr_register(struct command *command)
{
    static uint8_t variant;
    const struct ib_uverbs_reg_mr *in = command->in;
    struct object *pd = object_of(command->context, PD, in->pd_handle);
    bool peers_write = in->access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (!pd || !in->length || (peers_write && !(in->access_flags & IBV_ACCESS_LOCAL_WRITE)))
        return EINVAL;
    if (changes.removed && command->context->device == 0)
        return EIO;
    if (settings.relaxed_only && !(in->access_flags & IBV_ACCESS_RELAXED_ORDERING))
        return EOPNOTSUPP;
    if (in->access_flags & IBV_ACCESS_ON_DEMAND)
        return EOPNOTSUPP;
    if (!is_mapped(command->context, in->start) || !is_mapped(command->context, in->start + in->length - 1))
        return EFAULT;
    struct mr *mr = object_pinning(command->context, MR, sizeof *mr, in->start, in->length);
    if (!mr)
        return ENOMEM;
    controls->strict_regions += !(in->access_flags & IBV_ACCESS_RELAXED_ORDERING);
    mr->pd = pd, pd->users++;
    mr->start = in->start, mr->length = in->length, mr->iova = in->hca_va;
    mr->key = mr->object.handle << 8 | variant++, mr->access = in->access_flags;

    struct ib_uverbs_reg_mr_resp *out = command->out;
    out->mr_handle = mr->object.handle, out->lkey = out->rkey = mr->key;
    return 0;
}
