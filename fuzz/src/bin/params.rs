//! Params files, their layering, the eager gate, and the text forms of the units.
//!
//! The input is up to two files, and then lines of `key=value` that are set explicitly.
#![no_main]

use std::collections::BTreeSet;

use eagerlink::{
    params::{
        GateFacts, HostArch, InOrderAnswer, Params, ParamsBuilder, ParamsFile, Settings, Source,
    },
    units::*,
};
use eagerlink_fuzz::{NEXT_FILE, accepted, assert_printable, project_file, sow, text_round_trip};

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| {
    if let Some(file) = accepted(ParamsFile::parse("file", input)) {
        file.warnings().iter().for_each(assert_printable);
        assert_eq!(file.id_pairs() == Some(0), file.section_count() == 0);
    }
    let Ok(text) = str::from_utf8(input) else { return };
    check_encodings(text);
    check_units(text.rsplit(['=', '\n']).next().unwrap_or_default());
    check_layers(text);
});

/// A file means the same in UTF-16, and with the line ends of Windows.
fn check_encodings(text: &str) {
    let meaning = |bytes: &[u8]| format!("{:?}", ParamsFile::parse("file", bytes));
    let plain = meaning(text.as_bytes());
    let wide = "\u{feff}".encode_utf16().chain(text.encode_utf16());
    assert_eq!(meaning(&wide.flat_map(u16::to_le_bytes).collect::<Vec<_>>()), plain);
    if !text.contains('\r') {
        assert_eq!(meaning(text.replace('\n', "\r\n").as_bytes()), plain);
    }
}

fn check_units(text: &str) {
    text_round_trip::<AckTimeout>(text);
    text_round_trip::<HostArch>(text);
    text_round_trip::<Mtu>(text);
    text_round_trip::<RetryCount>(text);
    text_round_trip::<RnrRetry>(text);
    text_round_trip::<RnrTimer>(text);
    if let Some(size) = accepted(parse_size(text)) {
        assert_eq!(parse_size(&size.to_string()).unwrap(), size);
    }
    if let Some(id) = accepted(parse_id(text)) {
        assert_eq!(parse_size(text).unwrap(), u64::from(id));
    }
    if let Some(wait) = accepted(parse_duration(text)) {
        assert_eq!(parse_duration(&format!("{wait:?}")).unwrap(), wait);
        assert!(AckTimeout::from_duration(wait).iter().all(|it| it.duration() >= Some(wait)));
        assert!(RnrTimer::from_duration(wait).iter().all(|it| it.duration() >= wait));
    }
}

fn check_layers(text: &str) {
    let mut parts = text.splitn(3, NEXT_FILE);
    let files = (parts.by_ref().take(2)).fold(builder(), |so_far, file| so_far.text("file", file));
    let Some(from_files) = accepted(files.clone().load()) else { return };
    let pairs = parts.flat_map(str::lines).filter_map(|line| line.split_once('='));
    let all = pairs.fold(files, |so_far, (key, value)| so_far.set(key, value));
    let Some(overridden) = accepted(all.load()) else { return };
    overridden.warnings().iter().for_each(assert_printable);

    let words = text.split(|c: char| !c.is_ascii_alphanumeric());
    let ids: Vec<_> = words.filter_map(|word| parse_id(word).ok()).take(4).collect();
    let devices = ids.windows(2).map(|pair| (pair[0], pair[1])).chain([(0, 0)]);
    for (vendor, part) in devices.collect::<BTreeSet<_>>() {
        let [before, after] = [&from_files, &overridden].map(|it| it.settings(vendor, part));
        for answer in [InOrderAnswer::Yes, InOrderAnswer::No, InOrderAnswer::CannotAsk] {
            if is_open(&after, answer) {
                assert!(is_open(&before, answer), "an explicit value opened the gate");
                assert_ne!((vendor, part), (0, 0), "a default section opened the gate");
            }
        }
    }
    if let [vendor, part, ..] = ids[..] {
        check_shown_values(&overridden.settings(vendor, part));
    }
}

/// Whether the gate is open, which it may be only on permission and evidence together.
fn is_open(settings: &Settings, answer: InOrderAnswer) -> bool {
    let facts = GateFacts::new(answer).with_out_of_order_placement(false);
    let decision = settings.eager_gate(&facts);
    assert_printable(&decision);
    if decision.is_open() {
        let permission = settings.get("use_eager_rdma").unwrap();
        assert!(permission.text() == "1" && matches!(permission.source(), Source::File { .. }));
        let placement = settings.get("in_order_placement").unwrap();
        assert!(matches!(
            (placement.text(), answer),
            ("query" | "guaranteed", InOrderAnswer::Yes) | ("guaranteed", InOrderAnswer::CannotAsk)
        ));
        assert!(!settings.eager_gate(&facts.with_relaxed_ordering(true)).is_open());
    }
    decision.is_open()
}

/// What `params explain` shows can be written back into a file.
fn check_shown_values(settings: &Settings) {
    let shown = |settings: &Settings| -> String {
        let line = |it: eagerlink::params::Setting| {
            format!("{} = {}\n", it.key(), it.text().split(" (").next().unwrap_or_default())
        };
        settings.iter().map(line).collect()
    };
    let file = format!("[copy]\nvendor_id = 1\nvendor_part_id = 1\n{}", shown(settings));
    let copy = builder().text("copy", file).load().unwrap().settings(1, 1);
    assert_eq!(shown(&copy), shown(settings));
}

fn builder() -> ParamsBuilder {
    Params::builder().ignore_environment()
}

fn seeds() -> Vec<String> {
    let shipped = ["mellanox", "other-vendors", "software"];
    let mut seeds = Vec::from(shipped.map(|name| project_file(&format!("hca-params/{name}.ini"))));
    let own = "[own] /* a */\nvendor_id = 0x2c9 # b\nvendor_part_id = 4123, 010, any\n";
    let vouching = format!("{own}use_eager_rdma = 1\nin_order_placement = 'guaranteed'\n");
    let default = "format_version = 1\n[default]\nvendor_id = 0\nvendor_part_id = 0\nreceive_queues = P,128\n";
    for setting in builder().load().unwrap().settings(0x2c9, 4123).iter() {
        let line = format!("{}={}", setting.key(), setting.text().split(' ').next().unwrap());
        seeds.extend([format!("{own}{line}"), [&vouching, default, &line].join(NEXT_FILE)]);
    }
    seeds.extend(["1.5ms", "4 KiB", "infinite", "never", "arm64"].map(String::from));
    seeds
}
