/* The commands for queue pairs, and their states. */
#include "adapter.h"

enum { RECEIVE_RECORD = 0, SEND_RECORD = 4, PSN_MASK = 0xffffff };

struct qp *qp_numbered(uint32_t number)
{
    return object_find(QP, number - QPN_BASE);
}

static int check_creation(const struct ib_uverbs_create_qp *in, const struct mlx5_ib_create_qp *driver)
{
    uint32_t known = MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE | MLX5_QP_FLAG_UAR_PAGE_INDEX;
    if ((in->qp_type != IBV_QPT_RC && in->qp_type != IBV_QPT_UC && in->qp_type != IBV_QPT_UD) ||
        (driver->flags & ~known))
        return EOPNOTSUPP;
    bool fits = driver->sq_wqe_count <= MOST_WQES && driver->rq_wqe_count <= MOST_WQES;
    return fits && (1ull << driver->rq_wqe_shift) <= MOST_RECEIVE_WQE_BYTES ? 0 : EINVAL;
}

/* One buffer holds the receive queue and then the send queue. */
static bool lay_out_queues(struct qp *qp, const struct mlx5_ib_create_qp *driver)
{
    qp->rq = (struct receive_queue){.buffer = driver->buf_addr,
                                    .record = driver->db_addr + RECEIVE_RECORD,
                                    .entries = driver->rq_wqe_count,
                                    .stride = 1u << driver->rq_wqe_shift};
    qp->sq = (struct send_queue){.buffer = driver->buf_addr + qp->rq.entries * qp->rq.stride,
                                 .record = driver->db_addr + SEND_RECORD,
                                 .blocks = driver->sq_wqe_count,
                                 .as_rung = calloc(driver->sq_wqe_count + 1, BLOCK),
                                 .rung_at = calloc(driver->sq_wqe_count + 1, sizeof(uint64_t))};
    return qp->sq.as_rung && qp->sq.rung_at;
}

static bool is_one_too_many(void)
{
    int64_t count = 1;
    const struct object *qp;
    if (!controls->max_qp)
        return false;
    LIST_FOREACH(qp, &objects[QP], link)
        count++;
    return count >= controls->max_qp;
}

int qp_create(struct command *command)
{
    const struct ib_uverbs_create_qp *in = command->in;
    const struct mlx5_ib_create_qp *driver = command->driver_in;
    struct context *context = command->context;
    struct object *pd = object_of(context, PD, in->pd_handle);
    struct cq *send_cq = object_of(context, CQ, in->send_cq_handle);
    struct cq *receive_cq = object_of(context, CQ, in->recv_cq_handle);
    struct srq *srq = in->is_srq ? object_of(context, SRQ, in->srq_handle) : NULL;
    int error = pd && send_cq && receive_cq && (srq || !in->is_srq) ? check_creation(in, driver) : EINVAL;
    if (error)
        return error;
    const struct model *model = model_of(context->device);
    if (model->no_rc && in->qp_type != IBV_QPT_UD)
        return EOPNOTSUPP;
    if (model->most_inline && in->max_inline_data > model->most_inline)
        return EINVAL;
    uint64_t bytes = (driver->rq_wqe_count << driver->rq_wqe_shift) + driver->sq_wqe_count * BLOCK;
    struct qp *qp = is_one_too_many() ? NULL : object_pinning(context, QP, sizeof *qp, driver->buf_addr, bytes);
    if (!qp || !lay_out_queues(qp, driver)) {
        object_withdraw(qp);
        return ENOMEM;
    }
    qp->object.user_handle = in->user_handle;
    qp->pd = pd, qp->send_cq = send_cq, qp->receive_cq = receive_cq;
    pd->users++, send_cq->object.users++, receive_cq->object.users++;
    if ((qp->srq = srq))
        srq->object.users++;
    qp->number = QPN_BASE + qp->object.handle, qp->type = in->qp_type;
    qp->user_index = driver->uidx, qp->uar = driver->bfreg_index;
    qp->scatters_receives = (driver->flags & MLX5_QP_FLAG_SCATTER_CQE) && qp->type != IBV_QPT_UD;
    qp->scatters_responses = qp->scatters_receives && send_cq->entry_bytes == 64 &&
                             (in->sq_sig_all || (driver->flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE));

    struct ib_uverbs_create_qp_resp *out = command->out;
    out->qp_handle = qp->object.handle, out->qpn = qp->number;
    out->max_send_wr = in->max_send_wr, out->max_send_sge = in->max_send_sge;
    out->max_recv_wr = qp->attributes.max_recv_wr = qp->rq.entries;
    out->max_recv_sge = qp->attributes.max_recv_sge = qp->rq.stride / SEGMENT;
    out->max_inline_data = model->grants_no_inline ? 0 : in->max_inline_data;
    qp->attributes.sq_sig_all = in->sq_sig_all;
    return 0;
}

/* The attributes that a change of state must have and may have. False if there is no such change. */
static bool transition(enum ibv_qp_type type, int from, int to, uint32_t *required, uint32_t *optional)
{
    uint32_t if_rc = type == IBV_QPT_RC ? ~0u : 0, if_connected = type == IBV_QPT_UD ? 0 : ~0u;
    uint32_t rights = type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    uint32_t when_sending =
        IBV_QP_CUR_STATE | rights | (if_rc & IBV_QP_MIN_RNR_TIMER) | (if_connected & IBV_QP_PATH_MIG_STATE);
    *required = *optional = 0;
    if (to == IBV_QPS_INIT && (from == IBV_QPS_RESET || from == IBV_QPS_INIT)) {
        *(from == IBV_QPS_RESET ? required : optional) = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    } else if (to == IBV_QPS_RTR && from == IBV_QPS_INIT) {
        *required = (if_connected & (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)) |
                    (if_rc & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
        *optional = IBV_QP_PKEY_INDEX | rights;
    } else if (to == IBV_QPS_RTS && from == IBV_QPS_RTR) {
        *required =
            IBV_QP_SQ_PSN |
            (if_rc & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
        *optional = when_sending;
    } else if (to == IBV_QPS_RTS && (from == IBV_QPS_RTS || from == IBV_QPS_SQE)) {
        *optional = when_sending;
    } else {
        return to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET);
    }
    return true;
}

static bool values_fit(int device, const struct ib_uverbs_modify_qp *in)
{
    uint32_t mask = in->attr_mask;
    return (!(mask & IBV_QP_PORT) || (in->port_num >= 1 && in->port_num <= port_count(device))) &&
           (!(mask & IBV_QP_PKEY_INDEX) || in->pkey_index < PKEYS) &&
           (!(mask & IBV_QP_PATH_MTU) || (in->path_mtu >= IBV_MTU_256 && in->path_mtu <= IBV_MTU_4096)) &&
           (!(mask & IBV_QP_MAX_QP_RD_ATOMIC) || in->max_rd_atomic <= MOST_READS) &&
           (!(mask & IBV_QP_MAX_DEST_RD_ATOMIC) || in->max_dest_rd_atomic <= MOST_READS);
}

/* The kernel would drop them without a word. */
static bool has_excess_bits(const struct ib_uverbs_modify_qp *in)
{
    return (in->retry_cnt | in->rnr_retry) > 7 || (in->timeout | in->min_rnr_timer) > 31 ||
           (in->rq_psn | in->sq_psn | in->dest_qp_num) > PSN_MASK;
}

static void apply(struct ib_uverbs_query_qp_resp *kept, const struct ib_uverbs_modify_qp *in)
{
#define TAKE(bit, field, value_mask) \
    kept->field = in->attr_mask & (bit) ? in->field & (value_mask) : kept->field
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags, ~0u);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index, 0xffff);
    TAKE(IBV_QP_PORT, port_num, 0xff);
    TAKE(IBV_QP_QKEY, qkey, ~0u);
    TAKE(IBV_QP_PATH_MTU, path_mtu, 7);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num, PSN_MASK);
    TAKE(IBV_QP_RQ_PSN, rq_psn, PSN_MASK);
    TAKE(IBV_QP_SQ_PSN, sq_psn, PSN_MASK);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0xff);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0xff);
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 31);
    TAKE(IBV_QP_TIMEOUT, timeout, 31);
    TAKE(IBV_QP_RETRY_CNT, retry_cnt, 7);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry, 7);
#undef TAKE
    if (in->attr_mask & IBV_QP_AV)
        kept->dest = in->dest;
}

/* The queues are flushed when the timer next runs, which is at once. */
void qp_fail(struct qp *qp)
{
    if (qp->attributes.qp_state == IBV_QPS_ERR)
        return;
    qp->attributes.qp_state = IBV_QPS_ERR;
    if (qp->srq)
        event_async(&qp->object, IBV_EVENT_QP_LAST_WQE_REACHED);
    wake_by(0);
}

static void reset(struct qp *qp)
{
    struct send_queue *sq = &qp->sq;
    sq->reported = sq->executed = sq->rung = sq->timeouts = sq->rnr_naks = 0;
    sq->resume_at = sq->record_at_fence = qp->rq.taken = 0;
    sq->has_rung = sq->needs_fence = qp->established = false;
}

int qp_modify(struct command *command)
{
    const struct ib_uverbs_modify_qp *in = command->in;
    struct qp *qp = object_of(command->context, QP, in->qp_handle);
    uint32_t required, optional, given = in->attr_mask & ~IBV_QP_STATE;
    if (!qp)
        return EINVAL;
    int from = qp->attributes.qp_state, to = in->attr_mask & IBV_QP_STATE ? in->qp_state : from;
    if (!transition(qp->type, from, to, &required, &optional) || (given & required) != required ||
        (given & ~(required | optional)) || !values_fit(command->context->device, in))
        return EINVAL;
    if ((given & IBV_QP_QKEY) && in->qkey >> 31)
        return EPERM; /* as to a process without CAP_NET_RAW */
    if (has_excess_bits(in))
        return fault(command->context, "QP %#x: an attribute has more bits than its field", qp->number);
    if (given & IBV_QP_AV) {
        struct path path = path_of_connection(&in->dest);
        int error = path_check(command->context->device, in->dest.port_num, &path);
        if (error)
            return error;
        marks_check(qp, in->dest.sl, in->dest.traffic_class, in->dest.hop_limit);
        if (in->dest.port_num != qp->attributes.port_num)
            return fault(command->context, "QP %#x: its path starts at another port", qp->number);
    }
    apply(&qp->attributes, in);
    if (to == IBV_QPS_ERR) {
        qp_fail(qp);
        requester_run(qp);
    }
    if (to == IBV_QPS_RESET)
        reset(qp);
    qp->attributes.qp_state = to;
    return 0;
}

int qp_query(struct command *command)
{
    const struct ib_uverbs_query_qp *in = command->in;
    struct qp *qp = object_of(command->context, QP, in->qp_handle);
    if (!qp)
        return EINVAL;
    qp->attributes.cur_qp_state = qp->attributes.qp_state;
    memcpy(command->out, &qp->attributes, sizeof qp->attributes);
    return 0;
}

int qp_destroy(struct command *command)
{
    const struct ib_uverbs_destroy_qp *in = command->in;
    struct ib_uverbs_destroy_qp_resp *out = command->out;
    struct qp *qp = object_of(command->context, QP, in->qp_handle);
    if (controls->fail_destroy_qp || (qp && qp->group_count))
        return EBUSY;
    return destroy_with_events((struct object *)qp, &out->events_reported);
}

int qp_group_index(const struct qp *qp, const uint8_t gid[static 16])
{
    for (unsigned i = 0; i < qp->group_count; i++)
        if (memcmp(qp->groups[i].raw, gid, sizeof *qp->groups) == 0)
            return i;
    return -1;
}

int qp_attach(struct command *command)
{
    const struct ib_uverbs_attach_mcast *in = command->in;
    struct qp *qp = object_of(command->context, QP, in->qp_handle);
    if (!qp || qp->type != IBV_QPT_UD || in->gid[0] != 0xff || in->mlid < 0xc000 || in->mlid == 0xffff)
        return EINVAL;
    if (qp_group_index(qp, in->gid) >= 0)
        return 0;
    if (qp->group_count == MOST_GROUPS)
        return ENOMEM;
    memcpy(qp->groups[qp->group_count++].raw, in->gid, sizeof in->gid);
    return 0;
}

int qp_detach(struct command *command)
{
    const struct ib_uverbs_detach_mcast *in = command->in;
    struct qp *qp = object_of(command->context, QP, in->qp_handle);
    int index = qp ? qp_group_index(qp, in->gid) : -1;
    if (index < 0)
        return EINVAL;
    qp->groups[index] = qp->groups[--qp->group_count];
    return 0;
}
