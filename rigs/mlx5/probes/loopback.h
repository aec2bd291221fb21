/* An RC queue pair on mlx5_0 that is connected to itself, with its queues laid open. */
#pragma once

#include <immintrin.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>

#include "probe.h"

enum { DEPTH = 64 };

struct loopback {
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct mlx5dv_qp queues;
    struct mlx5dv_cq completions;
    uint32_t consumed, half;
    uint16_t produced;
    uint64_t source, target[32];
};

static inline void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
    struct ibv_port_attr port;
    NEED(!ibv_query_port(qp->context, 1, &port));
    struct ibv_qp_attr to = {.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .port_num = 1,
                             .path_mtu = IBV_MTU_4096,
                             .dest_qp_num = peer->qp_num,
                             .ah_attr = {.dlid = port.lid, .port_num = 1},
                             .min_rnr_timer = 12,
                             .timeout = 14,
                             .retry_cnt = 7,
                             .rnr_retry = 7};
    to.qp_state = IBV_QPS_INIT;
    NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &to,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                            IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    NEED(!ibv_modify_qp(qp, &to,
                        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                            IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline struct ibv_pd *open_domain(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    NEED(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    NEED(pd);
    return pd;
}

static inline void loopback_open(struct loopback *it)
{
    struct ibv_pd *pd = open_domain();
    struct ibv_cq *cq = ibv_create_cq(pd->context, DEPTH - 1, NULL, NULL, 0);
    NEED(cq);
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, 60}, .qp_type = IBV_QPT_RC};
    NEED(it->qp = ibv_create_qp(pd, &wanted));
    NEED(it->mr = ibv_reg_mr(pd, it, sizeof *it, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    connect_to(it->qp, it->qp);
    struct mlx5dv_obj objects = {.qp = {it->qp, &it->queues}, .cq = {cq, &it->completions}};
    NEED(!mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
}

/* An RDMA write with inline data that fits one block. */
struct small_write {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    __be32 inline_length;
    uint8_t data[28];
};

static inline struct small_write *build_write(struct loopback *it, uint8_t flags)
{
    struct small_write *wqe = it->queues.sq.buf;
    wqe += it->produced & (it->queues.sq.wqe_cnt - 1);
    wqe->control =
        (struct mlx5_wqe_ctrl_seg){.opmod_idx_opcode = htobe32(it->produced++ << 8 | MLX5_OPCODE_RDMA_WRITE),
                                   .qpn_ds = htobe32(it->qp->qp_num << 8 | 3),
                                   .fm_ce_se = flags};
    wqe->remote = (struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)it->target), htobe32(it->mr->rkey), 0};
    wqe->inline_length = htobe32(MLX5_INLINE_SEG | sizeof it->source);
    __builtin_memcpy(wqe->data, &it->source, sizeof it->source);
    return wqe;
}

static inline void write_record(struct loopback *it)
{
    __asm__ volatile("" ::: "memory");
    *(volatile __be32 *)&it->queues.dbrec[MLX5_SND_DBR] = htobe32(it->produced);
}

/* Writes this many words of a WQE to the BlueFlame register: 1 for a plain doorbell, 8 for a copy. */
static inline void write_register(struct loopback *it, const void *wqe, int words)
{
    typedef uint64_t __attribute__((may_alias)) word;
    volatile word *to = (void *)((char *)it->queues.bf.reg + it->half);
#pragma GCC unroll 8
    for (int i = 0; i < words; i++)
        to[i] = ((const word *)wqe)[i];
    _mm_sfence();
    it->half ^= it->queues.bf.size;
}

static inline void ring(struct loopback *it, const void *wqe, int words)
{
    write_record(it);
    _mm_sfence();
    write_register(it, wqe, words);
}

/* The next CQE, or NULL. It stays valid until `release_cqes`. */
static inline struct mlx5_cqe64 *next_cqe(struct loopback *it)
{
    struct mlx5_cqe64 *cqe = it->completions.buf;
    cqe += it->consumed & (it->completions.cqe_cnt - 1);
    uint8_t op_own = __atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE);
    bool lap = it->consumed & it->completions.cqe_cnt;
    if (op_own >> 4 == MLX5_CQE_INVALID || (op_own & MLX5_CQE_OWNER_MASK) != lap)
        return NULL;
    it->consumed++;
    return cqe;
}

static inline void release_cqes(struct loopback *it)
{
    __atomic_store_n(&it->completions.dbrec[0], htobe32(it->consumed & 0xffffff), __ATOMIC_RELEASE);
}
