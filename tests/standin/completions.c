/* Completion queues and their channels. */
#include "standin.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

static unsigned *children_of(struct ibv_context *context) { return &((struct context *)context)->children; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	LOCKED;
	int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);

	if (fd < 0)
		return NULL;
	struct channel *channel = new_object(sizeof *channel, children_of(context));
	channel->ibv = (struct ibv_comp_channel){.context = context, .fd = fd};
	return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	LOCKED;
	if (channel->refcnt)
		return EBUSY;
	close(channel->fd);
	free_object(channel, children_of(channel->context));
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context, struct ibv_comp_channel *channel, int vector)
{
	LOCKED;
	unsigned size = 1;

	if (entries < 1 || entries >= MAX_CQE || vector)
		return fail(EINVAL);
	while (size < (unsigned)entries)
		size *= 2;
	struct cq *cq = new_object(sizeof *cq, children_of(context));
	cq->ibv = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = entries};
	cq->ring = calloc(size, sizeof *cq->ring);
	cq->mask = size - 1;
	if (channel)
		channel->refcnt++;
	return &cq->ibv;
}

static void read_event(struct cq *cq)
{
	struct cq **link = &((struct channel *)cq->ibv.channel)->fired;
	eventfd_t one;

	while (*link != cq)
		link = &(*link)->next_fired;
	*link = cq->next_fired;
	cq->unread = false;
	eventfd_read(cq->ibv.channel->fd, &one);
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
	LOCKED;
	struct cq *cq = (struct cq *)ibv;

	if (cq->users)
		return EBUSY;
	if (cq->unread)
		read_event(cq);
	settle_events(ibv->context, cq, &cq->unacked);
	if (ibv->channel)
		ibv->channel->refcnt--;
	free(cq->ring);
	free_object(cq, children_of(ibv->context));
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **fired, void **cq_context)
{
	LOCKED;
	struct cq *cq = ((struct channel *)channel)->fired;

	if (!cq) {
		if (!(fcntl(channel->fd, F_GETFL) & O_NONBLOCK))
			misuse("reading a completion event would block");
		return errno = EAGAIN, -1;
	}
	read_event(cq);
	cq->unacked++;
	*fired = &cq->ibv;
	*cq_context = cq->ibv.cq_context;
	return 0;
}

/* mlx5 numbers its requests by the events read, so one made before the last event is read is lost. */
int standin_req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	LOCKED;
	struct cq *cq = (struct cq *)ibv;

	if (!cq->unread && cq->armed != ARMED)
		cq->armed = solicited_only ? ARMED_SOLICITED : ARMED;
	return 0;
}

void complete(struct ibv_cq *ibv, struct cqe entry, bool solicited)
{
	struct cq *cq = (struct cq *)ibv;
	struct channel *channel = (struct channel *)ibv->channel;

	if (cq->tail - cq->head == (unsigned)ibv->cqe) {
		misuse("a completion queue overran");
		raise_event(ibv->context, IBV_EVENT_CQ_ERR, cq);
		return;
	}
	entry.wc.qp_num = entry.qp->ibv.qp_num;
	if (entry.wc.status) /* these mean nothing after an error */
		entry.wc.opcode = entry.wc.byte_len = entry.wc.wc_flags = 0x5a5a5a5a;
	cq->ring[cq->tail++ & cq->mask] = entry;
	if (channel && (cq->armed == ARMED || (cq->armed && (solicited || entry.wc.status)))) {
		cq->armed = UNARMED;
		cq->unread = true;
		cq->next_fired = channel->fired;
		channel->fired = cq;
		eventfd_write(channel->ibv.fd, 1);
	}
}

/* As mlx5 does when a queue pair is reset or destroyed. */
void purge_completions(struct ibv_cq *ibv, struct qp *qp)
{
	struct cq *cq = (struct cq *)ibv;
	unsigned kept = cq->head;

	for (unsigned i = cq->head; i != cq->tail; i++)
		if (cq->ring[i & cq->mask].qp != qp)
			cq->ring[kept++ & cq->mask] = cq->ring[i & cq->mask];
	cq->tail = kept;
}

int standin_poll_cq(struct ibv_cq *ibv, int count, struct ibv_wc *wc)
{
	LOCKED;
	struct cq *cq = (struct cq *)ibv;
	int found = 0;

	for (; found < count && cq->head != cq->tail; found++) {
		struct cqe *entry = &cq->ring[cq->head++ & cq->mask];

		if (entry->is_send)
			entry->qp->freed = entry->frees_sends_to;
		wc[found] = entry->wc;
	}
	return found;
}
