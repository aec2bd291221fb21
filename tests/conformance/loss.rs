//! Retransmission, on the rigs that can lose packets.

use eagerlink::{
    units::{AckTimeout, Retry, RetryCount},
    verbs::{Inline, Rc, Request, Status},
};

use crate::{
    rig::{A_WHILE, Rig},
    rigs::Lose,
};

/// At 5% loss, the chance that none of these is lost is below one in a million.
const MESSAGES: u16 = 300;

/// Sends one message at a time, and returns how the first failure ended.
fn first_failure(rig: &Rig, lose: Lose<'_>, retry_cnt: u8) -> Option<Status> {
    let retry = Retry::default()
        .with_retry_cnt(RetryCount::new(retry_cnt).unwrap())
        .with_ack_timeout(AckTimeout::new(14).unwrap());
    let mut pair = rig.pair_with::<Rc>(|qp| qp.retry(retry));
    let pool = rig.b.buffer_pool(1, 2).unwrap();
    let _loss = lose(5);
    (0..MESSAGES).find_map(|number| {
        pair.b.qp.receive(0, pool.take().unwrap()).unwrap();
        pair.a.qp.post(Request::send(Inline(&number.to_be_bytes()))).unwrap();
        match pair.next_at_a().status() {
            Status::Success => assert_eq!(pair.received(), number.to_be_bytes()),
            failure => return Some(failure),
        }
        None
    })
}

pub fn retry_cnt_0_fails_under_loss_where_6_survives(rig: &Rig, lose: Lose<'_>) {
    assert_eq!(first_failure(rig, lose, 0), Some(Status::RetryExceeded));
    assert_eq!(first_failure(rig, lose, 6), None);
}

pub fn a_port_counts_its_retransmissions_and_naks(rig: &Rig, lose: Lose<'_>) {
    let read = || {
        rig.a.sleep(A_WHILE);
        rig.a.port_counters()
    };
    let before = read();
    assert_eq!(first_failure(rig, lose, 6), None);
    let lossy = read();
    assert!(lossy.retransmissions > before.retransmissions, "{lossy:?}");
    assert!(lossy.timeouts > before.timeouts || rig.is_soft_roce(), "{lossy:?}");

    let mut pair = rig.pair::<Rc>();
    pair.a.qp.post(Request::send(())).unwrap();
    pair.assert_quiet(A_WHILE);
    assert!(read().naks > lossy.naks);
}
