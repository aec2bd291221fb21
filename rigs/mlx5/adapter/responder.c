/* The far end of a request: receives, remote access and its checks. */
#include <netinet/ip.h>

#include "adapter.h"

enum { GRH_BYTES = sizeof(struct ibv_grh), SOLICITED = 2, HAS_GRH = 1 << 28 };

struct receive {
    uint16_t counter;
    unsigned count;
    struct segment segments[MOST_RECEIVE_WQE_BYTES / SEGMENT];
};

static struct receive_queue *queue_of(struct qp *qp)
{
    return qp->srq ? &qp->srq->queue : &qp->rq;
}

static uint16_t posted_receives(struct qp *qp)
{
    const struct receive_queue *queue = queue_of(qp);
    uint16_t posted = read_record(qp->object.context, queue->record) - queue->taken;
    if (posted > queue->entries)
        fault(qp->object.context, "QP %#x: the receive queue overran: %u are posted, and it holds %u",
              qp->number, posted, queue->entries);
    return qp->object.context->dead ? 0 : posted;
}

static bool take_receive(struct qp *qp, struct receive *receive)
{
    struct receive_queue *queue = queue_of(qp);
    struct mlx5_wqe_data_seg wqe[MOST_RECEIVE_WQE_BYTES / SEGMENT], *data = wqe;
    uint16_t posted = posted_receives(qp);
    if (!posted)
        return false;
    if (qp->srq && queue->next >= queue->entries) {
        fault(qp->object.context, "SRQ %#x: a WQE links to %u, past the end", qp->srq->object.handle,
              queue->next);
        return false;
    }
    receive->counter = qp->srq ? queue->next : queue->taken;
    uint64_t address = queue->buffer + (receive->counter & (queue->entries - 1)) * queue->stride;
    if (!dma_read(qp->object.context, address, wqe, queue->stride))
        return false;
    queue->taken++;
    if (qp->srq) {
        struct mlx5_wqe_srq_next_seg link;
        memcpy(&link, data++, sizeof link);
        queue->next = be16toh(link.next_wqe_index);
        if (posted - 1u < qp->srq->limit) {
            qp->srq->limit = 0;
            event_async(&qp->srq->object, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
    }
    receive->count = 0;
    for (; data < wqe + queue->stride / SEGMENT && be32toh(data->lkey) != MLX5_INVALID_LKEY; data++)
        receive->segments[receive->count++] = (struct segment){
            NULL, be64toh(data->addr), be32toh(data->byte_count) ?: 1u << 31, be32toh(data->lkey)};
    return true;
}

void flush_receives(struct qp *qp)
{
    for (uint16_t left = posted_receives(qp); left; left--)
        cq_push_error(qp->receive_cq, qp, MLX5_CQE_RESP_ERR, qp->rq.taken++, 0,
                      MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
}

/* Cuts the segments down to a message of this length, and checks their keys. Returns a syndrome. */
static int fit(const struct qp *qp, struct receive *receive, uint64_t length)
{
    for (struct segment *it = receive->segments; it < receive->segments + receive->count; it++) {
        it->length = it->length < length ? it->length : length;
        length -= it->length;
        if (it->length && !translate(qp->srq ? qp->srq->pd : qp->pd, it, IBV_ACCESS_LOCAL_WRITE))
            return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    }
    return length ? MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR : 0;
}

static void place(struct qp *qp, const struct receive *receive, size_t offset, const void *from,
                  size_t length)
{
    const uint8_t *bytes = from;
    for (const struct segment *it = receive->segments; length; it++) {
        size_t skipped = offset < it->length ? offset : it->length;
        size_t part = it->length - skipped < length ? it->length - skipped : length;
        dma_write(qp->object.context, it->address + skipped, bytes, part);
        offset -= skipped, bytes += part, length -= part;
    }
}

/* RoCE v2 puts an IPv4 header into the last 20 of the 40 bytes. */
static struct ibv_grh as_ipv4(const struct ibv_grh *route)
{
    struct ibv_grh result = {0};
    struct iphdr header = {.version = 4, .ihl = 5, .ttl = route->hop_limit, .protocol = IPPROTO_UDP};
    uint16_t words[sizeof header / 2];
    uint32_t sum = 0;
    memcpy(&header.saddr, route->sgid.raw + 12, 4), memcpy(&header.daddr, route->dgid.raw + 12, 4);
    memcpy(words, &header, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        sum += words[i];
    header.check = ~(sum % 0xffff);
    memcpy((char *)&result + sizeof result - sizeof header, &header, sizeof header);
    return result;
}

static struct ibv_grh route_header(const struct qp *sender, const struct wqe *wqe)
{
    enum { IBA_TRANSPORT = 0x1b, HEADERS_AND_CRC = 24 };
    uint32_t flow = be32toh(wqe->av.grh_gid_fl) & 0xfffff;
    struct ibv_grh header = {.version_tclass_flow = htobe32(6u << 28 | wqe->av.tclass << 20 | flow),
                             .paylen = htobe16((wqe->length + 3) / 4 * 4 + HEADERS_AND_CRC),
                             .next_hdr = IBA_TRANSPORT,
                             .hop_limit = wqe->av.hop_limit};
    int device = sender->object.context->device, index = path_of_datagram(device, &wqe->av).source_index;
    gid_of(device, index, &header.sgid);
    memcpy(header.dgid.raw, wqe->av.rgid, sizeof header.dgid);
    if (model_of(device)->ethernet && index % 2)
        header.next_hdr = IPPROTO_UDP;
    return header.next_hdr == IPPROTO_UDP && !header.sgid.raw[0] ? as_ipv4(&header) : header;
}

static struct mlx5_cqe64 arrival(const struct qp *qp, const struct qp *sender, const struct wqe *wqe,
                                 const struct receive *receive, int kind)
{
    bool is_datagram = qp->type == IBV_QPT_UD;
    uint32_t level = (is_datagram ? wqe->av.stat_rate_sl : sender->attributes.dest.sl) & 0xf;
    uint32_t grh =
        is_datagram && path_of_datagram(sender->object.context->device, &wqe->av).is_global ? HAS_GRH : 0;
    return (struct mlx5_cqe64){
        .slid = htobe16(lid_of(sender->object.context->device)),
        .flags_rqpn = htobe32(grh | level << 24 | sender->number),
        .srqn_uidx = htobe32(qp->user_index),
        .imm_inval_pkey = kind == MLX5_CQE_RESP_SEND ? htobe32(qp->attributes.pkey_index) : wqe->immediate,
        .byte_cnt = htobe32(wqe->length + (is_datagram ? GRH_BYTES : 0)),
        .sop_drop_qpn = htobe32(qp->number),
        .wqe_counter = htobe16(receive->counter),
        .op_own = kind << 4 | (wqe->flags & MLX5_WQE_CTRL_SOLICITED ? SOLICITED : 0),
    };
}

static int accept_send(struct qp *qp, const struct qp *sender, const struct wqe *wqe, const uint8_t *payload)
{
    struct receive receive;
    if (!take_receive(qp, &receive))
        return NOT_READY;
    int kind = wqe->opcode == MLX5_OPCODE_SEND       ? MLX5_CQE_RESP_SEND
               : wqe->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM
                                                     : MLX5_CQE_RESP_SEND_INV;
    struct mlx5_cqe64 cqe = arrival(qp, sender, wqe, &receive, kind);
    int syndrome = fit(qp, &receive, be32toh(cqe.byte_cnt));
    if (!syndrome && kind == MLX5_CQE_RESP_SEND_INV && !window_invalidate(qp, be32toh(wqe->immediate)))
        syndrome = MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR;
    if (syndrome) {
        cq_push_error(qp->receive_cq, qp, MLX5_CQE_RESP_ERR, receive.counter, 0, syndrome);
        qp_fail(qp);
        return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
                                                              : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
    }
    if (be32toh(cqe.flags_rqpn) & HAS_GRH) {
        struct ibv_grh header = route_header(sender, wqe);
        place(qp, &receive, 0, &header, sizeof header);
    }
    bool in_cqe = qp->scatters_receives && wqe->length <= qp->receive_cq->entry_bytes / 2;
    if (!in_cqe)
        place(qp, &receive, qp->type == IBV_QPT_UD ? GRH_BYTES : 0, payload, wqe->length);
    cq_push(qp->receive_cq, &cqe, payload, in_cqe ? wqe->length : 0);
    return 0;
}

/* A refusal ends a reliable connection. UC just drops the message. */
static int refuse(struct qp *qp, enum ibv_event_type event, int syndrome)
{
    if (qp->type == IBV_QPT_RC) {
        event_async(&qp->object, event);
        qp_fail(qp);
    }
    return syndrome;
}

static int check_access(struct qp *qp, struct segment *target, uint32_t access)
{
    bool has_resources = access == IBV_ACCESS_REMOTE_WRITE || qp->attributes.max_dest_rd_atomic;
    if (!has_resources || (access == IBV_ACCESS_REMOTE_ATOMIC && target->address % 8))
        return refuse(qp, IBV_EVENT_QP_REQ_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
    if (!(qp->attributes.qp_access_flags & access) ||
        (target->length && !translate(qp->pd, target, access) && !window_translate(qp, target, access)))
        return refuse(qp, IBV_EVENT_QP_ACCESS_ERR, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
    return 0;
}

static int accept_write(struct qp *qp, const struct qp *sender, const struct wqe *wqe, uint64_t address,
                        const uint8_t *payload)
{
    struct receive receive;
    bool has_immediate = wqe->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    if (has_immediate && !take_receive(qp, &receive))
        return NOT_READY;
    struct context *context = qp->object.context;
    (is_in_order(context) ? dma_write : dma_write_backwards)(context, address, payload, wqe->length);
    if (has_immediate) {
        struct mlx5_cqe64 cqe = arrival(qp, sender, wqe, &receive, MLX5_CQE_RESP_WR_IMM);
        cq_push(qp->receive_cq, &cqe, NULL, 0);
    }
    return 0;
}

/* Atomic against other requests, and not against the owner's processors: IBV_ATOMIC_HCA. */
static void accept_atomic(struct qp *qp, const struct wqe *wqe, uint64_t address, uint8_t *payload)
{
    uint64_t old = 0;
    bool adds = wqe->opcode == MLX5_OPCODE_ATOMIC_FA;
    dma_read(qp->object.context, address, &old, sizeof old);
    uint64_t new = adds ? old + wqe->swap_or_add : wqe->swap_or_add;
    if (adds || old == wqe->compare)
        dma_write(qp->object.context, address, &new, sizeof new);
    memcpy(payload, &old, sizeof old);
}

static int accept_request(struct qp *qp, const struct qp *sender, const struct wqe *wqe, uint8_t *payload)
{
    struct segment target = {.address = wqe->remote.address, .length = wqe->length, .key = wqe->remote.key};
    int refusal;
    switch (wqe->opcode) {
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM:
        refusal = check_access(qp, &target, IBV_ACCESS_REMOTE_WRITE);
        return refusal ?: accept_write(qp, sender, wqe, target.address, payload);
    case MLX5_OPCODE_RDMA_READ:
        if (!(refusal = check_access(qp, &target, IBV_ACCESS_REMOTE_READ)))
            dma_read(qp->object.context, target.address, payload, target.length);
        return refusal;
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA:
        if (!(refusal = check_access(qp, &target, IBV_ACCESS_REMOTE_ATOMIC)))
            accept_atomic(qp, wqe, target.address, payload);
        return refusal;
    default:
        return accept_send(qp, sender, wqe, payload);
    }
}

/* `payload` holds what is sent, or takes what is fetched. Returns the outcome that the requester sees. */
int respond(struct qp *qp, const struct qp *sender, const struct wqe *wqe, uint8_t *payload)
{
    if (qp->attributes.qp_state == IBV_QPS_RTR && qp->type != IBV_QPT_UD && !qp->established) {
        qp->established = true;
        event_async(&qp->object, IBV_EVENT_COMM_EST);
    }
    int outcome = accept_request(qp, sender, wqe, payload);
    return qp->object.context->dead ? NO_ANSWER : outcome;
}
