//! Threshold files, saved baselines and the client's settings.

use std::time::{Duration, UNIX_EPOCH};

use eagerlink::{
    ErrorKind,
    fabric::{Baseline, Client, Counter, DirectedPath, Thresholds},
};

use crate::{fixture, fixture_path};

#[test]
fn the_default_thresholds_are_those_of_ibcheckerrors() {
    let defaults = Thresholds::default();
    let at = |threshold| Counter::ALL.iter().filter(|&&c| defaults.get(c) == threshold).count();
    assert_eq!([at(Some(10)), at(Some(100)), at(None)], [6, 6, 2]);
    assert_eq!(defaults.get(Counter::PortRcvErrors), Some(10));
    assert_eq!(defaults.get(Counter::PortXmitWait), None);
    assert_eq!("# nothing but comments\n".parse::<Thresholds>().unwrap(), defaults);
}

#[test]
fn a_threshold_file_may_be_untidy_and_use_the_old_names() {
    let text = "\u{feff}# limits\r\n symbolerrorcounter = 3 # low\r\n\r\nXmtDiscards=\"0x10\"";
    let expected = Thresholds::default()
        .with_threshold(Counter::SymbolErrorCounter, 3)
        .with_threshold(Counter::PortXmitDiscards, 16);
    assert_eq!(text.parse::<Thresholds>().unwrap(), expected);
}

#[test]
fn a_bad_threshold_is_refused_at_its_line() {
    for (line, cause) in [
        ("SymbolError=1", "\"SymbolError\" is not a valid error counter"),
        ("VL15Dropped=-1", "VL15Dropped needs a whole number"),
        ("VL15Dropped=1,000", "VL15Dropped needs a whole number"),
        ("VL15Dropped=", "VL15Dropped needs a whole number"),
        ("VL15Dropped 5", "expected Name=value"),
    ] {
        let error = format!("\n{line}\n").parse::<Thresholds>().unwrap_err().to_string();
        assert!(error.starts_with(&format!("line 2: {cause}")), "{error}");
    }
}

/// The fixture stands for the files that users have saved. Never change it.
#[test]
fn a_version_1_baseline_is_read_and_written_unchanged() {
    let baseline = Baseline::read(fixture_path("baseline-1.txt")).unwrap();
    assert_eq!(baseline.taken(), UNIX_EPOCH + Duration::from_secs(1_700_000_000));
    assert_eq!(baseline.to_string(), fixture("baseline-1.txt"));
}

#[test]
fn a_baselines_columns_go_by_name_and_unknown_ones_are_skipped() {
    let parse = |columns, row| {
        let text = format!(
            "eagerlink-counter-baseline 1\ntaken 5\ncolumns guid port {columns}\n{row}\nend 1"
        );
        text.parse::<Baseline>().unwrap()
    };
    assert_eq!(
        parse("VL15Dropped FutureCounter PortRcvErrors", "0x1 2 30 40 50"),
        parse("PortRcvErrors VL15Dropped", "0x1 2 50 30")
    );
}

#[test]
fn a_baseline_that_is_cut_short_foreign_or_newer_is_refused() {
    let text = fixture("baseline-1.txt");
    let cuts = (0..text.len() - 1).map(|end| text[..end].to_owned());
    for bad in cuts.chain([text.repeat(2), text.replace(" 500", ""), fixture("opensm.fdbs")]) {
        assert!(bad.parse::<Baseline>().unwrap_err().to_string().starts_with("line "), "{bad}");
    }
    let newer = text.replace("baseline 1", "baseline 2").parse::<Baseline>().unwrap_err();
    assert!(newer.to_string().contains("version 2"));
}

#[test]
fn saving_a_baseline_replaces_the_file_and_leaves_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counters");
    std::fs::write(&path, "old").unwrap();
    let baseline = Baseline::read(fixture_path("baseline-1.txt")).unwrap();
    baseline.save(&path).unwrap();
    assert_eq!(Baseline::read(&path).unwrap(), baseline);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert!(baseline.save(folder.path().join("no/such/folder")).is_err());
}

#[test]
fn a_directed_route_starts_at_0_and_has_at_most_63_hops() {
    let longest = format!("0{}", ",254".repeat(63));
    assert_eq!(longest.parse::<DirectedPath>().unwrap().to_string(), longest);
    for bad in ["", "1,2", "0,", "0,0", "0,255", "0,x", &format!("{longest},1")] {
        assert!(bad.parse::<DirectedPath>().is_err(), "{bad}");
    }
}

#[test]
fn bad_settings_are_refused_before_any_port_is_opened() {
    for builder in [
        Client::builder().window(0),
        Client::builder().window(129),
        Client::builder().timeout(Duration::ZERO),
        Client::builder().timeout(Duration::MAX),
        Client::builder().device("mlx5_0:one"),
        Client::builder().device("a/b"),
    ] {
        assert_eq!(builder.open().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
