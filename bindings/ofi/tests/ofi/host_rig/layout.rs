//! The committed bindings against the installed headers.

#[path = "../../../src/sys/mod.rs"]
mod sys;

use std::{fmt::Write, fs, mem::offset_of};

use sys::*;

use crate::{
    jobs::Jobs,
    support::{command, run},
};

const GENERATED: &str = include_str!("../../../src/sys/generated.rs");

/// Has the C compiler check each `(expression, value)`.
fn assert_in_c(facts: &[(String, u64)]) {
    let mut source = String::new();
    for header in
        ["fi_cm", "fi_tagged", "fi_rma", "fi_atomic", "fi_collective", "providers/fi_prov"]
    {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}u, \"Rust has {value}\");")
            .unwrap();
    }
    let jobs = Jobs::new();
    fs::write(jobs.path("check.c"), source).unwrap();
    run(command("cc").arg("-fsyntax-only").arg(jobs.path("check.c")));
}

#[test]
#[ignore = "needs a C compiler and libfabric's headers: run scripts/test"]
fn structures_have_the_layout_of_the_c_headers() {
    let mut facts = Vec::new();
    macro_rules! structures {
        ($($name:ident: $($field:ident)*;)*) => {$(
            let name = stringify!($name);
            facts.push((format!("sizeof(struct {name})"), size_of::<$name>() as u64));
            $(
                let field = stringify!($field).trim_end_matches('_');
                facts.push((format!("offsetof(struct {name}, {field})"), offset_of!($name, $field) as u64));
            )*
        )*};
    }
    structures! {
        fi_tx_attr: caps mode op_flags msg_order comp_order inject_size size iov_limit
            rma_iov_limit tclass;
        fi_rx_attr: caps mode op_flags msg_order comp_order total_buffered_recv size iov_limit;
        fi_ep_attr: type_ protocol protocol_version max_msg_size msg_prefix_size max_order_raw_size
            max_order_war_size max_order_waw_size mem_tag_format tx_ctx_cnt rx_ctx_cnt
            auth_key_size auth_key;
        fi_domain_attr: domain name threading control_progress data_progress resource_mgmt av_type
            mr_mode mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx
            max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx cntr_cnt mr_iov_limit caps mode auth_key
            auth_key_size max_err_data mr_cnt tclass;
        fi_fabric_attr: fabric name prov_name prov_version api_version;
        fi_info: next caps mode addr_format src_addrlen dest_addrlen src_addr dest_addr handle
            tx_attr rx_attr ep_attr domain_attr fabric_attr nic;
        fi_ops: size close bind control ops_open tostr ops_set;
        fid: fclass context ops;
        fi_ops_fabric: size domain passive_ep eq_open wait_open trywait domain2;
        fid_fabric: fid ops api_version;
        fi_context: internal;
        fi_eq_attr: size flags wait_obj signaling_vector wait_set;
        fi_ops_eq: size read readerr write sread strerror;
        fid_eq: fid ops;
        fi_cq_entry: op_context;
        fi_cq_msg_entry: op_context flags len;
        fi_cq_data_entry: op_context flags len buf data;
        fi_cq_tagged_entry: op_context flags len buf data tag;
        fi_cq_err_entry: op_context flags len buf data tag olen err prov_errno err_data
            err_data_size;
        fi_cq_attr: size flags format wait_obj signaling_vector wait_cond wait_set;
        fi_ops_cq: size read readfrom readerr sread sreadfrom signal strerror;
        fid_cq: fid ops;
        fi_av_attr: type_ rx_ctx_bits count ep_per_node name map_addr flags;
        fi_ops_av: size insert insertsvc insertsym remove lookup straddr av_set;
        fid_av: fid ops;
        fi_ops_domain: size av_open cq_open endpoint scalable_ep cntr_open poll_open stx_ctx
            srx_ctx query_atomic query_collective endpoint2;
        fi_ops_mr: size reg regv regattr;
        fid_domain: fid ops mr;
        fi_msg: msg_iov desc iov_count addr context data;
        fi_ops_ep: size cancel getopt setopt tx_ctx rx_ctx rx_size_left tx_size_left;
        fi_ops_msg: size recv recvv recvmsg send sendv sendmsg inject senddata injectdata;
        fid_ep: fid ops cm msg rma tagged atomic collective;
        fi_ops_cm: size setname getname getpeer connect listen accept reject shutdown join;
        fi_msg_tagged: msg_iov desc iov_count addr tag ignore context data;
        fi_ops_tagged: size recv recvv recvmsg send sendv sendmsg inject senddata injectdata;
        fi_ops_rma: size read readv readmsg write writev writemsg inject writedata injectdata;
        fi_ops_atomic: size write writev writemsg inject readwrite readwritev readwritemsg
            compwrite compwritev compwritemsg writevalid readwritevalid compwritevalid;
        fi_ops_collective: size barrier broadcast alltoall allreduce allgather reduce_scatter
            reduce scatter gather msg barrier2;
        fi_ioc: addr count;
        fi_cntr_attr: events wait_obj wait_set flags;
        fi_ops_cntr: size read readerr add set wait adderr seterr;
        fid_cntr: fid ops;
        fid_mr: fid mem_desc key;
        fi_rma_iov: addr len key;
        fi_rma_ioc: addr count key;
        fi_msg_rma: msg_iov desc iov_count addr rma_iov rma_iov_count context data;
        fi_atomic_attr: count size;
        fi_msg_atomic: msg_iov desc iov_count addr rma_iov rma_iov_count datatype op context data;
        fi_provider: version fi_version context name getinfo fabric cleanup;
    }
    let declared = |line: &&str| line.starts_with("pub struct ") || line.starts_with("    pub ");
    assert_eq!(facts.len(), GENERATED.lines().filter(declared).count(), "the list is out of date");
    // It is written by hand, and ends before C's does.
    facts.push(("offsetof(struct fi_mr_attr, iface)".into(), size_of::<fi_mr_attr>() as u64));
    assert_in_c(&facts);
}

#[test]
#[ignore = "needs a C compiler and libfabric's headers: run scripts/test"]
fn constants_have_the_values_of_the_c_headers() {
    let constant = |line: &str| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        Some((name.to_owned(), rest.split_once("= ")?.1.trim_end_matches(';').parse().unwrap()))
    };
    let mut facts: Vec<_> = GENERATED.lines().filter_map(constant).collect();
    assert!(facts.len() > 100, "only {} constants were found", facts.len());
    facts.push(("FI_ADDR_UNSPEC".into(), FI_ADDR_UNSPEC));
    assert_in_c(&facts);
}
