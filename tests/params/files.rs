use std::{collections::HashSet, fmt::Write, fs};

use eagerlink::{
    ErrorKind,
    params::{Params, ParamsFile},
};
use proptest::{collection::vec, prelude::*};

use crate::{PART, VENDOR, assert_mentions, own_section, settings_from, with_files};

const CLEAN: &str = "[an adapter]\nvendor_id = 0x1,0xabc\nvendor_part_id = 4,5\n\
                     use_eager_rdma = 1\nin_order_placement = guaranteed\nack_timeout = 67ms\n";

/// The values that a file of `content` gives the test device; it must cause no warning.
fn values(content: impl AsRef<[u8]>) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let params = Params::builder().ignore_environment().file(&file).load().unwrap();
    assert_eq!(params.warnings(), [""; 0]);
    params.settings(VENDOR, PART).iter().map(|setting| setting.text().into()).collect()
}

#[track_caller]
fn error(text: &str) -> String {
    let error = ParamsFile::parse("f.ini", text).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    error.to_string()
}

fn warnings(text: &str) -> Vec<String> {
    ParamsFile::parse("f.ini", text).unwrap().warnings().to_vec()
}

fn id_list(ids: impl IntoIterator<Item = u32>) -> String {
    ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",")
}

fn section(vendors: &str, parts: &str) -> String {
    format!("[s]\nvendor_id={vendors}\nvendor_part_id={parts}\n")
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let expected = values(CLEAN);
    assert_ne!(expected, values(""));
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        format!("\u{feff}{CLEAN}"),
        format!("# joined by cat\n\u{feff}{CLEAN}"),
        CLEAN.to_uppercase(),
        CLEAN.trim_end().into(),
        CLEAN.replace(" = ", "="),
        CLEAN.replace(" = ", "\t=\u{a0}").replace(',', " , ").replace('\n', " \n\n\t"),
        CLEAN.replace('\n', " # one, 2 /* three\n"),
        CLEAN.replace('\n', "// one, 2\n"),
        CLEAN.replace('\n', " ; one, 2\n; mtu = 256\n"),
        CLEAN.replace('\n', " /* one # two\n[x]\nmtu = 256 */ /**/\n"),
        CLEAN.replace("an adapter", " rack #2 // a/b "),
        CLEAN.replace("= 1", "= true"),
        CLEAN.replace("= 1", "= Yes"),
        CLEAN.replace("= 1", "= ON"),
        CLEAN.replace("guaranteed", "\"guaranteed\""),
    ];
    for variant in variants {
        assert_eq!(values(&variant), expected, "{variant:?}");
    }
    assert_eq!(values([b"# Z\xfcrich\n", CLEAN.as_bytes()].concat()), expected);
    for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16: Vec<_> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(bytes_of).collect();
        assert_eq!(values(utf16), expected);
    }
}

#[test]
fn a_leading_zero_in_an_id_is_octal_with_a_warning() {
    let params = with_files(&[&(section("0xabc", "010") + "retry_cnt = 1")]).load().unwrap();
    assert_mentions(&params.warnings()[0], &["1.ini:3:", "010", "octal", "8 in decimal"]);
    let retry_cnt = |part| params.settings(VENDOR, part).retry().retry_cnt.get();
    assert_eq!([8, 10].map(retry_cnt), [1, 7]);
    assert_mentions(error(&section("1", "09")), &["f.ini:3:", "\"09\"", "octal"]);
}

#[test]
fn a_part_id_copied_from_lspci_without_its_prefix_warns() {
    assert_mentions(&warnings(&section("0x15b3", "1017"))[0], &["f.ini:1:", "write 0x1017"]);
}

#[test]
fn a_stray_comma_adds_no_id() {
    let file = ParamsFile::parse("f.ini", section("1,", "2,,3")).unwrap();
    assert_eq!(file.id_pairs(), Some(2));
    assert_mentions(&file.warnings()[1], &["f.ini:3:", "empty item"]);
}

#[test]
fn a_second_id_list_in_one_section_warns() {
    let merged_by_mistake = warnings(&own_section("vendor_id = 7"));
    assert_mentions(&merged_by_mistake[0], &["f.ini:4:", "replaces"]);
}

#[test]
fn an_unknown_key_warns_and_suggests_the_near_one() {
    let slips = [
        ("use_eager_rmda", "use_eager_rdma"),
        ("Retry-Cnt", "retry_cnt"),
        ("retry_count", "retry_cnt"),
        ("timeout", "ack_timeout"),
        ("max_inline", "max_inline_data"),
    ];
    for (slip, key) in slips {
        let warnings = warnings(&own_section(&format!("{slip} = 1")));
        assert_mentions(&warnings[0], &["f.ini:4:", slip, &format!("did you mean {key}?")]);
    }
    assert!(!warnings(&own_section("colour = red"))[0].contains("did you mean"));
}

#[test]
fn a_flood_of_warnings_is_counted() {
    let warnings = warnings(&own_section(&"colour = red\n".repeat(1000)));
    assert_eq!(warnings[100..], ["f.ini: 900 more warnings"]);
}

#[test]
fn a_bad_value_names_the_file_the_line_and_what_is_allowed() {
    let cases = [
        ("retry_cnt = 8", "0 to 7"),
        ("retry_cnt = 3 4", "0 to 7"),
        ("rnr_retry =", "infinite"),
        ("ack_timeout = 32", "0 to 31"),
        ("min_rnr_timer = 1s", "655.36ms"),
        ("mtu = 1500", "256, 512, 1024, 2048 or 4096"),
        ("max_inline_data = -2", "-1"),
        ("use_eager_rdma = maybe", "true, yes or on"),
        ("in_order_placement = yes", "query, guaranteed or never"),
        ("in_order_hosts = x86_64, vax", "aarch64"),
        ("eager_rdma_num = 24", "8, 16, 32, 64 or 128"),
        ("eager_rdma_num = 4", "8, 16, 32, 64 or 128"),
        ("max_eager_rdma = 1025", "0 to 1024"),
        ("max_unexpected = never", "a size"),
        ("peer_timeout = 30", "a duration"),
        ("peer_timeout = 0s", "from 1ms"),
        ("vendor_id = any", "ids up to 0xffffffff"),
        ("vendor_id = 0x100000000", "ids up to 0xffffffff"),
        ("vendor_part_id = 1;2", "comma-separated"),
        ("vendor_part_id = ,", "comma-separated"),
    ];
    for (line, allowed) in cases {
        let key = line.split(' ').next().unwrap();
        assert_mentions(
            error(&own_section(line).replace('\n', "\r\n")),
            &["f.ini:4:", key, allowed],
        );
    }
}

#[test]
fn a_line_that_would_be_lost_is_an_error() {
    assert_mentions(
        error("\n[a]\nvendor_id = 1\n[b]"),
        &["f.ini:2:", "\"a\" has no vendor_part_id"],
    );
    assert_mentions(error("[a]\nvendor_part_id = 1"), &["f.ini:1:", "has no vendor_id"]);
    assert_mentions(error("[default]\nmtu = 256"), &["f.ini:1:", "0 for both"]);
    assert_mentions(error("mtu = 256"), &["f.ini:1:", "before any section"]);
    assert_mentions(error(&own_section("mtu 256")), &["f.ini:4:", "key = value"]);
    assert_mentions(error(&own_section("[next")), &["f.ini:4:", "[section]"]);
    assert_mentions(error(&own_section("/*\nmtu = 256")), &["f.ini:4:", "never closed"]);
    assert_mentions(error("\x7fELF\0\0"), &["f.ini:1:", "not a text file"]);
}

#[test]
fn an_error_quotes_little_and_no_control_character() {
    let error = error(&own_section(&format!("mtu = \x1b[2J{}", "x".repeat(10_000))));
    assert!(error.len() < 200 && !error.contains('\x1b'), "{error:?}");
}

#[test]
fn a_file_that_cannot_be_read_is_bad_input() {
    let folder = tempfile::tempdir().unwrap();
    let large = folder.path().join("large.ini");
    fs::File::create(&large).unwrap().set_len((16 << 20) + 1).unwrap();
    let cases = [
        (folder.path().join("missing.ini"), "No such file"),
        (folder.path().into(), "directory"),
        (large, "16 MiB"),
        ("/dev/zero".into(), "16 MiB"),
    ];
    for (path, cause) in cases {
        let error = with_files(&[]).file(&path).load().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_mentions(error, &[path.to_str().unwrap(), cause]);
    }
}

#[test]
fn open_mpis_other_keys_are_applied_or_explained() {
    let settings = settings_from(
        "mtu = 2048\nmax_inline_data = -1\nignore_device = 1\n\
         receive_queues = P,128,256,192,128:S,65536,256\nrdmacm_reject_causes_connect_error = 1",
    );
    assert_eq!(settings.mtu().unwrap().bytes(), 2048);
    assert_eq!(
        (crate::number(&settings, "max_inline_data"), settings.ignore_device()),
        (None, true)
    );
    let lines = settings.unapplied().iter().map(|line| format!("{} {}", line.source(), line.key()));
    let expected = ["1.ini:7 receive_queues", "1.ini:8 rdmacm_reject_causes_connect_error"];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
}

/// Spelled out, these are more than 10^9 pairs.
#[test]
fn long_id_lists_cost_their_length_not_their_product() {
    let ids = id_list(1..=40_000);
    let mut text = section(&ids, &ids) + "retry_cnt = 2\n";
    for vendor in 1..=5000 {
        text += &section(&vendor.to_string(), &id_list([vendor, 40_000 + vendor]));
    }
    let file = ParamsFile::parse("f.ini", &text).unwrap();
    assert_eq!(file.id_pairs(), Some(40_000 * 40_000 + 5000));
    let params = with_files(&[&text]).load().unwrap();
    let retry_cnt = |part| params.settings(39_999, part).retry().retry_cnt.get();
    assert_eq!([40_000, 40_001].map(retry_cnt), [2, 7]);
}

#[test]
fn counting_gives_up_on_lists_that_overlap_in_every_way() {
    let mut text = String::new();
    for bit in 0..15 {
        let ids = id_list((0..1 << 15).filter(|id| id >> bit & 1 == 1));
        write!(text, "{}", section(&ids, &ids)).unwrap();
    }
    assert_eq!(ParamsFile::parse("f.ini", text).unwrap().id_pairs(), None);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn pairs_are_counted_as_if_spelled_out(
        sections in vec((vec(0..9u32, 1..6), vec(0..9u32, 1..6)), 0..8)
    ) {
        let (mut text, mut pairs) = (String::new(), HashSet::new());
        for (vendors, parts) in sections {
            pairs.extend(vendors.iter().flat_map(|&v| parts.iter().map(move |&p| (v, p))));
            text += &section(&id_list(vendors), &id_list(parts));
        }
        let counted = ParamsFile::parse("f.ini", text).unwrap().id_pairs();
        prop_assert_eq!(counted, Some(pairs.len() as u64));
    }

    #[test]
    fn a_damaged_file_loads_or_names_a_line(
        edits in vec((0..CLEAN.len(), prop::sample::select(&b"[]=,#/*;\"\n\r 0x\0\xc3\xff"[..])), 1..6)
    ) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        for (at, byte) in edits {
            bytes[at] = byte;
        }
        if let Err(error) = ParamsFile::parse("f.ini", bytes) {
            let line = error.to_string().split(':').nth(1).unwrap().parse::<usize>();
            prop_assert!(matches!(line, Ok(1..=12)), "{error}");
        }
    }
}

/// The fixture stands for the files that users have written. Never change it.
#[test]
fn a_version_1_file_keeps_its_meaning_and_a_later_one_is_refused() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/params/fixtures/site-1.ini");
    let text = std::fs::read_to_string(path).unwrap();
    let values = |builder: eagerlink::params::ParamsBuilder| {
        let params = builder.load().unwrap();
        assert_eq!(params.warnings(), [""; 0]);
        let settings = params.settings(VENDOR, PART);
        let set = settings.iter().filter(|it| *it.source() != eagerlink::params::Source::BuiltIn);
        let value = |it: eagerlink::params::Setting| {
            it.number().map_or(it.text().into(), |n| n.to_string())
        };
        set.map(value).collect::<Vec<_>>().join(" ")
    };
    let expected = "1 guaranteed aarch64,x86_64 5 7 14 14 2048 128 1 64 4 8 100 never 16777216 90000000000 500000000";
    assert_eq!(values(with_files(&[]).file(path)), expected);
    assert_eq!(values(with_files(&[&text.replace("format_version = 1", "")])), expected);
    let later = with_files(&[&text.replace("format_version = 1", "format_version = 2")]).load();
    assert_mentions(later.unwrap_err(), &["1.ini:2", "reads version 1"]);
}
