/* Protection domains, memory regions, address handles and shared receive queues. */
#include "standin.h"

#include <sys/resource.h>

enum { REGIONS = 1 << 16 };

static struct region *regions[REGIONS];
static size_t pinned;
static bool fork_safe;

void *new_object(size_t size, unsigned *siblings)
{
	standin_live_objects++;
	if (siblings)
		++*siblings;
	return calloc(1, size);
}

void free_object(void *object, unsigned *siblings)
{
	standin_live_objects--;
	if (siblings)
		--*siblings;
	free(object);
}

static unsigned *children_of(struct ibv_pd *pd) { return &((struct domain *)pd)->children; }

int ibv_fork_init(void) { return fork_safe = true, 0; }

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	LOCKED;
	struct domain *domain = new_object(sizeof *domain, &((struct context *)context)->children);

	domain->ibv.context = context;
	return &domain->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	LOCKED;
	if (*children_of(pd))
		return EBUSY;
	free_object(pd, &((struct context *)pd->context)->children);
	return 0;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, void *start, size_t length, unsigned access)
{
	LOCKED;
	static uint32_t key;
	struct rlimit limit;

	if (!fork_safe)
		misuse("memory was registered before ibv_fork_init");
	if (!length || (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return fail(EINVAL);
	if (standin_enforce_memlock && !getrlimit(RLIMIT_MEMLOCK, &limit) && pinned + length > limit.rlim_cur)
		return fail(ENOMEM);
	for (int tries = 0; regions[++key % REGIONS]; tries++)
		if (tries == REGIONS)
			return fail(ENOMEM);
	struct region *region = regions[key % REGIONS] = new_object(sizeof *region, children_of(pd));
	region->ibv = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = start, .length = length, .lkey = key, .rkey = key | 1u << 31};
	region->access = access;
	pinned += length;
	return &region->ibv;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
	return access & IBV_ACCESS_RELAXED_ORDERING ? fail(EINVAL) : add_region(pd, start, length, access);
}

#ifndef STANDIN_OLD
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access)
{
	return iova == (uintptr_t)start ? add_region(pd, start, length, access) : fail(EINVAL);
}
#endif

int ibv_dereg_mr(struct ibv_mr *mr)
{
	LOCKED;
	regions[mr->lkey % REGIONS] = NULL;
	pinned -= mr->length;
	free_object(mr, children_of(mr->pd));
	return standin_was_reset ? EIO : 0;
}

/* The bytes that a key allows this access to, or NULL. Local and remote keys differ. */
char *translate(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access)
{
	struct region *region = regions[key % REGIONS];
	bool remote = access & ~IBV_ACCESS_LOCAL_WRITE;

	if (!region || region->ibv.pd != pd || key != (remote ? region->ibv.rkey : region->ibv.lkey) || access & ~region->access)
		return NULL;
	uint64_t offset = address - (uintptr_t)region->ibv.addr;
	return offset <= region->ibv.length && length <= region->ibv.length - offset ? (char *)(uintptr_t)address : NULL;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	LOCKED;
	int error = check_path(pd->context, attr);

	if (error)
		return fail(error);
	struct address *address = new_object(sizeof *address, children_of(pd));
	*address = (struct address){{.context = pd->context, .pd = pd}, *attr};
	return &address->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	LOCKED;
	free_object(ah, children_of(ah->pd));
	return 0;
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
	struct ibv_gid_entry entry;

	*attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
	if (!(wc->wc_flags & IBV_WC_GRH))
		return 0;
	for (int index = GID_SLOTS; index--;)
		if (gid_of(context, port, index, &entry) && !memcmp(&entry.gid, &grh->dgid, 16)) {
			attr->is_global = 1;
			attr->grh = (struct ibv_global_route){.dgid = grh->sgid, .sgid_index = index, .hop_limit = 0xff};
			return 0;
		}
	return -1;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	LOCKED;
	struct ibv_srq_attr *attr = &init->attr;

	if (model_of(pd->context)->no_srq)
		return fail(EOPNOTSUPP);
	if (!attr->max_wr || attr->max_wr >= MAX_WR || attr->max_sge > MAX_SGE)
		return fail(EINVAL);
	struct srq *srq = new_object(sizeof *srq, children_of(pd));
	srq->ibv = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd};
	srq->queue = (struct receives){calloc(attr->max_wr, sizeof(struct receive)), .depth = attr->max_wr, .max_sge = attr->max_sge};
	return &srq->ibv;
}

int ibv_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr, int mask)
{
	LOCKED;
	struct srq *srq = (struct srq *)ibv;

	if (mask != IBV_SRQ_LIMIT || attr->srq_limit > srq->queue.depth)
		return EINVAL;
	srq->limit = attr->srq_limit;
	return 0;
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
	LOCKED;
	struct srq *srq = (struct srq *)ibv;

	if (srq->users)
		return EBUSY;
	settle_events(ibv->context, srq, &srq->unacked);
	free(srq->queue.ring);
	free_object(srq, children_of(ibv->pd));
	return 0;
}
