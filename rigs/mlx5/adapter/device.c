/* What a device says about itself: a ConnectX-6, but for what its model changes. */
#include "adapter.h"

int device_get_context(struct command *command)
{
    const struct mlx5_ib_alloc_ucontext_req_v2 *in = command->driver_in;
    struct context *context = command->context;
    const struct model *model = model_of(context->device);
    if (context->async || !(in->lib_caps & MLX5_LIB_CAP_DYN_UAR))
        return EINVAL;
    context->devx = in->flags & MLX5_IB_ALLOC_UCTX_DEVX;
    if (context->devx && !settings.devx)
        return EPERM;
    *(struct mlx5_ib_alloc_ucontext_resp *)command->driver_out = (struct mlx5_ib_alloc_ucontext_resp){
        .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
        .qp_tab_size = MOST_OBJECTS,
        .bf_reg_size = model->blueflame ? BLUEFLAME_REGISTER : 0,
        .cache_line_size = 64,
        .max_sq_desc_sz = MOST_SEND_WQE_BYTES,
        .max_rq_desc_sz = MOST_RECEIVE_WQE_BYTES,
        .max_send_wqebb = MOST_WQES,
        .max_recv_wr = MOST_WQES,
        .max_srq_recv_wr = MOST_WQES,
        .num_ports = port_count(context->device),
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };
    return 0;
}

int device_query(struct command *command)
{
    const struct model *model = model_of(command->context->device);
    *(struct ib_uverbs_query_device_resp *)command->out = (struct ib_uverbs_query_device_resp){
        .fw_ver = 20ull << 32 | 39 << 16 | 1002,
        .node_guid = htobe64(guid_of(command->context->device)),
        .sys_image_guid = htobe64(guid_of(command->context->device)),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~0xfffull,
        .vendor_id = model->vendor,
        .vendor_part_id = model->part,
        .device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                            IBV_DEVICE_RC_RNR_NAK_GEN |
                            (model->no_windows ? 0 : IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        .max_qp = MOST_OBJECTS / 2,
        .max_qp_wr = MOST_WQES,
        .max_sge = 30,
        .max_sge_rd = 30,
        .max_cq = MOST_OBJECTS / 2,
        .max_cqe = MOST_CQES,
        .max_mr = MOST_OBJECTS / 2,
        .max_mw = model->no_windows ? 0 : MOST_OBJECTS / 2,
        .max_pd = MOST_OBJECTS / 2,
        .max_qp_rd_atom = MOST_READS,
        .max_qp_init_rd_atom = MOST_READS,
        .max_res_rd_atom = MOST_READS * MOST_OBJECTS / 2,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mcast_grp = MOST_GROUPS,
        .max_mcast_qp_attach = 240,
        .max_total_mcast_qp_attach = 240 * MOST_GROUPS,
        .max_ah = INT32_MAX,
        .max_srq = model->no_srq ? 0 : MOST_OBJECTS / 2,
        .max_srq_wr = MOST_WQES - 1,
        .max_srq_sge = MOST_RECEIVE_WQE_BYTES / SEGMENT - 1,
        .max_pkeys = PKEYS,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = port_count(command->context->device),
    };
    return 0;
}

int device_query_extended(struct command *command)
{
    struct ib_uverbs_ex_query_device_resp *out = command->out;
    device_query(command);
    out->response_length = sizeof *out;
    out->device_cap_flags_ex = out->base.device_cap_flags;
    return 0;
}

int device_query_port(struct command *command)
{
    enum { WIDTH_4X = 2, SPEED_EDR = 32, LINK_UP = 5 };
    int device = command->context->device, port = ((const struct ib_uverbs_query_port *)command->in)->port_num;
    if (port < 1 || port > port_count(device))
        return EINVAL;
    const struct model *model = model_of(device);
    bool has_lid = model->ports[port - 1] == IBV_PORT_ACTIVE && !model->ethernet;
    *(struct ib_uverbs_query_port_resp *)command->out = (struct ib_uverbs_query_port_resp){
        .state = model->ports[port - 1],
        .phys_state = LINK_UP,
        .link_layer = model->ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = model->needs_grh || model->ethernet ? IBV_QPF_GRH_REQUIRED : 0,
        .lid = has_lid ? lid_of(device) : 0,
        .sm_lid = has_lid ? 1 + model->own_subnet : 0,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = model->ethernet ? IBV_MTU_1024 : IBV_MTU_4096,
        .max_msg_sz = MOST_MESSAGE_BYTES,
        .gid_tbl_len = GIDS,
        .pkey_tbl_len = PKEYS,
        .max_vl_num = 3,
        .subnet_timeout = 18,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
    };
    return 0;
}

/* libmlx5 asks only on Ethernet, for the peer's MAC address. */
int device_create_address(struct command *command)
{
    const struct ib_uverbs_ah_attr *in = &((const struct ib_uverbs_create_ah *)command->in)->attr;
    struct path path = {in->dlid, in->is_global, in->grh.sgid_index, in->grh.dgid};
    int error = path_check(command->context->device, in->port_num, &path);
    struct object *address = error ? NULL : object_new(command->context, AH, sizeof *address);
    if (!address)
        return error ?: ENOMEM;
    controls->address_handles++;
    ((struct ib_uverbs_create_ah_resp *)command->out)->ah_handle = address->handle;
    *(struct mlx5_ib_create_ah_resp *)command->driver_out = (struct mlx5_ib_create_ah_resp){
        .response_length = sizeof(struct mlx5_ib_create_ah_resp), .dmac = {2, 0, 0, 0, 0, path.gid[15]}};
    return 0;
}
