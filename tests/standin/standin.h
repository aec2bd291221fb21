/* A stand-in for libibverbs: adapters that exist in this process alone. See mod.rs. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { MAX_SGE = 30, MAX_WR = 32768, MAX_CQE = 1 << 22, MAX_READS = 16, GID_SLOTS = 16, GRH = 40 };

/* What sets one adapter apart from the others. */
struct model {
	const char *name;
	uint32_t vendor, part;
	enum ibv_port_state ports[2]; /* IBV_PORT_NOP for a port that is not there */
	uint32_t inline_connected, inline_datagram;
	bool grants_no_inline, in_order, ethernet, link_local_only, needs_grh, no_srq, denied, limited_default_pkey, null;
};

struct device {
	struct ibv_device ibv;
	const struct model *model;
	int number;
};

struct context {
	struct ibv_context ibv;
	struct device *device;
	struct ibv_async_event events[256];
	unsigned pending, children;
};

struct domain {
	struct ibv_pd ibv;
	unsigned children;
};

struct region {
	struct ibv_mr ibv;
	unsigned access;
};

struct address {
	struct ibv_ah ibv;
	struct ibv_ah_attr attr;
};

struct channel {
	struct ibv_comp_channel ibv;
	struct cq *fired;
};

struct cqe {
	struct ibv_wc wc;
	struct qp *qp;
	unsigned frees_sends_to; /* polling it frees the send queue up to here */
	bool is_send;
};

struct cq {
	struct ibv_cq ibv;
	struct cqe *ring;
	unsigned mask, head, tail, users, unacked;
	enum { UNARMED, ARMED_SOLICITED, ARMED } armed;
	bool unread;
	struct cq *next_fired;
};

struct receive {
	uint64_t wr_id;
	int count;
	struct ibv_sge list[MAX_SGE];
};

struct receives {
	struct receive *ring;
	unsigned depth, max_sge, head, tail;
};

struct srq {
	struct ibv_srq ibv;
	struct receives queue;
	unsigned limit, users, unacked;
};

struct send {
	struct ibv_send_wr wr;
	struct ibv_sge list[MAX_SGE];
	uint32_t length;
	char inline_bytes[1024];
};

struct qp {
	struct ibv_qp ibv;
	struct ibv_qp_attr attr;
	struct ibv_qp_cap cap;
	struct receives queue;
	struct send *sends;
	unsigned posted, executed, freed, unacked;
	struct qp *next;
};

/* Counters that tests read, and faults that they set. */
extern atomic_long standin_work_requests, standin_doorbells, standin_live_objects, standin_misuses;
extern atomic_long standin_lose_rc, standin_lose_ud, standin_fail_destroy_qp, standin_enforce_memlock, standin_max_qp;
extern atomic_long standin_was_reset;

/* One lock guards everything but the null adapter's data path. */
extern pthread_mutex_t big_lock;
static inline void unlock_at_exit(int *unused) { (void)unused, pthread_mutex_unlock(&big_lock); }
#define LOCKED __attribute__((cleanup(unlock_at_exit))) int locked = pthread_mutex_lock(&big_lock)

static inline struct device *device_of(struct ibv_context *context) { return ((struct context *)context)->device; }
static inline const struct model *model_of(struct ibv_context *context) { return device_of(context)->model; }
static inline void *fail(int error) { return errno = error, NULL; }

/* devices.c */
int misuse(const char *what);
uint16_t lid_of(struct ibv_context *context, int port);
bool gid_of(struct ibv_context *context, int port, int index, struct ibv_gid_entry *entry);
int check_path(struct ibv_context *context, const struct ibv_ah_attr *path);
bool path_leads_to(const struct ibv_ah_attr *path, const struct qp *qp);
void raise_event(struct ibv_context *context, enum ibv_event_type type, void *element);
void settle_events(struct ibv_context *context, void *element, unsigned *unacked);

/* resources.c */
void *new_object(size_t size, unsigned *siblings);
void free_object(void *object, unsigned *siblings);
char *translate(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access);

/* completions.c */
void complete(struct ibv_cq *cq, struct cqe entry, bool solicited);
void purge_completions(struct ibv_cq *cq, struct qp *qp);
int standin_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int standin_req_notify_cq(struct ibv_cq *cq, int solicited_only);

/* queue_pairs.c */
extern struct qp *all_qps;
void fail_qp(struct qp *qp);

/* posting.c */
int standin_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int standin_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int standin_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int standin_null_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int standin_null_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int standin_null_poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);

/* delivery.c */
enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode);
void run_sends(struct qp *qp);
void run_waiting_sends(void);
void flush_receives(struct qp *qp);
