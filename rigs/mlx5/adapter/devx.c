/* The two firmware commands behind ibv_query_qp_data_in_order. Every other field reads as 0. */
#include "adapter.h"

enum { QUERY_HCA_CAP = 0x100, QUERY_QP = 0x50b, GENERAL_CAPABILITIES = 0 };

/* Bits from the start of the reply, the most significant first, as in rdma-core's mlx5_ifc.h. */
enum { CAPABILITY_QP_DATA_IN_ORDER = 0xe2, QP_DATA_IN_ORDER = 0x11a };

static void set_bit(uint8_t *mailbox, unsigned bit)
{
    mailbox[bit / 8] |= 0x80 >> bit % 8;
}

int devx_command(const struct context *context, const struct qp *qp, const uint8_t *in, uint8_t *out)
{
    unsigned opcode = in[0] << 8 | in[1], modifier = in[6] << 8 | in[7];
    if (!context->devx)
        return EINVAL;
    if (opcode == QUERY_HCA_CAP) {
        if (modifier >> 1 == GENERAL_CAPABILITIES)
            set_bit(out, CAPABILITY_QP_DATA_IN_ORDER);
        return 0;
    }
    if (opcode == QUERY_QP && qp) {
        if (is_in_order(context))
            set_bit(out, QP_DATA_IN_ORDER);
        return 0;
    }
    return EINVAL;
}
