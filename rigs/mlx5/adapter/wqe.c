/* Takes a send WQE apart, and says what is wrong with it. */
#include <stdio.h>
#include <unistd.h>

#include "adapter.h"

enum { HAS_REMOTE = 1, HAS_OPERANDS = 2, FETCHES = 4, ON_RC = 8, ON_UC = 16, ON_UD = 32 };

static const uint8_t traits[256] = {
    [MLX5_OPCODE_NOP] = ON_RC | ON_UC | ON_UD,
    [MLX5_OPCODE_SEND] = ON_RC | ON_UC | ON_UD,
    [MLX5_OPCODE_SEND_IMM] = ON_RC | ON_UC | ON_UD,
    [MLX5_OPCODE_SEND_INVAL] = ON_RC,
    [MLX5_OPCODE_UMR] = ON_RC | ON_UC,
    [MLX5_OPCODE_RDMA_WRITE] = ON_RC | ON_UC | HAS_REMOTE,
    [MLX5_OPCODE_RDMA_WRITE_IMM] = ON_RC | ON_UC | HAS_REMOTE,
    [MLX5_OPCODE_RDMA_READ] = ON_RC | HAS_REMOTE | FETCHES,
    [MLX5_OPCODE_ATOMIC_CS] = ON_RC | HAS_REMOTE | HAS_OPERANDS | FETCHES,
    [MLX5_OPCODE_ATOMIC_FA] = ON_RC | HAS_REMOTE | HAS_OPERANDS | FETCHES,
};

static const char *read_control(const struct qp *qp, uint32_t index, struct wqe *wqe)
{
    enum { RESERVED_FLAGS = 0x11 };
    struct mlx5_wqe_ctrl_seg control;
    memcpy(&control, wqe->bytes, sizeof control);
    uint32_t first = be32toh(control.opmod_idx_opcode), second = be32toh(control.qpn_ds);
    wqe->opcode = first & 0xff, wqe->flags = control.fm_ce_se, wqe->immediate = control.imm;
    if ((second & 0xff) == 0 || (second & 0xff) >= MOST_SEGMENTS)
        return "its segment count is not from 1 to 63";
    wqe->size = (second & 0xff) * SEGMENT, wqe->blocks = (wqe->size + BLOCK - 1) / BLOCK;
    if ((uint16_t)(first >> 8) != (uint16_t)index)
        return "its index is not its place in the queue";
    if (second >> 8 != qp->number)
        return "its QP number is another's";
    if (!(traits[wqe->opcode] & (qp->type == IBV_QPT_RC ? ON_RC : qp->type == IBV_QPT_UC ? ON_UC : ON_UD)))
        return "its opcode is not one that the rig runs on this type of queue pair";
    if (first >> 24 || (wqe->flags & RESERVED_FLAGS))
        return "its opcode modifier or a reserved flag is set";
    return NULL;
}

/* Returns where the data segments begin. */
static size_t read_headers(const struct qp *qp, struct wqe *wqe)
{
    size_t at = sizeof(struct mlx5_wqe_ctrl_seg);
    if (qp->type == IBV_QPT_UD) {
        memcpy(&wqe->av, wqe->bytes + at, sizeof wqe->av);
        if (be32toh(wqe->av.dqp_dct) & MLX5_EXTENDED_UD_AV)
            return at + sizeof wqe->av;
        wqe->av.grh_gid_fl = 0;
        return at + SEGMENT;
    }
    if (traits[wqe->opcode] & HAS_REMOTE) {
        struct mlx5_wqe_raddr_seg remote;
        memcpy(&remote, wqe->bytes + at, sizeof remote);
        wqe->remote = (struct segment){.address = be64toh(remote.raddr), .key = be32toh(remote.rkey)};
        at += sizeof remote;
    }
    if (traits[wqe->opcode] & HAS_OPERANDS) {
        struct mlx5_wqe_atomic_seg operands;
        memcpy(&operands, wqe->bytes + at, sizeof operands);
        wqe->swap_or_add = be64toh(operands.swap_add), wqe->compare = be64toh(operands.compare);
        at += sizeof operands;
    }
    return at;
}

static const char *read_data(struct wqe *wqe, size_t at)
{
    while (at < wqe->size) {
        struct mlx5_wqe_data_seg data;
        struct segment *segment = &wqe->segments[wqe->segment_count++];
        memcpy(&data, wqe->bytes + at, sizeof data);
        uint32_t count = be32toh(data.byte_count);
        if (count & MLX5_INLINE_SEG) {
            if (traits[wqe->opcode] & FETCHES)
                return "a read or an atomic has inline data";
            *segment = (struct segment){.inlined = wqe->bytes + at + 4, .length = count & ~MLX5_INLINE_SEG};
            at += (4 + (size_t)segment->length + SEGMENT - 1) / SEGMENT * SEGMENT;
        } else {
            if (!count)
                return "a data segment has 0 bytes, which means 2 GiB; is the segment count too high?";
            *segment = (struct segment){NULL, be64toh(data.addr), count, be32toh(data.lkey)};
            at += SEGMENT;
        }
        wqe->length += segment->length;
    }
    if (at > wqe->size)
        return "its segment count is too low for its headers and inline data";
    if ((traits[wqe->opcode] & HAS_OPERANDS) && (wqe->segment_count != 1 || wqe->length != 8))
        return "an atomic needs one data segment of 8 bytes";
    return NULL;
}

static const char *read_umr(struct wqe *wqe)
{
    const size_t at = sizeof(struct mlx5_wqe_ctrl_seg);
    memcpy(&wqe->umr, wqe->bytes + at, sizeof wqe->umr);
    size_t pointers = be16toh(wqe->umr.control.klm_octowords) * SEGMENT;
    if (!(wqe->umr.control.flags & MLX5_WQE_UMR_CTRL_FLAG_INLINE) || pointers % BLOCK ||
        wqe->size != at + offsetof(struct umr, target) + pointers)
        return "a UMR needs 8 segments, and then its pointers inline, in whole blocks";
    return NULL;
}

static void load_block(const struct send_queue *sq, uint32_t index, uint32_t block, struct wqe *wqe)
{
    memcpy(wqe->bytes + block * BLOCK, sq->as_rung + ((index + block) & (sq->blocks - 1)) * BLOCK, BLOCK);
}

/* Loads the WQE that starts at this index, as it was at its doorbell. Returns its first flaw, or NULL. */
const char *wqe_load(const struct qp *qp, uint32_t index, struct wqe *wqe)
{
    wqe->size = SEGMENT, wqe->segment_count = wqe->length = 0;
    load_block(&qp->sq, index, 0, wqe);
    const char *flaw = read_control(qp, index, wqe);
    if (flaw)
        return flaw;
    for (uint32_t block = 1; block < wqe->blocks; block++)
        load_block(&qp->sq, index, block, wqe);
    if (wqe->opcode == MLX5_OPCODE_UMR)
        return read_umr(wqe);
    return wqe->opcode == MLX5_OPCODE_NOP ? NULL : read_data(wqe, read_headers(qp, wqe));
}

/* One line: the device, the QP number, and the bytes in hexadecimal, a segment to each word. */
void wqe_dump(int fd, const struct qp *qp, const struct wqe *wqe)
{
    char line[64 + 3 * MOST_SEND_WQE_BYTES];
    int length = sprintf(line, "%s %06x", model_of(qp->object.context->device)->name, qp->number);
    for (uint32_t at = 0; at < wqe->size; at++)
        length += sprintf(line + length, at % SEGMENT ? "%02x" : " %02x", wqe->bytes[at]);
    dprintf(fd, "%s\n", line);
}
