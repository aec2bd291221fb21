//! Soft-RoCE places a write's bytes in any order, so the gate must stay shut.

use crate::{Run, assert_mentions, column, one_sided, perftest, verbs};

const BETWEEN_DEVICES: &str = "latency --device rxe0 --peer-device rxe1 --verify --json \
                               --sizes 64,2K --warmup 40 --iters 40 --params test.ini";

/// As Open MPI's file has it: a default section, and permission for cards with no word of order.
const OPEN_MPI_STYLE: &str = "\
[default]
vendor_id = 0
vendor_part_id = 0
use_eager_rdma = 0
mtu = 1024
max_inline_data = 128

[An iWARP card]
vendor_id = 0x1425
vendor_part_id = 0x0020,0x0021
use_eager_rdma = 1
mtu = 2048
receive_queues = P,65536,64
";

const PERMISSION_ALONE: &str =
    "[rxe]\nvendor_id = 0xffffff\nvendor_part_id = 0\nuse_eager_rdma = 1\n";

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn no_file_without_a_guarantee_opens_the_ring() {
    for (params, reason) in [
        ("", "use_eager_rdma"),
        (OPEN_MPI_STYLE, "use_eager_rdma"),
        (PERMISSION_ALONE, "in_order_placement"),
    ] {
        let report = Run::start_with(params, BETWEEN_DEVICES).report();
        assert_eq!((&report["device"], &report["peer_device"]), (&"rxe0".into(), &"rxe1".into()));
        assert_eq!(column(&report, "path"), ["send-recv"; 2], "{params}");
        assert_eq!(column(&report, "return_path"), ["send-recv"; 2], "{params}");
        assert_mentions(&report["reason"], &[reason]);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn long_messages_arrive_whole_from_either_kind_of_memory() {
    for memory in ["heap", "registered"] {
        let line = format!(
            "bandwidth --device rxe0 --peer-device rxe1 --verify --json --sizes 100K --warmup 0 \
             --iters 4 --window 2 --memory {memory}"
        );
        let report = Run::start(&line).report();
        assert_eq!(
            (column(&report, "path"), &report["delivered"]),
            (vec!["rendezvous"], &4.into())
        );
    }
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn every_operation_is_right_on_both_layers() {
    let devices = "--device rxe0 --peer-device rxe1";
    one_sided::every_access_is_right(devices, &["posted"]);
    verbs::every_request_is_right(devices, &["rc", "uc", "ud"]);
}

#[test]
#[ignore = "needs perftest and the Soft-RoCE VM: run scripts/test"]
fn perftest_agrees_with_the_manual() {
    // All sizes take too long here, and perftest sends nothing inline on this device.
    perftest::agrees_with_the_manual(["rxe0", "rxe1"], Some(1), &["-a", "-I 64"]);
}
