/* Queue pairs: creation, and changes of state with the checks that the kernel makes. */
#include "standin.h"

struct qp *all_qps;

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	LOCKED;
	static uint32_t last_number = 0x100;
	const struct model *model = model_of(pd->context);
	struct ibv_qp_cap *cap = &init->cap;
	long live = 0;

	for (struct qp *other = all_qps; other; other = other->next)
		live++;
	if (standin_max_qp && live + 1 >= standin_max_qp)
		return fail(ENOMEM);
	if (model->grants_no_inline)
		cap->max_inline_data = 0;
	if (cap->max_inline_data > (init->qp_type == IBV_QPT_UD ? model->inline_datagram : model->inline_connected))
		return fail(EINVAL);
	if (!cap->max_send_wr || cap->max_send_wr > MAX_WR || cap->max_recv_wr > MAX_WR ||
	    cap->max_send_sge > MAX_SGE || cap->max_recv_sge > MAX_SGE || (init->srq && init->qp_type == IBV_QPT_UC))
		return fail(EINVAL);

	struct qp *qp = new_object(sizeof *qp, &((struct domain *)pd)->children);
	qp->ibv = (struct ibv_qp){
		.context = pd->context, .pd = pd, .send_cq = init->send_cq, .recv_cq = init->recv_cq,
		.srq = init->srq, .qp_num = ++last_number, .qp_type = init->qp_type,
	};
	qp->cap = *cap;
	qp->sends = calloc(cap->max_send_wr, sizeof *qp->sends);
	qp->queue = (struct receives){calloc(cap->max_recv_wr, sizeof(struct receive)), .depth = cap->max_recv_wr, .max_sge = cap->max_recv_sge};
	((struct cq *)init->send_cq)->users++;
	((struct cq *)init->recv_cq)->users++;
	if (init->srq)
		((struct srq *)init->srq)->users++;
	qp->next = all_qps;
	all_qps = qp;
	return &qp->ibv;
}

static void reset(struct qp *qp)
{
	purge_completions(qp->ibv.send_cq, qp);
	purge_completions(qp->ibv.recv_cq, qp);
	qp->posted = qp->executed = qp->freed = qp->queue.head = qp->queue.tail = 0;
	qp->attr = (struct ibv_qp_attr){0};
	qp->ibv.state = IBV_QPS_RESET;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	LOCKED;
	struct qp *qp = (struct qp *)ibv, **link = &all_qps;

	if (standin_fail_destroy_qp)
		return EBUSY;
	while (*link != qp)
		link = &(*link)->next;
	*link = qp->next;
	reset(qp);
	run_waiting_sends();
	settle_events(ibv->context, qp, &qp->unacked);
	((struct cq *)ibv->send_cq)->users--;
	((struct cq *)ibv->recv_cq)->users--;
	if (ibv->srq)
		((struct srq *)ibv->srq)->users--;
	free(qp->sends);
	free(qp->queue.ring);
	free_object(qp, &((struct domain *)ibv->pd)->children);
	return standin_was_reset ? EIO : 0;
}

void fail_qp(struct qp *qp)
{
	if (qp->ibv.state == IBV_QPS_ERR)
		return;
	qp->ibv.state = IBV_QPS_ERR;
	flush_receives(qp);
	if (qp->ibv.srq)
		raise_event(qp->ibv.context, IBV_EVENT_QP_LAST_WQE_REACHED, qp);
}

/* The attributes besides the state that ibv_modify_qp(3) requires; -1 if there is no such step. */
static int required_mask(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to)
{
	bool rc = type == IBV_QPT_RC, ud = type == IBV_QPT_UD;

	if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return 0;
	if (from == IBV_QPS_RESET && to == IBV_QPS_INIT)
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (from == IBV_QPS_INIT && to == IBV_QPS_RTR)
		return ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
		return IBV_QP_SQ_PSN | (rc ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT : 0);
	return (from == IBV_QPS_RTS || from == IBV_QPS_SQE) && to == IBV_QPS_RTS ? 0 : -1;
}

static int check_values(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	const struct model *model = model_of(qp->ibv.context);

	if ((attr->rq_psn | attr->sq_psn | attr->dest_qp_num) >> 24 || (attr->retry_cnt | attr->rnr_retry) > 7 ||
	    (attr->timeout | attr->min_rnr_timer) > 31)
		return misuse("an attribute has more bits than its field");
	if (mask & IBV_QP_PORT && (attr->port_num < 1 || attr->port_num > 2 || !model->ports[attr->port_num - 1]))
		return EINVAL;
	if (attr->pkey_index > 1 || attr->max_rd_atomic > MAX_READS || attr->max_dest_rd_atomic > MAX_READS)
		return EINVAL;
	if (attr->qkey >> 31)
		return EPERM;
	if (!(mask & IBV_QP_AV))
		return 0;
	if (attr->ah_attr.port_num != qp->attr.port_num)
		return misuse("a path starts at another port than its queue pair's");
	if (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > (model->ethernet ? IBV_MTU_1024 : IBV_MTU_4096))
		return EINVAL;
	return check_path(qp->ibv.context, &attr->ah_attr);
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
	LOCKED;
	struct qp *qp = (struct qp *)ibv;
	int required = required_mask(ibv->qp_type, ibv->state, attr->qp_state);

	if (required < 0)
		return EINVAL;
	if (mask != (required | IBV_QP_STATE))
		return misuse("the attribute mask is not the one that this change of state requires");
	int error = check_values(qp, attr, mask);
	if (error)
		return error;

#define KEEP(bit, field) if (mask & IBV_QP_##bit) qp->attr.field = attr->field
	KEEP(PKEY_INDEX, pkey_index); KEEP(PORT, port_num); KEEP(QKEY, qkey); KEEP(ACCESS_FLAGS, qp_access_flags);
	KEEP(AV, ah_attr); KEEP(PATH_MTU, path_mtu); KEEP(DEST_QPN, dest_qp_num); KEEP(RQ_PSN, rq_psn);
	KEEP(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic); KEEP(MIN_RNR_TIMER, min_rnr_timer); KEEP(SQ_PSN, sq_psn);
	KEEP(MAX_QP_RD_ATOMIC, max_rd_atomic); KEEP(RETRY_CNT, retry_cnt); KEEP(RNR_RETRY, rnr_retry); KEEP(TIMEOUT, timeout);
	if (attr->qp_state == IBV_QPS_RESET)
		reset(qp);
	else if (attr->qp_state == IBV_QPS_ERR)
		fail_qp(qp);
	else
		ibv->state = attr->qp_state;
	run_waiting_sends();
	return 0;
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	LOCKED;
	(void)mask;
	*attr = ((struct qp *)ibv)->attr;
	attr->qp_state = ibv->state;
	init->cap = attr->cap = ((struct qp *)ibv)->cap;
	return 0;
}

#ifndef STANDIN_OLD
/* As mlx5 with rdma-core 36: no before RTS, and no for any flag. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	LOCKED;
	return model_of(qp->context)->in_order && qp->state == IBV_QPS_RTS && opcode == IBV_WR_RDMA_WRITE && !flags;
}
#endif

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid) { return (void)qp, (void)group, (void)lid, EOPNOTSUPP; }
int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid) { return (void)qp, (void)group, (void)lid, EOPNOTSUPP; }
