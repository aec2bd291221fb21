/* A send doorbell. The thread that rang it is held meanwhile, so what is checked here is exactly what
 * an adapter could have seen at that store. */
#include <inttypes.h>
#include <unistd.h>

#include "adapter.h"

enum { FENCES = MLX5_WQE_CTRL_FENCE | MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE };

void doorbell_note_fence(pid_t pid)
{
    struct object *object;
    LIST_FOREACH(object, &objects[QP], link) {
        struct send_queue *sq = &((struct qp *)object)->sq;
        if (object->context->pid == pid)
            sq->record_at_fence = read_record(object->context, sq->record);
    }
}

static int check_record(struct qp *qp, const struct request *request, uint16_t record)
{
    struct context *context = qp->object.context;
    const struct send_queue *sq = &qp->sq;
    uint64_t doorbell = be64toh(request->value);
    uint16_t index = doorbell >> 40, end = index + ((doorbell & 0xff) + 3) / 4, fresh = record - sq->rung;
    if (qp->uar != request->uar)
        return fault(context, "QP %#x: its doorbell was rung on a UAR page that is not its own", qp->number);
    if (qp->attributes.qp_state < IBV_QPS_RTS)
        return fault(context, "QP %#x: a doorbell was rung before RTS", qp->number);
    if (record != end)
        return fault(context,
                     "QP %#x: the doorbell record says %u, but doorbell %016" PRIx64
                     " names a WQE from %u to %u",
                     qp->number, record, doorbell, index, end);
    if (!fresh || fresh > MOST_WQES)
        return fault(context, "QP %#x: the doorbell record did not advance: it went from %u to %u",
                     qp->number, (uint16_t)sq->rung, record);
    if (sq->rung + fresh - sq->reported > sq->blocks)
        return fault(context,
                     "QP %#x: the send queue overran: %u blocks have had no completion, and it holds %u",
                     qp->number, sq->rung + fresh - sq->reported, sq->blocks);
    if (request->counted && sq->record_at_fence != record)
        return fault(context, "QP %#x: no store fence came between the doorbell record and the doorbell",
                     qp->number);
    return 0;
}

static bool fetch(struct qp *qp, uint32_t end)
{
    struct send_queue *sq = &qp->sq;
    uint64_t now = now_ns();
    for (uint32_t index = sq->rung, count; index != end; index += count) {
        size_t slot = index & (sq->blocks - 1);
        count = end - index < sq->blocks - slot ? end - index : sq->blocks - slot;
        if (!dma_read(qp->object.context, sq->buffer + slot * BLOCK, sq->as_rung + slot * BLOCK,
                      count * BLOCK))
            return false;
        for (size_t i = 0; i < count; i++)
            sq->rung_at[slot + i] = now;
    }
    return true;
}

int doorbell_ring(struct context *context, const struct request *request, struct reply *reply)
{
    static struct wqe wqe;
    uint64_t doorbell = be64toh(request->value);
    struct qp *qp = qp_numbered(doorbell >> 8 & 0xffffff);
    if (!qp || qp->object.context != context)
        return fault(context, "doorbell %016" PRIx64 " names a QP number that this context lacks", doorbell);
    uint16_t record = read_record(context, qp->sq.record);
    uint32_t end = qp->sq.rung + (uint16_t)(record - qp->sq.rung);
    if (check_record(qp, request, record) || !fetch(qp, end))
        return EIO;

    for (uint32_t index = qp->sq.rung; index != end; index += wqe.blocks) {
        const char *flaw = wqe_load(qp, index, &wqe);
        if (!flaw && wqe.blocks > end - index)
            flaw = "it runs past the doorbell record";
        if (!flaw && wqe.blocks == end - index && memcmp(wqe.bytes, &request->value, sizeof request->value))
            flaw = "it is the last, and the doorbell is not its first 8 bytes";
        if (!flaw && qp->sq.needs_fence && !(wqe.flags & FENCES))
            flaw = "it follows a UMR without a fence, and could overtake it";
        qp->sq.needs_fence = wqe.opcode == MLX5_OPCODE_UMR;
        controls->work_requests++;
        if (flaw) {
            wqe_dump(STDERR_FILENO, qp, &wqe);
            return fault(context, "QP %#x, WQE %u: %s", qp->number, (uint16_t)index, flaw);
        }
    }
    reply->first_doorbell = !qp->sq.has_rung, reply->wqe_bytes = wqe.size;
    memcpy(reply->wqe, wqe.bytes, sizeof reply->wqe);
    controls->doorbells++;
    qp->sq.rung = end, qp->sq.has_rung = true;
    requester_run(qp);
    return context->dead ? EIO : 0;
}
