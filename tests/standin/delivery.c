/*
 * Carries out work requests, inside the call that posts them. There is no clock: what hardware would
 * retry either waits until the peer is ready (a peer in INIT, rnr_retry 7) or fails at once.
 */
#include "standin.h"

enum { WAITS = -1 };

static bool take_one(atomic_long *count) { return *count > 0 && atomic_fetch_sub(count, 1); }

enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode)
{
	switch (opcode) {
	case IBV_WR_RDMA_WRITE: case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
	case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
	case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
	case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
	default: return IBV_WC_SEND;
	}
}

static struct qp *find_qp(const struct ibv_ah_attr *path, uint32_t number, enum ibv_qp_type type)
{
	for (struct qp *qp = all_qps; qp; qp = qp->next)
		if (qp->ibv.qp_num == number)
			return qp->ibv.qp_type == type && qp->ibv.state != IBV_QPS_RESET && qp->ibv.state != IBV_QPS_ERR &&
			       path_leads_to(path, qp) ? qp : NULL;
	return NULL;
}

static int scatter(struct ibv_pd *pd, const struct ibv_sge *list, int count, const char *bytes, size_t length)
{
	for (int i = 0; i < count && length; i++) {
		size_t part = length < list[i].length ? length : list[i].length;
		char *to = translate(pd, list[i].lkey, list[i].addr, part, IBV_ACCESS_LOCAL_WRITE);

		if (!to)
			return IBV_WC_LOC_PROT_ERR;
		memmove(to, bytes, part);
		bytes += part, length -= part;
	}
	return length ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
}

/* The request's payload in one piece, with room for a route header before it; NULL for a bad key. */
static char *gather(struct qp *qp, const struct send *send)
{
	static char *buffer;
	static size_t size;

	if (size < GRH + (size_t)send->length)
		buffer = realloc(buffer, size = GRH + (size_t)send->length);
	char *to = buffer + GRH;
	if (send->wr.send_flags & IBV_SEND_INLINE)
		return memcpy(to, send->inline_bytes, send->length);
	for (const struct ibv_sge *part = send->list; part < send->list + send->wr.num_sge; to += part++->length) {
		char *from = translate(qp->ibv.pd, part->lkey, part->addr, part->length, 0);

		if (!from)
			return NULL;
		memcpy(to, from, part->length);
	}
	return buffer + GRH;
}

static struct receives *receives_of(struct qp *qp) { return qp->ibv.srq ? &((struct srq *)qp->ibv.srq)->queue : &qp->queue; }
static bool can_receive(struct qp *qp) { return receives_of(qp)->head != receives_of(qp)->tail; }

void flush_receives(struct qp *qp)
{
	while (qp->queue.head != qp->queue.tail) {
		uint64_t wr_id = qp->queue.ring[qp->queue.head++ % qp->queue.depth].wr_id;

		complete(qp->ibv.recv_cq, (struct cqe){{.wr_id = wr_id, .status = IBV_WC_WR_FLUSH_ERR}, .qp = qp}, false);
	}
}

/* Uses up a receive of `peer`, for `length` bytes; `wc` has all that depends on the sender. */
static int receive(struct qp *peer, const struct send *send, struct ibv_wc wc, const char *bytes, size_t length)
{
	struct srq *srq = (struct srq *)peer->ibv.srq;
	struct receives *queue = receives_of(peer);
	struct receive *taken = &queue->ring[queue->head++ % queue->depth];

	wc.wr_id = taken->wr_id;
	wc.status = scatter(srq ? srq->ibv.pd : peer->ibv.pd, taken->list, taken->count, bytes, length);
	if (send->wr.opcode != IBV_WR_SEND)
		wc.wc_flags |= IBV_WC_WITH_IMM, wc.imm_data = send->wr.imm_data;
	complete(peer->ibv.recv_cq, (struct cqe){wc, .qp = peer}, send->wr.send_flags & IBV_SEND_SOLICITED);
	if (srq && queue->tail - queue->head < srq->limit) {
		srq->limit = 0;
		raise_event(srq->ibv.context, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
	}
	if (!wc.status)
		return IBV_WC_SUCCESS;
	fail_qp(peer);
	return wc.status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static int send_datagram(struct qp *qp, const struct send *send)
{
	const struct ibv_ah_attr *path = &((struct address *)send->wr.wr.ud.ah)->attr;
	struct qp *peer = find_qp(path, send->wr.wr.ud.remote_qpn, IBV_QPT_UD);
	char *bytes = gather(qp, send);
	struct ibv_gid_entry source;

	if (!bytes)
		return IBV_WC_LOC_PROT_ERR;
	if (send->length > (model_of(qp->ibv.context)->ethernet ? 1024 : 4096))
		return IBV_WC_LOC_LEN_ERR;
	if (take_one(&standin_lose_ud) || !peer || peer->ibv.state == IBV_QPS_INIT ||
	    peer->attr.qkey != send->wr.wr.ud.remote_qkey || !can_receive(peer))
		return IBV_WC_SUCCESS;

	struct ibv_grh *header = memset(bytes - GRH, 0x5a, GRH);
	struct ibv_wc wc = {
		.opcode = IBV_WC_RECV, .byte_len = GRH + send->length, .src_qp = qp->ibv.qp_num,
		.slid = lid_of(qp->ibv.context, qp->attr.port_num), .sl = path->sl,
	};
	if (path->is_global && gid_of(qp->ibv.context, path->port_num, path->grh.sgid_index, &source)) {
		*header = (struct ibv_grh){.version_tclass_flow = htobe32(6u << 28), .sgid = source.gid, .dgid = path->grh.dgid};
		wc.wc_flags = IBV_WC_GRH;
	}
	receive(peer, send, wc, bytes - GRH, wc.byte_len);
	return IBV_WC_SUCCESS;
}

static int refuse(struct qp *peer, int status)
{
	if (peer->ibv.qp_type == IBV_QPT_RC) {
		raise_event(peer->ibv.context, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR, peer);
		fail_qp(peer);
	}
	return status;
}

static char *reach(struct qp *peer, uint32_t key, uint64_t address, uint32_t length, unsigned access)
{
	static char nothing;

	if (!(peer->attr.qp_access_flags & access))
		return NULL;
	return length ? translate(peer->ibv.pd, key, address, length, access) : &nothing;
}

static int push(struct qp *qp, struct qp *peer, const struct send *send)
{
	const struct ibv_send_wr *wr = &send->wr;
	struct ibv_wc wc = {.opcode = IBV_WC_RECV, .byte_len = send->length};
	char *bytes = gather(qp, send);

	if (!bytes)
		return IBV_WC_LOC_PROT_ERR;
	if (wr->opcode != IBV_WR_RDMA_WRITE && !can_receive(peer))
		return qp->attr.rnr_retry == 7 ? WAITS : IBV_WC_RNR_RETRY_EXC_ERR;
	if (completion_opcode(wr->opcode) == IBV_WC_SEND)
		return receive(peer, send, wc, bytes, send->length);

	char *to = reach(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, send->length, IBV_ACCESS_REMOTE_WRITE);
	if (!to)
		return refuse(peer, IBV_WC_REM_ACCESS_ERR);
	if (send->length) {
		memcpy(to, bytes, send->length - 1);
		__atomic_store_n(to + send->length - 1, bytes[send->length - 1], __ATOMIC_RELEASE);
	}
	wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	return wr->opcode == IBV_WR_RDMA_WRITE ? IBV_WC_SUCCESS : receive(peer, send, wc, NULL, 0);
}

static int pull(struct qp *qp, struct qp *peer, const struct send *send)
{
	const struct ibv_send_wr *wr = &send->wr;
	bool is_read = wr->opcode == IBV_WR_RDMA_READ;
	uint64_t old = wr->wr.atomic.compare_add;

	if (!peer->attr.max_dest_rd_atomic || (!is_read && (wr->wr.atomic.remote_addr % 8 || send->length != 8)))
		return refuse(peer, IBV_WC_REM_INV_REQ_ERR);
	char *from = is_read ? reach(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, send->length, IBV_ACCESS_REMOTE_READ)
			     : reach(peer, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC);
	if (!from)
		return refuse(peer, IBV_WC_REM_ACCESS_ERR);
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		old = __atomic_fetch_add((uint64_t *)from, old, __ATOMIC_SEQ_CST);
	else if (!is_read)
		__atomic_compare_exchange_n((uint64_t *)from, &old, wr->wr.atomic.swap, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
	return scatter(qp->ibv.pd, send->list, wr->num_sge, is_read ? from : (char *)&old, send->length);
}

static int send_connected(struct qp *qp, const struct send *send)
{
	struct qp *peer = find_qp(&qp->attr.ah_attr, qp->attr.dest_qp_num, qp->ibv.qp_type);
	enum ibv_wc_opcode opcode = completion_opcode(send->wr.opcode);

	if (!peer || (qp->ibv.qp_type == IBV_QPT_RC && take_one(&standin_lose_rc)))
		return IBV_WC_RETRY_EXC_ERR;
	if (peer->ibv.state == IBV_QPS_INIT)
		return WAITS;
	if (peer->attr.dest_qp_num != qp->ibv.qp_num || !path_leads_to(&peer->attr.ah_attr, qp) || peer->attr.rq_psn != qp->attr.sq_psn)
		return IBV_WC_RETRY_EXC_ERR;
	if (peer->attr.path_mtu != qp->attr.path_mtu || peer->attr.max_dest_rd_atomic < qp->attr.max_rd_atomic)
		misuse("the two ends disagree about the path MTU or the number of outstanding reads");
	return opcode == IBV_WC_SEND || opcode == IBV_WC_RDMA_WRITE ? push(qp, peer, send) : pull(qp, peer, send);
}

static int execute(struct qp *qp, const struct send *send)
{
	if (qp->ibv.state != IBV_QPS_RTS)
		return IBV_WC_WR_FLUSH_ERR;
	if (qp->ibv.qp_type == IBV_QPT_UD)
		return send_datagram(qp, send);
	int status = send_connected(qp, send);
	/* A UC sender hears nothing from its peer. */
	return qp->ibv.qp_type == IBV_QPT_RC || status == IBV_WC_LOC_PROT_ERR ? status : IBV_WC_SUCCESS;
}

/* Whether a request failed, which may end the wait of another queue pair's. */
static bool run_queue(struct qp *qp)
{
	bool failed = false;

	while (qp->executed != qp->posted) {
		struct send *send = &qp->sends[qp->executed % qp->cap.max_send_wr];
		int status = execute(qp, send);

		if (status == WAITS)
			break;
		qp->executed++;
		struct ibv_wc wc = {.wr_id = send->wr.wr_id, .status = status, .opcode = completion_opcode(send->wr.opcode)};
		if (wc.opcode != IBV_WC_SEND && wc.opcode != IBV_WC_RDMA_WRITE)
			wc.byte_len = send->length;
		if (status || send->wr.send_flags & IBV_SEND_SIGNALED)
			complete(qp->ibv.send_cq, (struct cqe){wc, qp, qp->executed, .is_send = true}, false);
		if (status && qp->ibv.qp_type == IBV_QPT_RC)
			fail_qp(qp);
		else if (status && qp->ibv.state == IBV_QPS_RTS)
			qp->ibv.state = IBV_QPS_SQE;
		failed |= status;
	}
	return failed;
}

void run_waiting_sends(void)
{
	for (struct qp *qp = all_qps; qp;)
		qp = run_queue(qp) ? all_qps : qp->next;
}

void run_sends(struct qp *qp)
{
	if (run_queue(qp))
		run_waiting_sends();
}
