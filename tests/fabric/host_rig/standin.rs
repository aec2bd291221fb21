//! The live commands over the stand-in libibumad in `umad.c`.

use std::process::Command;

use serde_json::json;

use crate::{
    commands::columns,
    common::{EAGERLINK, Ended, Folder},
};

const VERSIONS: &str = "IBUMAD_1.0 { umad_*; }; IBUMAD_1.4 { umad_get_smi_gsi_pair_by_ca_name; };";

struct Standin(Folder);

impl Standin {
    fn build() -> Self {
        let folder = Folder::with(&[("versions", VERSIONS)]);
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fabric/host_rig/umad.c");
        let flags = ["-shared", "-fPIC", "-Wl,--version-script=versions", "-o", "umad.so", source];
        Ended::of(Command::new("cc").args(flags).current_dir(&folder)).text(0);
        Self(folder)
    }

    fn fabric(&self, line: &str) -> Ended {
        let mut command = Command::new(EAGERLINK);
        command.env("EAGERLINK_LIBIBUMAD", self.0.path("umad.so"));
        Ended::of(command.arg("fabric").args(line.split(' ')))
    }
}

#[test]
#[ignore = "needs a C compiler and libibumad's header: run scripts/test"]
fn a_multi_plane_adapter_is_asked_through_both_devices_and_in_the_default_partition() {
    let standin = Standin::build();
    for device in ["", " --device mlx5_0", " --device smi0:1"] {
        let report = standin.fabric(&format!("errors --json{device}")).json(1);
        assert_eq!(report["failures"], json!([]), "{device}");
        let counters = columns(&report["bad_ports"], &["counters"]);
        assert_eq!(counters, json!([[{ "SymbolErrorCounter": 50 }]]));
    }
}

#[test]
#[ignore = "needs a C compiler and libibumad's header: run scripts/test"]
fn each_refusal_by_the_kernel_gets_its_own_advice() {
    let standin = Standin::build();
    for (line, status, advice) in [
        ("discover --device mlx5_1", 1, "Permission denied"),
        ("discover --device mlx5_2", 1, "none there; try `modprobe ib_umad`"),
        ("discover --device mlx5_3", 1, "use the physical one"),
        ("ports --path 0,2", 2, "must leave by the port that asks"),
    ] {
        standin.fabric(line).assert_refusal(status, &[advice]);
    }
}
