/* Completion queues: writing CQEs, arming, and the check for overrun. */
#include "adapter.h"

enum { CONSUMER_RECORD = 0, ARM_RECORD = 4, COUNTER_MASK = 0xffffff, SOLICITED = 2 };

static int create(struct command *command, const struct ib_uverbs_ex_create_cq *in)
{
    const struct mlx5_ib_create_cq *driver = command->driver_in;
    struct channel *channel = in->comp_channel < 0 ? NULL : channel_of(command->context, in->comp_channel);
    if (in->cqe > MOST_CQES || (in->cqe & (in->cqe + 1)) || in->comp_vector >= VECTORS ||
        driver->cqe_comp_en || (in->comp_channel >= 0 && !channel))
        return EINVAL;
    struct cq *cq =
        object_pinning(command->context, CQ, sizeof *cq, driver->buf_addr, (in->cqe + 1ull) * driver->cqe_size);
    if (!cq)
        return ENOMEM;
    cq->object.user_handle = in->user_handle;
    if ((cq->channel = channel))
        channel->object.users++, controls->vectors |= 1 << in->comp_vector;
    cq->buffer = driver->buf_addr, cq->record = driver->db_addr;
    cq->entries = in->cqe + 1, cq->entry_bytes = driver->cqe_size;
    cq->may_overrun = in->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;

    struct ib_uverbs_ex_create_cq_resp *out = command->out;
    out->base.cq_handle = cq->object.handle, out->base.cqe = in->cqe, out->response_length = sizeof *out;
    ((struct mlx5_ib_create_cq_resp *)command->driver_out)->cqn = cq->object.handle;
    return 0;
}

int cq_create(struct command *command)
{
    const struct ib_uverbs_create_cq *in = command->in;
    return create(command, &(struct ib_uverbs_ex_create_cq){.user_handle = in->user_handle,
                                                            .cqe = in->cqe,
                                                            .comp_vector = in->comp_vector,
                                                            .comp_channel = in->comp_channel});
}

int cq_create_extended(struct command *command)
{
    return create(command, command->in);
}

int cq_destroy(struct command *command)
{
    const struct ib_uverbs_destroy_cq *in = command->in;
    struct ib_uverbs_destroy_cq_resp *out = command->out;
    struct cq *cq = object_of(command->context, CQ, in->cq_handle);
    if (cq && !cq->object.users) {
        events_withdraw_completions(cq);
        out->comp_events_reported = cq->events;
    }
    return destroy_with_events((struct object *)cq, &out->async_events_reported);
}

/* The doorbell carries the consumer's index, so a CQE that it has not seen raises the event at once. */
int cq_arm(struct context *context, uint64_t doorbell)
{
    uint32_t order = be64toh(doorbell) >> 32, number = (uint32_t)be64toh(doorbell);
    struct cq *cq = object_of(context, CQ, number);
    if (!cq)
        return fault(context, "an arming doorbell names CQ %#x, which this context does not have", number);
    uint32_t record = read_record(context, cq->record + ARM_RECORD);
    uint32_t unseen = (cq->produced - order) & COUNTER_MASK;
    if (record != order)
        return fault(context, "CQ %#x: the arming doorbell says %#x, but its record %#x", number, order,
                     record);
    if (unseen > cq->entries && !cq->may_overrun)
        return fault(context, "CQ %#x: armed at consumer index %u, but %u CQEs were written", number,
                     order & COUNTER_MASK, cq->produced & COUNTER_MASK);
    if (order >> 28 != cq->raised % 4)
        return 0; /* it is from before the last event, which its process has yet to see */
    if (cq->armed != ARMED)
        cq->armed = order & MLX5_CQ_DB_REQ_NOT_SOL ? ARMED_FOR_SOLICITED : ARMED;
    if (unseen > (cq->armed == ARMED ? 0 : cq->produced - cq->after_solicited))
        event_completion(cq);
    return 0;
}

static bool has_room(struct cq *cq)
{
    if (cq->may_overrun || ((cq->produced - cq->consumed) & COUNTER_MASK) < cq->entries)
        return true;
    cq->consumed = read_record(cq->object.context, cq->record + CONSUMER_RECORD);
    return ((cq->produced - cq->consumed) & COUNTER_MASK) < cq->entries;
}

/* A payload is scattered to the CQE: up to 32 bytes over its first fields, or 64 in front of it. */
void cq_push(struct cq *cq, struct mlx5_cqe64 *cqe, const void *payload, size_t length)
{
    uint8_t entry[2 * sizeof *cqe] = {0};
    if (!has_room(cq)) {
        fault(cq->object.context,
              "CQ %#x overran its %u entries: CQE %u is due, and the consumer record says %u",
              cq->object.handle, cq->entries, cq->produced & COUNTER_MASK, cq->consumed);
        return;
    }
    bool solicits = (cqe->op_own & SOLICITED) || mlx5dv_get_cqe_opcode(cqe) >= MLX5_CQE_REQ_ERR;
    cqe->op_own |= (cq->produced & cq->entries) ? MLX5_CQE_OWNER_MASK : 0;
    if (length) {
        cqe->op_own |= length <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
        memcpy(length <= 32 ? (void *)cqe : entry, payload, length);
    }
    memcpy(entry + cq->entry_bytes - sizeof *cqe, cqe, sizeof *cqe);
    uint64_t slot = cq->produced++ & (cq->entries - 1);
    dma_write(cq->object.context, cq->buffer + slot * cq->entry_bytes, entry, cq->entry_bytes);
    if (solicits)
        cq->after_solicited = cq->produced;
    if (cq->armed == ARMED || (cq->armed == ARMED_FOR_SOLICITED && solicits))
        event_completion(cq);
}

void cq_push_error(struct cq *cq, const struct qp *qp, int kind, uint16_t counter, int opcode, int syndrome)
{
    union {
        struct mlx5_err_cqe error;
        struct mlx5_cqe64 any;
    } cqe = {.error = {.srqn = htobe32(qp->user_index),
                       .syndrome = syndrome,
                       .s_wqe_opcode_qpn = htobe32((uint32_t)opcode << 24 | qp->number),
                       .wqe_counter = htobe16(counter),
                       .op_own = kind << 4}};
    cq_push(cq, &cqe.any, NULL, 0);
}
