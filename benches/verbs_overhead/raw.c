/*
 * usage: raw send|write|receive ROUNDS. The baseline: one request and its completion, straight through the
 * ops table. Each work request is cleared once; a round writes only what describes it, and checks what it
 * polls. Prints the instructions of all rounds.
 */
#include <string.h>

#include "../../rigs/mlx5/probes/loopback.h"

static struct buffer {
    char bytes[64];
    uint32_t length, lkey;
} memory = {.length = 8};

static struct {
    uint64_t address;
    uint32_t rkey;
} remote;

static struct ibv_qp *near, *far;
static long rounds;
static __typeof__(mlx5rig_uncounted) *uncounted;

static inline struct ibv_wc *complete(struct ibv_cq *cq, struct ibv_wc *wc)
{
    NEED(ibv_poll_cq(cq, 16, wc) > 0 && wc->status == IBV_WC_SUCCESS);
    return wc;
}

/* Keeps one receive posted. */
static void far_end_receives(void *is_started)
{
    struct ibv_sge sge = {(uintptr_t)memory.bytes, sizeof memory.bytes, memory.lkey};
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    if (ibv_poll_cq(far->recv_cq, 1, &(struct ibv_wc){0}) || !is_started)
        NEED(!ibv_post_recv(far, &wr, &bad));
}

static void far_end_sends(void *unused)
{
    struct ibv_sge sge = {(uintptr_t)memory.bytes, 8, memory.lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
    (void)unused;
    wr.send_flags = IBV_SEND_SIGNALED;
    NEED(!ibv_post_send(far, &wr, &bad) && ibv_poll_cq(far->send_cq, 1, &(struct ibv_wc){0}) == 1);
}

static inline __attribute__((always_inline)) void post_all(struct buffer *buffer, enum ibv_wr_opcode opcode)
{
    struct ibv_sge sge;
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    struct ibv_qp *qp = near;
    struct ibv_cq *cq = qp->send_cq;
    struct ibv_wc wc[16];
    for (long left = rounds; left--;) {
        uncounted(far_end_receives, buffer);
        sge = (struct ibv_sge){(uintptr_t)buffer->bytes, buffer->length, buffer->lkey};
        wr.wr_id = (uintptr_t)buffer;
        wr.opcode = opcode;
        wr.send_flags = IBV_SEND_SIGNALED;
        if (opcode == IBV_WR_RDMA_WRITE) {
            wr.wr.rdma.remote_addr = remote.address;
            wr.wr.rdma.rkey = remote.rkey;
        }
        NEED(!ibv_post_send(qp, &wr, &bad));
        buffer = (struct buffer *)complete(cq, wc)->wr_id;
    }
}

static void sends(void *buffer)
{
    post_all(buffer, IBV_WR_SEND);
}

static void writes(void *buffer)
{
    post_all(buffer, IBV_WR_RDMA_WRITE);
}

static void receives(void *first)
{
    struct buffer *buffer = first;
    struct ibv_sge sge;
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    struct ibv_qp *qp = near;
    struct ibv_cq *cq = qp->recv_cq;
    struct ibv_wc wc[16];
    for (long left = rounds; left--;) {
        sge = (struct ibv_sge){(uintptr_t)buffer->bytes, sizeof buffer->bytes, buffer->lkey};
        wr.wr_id = (uintptr_t)buffer;
        NEED(!ibv_post_recv(qp, &wr, &bad));
        uncounted(far_end_sends, NULL);
        buffer = (struct buffer *)complete(cq, wc)->wr_id;
        buffer->length = wc->byte_len;
    }
}

/* As the safe layer's defaults have it. */
static struct ibv_qp *create(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 128, NULL, NULL, 0);
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, 220}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = cq ? ibv_create_qp(pd, &wanted) : NULL;
    NEED(qp);
    return qp;
}

int main(int argc, char **argv)
{
    NEED(argc == 3 && (uncounted = dlsym(RTLD_DEFAULT, "mlx5rig_uncounted")));
    rounds = atol(argv[2]);
    struct ibv_pd *pd = open_domain();
    struct ibv_mr *mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    NEED(mr);
    memory.lkey = mr->lkey, remote.address = (uintptr_t)memory.bytes, remote.rkey = mr->rkey;
    near = create(pd), far = create(pd);
    connect_to(near, far), connect_to(far, near);
    far_end_receives(NULL);
    void (*loop)(void *) = !strcmp(argv[1], "receive") ? receives : !strcmp(argv[1], "send") ? sends : writes;
    printf("%lu\n", count(argv[1], loop, &memory).instructions);
}
