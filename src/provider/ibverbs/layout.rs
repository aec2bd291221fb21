//! Compile-time proof that the seam's work requests and constants are those of libibverbs.

use std::mem::offset_of;

use crate::{
    provider::{attributes::Access, work::*},
    sys::c,
};

macro_rules! same_layout {
    ($ours:ty, $theirs:ty: $($field:ident)* $(; $($($a:ident).+ = $($b:ident).+),+)?) => {
        const _: () = {
            assert!(size_of::<$ours>() == size_of::<$theirs>());
            assert!(align_of::<$ours>() == align_of::<$theirs>());
            $(assert!(offset_of!($ours, $field) == offset_of!($theirs, $field));)*
            $($(assert!(offset_of!($ours, $($a).+) == offset_of!($theirs, $($b).+));)+)?
        };
    };
}

macro_rules! same_values {
    ($($ours:expr => $theirs:ident,)*) => {
        const _: () = { $(assert!($ours == c::$theirs);)* };
    };
}

same_layout!(Sge, c::ibv_sge: addr length lkey);
same_layout!(RecvWr, c::ibv_recv_wr: wr_id next sg_list num_sge);
same_layout!(SendWr, c::ibv_send_wr: wr_id next sg_list num_sge opcode send_flags;
    imm_data = __bindgen_anon_1.imm_data,
    target.rdma.remote_addr = wr.rdma.remote_addr,
    target.rdma.rkey = wr.rdma.rkey,
    target.atomic.remote_addr = wr.atomic.remote_addr,
    target.atomic.compare_add = wr.atomic.compare_add,
    target.atomic.swap = wr.atomic.swap,
    target.atomic.rkey = wr.atomic.rkey,
    target.ud.ah = wr.ud.ah,
    target.ud.remote_qpn = wr.ud.remote_qpn,
    target.ud.remote_qkey = wr.ud.remote_qkey,
    bind.window = __bindgen_anon_2.bind_mw.mw,
    bind.rkey = __bindgen_anon_2.bind_mw.rkey,
    bind.region = __bindgen_anon_2.bind_mw.bind_info.mr,
    bind.addr = __bindgen_anon_2.bind_mw.bind_info.addr,
    bind.length = __bindgen_anon_2.bind_mw.bind_info.length,
    bind.access = __bindgen_anon_2.bind_mw.bind_info.mw_access_flags
);
same_layout!(Wc, c::ibv_wc:
    wr_id status opcode vendor_err byte_len qp_num src_qp wc_flags pkey_index slid sl dlid_path_bits;
    imm_data = __bindgen_anon_1.imm_data
);

same_values! {
    opcode::WRITE => IBV_WR_RDMA_WRITE,
    opcode::WRITE_WITH_IMM => IBV_WR_RDMA_WRITE_WITH_IMM,
    opcode::SEND => IBV_WR_SEND,
    opcode::SEND_WITH_IMM => IBV_WR_SEND_WITH_IMM,
    opcode::READ => IBV_WR_RDMA_READ,
    opcode::COMPARE_SWAP => IBV_WR_ATOMIC_CMP_AND_SWP,
    opcode::FETCH_ADD => IBV_WR_ATOMIC_FETCH_AND_ADD,
    opcode::INVALIDATE => IBV_WR_LOCAL_INV,
    opcode::BIND => IBV_WR_BIND_MW,
    wc_opcode::BIND => IBV_WC_BIND_MW,
    wc_opcode::INVALIDATE => IBV_WC_LOCAL_INV,
    status::WINDOW_BIND => IBV_WC_MW_BIND_ERR,
    Access::ON_DEMAND.0 => IBV_ACCESS_ON_DEMAND,
    Access::WINDOWS.0 => IBV_ACCESS_MW_BIND,
    send_flag::FENCE => IBV_SEND_FENCE,
    send_flag::SIGNALED => IBV_SEND_SIGNALED,
    send_flag::SOLICITED => IBV_SEND_SOLICITED,
    send_flag::INLINE => IBV_SEND_INLINE,
    wc_opcode::SEND => IBV_WC_SEND,
    wc_opcode::WRITE => IBV_WC_RDMA_WRITE,
    wc_opcode::READ => IBV_WC_RDMA_READ,
    wc_opcode::COMPARE_SWAP => IBV_WC_COMP_SWAP,
    wc_opcode::FETCH_ADD => IBV_WC_FETCH_ADD,
    wc_opcode::RECV => IBV_WC_RECV,
    wc_opcode::RECV_WRITE_WITH_IMM => IBV_WC_RECV_RDMA_WITH_IMM,
    wc_flag::GRH => IBV_WC_GRH,
    wc_flag::WITH_IMM => IBV_WC_WITH_IMM,
    status::SUCCESS => IBV_WC_SUCCESS,
    status::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
    status::LOCAL_OPERATION => IBV_WC_LOC_QP_OP_ERR,
    status::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
    status::FLUSHED => IBV_WC_WR_FLUSH_ERR,
    status::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
    status::LOCAL_ACCESS => IBV_WC_LOC_ACCESS_ERR,
    status::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
    status::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
    status::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
    status::RETRY_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
    status::RNR_RETRY_EXCEEDED => IBV_WC_RNR_RETRY_EXC_ERR,
    status::REMOTE_ABORTED => IBV_WC_REM_ABORT_ERR,
    status::GENERAL => IBV_WC_GENERAL_ERR,
    Access::LOCAL_WRITE.0 => IBV_ACCESS_LOCAL_WRITE,
    Access::REMOTE_WRITE.0 => IBV_ACCESS_REMOTE_WRITE,
    Access::REMOTE_READ.0 => IBV_ACCESS_REMOTE_READ,
    Access::REMOTE_ATOMIC.0 => IBV_ACCESS_REMOTE_ATOMIC,
    Access::RELAXED_ORDERING.0 => IBV_ACCESS_RELAXED_ORDERING,
}
