/* The entries of the ops table that take work requests. */
#include "standin.h"

static int check_list(const struct ibv_sge *list, int count, unsigned most)
{
	if (count < 0 || (unsigned)count > most)
		return misuse("a request has more scatter entries than its queue was granted"), ENOMEM;
	for (int i = 0; i < count; i++)
		if (!list[i].length)
			return misuse("a scatter entry has length 0, which some adapters read as 2 GiB");
	return 0;
}

static int queue_send(struct qp *qp, const struct ibv_send_wr *wr)
{
	bool is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
	bool pushes = is_send || wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	int error = check_list(wr->sg_list, wr->num_sge, qp->cap.max_send_sge);

	if (error)
		return error;
	if (qp->ibv.state < IBV_QPS_RTS)
		return misuse("a send was posted before RTS");
	if (qp->ibv.qp_type == IBV_QPT_UD ? !is_send : qp->ibv.qp_type == IBV_QPT_UC && !pushes)
		return misuse("this kind of queue pair does not have that operation");
	if (!pushes && qp->ibv.state == IBV_QPS_RTS && !qp->attr.max_rd_atomic)
		return misuse("a read or an atomic was posted with max_rd_atomic 0");
	if (qp->posted - qp->freed == qp->cap.max_send_wr)
		return misuse("a send queue is full"), ENOMEM;

	struct send *send = &qp->sends[qp->posted % qp->cap.max_send_wr];
	send->wr = *wr;
	send->length = 0;
	for (int i = 0; i < wr->num_sge; i++) {
		struct ibv_sge part = send->list[i] = wr->sg_list[i];

		if (wr->send_flags & IBV_SEND_INLINE) {
			if (!pushes || part.length > qp->cap.max_inline_data - send->length)
				return misuse("this request cannot be inline"), ENOMEM;
			memcpy(send->inline_bytes + send->length, (void *)(uintptr_t)part.addr, part.length);
		}
		send->length += part.length;
	}
	qp->posted++;
	standin_work_requests++;
	return 0;
}

int standin_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	LOCKED;
	int error = 0;

	while (wr && !(error = queue_send((struct qp *)qp, wr)))
		wr = wr->next;
	if (error)
		*bad = wr;
	standin_doorbells++;
	run_sends((struct qp *)qp);
	return error;
}

static int queue_receives(struct receives *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (; wr; wr = wr->next) {
		int error = check_list(wr->sg_list, wr->num_sge, queue->max_sge);

		if (!error && queue->tail - queue->head == queue->depth)
			misuse("a receive queue is full"), error = ENOMEM;
		if (error)
			return *bad = wr, error;
		struct receive *receive = &queue->ring[queue->tail++ % queue->depth];
		receive->wr_id = wr->wr_id;
		receive->count = wr->num_sge;
		for (int i = 0; i < wr->num_sge; i++)
			receive->list[i] = wr->sg_list[i];
	}
	return 0;
}

int standin_post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	struct qp *qp = (struct qp *)ibv;

	if (ibv->srq || ibv->state == IBV_QPS_RESET)
		return *bad = wr, misuse("a receive was posted in RESET, or beside a shared queue");
	int error = queue_receives(&qp->queue, wr, bad);
	if (ibv->state == IBV_QPS_ERR)
		flush_receives(qp);
	run_waiting_sends();
	return error;
}

int standin_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	int error = queue_receives(&((struct srq *)srq)->queue, wr, bad);

	run_waiting_sends();
	return error;
}

/* The null adapter completes each request at once, with no check, lock, count or copy. */

static void null_complete(struct ibv_cq *ibv, struct ibv_qp *qp, uint64_t wr_id, enum ibv_wc_opcode opcode, uint32_t length)
{
	struct cq *cq = (struct cq *)ibv;
	struct cqe *entry = &cq->ring[cq->tail++ & cq->mask];

	entry->qp = (struct qp *)qp;
	entry->wc = (struct ibv_wc){.wr_id = wr_id, .opcode = opcode, .byte_len = length, .qp_num = qp->qp_num};
}

int standin_null_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	(void)bad;
	for (; wr; wr = wr->next)
		if (wr->send_flags & IBV_SEND_SIGNALED)
			null_complete(qp->send_cq, qp, wr->wr_id, completion_opcode(wr->opcode), 0);
	return 0;
}

int standin_null_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)bad;
	for (; wr; wr = wr->next)
		null_complete(qp->recv_cq, qp, wr->wr_id, IBV_WC_RECV, wr->num_sge ? wr->sg_list->length : 0);
	return 0;
}

int standin_null_poll_cq(struct ibv_cq *ibv, int count, struct ibv_wc *wc)
{
	struct cq *cq = (struct cq *)ibv;
	int found = 0;

	while (found < count && cq->head != cq->tail)
		wc[found++] = cq->ring[cq->head++ & cq->mask].wc;
	return found;
}
