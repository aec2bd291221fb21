/*
 * The baseline: one request and its completion, straight through the ops table. Each work request
 * is cleared once; a round writes only what describes it, and checks what it polls.
 */
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { if (!(condition)) abort(); } while (0)

struct buffer {
	char bytes[64];
	uint32_t length, lkey;
};

struct {
	uint64_t address;
	uint32_t rkey;
} remote = { 0x1000, 1 };

static inline struct ibv_wc *complete(struct ibv_cq *cq, struct ibv_wc *wc)
{
	CHECK(ibv_poll_cq(cq, 16, wc) > 0 && wc->status == IBV_WC_SUCCESS);
	return wc;
}

static inline __attribute__((always_inline)) void
sends(struct ibv_qp *qp, struct buffer *buffer, enum ibv_wr_opcode opcode, long rounds)
{
	struct ibv_sge sge;
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_cq *cq = qp->send_cq;
	struct ibv_wc wc[16];

	while (rounds--) {
		sge = (struct ibv_sge){ (uintptr_t)buffer->bytes, buffer->length, buffer->lkey };
		wr.wr_id = (uintptr_t)buffer;
		wr.opcode = opcode;
		wr.send_flags = IBV_SEND_SIGNALED;
		if (opcode == IBV_WR_RDMA_WRITE) {
			wr.wr.rdma.remote_addr = remote.address;
			wr.wr.rdma.rkey = remote.rkey;
		}
		CHECK(!ibv_post_send(qp, &wr, &bad));
		buffer = (struct buffer *)complete(cq, wc)->wr_id;
	}
}

static void receives(struct ibv_qp *qp, struct buffer *buffer, long rounds)
{
	struct ibv_sge sge;
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_cq *cq = qp->recv_cq;
	struct ibv_wc wc[16];

	while (rounds--) {
		sge = (struct ibv_sge){ (uintptr_t)buffer->bytes, sizeof buffer->bytes, buffer->lkey };
		wr.wr_id = (uintptr_t)buffer;
		CHECK(!ibv_post_recv(qp, &wr, &bad));
		buffer = (struct buffer *)complete(cq, wc)->wr_id;
		buffer->length = wc->byte_len;
	}
}

int main(int argc, char **argv)
{
	static struct buffer buffer = { .length = 8 };
	struct ibv_device **device = ibv_get_device_list(&(int){ 0 });

	CHECK(argc == 3 && device);
	while (*device && strcmp((*device)->name, "null0"))
		device++;
	CHECK(*device);

	struct ibv_context *context = ibv_open_device(*device);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 128, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 64, 64, 1, 1, 0 },
	});

	CHECK(qp);
	if (!strcmp(argv[1], "receive"))
		receives(qp, &buffer, atol(argv[2]));
	else if (!strcmp(argv[1], "send"))
		sends(qp, &buffer, IBV_WR_SEND, atol(argv[2]));
	else
		sends(qp, &buffer, IBV_WR_RDMA_WRITE, atol(argv[2]));
	return 0;
}
