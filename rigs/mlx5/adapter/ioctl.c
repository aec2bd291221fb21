/* The uverbs ioctl. Only the methods that have no older form are known here. libibverbs then sends the
 * others as classic commands, wrapped in UVERBS_METHOD_INVOKE_WRITE. */
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stddef.h>

#include "adapter.h"

enum { MOST_ATTRIBUTES = 32, BUFFER_BYTES = 512, MAILBOX_BYTES = 8192 };

struct call {
    struct context *context;
    uint64_t address;
    unsigned count;
    struct ib_uverbs_attr attributes[MOST_ATTRIBUTES];
};

static const struct ib_uverbs_attr *attribute(const struct call *call, uint16_t id)
{
    static const struct ib_uverbs_attr absent;
    for (unsigned i = 0; i < call->count; i++)
        if (call->attributes[i].attr_id == id)
            return &call->attributes[i];
    return &absent;
}

static void take(const struct call *call, uint16_t id, void *to, size_t room)
{
    const struct ib_uverbs_attr *it = attribute(call, id);
    if (it->len <= sizeof it->data)
        memcpy(to, &it->data, it->len);
    else
        dma_read(call->context, it->data, to, it->len < room ? it->len : room);
}

static void give(const struct call *call, uint16_t id, const void *from, size_t size)
{
    const struct ib_uverbs_attr *it = attribute(call, id);
    dma_write(call->context, it->data, from, it->len < size ? it->len : size);
}

static void give_handle(const struct call *call, uint16_t id, uint64_t handle)
{
    size_t index = attribute(call, id) - call->attributes;
    uint64_t at = call->address + sizeof(struct ib_uverbs_ioctl_hdr) + index * sizeof *call->attributes;
    dma_write(call->context, at + offsetof(struct ib_uverbs_attr, data), &handle, sizeof handle);
}

static int pd_allocate(struct command *command)
{
    struct object *pd = object_new(command->context, PD, sizeof *pd);
    if (!pd)
        return ENOMEM;
    ((struct ib_uverbs_alloc_pd_resp *)command->out)->pd_handle = pd->handle;
    ((struct mlx5_ib_alloc_pd_resp *)command->driver_out)->pdn = pd->handle;
    return 0;
}

static int pd_free(struct command *command)
{
    const struct ib_uverbs_dealloc_pd *in = command->in;
    return object_withdraw(object_of(command->context, PD, in->pd_handle));
}

static int mr_deregister(struct command *command)
{
    const struct ib_uverbs_dereg_mr *in = command->in;
    return object_withdraw(object_of(command->context, MR, in->mr_handle));
}

static int address_destroy(struct command *command)
{
    const struct ib_uverbs_destroy_ah *in = command->in;
    return object_withdraw(object_of(command->context, AH, in->ah_handle));
}

static const struct {
    uint32_t code;
    int (*run)(struct command *);
} commands[] = {
    {IB_USER_VERBS_CMD_QUERY_DEVICE, device_query},
    {IB_USER_VERBS_EX_CMD_QUERY_DEVICE | IB_USER_VERBS_CMD_FLAG_EXTENDED, device_query_extended},
    {IB_USER_VERBS_CMD_QUERY_PORT, device_query_port},
    {IB_USER_VERBS_CMD_ALLOC_PD, pd_allocate},
    {IB_USER_VERBS_CMD_DEALLOC_PD, pd_free},
    {IB_USER_VERBS_CMD_CREATE_AH, device_create_address},
    {IB_USER_VERBS_CMD_DESTROY_AH, address_destroy},
    {IB_USER_VERBS_CMD_REG_MR, mr_register},
    {IB_USER_VERBS_CMD_DEREG_MR, mr_deregister},
    {IB_USER_VERBS_CMD_ALLOC_MW, window_allocate},
    {IB_USER_VERBS_CMD_DEALLOC_MW, window_free},
    {IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, channel_create},
    {IB_USER_VERBS_CMD_CREATE_CQ, cq_create},
    {IB_USER_VERBS_EX_CMD_CREATE_CQ | IB_USER_VERBS_CMD_FLAG_EXTENDED, cq_create_extended},
    {IB_USER_VERBS_CMD_DESTROY_CQ, cq_destroy},
    {IB_USER_VERBS_CMD_CREATE_QP, qp_create},
    {IB_USER_VERBS_CMD_MODIFY_QP, qp_modify},
    {IB_USER_VERBS_CMD_QUERY_QP, qp_query},
    {IB_USER_VERBS_CMD_DESTROY_QP, qp_destroy},
    {IB_USER_VERBS_CMD_ATTACH_MCAST, qp_attach},
    {IB_USER_VERBS_CMD_DETACH_MCAST, qp_detach},
    {IB_USER_VERBS_CMD_CREATE_SRQ, srq_create},
    {IB_USER_VERBS_CMD_MODIFY_SRQ, srq_modify},
    {IB_USER_VERBS_CMD_QUERY_SRQ, srq_query},
    {IB_USER_VERBS_CMD_DESTROY_SRQ, srq_destroy},
};

static int classic_command(const struct call *call, int pipe)
{
    _Alignas(8) uint8_t in[2][BUFFER_BYTES] = {0}, out[2][BUFFER_BYTES] = {0};
    struct command command = {call->context, in[0], in[1], out[0], out[1], pipe};
    if (!attribute(call, UVERBS_ATTR_CORE_IN)->len)
        return ENOSPC; /* how libibverbs learns that this method exists */
    take(call, UVERBS_ATTR_CORE_IN, in[0], BUFFER_BYTES);
    take(call, UVERBS_ATTR_UHW_IN, in[1], BUFFER_BYTES);
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (commands[i].code != attribute(call, UVERBS_ATTR_WRITE_CMD)->data)
            continue;
        int outcome = commands[i].run(&command);
        if (!outcome) {
            give(call, UVERBS_ATTR_CORE_OUT, out[0], BUFFER_BYTES);
            give(call, UVERBS_ATTR_UHW_OUT, out[1], BUFFER_BYTES);
        }
        return outcome;
    }
    return EOPNOTSUPP;
}

/* Only this form tells libibverbs that it may pass relaxed ordering on. */
static int context_get(const struct call *call)
{
    _Alignas(8) uint8_t in[BUFFER_BYTES] = {0}, out[BUFFER_BYTES] = {0};
    uint32_t vectors = VECTORS;
    uint64_t support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
    take(call, UVERBS_ATTR_UHW_IN, in, sizeof in);
    int error = device_get_context(&(struct command){call->context, NULL, in, NULL, out, -1});
    if (!error) {
        give(call, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &vectors, sizeof vectors);
        give(call, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support, sizeof support);
        give(call, UVERBS_ATTR_UHW_OUT, out, sizeof out);
    }
    return error;
}

static int events_open(const struct call *call, int pipe)
{
    struct context *context = call->context;
    int outcome = channel_open(&(struct command){.context = context, .pipe = pipe}, &context->async);
    if (!outcome) {
        context->async->object.users++;
        give_handle(call, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, pipe);
    }
    return outcome;
}

static int uar_allocate(const struct call *call)
{
    struct uar *uar = object_new(call->context, UAR, sizeof *uar);
    if (!uar)
        return ENOMEM;
    uint32_t page = uar->object.handle, length = UAR_BYTES;
    uint64_t offset = (uint64_t)page * UAR_BYTES;
    uar->blueflame = attribute(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE)->data == MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF;
    give_handle(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, page);
    give(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &page, sizeof page);
    give(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset, sizeof offset);
    give(call, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &length, sizeof length);
    return 0;
}

static int firmware_command(const struct call *call, const struct qp *qp, uint16_t in_id, uint16_t out_id)
{
    uint8_t in[BUFFER_BYTES] = {0}, out[MAILBOX_BYTES] = {0};
    take(call, in_id, in, sizeof in);
    int error = devx_command(call->context, qp, in, out);
    if (!error)
        give(call, out_id, out, sizeof out);
    return error;
}

#define METHOD(object, method) ((object) << 16 | (method))

int ioctl_handle(struct context *context, uint64_t address, int pipe)
{
    struct ib_uverbs_ioctl_hdr header;
    struct call call = {.context = context, .address = address};
    const struct qp *qp;
    if (!dma_read(context, address, &header, sizeof header) || header.num_attrs > MOST_ATTRIBUTES)
        return EINVAL;
    call.count = header.num_attrs;
    if (!dma_read(context, address + sizeof header, call.attributes, call.count * sizeof *call.attributes))
        return EFAULT;

    switch (METHOD(header.object_id, header.method_id)) {
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE):
        return classic_command(&call, pipe);
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT):
        return context_get(&call);
    case METHOD(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC):
        return events_open(&call, pipe);
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC):
        return uar_allocate(&call);
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY):
        return object_destroy(
            object_of(context, UAR, attribute(&call, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)->data));
    case METHOD(MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER):
        return firmware_command(&call, NULL, MLX5_IB_ATTR_DEVX_OTHER_CMD_IN, MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT);
    case METHOD(MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_QUERY):
        qp = object_of(context, QP, attribute(&call, MLX5_IB_ATTR_DEVX_OBJ_QUERY_HANDLE)->data);
        return firmware_command(&call, qp, MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN,
                                MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT);
    default:
        return EPROTONOSUPPORT;
    }
}
