//! The bindings against the installed C headers. Set `CPATH` to check another rdma-core.

use std::{fmt::Write, fs, mem::offset_of, process::Command};

use super::{c::*, mlx5::*};

/// Has the C compiler check each `(expression, value)`.
fn assert_in_c(facts: &[(String, i64)]) {
    let mut source = String::from(
        "#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n",
    );
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"Rust has {value}\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.c");
    fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(&file).output().expect("no `cc`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn field_size<S, F>(_: fn(&S) -> &F) -> i64 {
    size_of::<F>() as i64
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers: run scripts/test"]
fn structures_have_the_layout_of_the_c_headers() {
    let mut facts = Vec::new();
    macro_rules! fields {
        ($($name:ident: $($field:ident)*;)*) => {$($(
            let (name, field) = (stringify!($name), stringify!($field));
            facts.push((format!("offsetof(struct {name}, {field})"), offset_of!($name, $field) as i64));
            facts.push((format!("sizeof(((struct {name} *)0)->{field})"), field_size(|s: &$name| &s.$field)));
        )*)*};
    }
    macro_rules! sizes {
        ($($name:ident)*) => {$(
            facts.push((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>() as i64));
            facts.push((format!("_Alignof(struct {})", stringify!($name)), align_of::<$name>() as i64));
        )*};
    }
    // `ibv_port_attr` grows with releases, which the function that we call allows for.
    sizes!(ibv_ah_attr ibv_async_event ibv_context ibv_cq ibv_device ibv_device_attr ibv_gid_entry
        ibv_qp ibv_qp_attr ibv_qp_init_attr ibv_recv_wr ibv_send_wr ibv_sge ibv_srq ibv_srq_init_attr
        ibv_mw ibv_parent_domain_init_attr ibv_wc mlx5dv_ah mlx5dv_cq mlx5dv_qp mlx5dv_srq rdma_addr rdma_cm_event rdma_cm_id rdma_conn_param);
    fields! {
        ibv_ah_attr: grh dlid sl src_path_bits static_rate is_global port_num;
        ibv_async_event: element event_type;
        ibv_comp_channel: fd;
        ibv_context: device ops async_fd num_comp_vectors abi_compat;
        ibv_context_ops: alloc_mw dealloc_mw poll_cq req_notify_cq post_srq_recv post_send post_recv;
        ibv_cq: cq_context cqe;
        ibv_device: transport_type name dev_name ibdev_path;
        ibv_device_attr: fw_ver node_guid max_mr_size vendor_id vendor_part_id max_qp max_qp_wr
            max_sge max_cqe max_qp_rd_atom max_qp_init_rd_atom atomic_cap max_mcast_grp max_srq
            max_srq_wr max_srq_sge device_cap_flags max_mw phys_port_cnt;
        ibv_gid_entry: gid gid_index port_num gid_type ndev_ifindex;
        ibv_global_route: dgid flow_label sgid_index hop_limit traffic_class;
        ibv_mr: lkey rkey;
        ibv_mw: rkey;
        ibv_parent_domain_init_attr: pd td comp_mask;
        ibv_port_attr: state active_mtu gid_tbl_len max_msg_sz pkey_tbl_len lid sm_lid link_layer flags;
        ibv_qp: qp_num;
        ibv_qp_attr: qp_state path_mtu qkey rq_psn sq_psn dest_qp_num qp_access_flags ah_attr
            pkey_index max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry;
        ibv_qp_cap: max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data;
        ibv_qp_init_attr: send_cq recv_cq srq cap qp_type sq_sig_all;
        ibv_recv_wr: wr_id next sg_list num_sge;
        ibv_send_wr: wr_id next sg_list num_sge opcode send_flags wr;
        ibv_sge: addr length lkey;
        ibv_srq: srq_context;
        ibv_srq_attr: max_wr max_sge srq_limit;
        ibv_srq_init_attr: srq_context attr;
        ibv_wc: wr_id status opcode vendor_err byte_len qp_num src_qp wc_flags pkey_index slid sl
            dlid_path_bits;
        mlx5dv_ah: av comp_mask;
        mlx5dv_cq: buf dbrec cqe_cnt cqe_size cq_uar cqn comp_mask;
        mlx5dv_qp: dbrec sq rq bf comp_mask;
        mlx5dv_srq: buf dbrec stride head tail comp_mask;
        rdma_cm_event: id event status param;
        rdma_cm_join_mc_attr_ex: comp_mask join_flags addr;
        rdma_ud_param: ah_attr;
        rdma_cm_id: verbs route port_num;
        rdma_conn_param: private_data private_data_len responder_resources initiator_depth
            flow_control retry_count rnr_retry_count srq qp_num;
        rdma_event_channel: fd;
    }
    macro_rules! from_the_end {
        ($($field:ident)*) => {$(
            let field = stringify!($field);
            let distance = size_of::<verbs_context_tail>() - offset_of!(verbs_context_tail, $field);
            let in_c = format!("sizeof(struct verbs_context) - offsetof(struct verbs_context, {field})");
            facts.push((in_c, distance as i64));
        )*};
    }
    from_the_end!(alloc_parent_domain dealloc_td alloc_td sz context);
    let kinds = [mlx5dv_qp::KIND, mlx5dv_cq::KIND, mlx5dv_srq::KIND, mlx5dv_ah::KIND];
    for (name, kind) in ["qp", "cq", "srq", "ah"].into_iter().zip(kinds) {
        facts.push((format!("offsetof(struct mlx5dv_obj, {name})"), 16 * kind as i64));
        facts.push((format!("MLX5DV_OBJ_{}", name.to_uppercase()), 1 << kind));
    }
    assert_in_c(&facts);
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers: run scripts/test"]
fn constants_have_the_values_of_the_c_headers() {
    let constant = |line: &str| {
        let (name, rest) = line.trim_start().strip_prefix("pub const ")?.split_once(':')?;
        let value = rest.split_once("= ")?.1.trim_end_matches(';').parse().unwrap();
        Some((name.to_owned(), value))
    };
    let source = concat!(include_str!("generated.rs"), include_str!("mod.rs"));
    let mut facts: Vec<_> = source.lines().filter_map(constant).collect();
    let statuses = crate::provider::work::status::NAMES.iter().zip(0..);
    facts.extend(statuses.map(|(name, code)| (format!("IBV_WC_{name}"), code)));
    assert!(facts.len() > 150, "only {} constants were found", facts.len());
    assert_in_c(&facts);
}

#[test]
#[ignore = "needs rdma-core's libraries: run scripts/test"]
fn the_installed_libraries_have_every_function_at_the_version_we_ask_for() {
    let verbs = super::verbs::get().unwrap();
    assert!(verbs.ibv_reg_mr_iova2.is_some());
    assert!(verbs._ibv_query_gid_table.is_some());
    assert!(verbs.ibv_query_qp_data_in_order.is_some());
    super::rdmacm::get().unwrap();
}
