//! Every way of saying that there is to be no eager ring.

use eagerlink::params::{GateFacts, InOrderAnswer, ParamsBuilder};

use crate::{PART, VENDOR, assert_mentions, default_section, own_section, with_files};

const ON: &str = "use_eager_rdma = 1\nmax_eager_rdma = 4";
const SHM: (u32, u32) = (0x73686d, 0);
const CONNECTX_6: (u32, u32) = (0x2c9, 4123);

fn is_open(builder: ParamsBuilder, (vendor, part): (u32, u32)) -> bool {
    let facts = GateFacts::new(InOrderAnswer::Yes).with_out_of_order_placement(false);
    builder.load().unwrap().settings(vendor, part).eager_gate(&facts).is_open()
}

fn opens(files: &[&str]) -> [bool; 3] {
    [(VENDOR, PART), CONNECTX_6, SHM].map(|device| is_open(with_files(files), device))
}

#[test]
fn a_default_off_holds_for_all_that_its_own_file_does_not_permit() {
    let permit = own_section(ON);
    assert_eq!(opens(&[&permit]), [true; 3]);
    for off in ["use_eager_rdma = 0", "USE_EAGER_RDMA = Off", "max_eager_rdma = 0"] {
        let off = default_section(off);
        assert_eq!(opens(&[&permit, &off]), [false; 3]);
        assert_eq!(opens(&[&off, &permit]), [false; 3]);
        assert_eq!(opens(&[&permit, &(off.clone() + &own_section("mtu = 256"))]), [false; 3]);
        assert_eq!(opens(&[&(off.clone() + &permit)]), [true, false, false]);
        assert_eq!(opens(&[&(permit.clone() + &off)]), [true, false, false]);
    }
}

#[test]
fn never_holds_wherever_it_is_written() {
    let permit = own_section("use_eager_rdma = 1\nin_order_placement = query");
    let never = default_section("in_order_placement = never");
    for files in [&[&*permit, &never][..], &[&never, &permit], &[&(never.clone() + &permit)]] {
        assert_eq!(opens(files), [false; 3]);
        assert_eq!(with_files(files).load().unwrap().warnings(), [""; 0]);
    }
    assert!(!is_open(with_files(&[]).set("in_order_placement", "Never"), CONNECTX_6));
}

#[test]
fn a_near_miss_of_a_gate_key_shuts_the_gate_for_its_sections_devices() {
    let permit = own_section(ON);
    for slip in [
        "use_eager_rmda = 0",
        "use_eager_rmda = 1",
        "Use-Eager-RDMA = 0",
        "useEagerRdma = 0",
        "eager_rdma = 0",
        "use_eager = 0",
        "disable_eager_rdma = 1",
        "btl_openib_use_eager_rdma = 0",
        "max_eager_rmda = 0",
        "inorder_placement = never",
        "in_order = never",
        "placement = never",
        "in_order_host = aarch64",
    ] {
        assert_eq!(opens(&[&own_section(slip), &permit]), [false, true, true], "{slip}");
        assert_eq!(opens(&[&permit, &default_section(slip)]), [false; 3], "{slip}");
        let params = with_files(&[&own_section(slip)]).load().unwrap();
        assert_mentions(
            &params.warnings()[0],
            &["1.ini:4:", "did you mean", "turns eager RDMA off"],
        );
    }
    for harmless in ["max_eager_rmda = 4", "eager_rdma_nmu = 8", "eager_limit = 0", "mut = 256"] {
        assert_eq!(opens(&[&permit, &own_section(harmless)]), [true; 3], "{harmless}");
    }
}

#[test]
fn a_section_matches_by_the_pci_vendor_too() {
    let retry_cnt = |written: u32, reported, part: u32| {
        let text = format!("[x]\nvendor_id = {written}\nvendor_part_id = {part}\nretry_cnt = 1");
        with_files(&[&text]).load().unwrap().settings(reported, part).retry().retry_cnt.get()
    };
    for (pci, reported, part) in [
        (0x15b3, 0x2c9, 4123),
        (0x15b3, 0x1708, 4099),
        (0x8086, 0x1175, 0x24f0),
        (0x1077, 0x1175, 0x7322),
    ] {
        assert_eq!(retry_cnt(pci, reported, part), 1, "{pci:#x}");
    }
    assert_eq!([retry_cnt(0x15b3, 0x8086, 4123), retry_cnt(0x8086, 0x1175, 0x7322)], [7, 7]);
}
