//! `devices` and `params explain --device`, which ask a device that is there.

use serde_json::{Value, json};

use crate::common::{Folder, assert_mentions};

#[track_caller]
fn listed(report: &Value, name: &str) -> Value {
    let devices = report["devices"].as_array().unwrap();
    devices.iter().find(|device| device["name"] == name).expect("it is listed").clone()
}

fn summary(device: &Value) -> Value {
    json!(["provider", "vendor_id", "vendor_part_id", "eager_rdma"].map(|key| &device[key]))
}

fn section(vendor: u32, part: u32, keys: &str) -> String {
    format!("[x]\nvendor_id = {vendor}\nvendor_part_id = {part}\n{keys}")
}

fn vouching_for(vendor: u32, part: u32) -> String {
    let host = std::env::consts::ARCH;
    let keys =
        format!("use_eager_rdma = 1\nin_order_placement = guaranteed\nin_order_hosts = {host}");
    section(vendor, part, &keys)
}

#[test]
fn shm_is_listed_with_the_ring_on_unless_that_is_turned_off() {
    let folder = Folder::with(&[("never", &section(0x73686d, 0, "in_order_placement = never"))]);
    let shm = listed(&folder.json("devices"), "shm");
    assert_eq!(summary(&shm), json!(["shm", 0x73686d, 0, true]));
    assert_mentions(&shm["reason"], &["hca-params/software.ini:", "query"]);
    for (flags, reason) in [("--no-eager", "turned off"), ("--params never", "never:4")] {
        let shm = listed(&folder.json(&format!("devices {flags}")), "shm");
        assert_eq!(shm["eager_rdma"], false);
        assert_mentions(&shm["reason"], &[reason]);
    }
    let table = folder.run("devices").text(0);
    assert_mentions(table, &["eager RDMA", "0x73686d", "shm: use_eager_rdma = 1"]);
}

#[test]
fn a_missing_device_is_an_error_and_no_other_is_shown() {
    for command in ["devices", "params explain"] {
        let output = Folder::with(&[]).run(&format!("{command} --device absent0 --json"));
        output.assert_refusal(1, &["absent0", "shm"]);
    }
}

#[test]
fn explain_gives_what_a_device_grants_under_the_caps() {
    let granted = |flags| {
        let report = Folder::with(&[]).json(&format!("params explain --device shm {flags}"));
        ["mtu", "max_inline_data"].map(|key| report["settings"][key]["value"].as_u64().unwrap())
    };
    assert_eq!(granted("--set mtu=512 --set max_inline_data=40"), [512, 40]);
    let [mtu, inline] = granted("--set mtu=port --set max_inline_data=1M");
    assert_eq!(mtu, 4096);
    assert!((41..1 << 20).contains(&inline), "{inline}");
}

#[test]
fn a_simulated_adapter_is_asked_in_rts_and_its_no_stands() {
    let folder = Folder::with(&[("vouch", &vouching_for(0x2c9, 4123))]);
    let opens = |options| {
        let line = format!("params explain --device sim:vendor=0x2c9,part=4123,{options}");
        [line.clone(), line + " --params vouch"]
            .map(|line| folder.json(&line)["eager_rdma"] == true)
    };
    assert_eq!(opens("placement=ordered"), [true, true]);
    assert_eq!(opens("placement=shuffled"), [false, false]);
    assert_eq!(opens("query=absent"), [false, true]);
}

#[test]
fn the_ring_carries_messages_exactly_where_it_is_said_to_be_on() {
    let folder = Folder::with(&[]);
    for (setting, is_on) in [
        ("max_eager_rdma=0", false),
        ("max_connections=0", false),
        ("max_eager_rdma=1", true),
        ("max_connections=1", true),
        ("eager_rdma_threshold=0", true),
        ("eager_rdma_num=8", true),
        ("max_inline_data=0", true),
        ("max_unexpected=0", true),
        ("mtu=256", true),
    ] {
        for device in ["shm", "sim"] {
            let flags = format!("--device {device} --set {setting}");
            let said = &folder.json(&format!("devices {flags}"))["devices"][0]["eager_rdma"];
            let run =
                folder.json(&format!("bench latency --sizes 8 --iters 50 --warmup 500 {flags}"));
            let is_used = run["results"][0]["path"] == "eager-rdma";
            assert_eq!((said, is_used), (&json!(is_on), is_on), "{flags}");
        }
    }
}

#[test]
fn an_adapter_that_tears_writes_works_once_the_user_says_off_in_any_way() {
    let files = [
        ("site", vouching_for(0x2c9, 4099)),
        ("default", section(0, 0, "use_eager_rdma = 0")),
        ("never", section(0, 0, "in_order_placement = never")),
        ("misspelt", section(0x2c9, 4099, "use_eager_rmda = 0")),
        ("pci", section(0x15b3, 4099, "use_eager_rdma = 0")),
    ];
    let folder = Folder::with(&files.each_ref().map(|(name, text)| (*name, text.as_str())));
    let status = |variable: &str| {
        let device = "sim:vendor=0x2c9,part=4099,placement=shuffled,query=absent";
        let line = format!("{variable} bench latency --sizes 4K --verify --device {device}");
        folder.run(&line).code
    };
    assert_eq!(status("EAGERLINK_PARAMS=site"), Some(1));
    assert_eq!(status("EAGERLINK_PARAMS=site EAGERLINK_IN_ORDER_PLACEMENT=never"), Some(0));
    for (name, _) in &files[1..] {
        assert_eq!(status(&format!("EAGERLINK_PARAMS=site:{name}")), Some(0), "{name}");
    }
}

mod rxe {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn only_a_guarantee_opens_the_gate() {
        let permit = section(0xffffff, 0, "use_eager_rdma = 1");
        let folder = Folder::with(&[("permit", &permit), ("vouch", &vouching_for(0xffffff, 0))]);
        for (flags, open) in [("", false), ("--params permit", false), ("--params vouch", true)] {
            let report = folder.json(&format!("devices {flags}"));
            for name in ["rxe0", "rxe1"] {
                assert_eq!(summary(&listed(&report, name)), json!(["ibverbs", 0xffffff, 0, open]));
            }
        }
    }
}

mod host_rig {
    use super::*;
    use crate::common::{EAGERLINK, Ended, mlx5_rig};

    fn on_rig(options: &str, line: &str) -> Value {
        on_rig_with(options, line, &[])
    }

    fn on_rig_with(options: &str, line: &str, variables: &[(&str, &str)]) -> Value {
        let mut command = mlx5_rig::command(options, EAGERLINK);
        command.args(line.split(' ')).arg("--json").envs(variables.iter().copied());
        Ended::of(&mut command).json(0)
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn each_adapter_is_listed_with_its_own_answer() {
        let report = on_rig("--devices all", "devices");
        let expected = [
            ("mlx5_0", true, "answers yes"),
            ("unordered0", false, "answers no"),
            ("unordered0", false, "adaptive routing"),
            ("mlx4_0:2", false, "not permitted"),
            ("down0", false, "is down"),
            ("shm", true, "answers yes"),
        ];
        for (name, open, reason) in expected {
            let device = listed(&report, name);
            assert_eq!(device["eager_rdma"], open, "{device}");
            assert_mentions(&device["reason"], &[reason]);
        }
        let too_old = on_rig("--old-library", "devices");
        assert_mentions(&listed(&too_old, "mlx5_0")["reason"], &["is no guarantee"]);
        let refused = on_rig("--no-devx", "devices");
        assert_mentions(&listed(&refused, "mlx5_0")["reason"], &["the kernel refuses", "UCTX_EN"]);
        let relaxed = on_rig("--relaxed-only", "devices");
        assert_mentions(&listed(&relaxed, "mlx5_0")["reason"], &["relaxed ordering"]);
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn each_adapter_says_whether_it_is_driven_directly_and_why() {
        let assert_direct = |report: &Value, name, direct, reason| {
            let device = listed(report, name);
            assert_eq!(device["direct"], direct, "{device}");
            assert_mentions(&device["direct_reason"], &[reason]);
        };
        let report = on_rig("--devices all --lag 100", "devices");
        for name in ["mlx5_0", "mlx5_roce", "vf0", "tenant0", "unordered0"] {
            assert_direct(&report, name, true, "passed the self-test");
        }
        assert_direct(&report, "qib0", false, "unknown layout");
        assert_direct(&report, "shm", false, "libmlx5");
        for (variable, value, reason) in [
            ("EAGERLINK_DIRECT_VERBS", "off", "direct_verbs = off (EAGERLINK_DIRECT_VERBS)"),
            ("MLX5_CQE_SIZE", "128", "entries of 128 bytes"),
            ("MLX5_SHUT_UP_BF", "1", "MLX5_SHUT_UP_BF is set"),
        ] {
            assert_direct(
                &on_rig_with("", "devices", &[(variable, value)]),
                "mlx5_0",
                false,
                reason,
            );
        }
        let unscattered = on_rig_with("", "devices", &[("MLX5_SCATTER_TO_CQE", "0")]);
        assert_direct(&unscattered, "mlx5_0", true, "passed the self-test");
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn explain_says_when_the_device_grants_less_than_the_cap() {
        let line = "params explain --device roce0 --set mtu=4096";
        let settings = &on_rig("--devices roce0", line)["settings"];
        assert_eq!(settings["mtu"]["value"], 1024);
        assert_mentions(&settings["mtu"]["source"], &["the port", "4096"]);
        assert_eq!(settings["max_inline_data"]["value"], 124);
        assert_mentions(&settings["max_inline_data"]["source"], &["a probe", "220"]);
    }
}
