//! Matching, retries and the window.

use proptest::{collection::vec, prelude::*};

use super::{
    agents::{Mad, SWITCH_PORTS, Subnet},
    wire::{Event, after, faithful, scripted},
};
use crate::{
    ErrorKind,
    fabric::{Client, ClientBuilder, Counter, fuzz},
    units::Lid,
};

/// A subnet in which the counter of each port of node 1 is its number.
fn numbered() -> Subnet {
    let mut subnet = Subnet::new();
    (0..).zip(&mut subnet.0[1].ports).for_each(|(number, port)| port.symbol_errors = number);
    subnet
}

/// Sweeps node 1, and returns its counters in order, the failures and the number of datagrams.
fn sweep(
    settings: ClientBuilder,
    script: impl FnMut(u16, &Mad) -> Vec<Event> + Send + 'static,
) -> (Vec<u64>, Vec<String>, usize) {
    let topology = faithful(&numbered()).0.discover().unwrap();
    let (mut client, log) = scripted(settings, &numbered(), script);
    let sweep = client.sweep(topology.nodes().nth(1).unwrap().ports()).unwrap();
    let counts = sweep.readings().iter().map(|reading| reading.count(Counter::SymbolErrorCounter));
    let sent = log.lock().sent.len();
    (counts.collect(), sweep.failures().iter().map(ToString::to_string).collect(), sent)
}

fn in_port_order() -> Vec<u64> {
    (1..=SWITCH_PORTS.into()).collect()
}

fn with_count(reply: &Mad, count: u8) -> Mad {
    let mut reply = *reply;
    reply[69] = count;
    reply
}

#[test]
fn replies_that_come_in_reverse_are_returned_in_request_order() {
    let reversed = |_, reply: &Mad| vec![after(100 - u64::from(reply[65]), reply)];
    assert_eq!(sweep(Client::builder().window(64), reversed), (in_port_order(), vec![], 36));
}

#[test]
fn a_duplicate_reply_is_dropped() {
    let twice = |_, reply: &Mad| vec![after(1, reply), after(2, &with_count(reply, 99))];
    assert_eq!(sweep(Client::builder(), twice), (in_port_order(), vec![], 36));
}

#[test]
fn a_reply_that_comes_after_its_timeout_is_dropped() {
    let mut tried = [false; 256];
    let late_once =
        move |_, reply: &Mad| match std::mem::replace(&mut tried[usize::from(reply[65])], true) {
            false => vec![Event::KernelTimeout, after(210, &with_count(reply, 99))],
            true => vec![after(50, reply)],
        };
    assert_eq!(sweep(Client::builder(), late_once), (in_port_order(), vec![], 72));
}

#[test]
fn a_straggler_from_one_batch_does_not_answer_the_next() {
    let subnet = numbered();
    let topology = faithful(&subnet).0.discover().unwrap();
    let echo = |_, reply: &Mad| vec![after(10, reply), after(15, &with_count(reply, 99))];
    let (mut client, _) = scripted(Client::builder(), &subnet, echo);
    for _ in 0..2 {
        let sweep = client.sweep(topology.nodes().nth(1).unwrap().port(7)).unwrap();
        assert_eq!(sweep.readings()[0].count(Counter::SymbolErrorCounter), 7);
    }
}

#[test]
fn a_malformed_reply_is_never_believed() {
    // The base version, class, class version, method, attribute, modifier and PortSelect.
    for damaged_byte in [0, 1, 2, 3, 17, 23, 65] {
        let script = move |_, reply: &Mad| {
            let mut reply = *reply;
            if reply[65] == 5 {
                reply[damaged_byte] ^= 0x80;
            }
            vec![after(1, &reply)]
        };
        let (counts, failures, sent) = sweep(Client::builder().retries(2), script);
        assert!(counts.len() == 35 && !counts.contains(&5), "byte {damaged_byte}");
        let expected = "node1 port 5: the PortCounters query to LID 2 got a malformed reply";
        assert_eq!((failures, sent), (vec![expected.to_owned()], 38), "byte {damaged_byte}");
    }
}

#[test]
fn a_short_or_busy_reply_is_asked_for_again() {
    let mut tries = [0; 256];
    let script = move |_, reply: &Mad| {
        let mut busy = with_count(reply, 99);
        busy[5] = 1;
        let tries = &mut tries[usize::from(reply[65])];
        *tries += 1;
        vec![after(1, [&reply[..0], &reply[..15], &reply[..100], &busy, reply][*tries - 1])]
    };
    assert_eq!(sweep(Client::builder(), script), (in_port_order(), vec![], 5 * 36));
}

#[test]
fn a_refusal_is_final_and_names_its_status() {
    let refuse = |_, reply: &Mad| {
        let mut reply = *reply;
        reply[5] = 0x1c;
        vec![after(1, &reply)]
    };
    let (counts, failures, sent) = sweep(Client::builder(), refuse);
    assert_eq!((counts.len(), failures.len(), sent), (0, 36, 36));
    assert!(failures[0].ends_with("refused with status 0x001c (no such port or block)"));
}

#[test]
fn retries_are_bounded_even_if_the_kernel_reports_nothing() {
    let swallow = |_, reply: &Mad| if reply[65] == 9 { vec![] } else { vec![after(1, reply)] };
    let (counts, failures, sent) = sweep(Client::builder().retries(3), swallow);
    assert_eq!((counts.len(), sent), (35, 39));
    assert_eq!(failures, ["node1 port 9: the PortCounters query to LID 2 got no reply in 4 tries"]);
}

#[test]
fn the_last_retry_waits_for_a_slow_agent() {
    let slow = |_, reply: &Mad| vec![Event::KernelTimeout, after(500, reply)];
    assert_eq!(sweep(Client::builder().retries(1), slow), (in_port_order(), vec![], 72));
}

#[test]
fn a_silent_lid_is_given_up_and_all_of_its_ports_are_reported() {
    let settings = Client::builder().window(1).retries(1);
    let (counts, failures, sent) = sweep(settings, |_, _| vec![Event::KernelTimeout]);
    assert_eq!((counts.len(), failures.len(), sent), (0, 36, 6));
}

#[test]
fn the_window_is_filled_and_never_exceeded() {
    for window in [1, 4, 9] {
        let settings = Client::builder().window(window);
        let (mut client, log) =
            scripted(settings, &Subnet::new(), |_, reply| vec![after(1, reply)]);
        client.discover().unwrap();
        assert_eq!(log.lock().most_in_flight, window);
    }
}

#[test]
fn one_at_a_time_settles_each_request_before_the_next() {
    let mut lose = false;
    let every_other = move |_, reply: &Mad| {
        lose = !lose;
        vec![if lose { Event::KernelTimeout } else { after(1, reply) }]
    };
    let (mut client, log) = scripted(Client::builder().window(1), &Subnet::new(), every_other);
    assert!(client.inspect_lid(Lid::new(2)).unwrap().is_complete());
    let log = log.lock();
    let ports = log.sent.iter().filter(|(_, mad)| mad[17] == 0x15).map(|(_, mad)| mad[23]);
    assert!(ports.eq((0..=SWITCH_PORTS).flat_map(|port| [port, port])));
}

#[test]
fn a_lid_that_nobody_has_times_out_with_advice() {
    let error = faithful(&Subnet::new()).0.inspect_lid(Lid::new(77)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("scripted:1, the NodeInfo query to LID 77 got no reply"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_mix_of_faults_changes_what_is_found(
        faults in vec((0..7_u8, 1..150_u64), 400),
        window in 1..40_usize,
    ) {
        let mut faults = faults.into_iter();
        let script = move |_, reply: &Mad| match faults.next().unwrap_or((0, 1)) {
            (1, _) => vec![],
            (2, _) => vec![Event::KernelTimeout],
            (3, delay) => vec![after(delay, reply), after(3 * delay, reply)],
            (4, delay) => vec![Event::KernelTimeout, after(900 + delay, reply)],
            (5, delay) => vec![after(delay, &reply[..delay as usize % 128])],
            (_, delay) => vec![after(delay, reply)],
        };
        let settings = Client::builder().window(window).retries(255);
        let found = scripted(settings, &Subnet::new(), script).0.discover().unwrap();
        let truth = faithful(&Subnet::new()).0.discover().unwrap();
        prop_assert_eq!(format!("{found:?}"), format!("{truth:?}"));
    }

    #[test]
    fn nonsense_from_agents_causes_no_panic(
        // Small numbers make node types, port numbers and LIDs that get past the first checks.
        input in vec(prop_oneof![12 => 1..3_u8, 3 => 0..6_u8, 1 => any::<u8>()], 0..8000),
    ) {
        fuzz::mad_replies(&input);
    }
}
