/* The adapter process: kernel driver, firmware and hardware of both devices, and the link between them.
 * It has one thread, and reaches into its clients' memory as DMA would. */
#pragma once

#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "../mlx5rig.h"
#include "../protocol.h"

/* The limits are a ConnectX-6's, but for the numbers of objects and of P_Keys. */
enum {
    VENDOR_ID = 0x02c9,
    PART_ID = 4123,
    MOST_OBJECTS = 1 << 18,
    MOST_WQES = 1 << 15,
    MOST_CQES = (1 << 22) - 1,
    MOST_SEND_WQE_BYTES = 1024,
    MOST_RECEIVE_WQE_BYTES = 512,
    MOST_READS = 16,
    MOST_MESSAGE_BYTES = 1 << 30,
    MOST_GROUPS = 16,
    MTU_BYTES = 4096,
    ETHERNET_MTU_BYTES = 1024,
    PKEYS = 2,
    GIDS = 16,
    VECTORS = 4,
    SEGMENT = 16,
    BLOCK = MLX5_SEND_WQE_BB,
    MOST_SEGMENTS = MOST_SEND_WQE_BYTES / SEGMENT,
    QPN_BASE = 0x840000, /* so that every byte of the 24 matters */
};

enum { EXIT_FAULT = 70, EXIT_RIG = 125, EXIT_NOT_RUN = 127 };

#define NEVER UINT64_MAX

extern struct settings {
    bool in_order, devx;
    uint64_t lag_ns;
    int dump; /* a descriptor, or -1 */
    bool relaxed_only;
} settings;

extern struct mlx5rig_controls *controls;

struct model {
    const char *name;
    uint32_t vendor, part;
    enum ibv_port_state ports[2];
    uint32_t most_inline; /* more is refused; 0 leaves the limit to libmlx5 */
    bool own_subnet, no_rc;
    bool blueflame, ethernet, out_of_order, needs_grh, limited_member, denied;
    bool grants_no_inline, no_srq, no_windows, link_local_only;
};

struct path {
    uint16_t lid;
    bool is_global;
    int source_index;
    const uint8_t *gid;
};

/* One open of a device. */
struct context {
    int socket, device;
    pid_t pid;
    int process; /* a pidfd */
    bool devx, dead;
    struct channel *async;
};

enum kind { QP, SRQ, CQ, WINDOW, MR, AH, PD, UAR, CHANNEL, KINDS }; /* each refers only to later ones */

struct object {
    enum kind kind;
    uint32_t handle;
    struct context *context;
    unsigned users;
    uint64_t user_handle; /* what its events carry */
    uint32_t async_events;
    uint64_t pinned; /* bytes that count against the locked-memory limit */
    LIST_ENTRY(object) link;
};

struct uar {
    struct object object;
    bool blueflame;
};

struct channel {
    struct object object;
    int pipe;
    ino_t inode;
};

struct mr {
    struct object object;
    struct object *pd;
    uint64_t start, length, iova;
    uint32_t key, access;
};

struct cq {
    struct object object;
    struct channel *channel;
    uint64_t buffer, record;
    uint32_t entries, entry_bytes, produced, consumed;
    uint32_t raised, events;  /* all of them, and those that reached the channel */
    uint32_t after_solicited; /* `produced` just after the last solicited or failed completion */
    enum { UNARMED, ARMED, ARMED_FOR_SOLICITED } armed;
    bool may_overrun;
};

/* A queue pair's own, which is a ring, or a shared one, which is a linked list. */
struct receive_queue {
    uint64_t buffer, record;
    uint32_t entries, stride;
    uint16_t taken, next;
};

struct srq {
    struct object object;
    struct object *pd;
    struct receive_queue queue;
    uint32_t limit;
};

/* The counters are in blocks of 64 bytes: reported <= executed <= rung. */
struct send_queue {
    uint64_t buffer, record;
    uint32_t blocks, reported, executed, rung;
    uint16_t record_at_fence;
    bool has_rung;
    bool needs_fence;   /* the last WQE that was rung is a UMR */
    uint8_t *as_rung;   /* each block as it was at its doorbell */
    uint64_t *rung_at;  /* and when that was */
    uint64_t resume_at; /* when a retry is due */
    unsigned timeouts, rnr_naks;
};

struct qp {
    struct object object;
    struct object *pd;
    struct cq *send_cq, *receive_cq;
    struct srq *srq;
    struct send_queue sq;
    struct receive_queue rq;
    uint32_t number, user_index, uar;
    enum ibv_qp_type type;
    bool scatters_receives, scatters_responses, established;
    struct ib_uverbs_query_qp_resp attributes;
    unsigned group_count;
    union ibv_gid groups[MOST_GROUPS];
};

/* A piece of a message: bytes within a WQE, or memory under a key. */
struct segment {
    const uint8_t *inlined;
    uint64_t address;
    uint32_t length, key;
};

struct window {
    struct object object;
    struct object *pd;
    uint64_t start, length;
    uint32_t key, access, qp_number;
    bool is_free;
    struct segment target;
};

/* What follows the control segment of a WQE that changes a key. */
struct umr {
    struct mlx5_wqe_umr_ctrl_seg control;
    struct mlx5_wqe_mkey_context_seg key;
    struct mlx5_wqe_umr_klm_seg target;
};

struct wqe {
    uint8_t bytes[MOST_SEND_WQE_BYTES];
    uint32_t size, blocks;
    uint8_t opcode, flags;
    __be32 immediate;
    struct mlx5_wqe_av av;
    struct umr umr;
    struct segment remote;
    uint64_t swap_or_add, compare;
    struct segment segments[MOST_SEGMENTS];
    unsigned segment_count;
    uint64_t length;
};

/* A verbs command. The buffers are zeroed, and longer than any structure that they hold. */
struct command {
    struct context *context;
    const void *in, *driver_in;
    void *out, *driver_out;
    int pipe;
};

/* Takes one from a control that counts down. False if it is at 0. */
static inline bool take_one(_Atomic int64_t *control)
{
    return *control > 0 && (*control)-- > 0;
}

/* Outcomes of a request, besides 0 and the syndromes of an error CQE. */
enum { NO_ANSWER = -1, NOT_READY = -2 };
/* An outcome of a command, besides 0 and errno values. */
enum { WANTS_PIPE = -1 };

/* models.c */
void models_plug(const char *names);
const struct model *model_of(int device);
int port_count(int device);
uint16_t lid_of(int device);
uint64_t guid_of(int device);
uint16_t pkey_of(int device, int index);
bool gid_of(int device, int index, union ibv_gid *gid);
int path_check(int device, int port, const struct path *path);
bool path_leads_to(const struct path *path, int from, int to);
void marks_check(struct qp *qp, int level, int class, int hops);
struct path path_of_connection(const struct ib_uverbs_qp_dest *dest);
struct path path_of_datagram(int device, const struct mlx5_wqe_av *av);

static inline bool is_in_order(const struct context *context)
{
    return settings.in_order && !model_of(context->device)->out_of_order;
}

/* main.c */
uint64_t now_ns(void);
bool is_alive(struct context *context);
void wake_by(uint64_t time);
__attribute__((format(printf, 2, 3))) int fault(struct context *context, const char *format, ...);

/* changes.c */
extern struct changes {
    uint16_t lid;
    bool swapped_pkeys, removed;
} changes;
void changes_apply(const char *root);

/* sysfs.c */
void sysfs_create(const char *root);
void sysfs_update(const char *root, int device);
void sysfs_remove(const char *root);

/* objects.c */
LIST_HEAD(object_list, object);
extern struct object_list objects[KINDS];
void *object_new(struct context *context, enum kind kind, size_t size);
void *object_pinning(struct context *context, enum kind kind, size_t size, uint64_t start, uint64_t length);
void *object_find(enum kind kind, uint32_t handle);
void *object_of(const struct context *context, enum kind kind, uint32_t handle);
int object_destroy(void *object);
int object_withdraw(void *object);
void objects_release(const struct context *context);

/* memory.c */
bool dma_read(struct context *context, uint64_t address, void *to, size_t length);
bool dma_write(struct context *context, uint64_t address, const void *from, size_t length);
bool dma_write_backwards(struct context *context, uint64_t address, const void *from, size_t length);
uint32_t read_record(struct context *context, uint64_t address);
bool translate(const struct object *pd, struct segment *segment, uint32_t access);
int mr_register(struct command *command);

/* window.c */
int window_allocate(struct command *command);
int window_free(struct command *command);
int window_change(const struct qp *qp, const struct wqe *wqe);
bool window_invalidate(const struct qp *qp, uint32_t key);
bool window_translate(const struct qp *qp, struct segment *segment, uint32_t access);

/* ioctl.c, device.c, devx.c */
int ioctl_handle(struct context *context, uint64_t address, int pipe);
int device_get_context(struct command *command);
int device_query(struct command *command);
int device_query_extended(struct command *command);
int device_query_port(struct command *command);
int device_create_address(struct command *command);
int devx_command(const struct context *context, const struct qp *qp, const uint8_t *in, uint8_t *out);

/* events.c */
int channel_open(struct command *command, struct channel **channel);
int channel_create(struct command *command);
struct channel *channel_of(const struct context *context, int fd);
void event_completion(struct cq *cq);
void event_async(struct object *object, enum ibv_event_type type);
void events_withdraw_async(struct object *object);
void events_withdraw_completions(struct cq *cq);
int destroy_with_events(struct object *object, uint32_t *async_events);

/* cq.c */
int cq_create(struct command *command);
int cq_create_extended(struct command *command);
int cq_destroy(struct command *command);
int cq_arm(struct context *context, uint64_t doorbell);
void cq_push(struct cq *cq, struct mlx5_cqe64 *cqe, const void *payload, size_t length);
void cq_push_error(struct cq *cq, const struct qp *qp, int kind, uint16_t counter, int opcode, int syndrome);

/* qp.c */
int qp_create(struct command *command);
int qp_modify(struct command *command);
int qp_query(struct command *command);
int qp_destroy(struct command *command);
int qp_attach(struct command *command);
int qp_detach(struct command *command);
int qp_group_index(const struct qp *qp, const uint8_t gid[static 16]);
struct qp *qp_numbered(uint32_t number);
void qp_fail(struct qp *qp);

/* srq.c */
int srq_create(struct command *command);
int srq_modify(struct command *command);
int srq_query(struct command *command);
int srq_destroy(struct command *command);

/* wqe.c */
const char *wqe_load(const struct qp *qp, uint32_t index, struct wqe *wqe);
void wqe_dump(int fd, const struct qp *qp, const struct wqe *wqe);

/* doorbell.c */
int doorbell_ring(struct context *context, const struct request *request, struct reply *reply);
void doorbell_note_fence(pid_t pid);

/* requester.c */
void requester_run(struct qp *qp);

/* responder.c */
int respond(struct qp *responder, const struct qp *requester, const struct wqe *wqe, uint8_t *payload);
void flush_receives(struct qp *qp);
