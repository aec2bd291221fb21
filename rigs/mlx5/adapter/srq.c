/* The commands for shared receive queues. */
#include "adapter.h"

static uint32_t round_up_to_power_of_two(uint32_t value)
{
    uint32_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

int srq_create(struct command *command)
{
    const struct ib_uverbs_create_srq *in = command->in;
    const struct mlx5_ib_create_srq *driver = command->driver_in;
    struct object *pd = object_of(command->context, PD, in->pd_handle);
    if (!pd || in->max_wr >= MOST_WQES || in->max_sge >= MOST_RECEIVE_WQE_BYTES / SEGMENT || driver->flags)
        return EINVAL;
    struct receive_queue queue = {.buffer = driver->buf_addr,
                                  .record = driver->db_addr,
                                  .entries = round_up_to_power_of_two(in->max_wr + 1),
                                  .stride = round_up_to_power_of_two(1 + (in->max_sge ?: 1)) * SEGMENT};
    struct srq *srq =
        object_pinning(command->context, SRQ, sizeof *srq, queue.buffer, queue.entries * queue.stride);
    if (!srq)
        return ENOMEM;
    srq->object.user_handle = in->user_handle;
    srq->pd = pd, pd->users++;
    srq->queue = queue;

    struct ib_uverbs_create_srq_resp *out = command->out;
    out->srq_handle = srq->object.handle, out->max_wr = srq->queue.entries - 1, out->max_sge = in->max_sge;
    ((struct mlx5_ib_create_srq_resp *)command->driver_out)->srqn = srq->object.handle;
    return 0;
}

int srq_modify(struct command *command)
{
    const struct ib_uverbs_modify_srq *in = command->in;
    struct srq *srq = object_of(command->context, SRQ, in->srq_handle);
    if (!srq || in->attr_mask != IBV_SRQ_LIMIT || in->srq_limit >= srq->queue.entries)
        return EINVAL;
    srq->limit = in->srq_limit;
    return 0;
}

int srq_query(struct command *command)
{
    const struct ib_uverbs_query_srq *in = command->in;
    const struct srq *srq = object_of(command->context, SRQ, in->srq_handle);
    if (!srq)
        return EINVAL;
    *(struct ib_uverbs_query_srq_resp *)command->out =
        (struct ib_uverbs_query_srq_resp){.max_wr = srq->queue.entries - 1,
                                          .max_sge = srq->queue.stride / SEGMENT - 1,
                                          .srq_limit = srq->limit};
    return 0;
}

int srq_destroy(struct command *command)
{
    const struct ib_uverbs_destroy_srq *in = command->in;
    struct ib_uverbs_destroy_srq_resp *out = command->out;
    return destroy_with_events(object_of(command->context, SRQ, in->srq_handle), &out->events_reported);
}
