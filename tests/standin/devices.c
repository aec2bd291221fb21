/* The adapters, their ports and addresses, and asynchronous events. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MLX5 .vendor = 0x2c9, .part = 4123, .inline_connected = 828, .inline_datagram = 188
#define E810 .vendor = 0x8086, .part = 0x1592, .inline_connected = 101, .inline_datagram = 101, .ethernet = true
#define ACTIVE .ports = {IBV_PORT_ACTIVE}

static const struct model models[] = {
	{"mlx5_0", MLX5, ACTIVE, .in_order = true},
	{"mlx5_1", MLX5, ACTIVE, .in_order = true},
	{"unordered0", MLX5, ACTIVE},
	{"vf0", MLX5, ACTIVE, .in_order = true, .needs_grh = true},
	{"mlx4_0", .vendor = 0x2c9, .part = 4099, .ports = {IBV_PORT_DOWN, IBV_PORT_ACTIVE}},
	{"qib0", .vendor = 0x1175, .part = 0x7322, ACTIVE, .grants_no_inline = true},
	{"roce0", E810, ACTIVE, .no_srq = true},
	{"linklocal0", E810, ACTIVE, .link_local_only = true},
	{"down0", MLX5, .ports = {IBV_PORT_DOWN}},
	{"nosm0", MLX5, .ports = {IBV_PORT_INIT}},
	{"denied0", MLX5, ACTIVE, .denied = true},
	{"null0", MLX5, ACTIVE, .null = true},
	{"tenant0", MLX5, ACTIVE, .limited_default_pkey = true},
};
enum { MODELS = sizeof models / sizeof *models };

static struct device devices[MODELS];
pthread_mutex_t big_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;
atomic_long standin_work_requests, standin_doorbells, standin_live_objects, standin_misuses;
atomic_long standin_lose_rc, standin_lose_ud, standin_fail_destroy_qp, standin_enforce_memlock, standin_max_qp;
atomic_long standin_was_reset;

/* Something that hardware punishes with a hang, corruption or an error that a caller must avoid. */
int misuse(const char *what)
{
	fprintf(stderr, "stand-in libibverbs: %s\n", what);
	standin_misuses++;
	return EINVAL;
}

static bool is_listed(const char *name)
{
	const char *chosen = getenv("STANDIN_DEVICES");
	char list[256], item[64];

	snprintf(list, sizeof list, ",%s,", chosen ? chosen : name);
	snprintf(item, sizeof item, ",%s,", name);
	return strstr(list, item);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	LOCKED;
	struct ibv_device **list = calloc(MODELS + 1, sizeof *list);
	const char *sysfs = getenv("STANDIN_SYSFS");

	*count = 0;
	for (int i = 0; i < MODELS; i++) {
		struct device *device = &devices[i];

		if (!device->model) {
			*device = (struct device){.model = &models[i], .number = i};
			strcpy(device->ibv.name, models[i].name);
			sprintf(device->ibv.dev_name, "standin%d", i);
			snprintf(device->ibv.ibdev_path, IBV_SYSFS_PATH_MAX, "%s/%s", sysfs ? sysfs : "/nonexistent", models[i].name);
		}
		if (is_listed(models[i].name))
			list[(*count)++] = &device->ibv;
	}
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

struct ibv_context *ibv_open_device(struct ibv_device *ibv)
{
	struct device *device = (struct device *)ibv;
	bool null = device->model->null;

	if (device->model->denied)
		return fail(EACCES);
	int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
	if (fd < 0)
		return NULL;
	struct context *context = new_object(sizeof *context, NULL);
	context->device = device;
	context->ibv.device = ibv;
	context->ibv.async_fd = fd;
	context->ibv.ops = (struct ibv_context_ops){
		.post_send = null ? standin_null_post_send : standin_post_send,
		.post_recv = null ? standin_null_post_recv : standin_post_recv,
		.poll_cq = null ? standin_null_poll_cq : standin_poll_cq,
		.post_srq_recv = standin_post_srq_recv,
		.req_notify_cq = standin_req_notify_cq,
	};
	return &context->ibv;
}

int ibv_close_device(struct ibv_context *context)
{
	LOCKED;
	if (((struct context *)context)->children)
		return misuse("a device was closed before its objects were destroyed"), -1;
	close(context->async_fd);
	free_object(context, NULL);
	return 0;
}

static int port_count(struct ibv_context *context) { return model_of(context)->ports[1] ? 2 : 1; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	const struct model *model = model_of(context);

	*attr = (struct ibv_device_attr){
		.fw_ver = "0.0.stand-in", .node_guid = htobe64(0x0200000000000100 + device_of(context)->number),
		.vendor_id = model->vendor, .vendor_part_id = model->part, .phys_port_cnt = port_count(context),
		.max_mr_size = UINT64_MAX, .max_qp = 1 << 17, .max_qp_wr = MAX_WR, .max_sge = MAX_SGE,
		.max_cqe = MAX_CQE - 1, .max_qp_rd_atom = MAX_READS, .max_qp_init_rd_atom = MAX_READS,
		.atomic_cap = IBV_ATOMIC_HCA, .max_srq = model->no_srq ? 0 : 1024, .max_srq_wr = MAX_WR - 1,
		.max_srq_sge = MAX_SGE,
	};
	return 0;
}

uint16_t lid_of(struct ibv_context *context, int port)
{
	const struct model *model = model_of(context);

	if (model->ethernet || model->ports[port - 1] != IBV_PORT_ACTIVE)
		return 0;
	return 0x100 + 2 * device_of(context)->number + port;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	const struct model *model = model_of(context);

	if (port < 1 || port > port_count(context))
		return EINVAL;
	struct ibv_port_attr attr = {
		.state = model->ports[port - 1], .max_mtu = IBV_MTU_4096,
		.active_mtu = model->ethernet ? IBV_MTU_1024 : IBV_MTU_4096,
		.gid_tbl_len = GID_SLOTS, .pkey_tbl_len = 2, .max_msg_sz = 1 << 30,
		.lid = lid_of(context, port), .sm_lid = lid_of(context, port) ? 1 : 0,
		.link_layer = model->ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
		.flags = model->needs_grh ? IBV_QPF_GRH_REQUIRED : 0,
	};
	memcpy(out, &attr, offsetof(struct ibv_port_attr, flags) + 1);
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	if (port < 1 || port > port_count(context) || index > 1)
		return errno = ENOENT, -1;
	*pkey = htobe16(index ? 0x8012 : model_of(context)->limited_default_pkey ? 0x7fff : 0xffff);
	return 0;
}

/* Ethernet tables look as in a container: link-local at 6 and 7, IPv4 at 8 and 9, odd ones v2. */
bool gid_of(struct ibv_context *context, int port, int index, struct ibv_gid_entry *entry)
{
	const struct model *model = model_of(context);
	uint8_t host = device_of(context)->number + 1;

	if (model->ethernet ? index < 6 || index > (model->link_local_only ? 7 : 9) : index != 0)
		return false;
	*entry = (struct ibv_gid_entry){.gid.raw = {0xfe, 0x80, [8] = 2, [14] = port, host}, .gid_index = index, .port_num = port};
	if (index >= 8)
		entry->gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, host}};
	if (model->ethernet)
		entry->gid_type = index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
	return true;
}

/* As old libraries do: an empty slot is unreadable on Ethernet, and a bare prefix on InfiniBand. */
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry = {.gid.raw = {0xfe, 0x80}};

	if (!gid_of(context, port, index, &entry) && model_of(context)->ethernet)
		return errno = EINVAL, -1;
	*gid = entry.gid;
	return 0;
}

#ifndef STANDIN_OLD
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags, size_t entry_size)
{
	ssize_t found = 0;

	if (flags || entry_size != sizeof *entries || room < 2 * GID_SLOTS || room * entry_size > UINT16_MAX)
		return -misuse("bad arguments for the GID table");
	for (int port = 1; port <= port_count(context); port++)
		for (int index = 0; index < GID_SLOTS; index++)
			found += gid_of(context, port, index, &entries[found]);
	return found;
}
#endif

int check_path(struct ibv_context *context, const struct ibv_ah_attr *path)
{
	const struct model *model = model_of(context);
	struct ibv_gid_entry source;

	if (path->port_num < 1 || path->port_num > port_count(context) || path->sl > 15)
		return EINVAL;
	if (!model->ethernet && !path->dlid)
		return EINVAL;
	if (!path->is_global)
		return model->ethernet || model->needs_grh ? EINVAL : 0;
	if (!gid_of(context, path->port_num, path->grh.sgid_index, &source))
		return ENODATA;
	if (!model->ethernet)
		return 0;
	/* The kernel resolves the peer's MAC address now, and nobody answers outside this subnet. */
	return memcmp(source.gid.raw, path->grh.dgid.raw, 15) ? ETIMEDOUT : 0;
}

bool path_leads_to(const struct ibv_ah_attr *path, const struct qp *qp)
{
	struct ibv_context *context = qp->ibv.context;
	struct ibv_gid_entry entry;

	/* Only the subnet manager is a full member there. */
	if (model_of(context)->limited_default_pkey && qp->attr.pkey_index == 0)
		return false;
	if (!model_of(context)->ethernet && path->dlid != lid_of(context, qp->attr.port_num))
		return false;
	if (!path->is_global)
		return !model_of(context)->needs_grh;
	for (int index = 0; index < GID_SLOTS; index++)
		if (gid_of(context, qp->attr.port_num, index, &entry) && !memcmp(&entry.gid, &path->grh.dgid, 16))
			return true;
	return false;
}

void raise_event(struct ibv_context *ibv, enum ibv_event_type type, void *element)
{
	struct context *context = (struct context *)ibv;

	if (context->pending == sizeof context->events / sizeof *context->events)
		return;
	context->events[context->pending++] = (struct ibv_async_event){.element.qp = element, .event_type = type};
	eventfd_write(ibv->async_fd, 1);
}

static struct ibv_async_event take_event(struct context *context, unsigned index)
{
	struct ibv_async_event event = context->events[index];
	eventfd_t one;

	eventfd_read(context->ibv.async_fd, &one);
	memmove(&context->events[index], &context->events[index + 1], (--context->pending - index) * sizeof event);
	return event;
}

static unsigned *unacked_of(struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR: return &((struct cq *)event->element.cq)->unacked;
	case IBV_EVENT_SRQ_LIMIT_REACHED: return &((struct srq *)event->element.srq)->unacked;
	default: return &((struct qp *)event->element.qp)->unacked;
	}
}

int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *event)
{
	LOCKED;
	struct context *context = (struct context *)ibv;

	if (!context->pending) {
		if (!(fcntl(ibv->async_fd, F_GETFL) & O_NONBLOCK))
			misuse("reading an asynchronous event would block");
		return errno = EAGAIN, -1;
	}
	*event = take_event(context, 0);
	++*unacked_of(event);
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	LOCKED;
	--*unacked_of(event);
	pthread_cond_broadcast(&acknowledged);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	LOCKED;
	((struct cq *)cq)->unacked -= count;
	pthread_cond_broadcast(&acknowledged);
}

/* Before an object goes: drops its unread events, and waits until the others are acknowledged. */
void settle_events(struct ibv_context *ibv, void *element, unsigned *unacked)
{
	struct context *context = (struct context *)ibv;
	struct timespec deadline = {.tv_sec = time(NULL) + 10};

	for (unsigned i = context->pending; i--;)
		if (context->events[i].element.qp == element)
			take_event(context, i);
	while (*unacked)
		if (pthread_cond_timedwait(&acknowledged, &big_lock, &deadline)) {
			misuse("an object with an unacknowledged event was destroyed, which blocks for ever");
			return;
		}
}
