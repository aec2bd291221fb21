/* Runs a send queue: one whole WQE at a time, with the retries and completions that follow. */
#include <err.h>

#include "adapter.h"

enum { MULTICAST_QPN = 0xffffff, PSN_MASK = 0xffffff, RETRY_FOR_EVER = 7, FLUSH_PERIOD_NS = 1000000 };

static bool is_atomic(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_ATOMIC_CS || wqe->opcode == MLX5_OPCODE_ATOMIC_FA;
}

static bool fetches(const struct wqe *wqe)
{
    return wqe->opcode == MLX5_OPCODE_RDMA_READ || is_atomic(wqe);
}

static uint8_t *payload_buffer(size_t length)
{
    static uint8_t *buffer;
    static size_t room;
    if (length >= room && !(buffer = realloc(buffer, room = length + 1)))
        err(EXIT_RIG, "cannot hold a message of %zu bytes", length);
    return buffer;
}

static void gather(struct qp *qp, const struct wqe *wqe, uint8_t *to)
{
    for (const struct segment *it = wqe->segments; it < wqe->segments + wqe->segment_count;
         to += it++->length)
        if (it->inlined)
            memcpy(to, it->inlined, it->length);
        else
            dma_read(qp->object.context, it->address, to, it->length);
}

static void scatter(struct qp *qp, const struct wqe *wqe, const uint8_t *from)
{
    for (const struct segment *it = wqe->segments; it < wqe->segments + wqe->segment_count;
         from += it++->length)
        dma_write(qp->object.context, it->address, from, it->length);
}

/* Two limited members of a partition cannot talk. */
static bool share_partition(const struct qp *a, const struct qp *b)
{
    enum { FULL_MEMBER = 0x8000 };
    uint16_t first = pkey_of(a->object.context->device, a->attributes.pkey_index);
    uint16_t second = pkey_of(b->object.context->device, b->attributes.pkey_index);
    return !((first ^ second) & ~FULL_MEMBER) && ((first | second) & FULL_MEMBER);
}

static bool hears(const struct qp *peer, const struct qp *qp)
{
    int state = peer->attributes.qp_state;
    return !peer->object.context->dead && peer->type == qp->type && state >= IBV_QPS_RTR &&
           state != IBV_QPS_ERR && share_partition(peer, qp);
}

static struct qp *reach(const struct qp *qp, struct path path, uint32_t number)
{
    struct qp *peer = qp_numbered(number);
    bool is_there = peer && path_leads_to(&path, qp->object.context->device, peer->object.context->device);
    return is_there && hears(peer, qp) ? peer : NULL;
}

static struct qp *other_end(const struct qp *qp)
{
    return reach(qp, path_of_connection(&qp->attributes.dest), qp->attributes.dest_qp_num);
}

static void send_datagram(struct qp *qp, const struct wqe *wqe, uint8_t *payload)
{
    uint32_t number = be32toh(wqe->av.dqp_dct) & 0xffffff, qkey = be32toh(wqe->av.key.qkey.qkey);
    struct qp *peer = reach(qp, path_of_datagram(qp->object.context->device, &wqe->av), number);
    struct object *member;
    /* On Ethernet libmlx5 puts the priority one bit higher. */
    int level = (wqe->av.stat_rate_sl & 0xf) >> model_of(qp->object.context->device)->ethernet;
    marks_check(qp, level, wqe->av.tclass, wqe->av.hop_limit);
    qkey = qkey >> 31 ? qp->attributes.qkey : qkey;
    if (peer && peer->attributes.qkey == qkey)
        respond(peer, qp, wqe, payload);
    if (number != MULTICAST_QPN || !wqe->av.grh_gid_fl)
        return;
    LIST_FOREACH(member, &objects[QP], link) {
        peer = (struct qp *)member;
        if (hears(peer, qp) && peer->attributes.qkey == qkey && qp_group_index(peer, wqe->av.rgid) >= 0)
            respond(peer, qp, wqe, payload);
    }
}

static uint64_t rnr_delay_ns(unsigned code)
{
    /* 10 us for 1; then 20, 30, 40, 60, 80, 120 and so on. 0 stands for 32. */
    code = code ?: 32;
    return code == 1 ? 10000 : (code % 2 ? 30000ull : 20000ull) << (code / 2 - 1);
}

static int send_reliably(struct qp *qp, struct qp *peer, const struct wqe *wqe, uint8_t *payload)
{
    struct ib_uverbs_query_qp_resp *mine = &qp->attributes;
    bool is_paired = peer && other_end(peer) == qp && peer->attributes.rq_psn == mine->sq_psn;
    if (is_paired && (peer->attributes.path_mtu != mine->path_mtu ||
                      peer->attributes.max_dest_rd_atomic < (fetches(wqe) ? mine->max_rd_atomic : 0))) {
        fault(qp->object.context, "QP %#x: its peer has another path MTU, or takes fewer reads", qp->number);
        return NO_ANSWER;
    }
    int outcome = is_paired ? respond(peer, qp, wqe, payload) : NO_ANSWER;
    if (outcome == NO_ANSWER) {
        qp->sq.resume_at = mine->timeout ? now_ns() + (4096ull << mine->timeout) : NEVER;
        qp->sq.timeouts++;
    } else if (outcome == NOT_READY) {
        if (mine->rnr_retry != RETRY_FOR_EVER && qp->sq.rnr_naks++ == mine->rnr_retry)
            return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
        qp->sq.resume_at = now_ns() + rnr_delay_ns(peer->attributes.min_rnr_timer);
        qp->sq.timeouts = 0;
    } else if (outcome == 0) {
        uint32_t mtu = 128u << mine->path_mtu, packets = (wqe->length + mtu - 1) / mtu ?: 1;
        mine->sq_psn = peer->attributes.rq_psn = (mine->sq_psn + packets) & PSN_MASK;
    }
    return outcome;
}

static int execute(struct qp *qp, struct wqe *wqe)
{
    if (wqe->opcode == MLX5_OPCODE_NOP)
        return 0;
    if (wqe->opcode == MLX5_OPCODE_UMR)
        return window_change(qp, wqe);
    if (qp->sq.timeouts > qp->attributes.retry_cnt || (qp->type == IBV_QPT_RC && take_one(&controls->lose_rc)))
        return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    uint32_t mtu = model_of(qp->object.context->device)->ethernet ? ETHERNET_MTU_BYTES : MTU_BYTES;
    if (wqe->length > (qp->type == IBV_QPT_UD ? mtu : MOST_MESSAGE_BYTES))
        return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    for (struct segment *it = wqe->segments; it < wqe->segments + wqe->segment_count; it++)
        if (!it->inlined && !translate(qp->pd, it, fetches(wqe) ? IBV_ACCESS_LOCAL_WRITE : 0))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    uint8_t *payload = payload_buffer(wqe->length);
    if (!fetches(wqe))
        gather(qp, wqe, payload);
    else if (!qp->attributes.max_rd_atomic)
        fault(qp->object.context, "QP %#x: a read or an atomic would wait for ever: max_rd_atomic is 0",
              qp->number);
    if (wqe->opcode == MLX5_OPCODE_RDMA_WRITE && wqe->length && take_one(&controls->misplace_writes))
        payload[0] ^= 0xff;
    if (qp->object.context->dead)
        return NO_ANSWER;

    if (qp->type == IBV_QPT_UD) {
        send_datagram(qp, wqe, payload);
        return 0;
    }
    struct qp *peer = other_end(qp);
    if (qp->type == IBV_QPT_RC)
        return send_reliably(qp, peer, wqe, payload);
    if (peer)
        respond(peer, qp, wqe, payload);
    return 0;
}

static void complete(struct qp *qp, const struct wqe *wqe, int syndrome)
{
    struct send_queue *sq = &qp->sq;
    uint16_t index = sq->executed;
    bool is_signalled = wqe->flags & MLX5_WQE_CTRL_CQ_UPDATE;
    bool in_cqe = fetches(wqe) && is_signalled && qp->scatters_responses && wqe->length <= 32;
    sq->executed += wqe->blocks, sq->timeouts = sq->rnr_naks = sq->resume_at = 0;
    if (syndrome || is_signalled)
        sq->reported = sq->executed;
    if (settings.dump >= 0)
        wqe_dump(settings.dump, qp, wqe);
    if (syndrome) {
        cq_push_error(qp->send_cq, qp, MLX5_CQE_REQ_ERR, index, wqe->opcode, syndrome);
        if (qp->type == IBV_QPT_RC)
            qp_fail(qp);
        else if (qp->attributes.qp_state == IBV_QPS_RTS)
            qp->attributes.qp_state = IBV_QPS_SQE;
        return;
    }
    const uint8_t *response = fetches(wqe) ? payload_buffer(wqe->length) : NULL;
    if (response && !in_cqe)
        scatter(qp, wqe, response);
    struct mlx5_cqe64 cqe = {.srqn_uidx = htobe32(qp->user_index),
                             .byte_cnt = htobe32(response ? wqe->length : 0),
                             .sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24 | qp->number),
                             .wqe_counter = htobe16(index),
                             .op_own = MLX5_CQE_REQ << 4};
    if (is_signalled)
        cq_push(qp->send_cq, &cqe, response, in_cqe ? wqe->length : 0);
}

/* An adapter may fetch a WQE again at any time until it completes. */
static bool is_unchanged(struct qp *qp, const struct wqe *wqe)
{
    const struct send_queue *sq = &qp->sq;
    uint8_t now[BLOCK];
    for (uint32_t at = 0; at < wqe->size; at += BLOCK) {
        size_t slot = (sq->executed + at / BLOCK) & (sq->blocks - 1);
        if (!dma_read(qp->object.context, sq->buffer + slot * BLOCK, now, BLOCK) ||
            memcmp(now, wqe->bytes + at, wqe->size - at < BLOCK ? wqe->size - at : BLOCK))
            return false;
    }
    return true;
}

void requester_run(struct qp *qp)
{
    static struct wqe wqe;
    struct send_queue *sq = &qp->sq;
    while (sq->executed != sq->rung && !qp->object.context->dead) {
        bool flushes = qp->attributes.qp_state != IBV_QPS_RTS;
        uint64_t due = sq->resume_at ?: sq->rung_at[sq->executed & (sq->blocks - 1)] + settings.lag_ns;
        if (!flushes && due > now_ns()) {
            wake_by(due);
            break;
        }
        wqe_load(qp, sq->executed, &wqe);
        if (!flushes && (sq->resume_at || settings.lag_ns) && !is_unchanged(qp, &wqe)) {
            fault(qp->object.context, "QP %#x, WQE %u: it was overwritten before it completed", qp->number,
                  (uint16_t)sq->executed);
            break;
        }
        int outcome = flushes ? MLX5_CQE_SYNDROME_WR_FLUSH_ERR : execute(qp, &wqe);
        if (outcome >= 0)
            complete(qp, &wqe, outcome);
    }
    /* No doorbell tells of a receive that is posted to a failed queue pair. */
    if (qp->attributes.qp_state == IBV_QPS_ERR && !qp->srq && !qp->object.context->dead) {
        flush_receives(qp);
        wake_by(now_ns() + FLUSH_PERIOD_NS);
    }
}
