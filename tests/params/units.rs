use std::time::Duration;

use eagerlink::{ErrorKind, units::*};

use crate::assert_mentions;

#[test]
fn counts_take_three_bits() {
    for n in 0..=7 {
        assert_eq!(n.to_string().parse::<RetryCount>().unwrap().get(), n);
        let count = RnrRetry::new(n).unwrap();
        assert_eq!(count.to_string().parse::<RnrRetry>().unwrap().get(), n);
    }
    for bad in ["8", "256", "-1", "", "1.0", "seven"] {
        let error = bad.parse::<RetryCount>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_mentions(error, &["retry_cnt", "0 to 7"]);
        assert_mentions(bad.parse::<RnrRetry>().unwrap_err(), &["rnr_retry", "0 to 7"]);
    }
    assert!("infinite".parse::<RetryCount>().is_err());
}

#[test]
fn an_ack_timeout_rounds_up_and_never_to_never() {
    let code = |text: &str| text.parse::<AckTimeout>().map(AckTimeout::get).ok();
    let cases = [("67ms", 14), ("68ms", 15), ("1s", 18), ("0ms", 1), ("8192ns", 1), ("8193ns", 2)];
    for (text, expected) in cases.into_iter().chain([("8796s", 31), ("0", 0), ("Never", 0)]) {
        assert_eq!(code(text), Some(expected), "{text}");
    }
    assert_eq!(["32", "288", "8797s", "1.5"].map(code), [None; 4]);
}

#[test]
fn rnr_timer_codes_match_the_infiniband_table() {
    let hundredths_of_a_ms = [
        65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024,
        1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
    ];
    for (code, time) in (0..).zip(hundredths_of_a_ms) {
        let timer = RnrTimer::new(code).unwrap();
        assert_eq!(timer.duration(), Duration::from_micros(10 * time));
        let text = format!("{}.{:02}ms", time / 100, time % 100);
        assert_eq!(text.parse::<RnrTimer>().unwrap(), timer);
    }
    assert_eq!("500ms".parse::<RnrTimer>().unwrap().get(), 0);
    assert!("656ms".parse::<RnrTimer>().is_err() && RnrTimer::new(32).is_err());
}

#[test]
fn retry_settings_say_what_their_codes_mean() {
    let retry = Retry::default();
    let text =
        "retry_cnt 7, rnr_retry infinite, ack_timeout 18 (1.07 s), min_rnr_timer 12 (640 us)";
    assert_eq!(retry.to_string(), text);
    assert_eq!(retry.time_to_failure(), Some(Duration::from_nanos(8 * (4096 << 18))));
    assert_eq!(retry.with_ack_timeout(AckTimeout::NEVER).time_to_failure(), None);
}

#[test]
fn sizes_durations_and_ids_parse_exactly_or_not_at_all() {
    let sizes = ["0", "8", "4k", "1M", "2 GiB", "0x1B"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [0, 8, 4096, 1 << 20, 2 << 30, 27]);
    for bad in ["", "K", "-1", "1.5K", "4X", "17179869184G", "1 2", "４"] {
        assert!(parse_size(bad).is_err(), "{bad}");
    }
    let nanos = ["0", "5ns", "1.5us", "2 µs", ".25MS", "3s", "0.1ns"]
        .map(|text| parse_duration(text).unwrap().as_nanos());
    assert_eq!(nanos, [0, 5, 1500, 2000, 250_000, 3_000_000_000, 1]);
    for bad in ["", "5", "ms", ".s", "-1s", "1e3s", "1.2.3s", "1m", "99999999999s"] {
        assert!(parse_duration(bad).is_err(), "{bad}");
    }
    assert_eq!(["713", "0X2C9"].map(|text| parse_id(text).unwrap()), [713; 2]);
    for bad in ["", "0x", "2c9", "0x+1", "0x100000000"] {
        assert!(parse_id(bad).is_err(), "{bad}");
    }
}

#[test]
fn addresses_parse_what_they_display() {
    assert_eq!("0x10".parse::<Lid>().unwrap().to_string(), "16");
    assert!("65536".parse::<Lid>().is_err());
    let unicast = [0, 1, 0xbfff, 0xc000].map(|lid| Lid::new(lid).is_unicast());
    assert_eq!(unicast, [false, true, true, false]);
    let gid: Gid = "fe80:0000:0000:0000:0002:c903:0000:0001".parse().unwrap();
    assert_eq!(gid.to_string(), "fe80::2:c903:0:1");
    assert_eq!(gid.to_bytes()[..2], [0xfe, 0x80]);
    assert!(gid != Gid::default() && Gid::default().to_bytes() == [0; 16]);
}
