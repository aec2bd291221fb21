use std::time::Duration;

use eagerlink::{
    params::{Params, Settings, Source},
    units::{Mtu, Retry},
};

use crate::{
    PART, VENDOR, assert_mentions, default_section, number, own_section, settings_from, with_files,
};

fn sourced(settings: &Settings, key: &str) -> String {
    let setting = settings.get(key).unwrap();
    format!("{} from {}", setting.text(), setting.source())
}

fn transport(settings: &Settings) -> [u64; 6] {
    [
        "eager_rdma_num",
        "max_eager_rdma",
        "eager_rdma_threshold",
        "max_connections",
        "register_threshold",
        "max_unexpected",
    ]
    .map(|key| number(settings, key).unwrap_or(u64::MAX))
}

#[test]
fn an_unknown_device_gets_the_built_in_values_without_a_warning() {
    let params = with_files(&[]).load().unwrap();
    assert_eq!(params.warnings(), [""; 0]);
    let settings = params.settings(VENDOR, PART);
    assert!(settings.iter().all(|setting| *setting.source() == Source::BuiltIn));
    assert_eq!(settings.retry(), Retry::default());
    assert_eq!((settings.mtu(), number(&settings, "max_inline_data")), (None, Some(220)));
    assert_eq!(transport(&settings), [32, 8, 16, 32, 256 << 10, 64 << 20]);
    assert_eq!([settings.peer_timeout(), settings.linger()], [30, 10].map(Duration::from_secs));
}

#[test]
fn shm_keeps_its_own_tuning_under_a_default_section() {
    let params = with_files(&[&default_section("mtu = 1024\nmax_inline_data = 128")]).load();
    let shm = params.unwrap().settings(0x73686d, 0);
    assert_eq!((shm.mtu(), number(&shm, "max_inline_data")), (Some(Mtu::MAX), Some(16384)));
    assert_eq!(transport(&shm), [32, 32, 16, 256, 8 << 10, 64 << 20]);
}

#[test]
fn each_key_reaches_its_own_getter() {
    let settings = settings_from(
        "eager_rdma_num = 8\nmax_eager_rdma = 1\neager_rdma_threshold = 2\nmax_connections = 3\n\
         register_threshold = 4K\nmax_unexpected = 5\npeer_timeout = 6ms\nlinger = 0\n\
         retry_cnt = 1\nrnr_retry = 2\nack_timeout = 3\nmin_rnr_timer = 4",
    );
    assert_eq!(transport(&settings), [8, 1, 2, 3, 4096, 5]);
    assert_eq!([settings.peer_timeout(), settings.linger()], [6, 0].map(Duration::from_millis));
    let Retry { retry_cnt, rnr_retry, ack_timeout, min_rnr_timer, .. } = settings.retry();
    assert_eq!(
        [retry_cnt.get(), rnr_retry.get(), ack_timeout.get(), min_rnr_timer.get()],
        [1, 2, 3, 4]
    );
}

#[test]
fn files_merge_key_by_key_and_the_later_wins() {
    let first = own_section("retry_cnt = 1\nrnr_retry = 1\nmtu = 256\nmtu = 512");
    let second = own_section("retry_cnt = 2");
    let settings = with_files(&[&first, &second]).load().unwrap().settings(VENDOR, PART);
    assert_eq!(sourced(&settings, "retry_cnt"), "2 from 2.ini:4");
    assert_eq!(sourced(&settings, "rnr_retry"), "1 from 1.ini:5");
    assert_eq!(sourced(&settings, "mtu"), "512 from 1.ini:7");
}

#[test]
fn a_devices_own_section_beats_a_later_default_section() {
    let (own, default) =
        (own_section("retry_cnt = 1"), default_section("retry_cnt = 2\nmtu = 256"));
    let params = with_files(&[&own, &default]).load().unwrap();
    assert_eq!(sourced(&params.settings(VENDOR, PART), "retry_cnt"), "1 from 1.ini:4");
    assert_eq!(sourced(&params.settings(VENDOR, PART), "mtu"), "256 from 2.ini:5");
    assert_eq!(sourced(&params.settings(VENDOR, PART + 1), "retry_cnt"), "2 from 2.ini:4");
}

#[test]
fn a_default_section_permits_and_ignores_nothing() {
    let text = default_section("use_eager_rdma = 1\nignore_device = 1\nin_order_hosts = aarch64");
    let params = with_files(&[&text]).load().unwrap();
    assert_eq!(params.warnings().len(), 3);
    assert_mentions(&params.warnings()[0], &["1.ini:4:", "use_eager_rdma does nothing"]);
    // Old Soft-RoCE reports the default section's own ids.
    for settings in [params.settings(VENDOR, PART), params.settings(0, 0)] {
        assert!(settings.iter().all(|setting| *setting.source() == Source::BuiltIn));
        assert_eq!(settings.unapplied().len(), 3);
    }
    let as_open_mpi_ships_it =
        with_files(&[&default_section("use_eager_rdma = 0")]).load().unwrap();
    assert_eq!(as_open_mpi_ships_it.warnings(), [""; 0]);
}

#[test]
fn a_default_section_cannot_vouch_however_it_is_written() {
    for (vendors, parts) in [("0", "0"), ("1, 0", "0x0, 2"), ("0", "any")] {
        let text = format!(
            "[x]\nin_order_placement = Guaranteed\nvendor_id = {vendors}\nvendor_part_id = {parts}"
        );
        assert_mentions(with_files(&[&text]).load().unwrap_err(), &["1.ini:2:", "default section"]);
    }
}

#[test]
fn explicit_values_beat_files_in_any_order_of_calls() {
    let builder = with_files(&[]).retry_cnt("2".parse().unwrap()).set("MTU", "1K");
    let params = builder.text("late.ini", own_section("retry_cnt = 1\nmtu = 256")).load().unwrap();
    let settings = params.settings(VENDOR, PART);
    assert_eq!(sourced(&settings, "retry_cnt"), "2 from a flag or API call");
    assert_eq!(settings.mtu().unwrap().bytes(), 1024);
}

#[test]
fn a_bad_explicit_value_fails_the_load() {
    let error = |key, value| with_files(&[]).set(key, value).load().unwrap_err();
    assert_mentions(error("retry_cnt", "9"), &["retry_cnt", "0 to 7"]);
    assert_mentions(error("lingre", "1s"), &["did you mean linger?"]);
    assert_mentions(error("in_order_placement", "guaranteed"), &["params file"]);
    assert_mentions(error("in_order_hosts", "aarch64"), &["params file"]);
}

#[test]
fn params_and_settings_can_be_shared_between_threads() {
    let params: Params = with_files(&[]).set("retry_cnt", 1).load().unwrap();
    let settings = std::thread::scope(|scope| scope.spawn(|| params.settings(1, 2)).join());
    assert_eq!(settings.unwrap().retry().retry_cnt.get(), 1);
}

#[test]
fn a_programs_default_gives_way_to_any_file_and_cannot_open_the_gate() {
    let trust = |files: &[&str]| {
        let params = with_files(files).set_default("trusted_peers", 1).load().unwrap();
        number(&params.settings(VENDOR, PART), "trusted_peers")
    };
    assert_eq!([trust(&[]), trust(&[&default_section("trusted_peers = 0")])], [Some(1), Some(0)]);
    assert!(with_files(&[]).set_default("use_eager_rdma", 1).load().is_err());
}
