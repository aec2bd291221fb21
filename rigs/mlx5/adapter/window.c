/* Memory windows. To the hardware one is a key that points at another, and a UMR WQE rewrites it. It
 * holds neither its region nor its queue pair, and a reset of that leaves it bound. */
#include "adapter.h"

enum { ANY_QP = 0xffffff };

int window_allocate(struct command *command)
{
    const struct ib_uverbs_alloc_mw *in = command->in;
    struct object *pd = object_of(command->context, PD, in->pd_handle);
    if (!pd || in->mw_type != IBV_MW_TYPE_2 || model_of(command->context->device)->no_windows)
        return pd ? EOPNOTSUPP : EINVAL;
    struct window *window = object_new(command->context, WINDOW, sizeof *window);
    if (!window)
        return ENOMEM;
    window->pd = pd, pd->users++;
    window->key = window->object.handle << 8, window->qp_number = ANY_QP, window->is_free = true;

    struct ib_uverbs_alloc_mw_resp *out = command->out;
    out->mw_handle = window->object.handle, out->rkey = window->key;
    return 0;
}

int window_free(struct command *command)
{
    const struct ib_uverbs_dealloc_mw *in = command->in;
    return object_withdraw(object_of(command->context, WINDOW, in->mw_handle));
}

static struct window *window_of(const struct qp *qp, uint32_t key)
{
    struct window *window = object_find(WINDOW, key >> 8);
    return window && window->pd == qp->pd ? window : NULL;
}

static void set_right(struct window *window, bool is_masked, bool is_given, uint32_t right)
{
    if (is_masked)
        window->access = is_given ? window->access | right : window->access & ~right;
}

/* Only the fields that the WQE's mask names are taken. Returns a syndrome. */
int window_change(const struct qp *qp, const struct wqe *wqe)
{
#define MASKED(field) (be64toh(umr->control.mkey_mask) & MLX5_WQE_UMR_CTRL_MKEY_MASK_##field)
#define GIVEN(right) (umr->key.access_flags & MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_##right)
    const struct umr *umr = &wqe->umr;
    struct window *window = window_of(qp, be32toh(wqe->immediate));
    if (!window || ((umr->control.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE) && !window->is_free) ||
        ((umr->control.flags & MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN) && window->qp_number != qp->number))
        return MLX5_CQE_SYNDROME_MW_BIND_ERR;
    uint32_t qp_and_key = be32toh(umr->key.qpn_mkey);
    if (MASKED(FREE))
        window->is_free = umr->key.free & MLX5_WQE_MKEY_CONTEXT_FREE;
    if (MASKED(MKEY))
        window->key = window->object.handle << 8 | (qp_and_key & 0xff);
    if (MASKED(QPN))
        window->qp_number = qp_and_key >> 8;
    if (MASKED(START_ADDR))
        window->start = be64toh(umr->key.start_addr);
    if (MASKED(LEN))
        window->length = be64toh(umr->key.len);
    set_right(window, MASKED(ACCESS_REMOTE_READ), GIVEN(REMOTE_READ), IBV_ACCESS_REMOTE_READ);
    set_right(window, MASKED(ACCESS_REMOTE_WRITE), GIVEN(REMOTE_WRITE), IBV_ACCESS_REMOTE_WRITE);
    set_right(window, MASKED(ACCESS_ATOMIC), GIVEN(ATOMIC), IBV_ACCESS_REMOTE_ATOMIC);
    if (umr->control.klm_octowords)
        window->target = (struct segment){NULL, be64toh(umr->target.address), be32toh(umr->target.byte_count),
                                          be32toh(umr->target.mkey)};
    controls->bound_windows += MASKED(FREE) && !window->is_free;
    return 0;
#undef MASKED
#undef GIVEN
}

static struct window *open_to(const struct qp *qp, uint32_t key)
{
    struct window *window = window_of(qp, key);
    bool is_open = window && !window->is_free && window->key == key;
    return is_open && (window->qp_number == qp->number || window->qp_number == ANY_QP) ? window : NULL;
}

/* For a send with invalidate that `qp` receives. */
bool window_invalidate(const struct qp *qp, uint32_t key)
{
    struct window *window = open_to(qp, key);
    return window && (window->is_free = true);
}

/* As `translate`, for a window's key in a request that `qp` receives. */
bool window_translate(const struct qp *qp, struct segment *segment, uint32_t access)
{
    const struct window *window = open_to(qp, segment->key);
    if (!window || (window->access & access) != access)
        return false;
    uint64_t offset = segment->address - window->start, end = offset + segment->length;
    if (offset > window->length || end > window->length || end > window->target.length)
        return false;
    segment->address = window->target.address + offset, segment->key = window->target.key;
    return translate(qp->pd, segment, access == IBV_ACCESS_REMOTE_READ ? 0 : IBV_ACCESS_LOCAL_WRITE);
}
