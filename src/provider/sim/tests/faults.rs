use super::*;
use crate::sim::Counters;

const SLOT: usize = 20_000;

/// Runs every operation at once, checks every byte, and returns how the run went.
fn mixed_traffic(options: &str) -> (Duration, Counters) {
    let (fabric, a, b) = pair(options, QpKind::Rc, retry(7, 7));
    let counter = MEMORY - 8;
    let slots = (0..36).map(|slot| (slot, slot * SLOT, slot * 547));
    for (slot, at, len) in slots.clone() {
        [&a, &a, &b][slot % 3].fill(at, &pattern(slot, len));
        match slot % 3 {
            0 => {
                b.recv(at, SLOT);
                a.send(at, len);
            }
            1 => a.access(opcode::WRITE, &b, at, len),
            _ => {
                a.access(opcode::READ, &b, at, len);
                let increment = End::request(opcode::FETCH_ADD, &b, counter);
                a.try_post(increment, a.sge(at + SLOT - 8, 8)).unwrap();
            }
        }
    }
    for _ in 0..48 {
        assert_eq!(a.next().status, status::SUCCESS, "{options}");
    }
    fabric.advance(Duration::from_secs(1));
    for (slot, at, len) in slots {
        assert!([&b, &b, &a][slot % 3].bytes(at, len) == pattern(slot, len), "{options}");
        match slot % 3 {
            0 => assert_eq!(b.poll().map(|it| it.byte_len), Some(len as u32), "{options}"),
            2 => assert_eq!(a.bytes(at + SLOT - 8, 8), (slot as u64 / 3).to_ne_bytes()),
            _ => {}
        }
    }
    assert_eq!(b.bytes(counter, 8), 12u64.to_ne_bytes(), "{options}");
    let it = fabric.counters();
    assert_eq!(it.sent + it.duplicated, it.delivered + it.lost + it.unreachable + it.overflowed);
    (fabric.now(), it)
}

#[test]
fn a_clean_fabric_retransmits_nothing() {
    for options in ["", "delay=0", "delay=1ms", "placement=shuffled", "rx_rate=1G"] {
        assert_eq!(mixed_traffic(options).1.retransmitted, 0, "{options}");
    }
}

#[test]
fn rc_does_everything_once_and_in_order_under_every_fault() {
    for seed in 0..40 {
        let placement = ["ordered", "shuffled"][seed % 2];
        let faults = "loss=0.05,duplicate=0.05,reorder=0.05";
        let (_, it) = mixed_traffic(&format!("{faults},placement={placement},seed={seed}"));
        assert!(it.lost > 0 && it.duplicated > 0 && it.reordered > 0, "seed {seed}: {it:?}");
    }
}

#[test]
fn a_seed_repeats_a_run_and_another_seed_does_not() {
    let run = |seed| mixed_traffic(&format!("loss=0.05,reorder=0.05,seed={seed}"));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_slow_adapter_drops_what_its_buffer_cannot_hold() {
    let (fabric, a, b) = pair("rx_rate=100M,rx_buffer=64K", QpKind::Rc, retry(7, 0));
    a.fill(0, &pattern(0, MEMORY));
    a.access(opcode::WRITE, &b, 0, MEMORY);
    assert_eq!(a.next().status, status::SUCCESS);
    assert!(b.bytes(0, MEMORY) == pattern(0, MEMORY));
    assert!(fabric.counters().overflowed > 0 && fabric.now() >= Duration::from_millis(10));
}

#[test]
fn uc_loses_whole_messages_and_never_mixes_two() {
    let (fabric, a, b) = pair("loss=0.1,seed=3", QpKind::Uc, Retry::default());
    for slot in 0..50 {
        a.fill(slot * SLOT, &[slot as u8; SLOT]);
        b.recv(slot * SLOT, SLOT);
        a.send(slot * SLOT, SLOT);
        assert_eq!(a.next().status, status::SUCCESS);
    }
    fabric.advance(Duration::from_millis(1));
    let messages = std::iter::from_fn(|| b.poll()).map(|it| b.bytes(it.wr_id as usize, SLOT));
    let whole: Vec<_> = messages.map(|bytes| bytes == [bytes[0]; SLOT]).collect();
    assert!((15..45).contains(&whole.len()) && !whole.contains(&false), "{whole:?}");
}

/// Of 100 writes, those that a reader of the last byte finds incomplete.
fn torn_writes(options: &str, len: usize) -> usize {
    let (_fabric, a, b) = pair(options, QpKind::Rc, retry(7, 7));
    let torn = (1..=100).filter(|&value| {
        a.fill(0, &vec![value; len]);
        a.access(opcode::WRITE, &b, 0, len);
        while b.bytes(len - 1, 1) != [value] {
            b.poll();
        }
        let torn = b.bytes(0, len) != vec![value; len];
        a.next();
        assert!(b.bytes(0, len) == vec![value; len], "a completion means that all is placed");
        torn
    });
    torn.count()
}

#[test]
fn only_shuffled_placement_tears_writes() {
    for len in [2, 40, 10_000] {
        assert_eq!(torn_writes("reorder=0.1", len), 0);
        assert!(torn_writes("placement=shuffled", len) > 30, "{len} bytes");
    }
}

#[test]
fn only_adaptive_routing_lets_a_write_land_before_the_last() {
    let overtaken = |options: &str, len: usize| {
        let (_fabric, a, b) = pair(options, QpKind::Rc, retry(7, 7));
        assert_eq!(b.qp.in_order(), Some(true));
        let overtaken = (1..=100).filter(|&value| {
            a.fill(0, &vec![value; 2 * len]);
            for at in [0, len] {
                let write = SendWr { wr_id: at as u64, ..End::request(opcode::WRITE, &b, at) };
                a.try_post(write, a.sge(at, len)).unwrap();
            }
            while b.bytes(2 * len - 1, 1) != [value] {
                b.poll();
            }
            assert!(b.bytes(len, len) == vec![value; len], "one write is still placed in order");
            let overtaken = b.bytes(0, len) != vec![value; len];
            assert_eq!(a.next().wr_id, 0);
            assert!(b.bytes(0, len) == vec![value; len], "a completion means that all is placed");
            assert_eq!(a.next().wr_id, len as u64);
            overtaken
        });
        overtaken.count()
    };
    for len in [1, 10_000] {
        assert_eq!(overtaken("reorder=0.1", len), 0);
        assert!(overtaken("routing=adaptive", len) > 20, "{len} bytes");
        assert!(overtaken("routing=adaptive,loss=0.02,duplicate=0.05,reorder=0.05", len) > 10);
    }
}

#[test]
fn the_query_tells_the_truth_or_is_absent() {
    let ask = |options| pair(options, QpKind::Rc, Retry::default()).1.qp.in_order();
    let answers = ["", "placement=shuffled", "query=absent"].map(ask);
    assert_eq!(answers, [Some(true), Some(false), None]);
}

#[test]
fn a_write_overtakes_a_read_unless_it_is_fenced() {
    for (fence, seen) in [(0, 2), (send_flag::FENCE, 1)] {
        let (_fabric, a, b) = pair("", QpKind::Rc, retry(7, 7));
        b.fill(99_999, &[1]);
        a.fill(200_000, &[2]);
        a.access(opcode::READ, &b, 0, 100_000);
        let mut write = End::request(opcode::WRITE, &b, 99_999);
        write.send_flags |= fence;
        a.try_post(write, a.sge(200_000, 1)).unwrap();
        assert_eq!([a.next().opcode, a.next().opcode], [wc_opcode::READ, wc_opcode::WRITE]);
        assert_eq!(a.bytes(99_999, 1), [seen]);
    }
}
