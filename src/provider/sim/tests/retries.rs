use super::*;
use crate::units::RnrTimer;

fn assert_near(measured: Duration, nominal: Duration) {
    let slack = Duration::from_micros(20);
    assert!((nominal..nominal + slack).contains(&measured), "{measured:?} is not {nominal:?}");
}

#[test]
fn a_silent_peer_gets_retry_cnt_retransmissions_a_timeout_apart() {
    for count in 0..=7 {
        let (fabric, a, _b) = pair("loss=1", QpKind::Rc, retry(count, 7));
        a.send(0, 8);
        assert_eq!(a.next().status, status::RETRY_EXCEEDED);
        assert_eq!(fabric.counters().sent, u64::from(count) + 1);
        assert_near(fabric.now(), retry(count, 7).time_to_failure().unwrap());
    }
}

#[test]
fn a_peer_without_receives_gets_rnr_retry_retransmissions_on_its_own_timer() {
    for (count, code) in (0..=6).zip([1, 0, 5, 12, 13, 25, 31]) {
        let timer = RnrTimer::new(code).unwrap();
        let fabric = Fabric::new("").unwrap();
        let [a, b] = [(); 2].map(|()| End::new(&fabric.device_name(), QpKind::Rc, DEPTH));
        a.connect(&b, retry(0, count));
        b.connect(&a, retry(7, 7).with_min_rnr_timer(timer));
        a.send(0, 8);
        a.send(0, 8);
        assert_eq!(
            [a.next().status, a.next().status],
            [status::RNR_RETRY_EXCEEDED, status::FLUSHED]
        );
        assert_eq!(fabric.counters().rnr_naks, u64::from(count) + 1);
        assert_near(fabric.now(), timer.duration() * count.into());
    }
}

#[test]
fn rnr_retry_7_outlasts_any_wait_without_using_retry_cnt() {
    let (fabric, a, b) = pair("", QpKind::Rc, retry(0, 7));
    a.send(0, 8);
    fabric.advance(Duration::from_secs(1));
    assert!(a.poll().is_none() && fabric.counters().rnr_naks > 1500);
    b.recv(0, 8);
    assert_eq!([a.next().status, b.next().status], [status::SUCCESS; 2]);
}

#[test]
fn ack_timeout_0_never_retransmits() {
    let (fabric, a, _b) =
        pair("loss=1", QpKind::Rc, retry(7, 7).with_ack_timeout(AckTimeout::NEVER));
    a.send(0, 8);
    fabric.advance(Duration::from_secs(86_400));
    assert!(a.poll().is_none());
    assert_eq!(fabric.counters().sent, 1);
}

#[test]
fn progress_restores_both_counts() {
    let (fabric, a, b) = pair("", QpKind::Rc, retry(1, 1));
    for _ in 0..5 {
        fabric.set_link(b.lid(), false).unwrap();
        a.send(0, 8);
        fabric.advance(Duration::from_millis(1));
        fabric.set_link(b.lid(), true).unwrap();
        fabric.advance(Duration::from_micros(3_500));
        b.recv(0, 8);
        assert_eq!([a.next().status, b.next().status], [status::SUCCESS; 2]);
    }
    assert_eq!((fabric.counters().ack_timeouts, fabric.counters().rnr_naks), (5, 5));
    assert_eq!(b.device.next_event(), Some(Event::PortDown(1)));
    assert_eq!(b.device.next_event(), Some(Event::PortActive(1)));
}

#[test]
fn a_gap_draws_one_nak_which_uses_a_retry_and_no_timeout() {
    for (count, outcome) in [(0, status::RETRY_EXCEEDED), (1, status::SUCCESS)] {
        let (fabric, a, b) = pair("loss=1", QpKind::Rc, retry(count, 7));
        a.access(opcode::WRITE, &b, 0, 8);
        fabric.advance(Duration::from_micros(5));
        fabric.set_loss(0.0).unwrap();
        a.access(opcode::WRITE, &b, 8, 20_000);
        assert_eq!(a.next().status, outcome);
        assert_eq!((fabric.counters().sequence_naks, fabric.counters().ack_timeouts), (1, 0));
    }
}

#[test]
fn a_lost_ack_delivers_once_and_still_fails_retry_cnt_0() {
    for (count, outcome) in [(0, status::RETRY_EXCEEDED), (1, status::SUCCESS)] {
        let (fabric, a, b) = pair("", QpKind::Rc, retry(count, 7));
        b.recv(0, 8);
        b.recv(8, 8);
        a.send(0, 8);
        assert_eq!(b.next().status, status::SUCCESS);
        fabric.set_link(a.lid(), false).unwrap();
        fabric.advance(Duration::from_micros(5));
        fabric.set_link(a.lid(), true).unwrap();
        assert_eq!(a.next().status, outcome);
        assert!(b.poll().is_none());
    }
}
