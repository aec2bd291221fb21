use std::{
    collections::BTreeSet,
    mem, ptr,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use proptest::{
    prelude::{Rng, RngExt},
    test_runner::{RngAlgorithm, TestRng},
};

use super::{
    super::{
        CompletionQueue, Inline, LONGEST_SHORT, Operation, SendQueue,
        driver::describe,
        self_test::{ALL, QKEY},
    },
    mlx5_rig::{self, Region},
    twins::{DEPTH, ELEMENTS, MEMORY, Side, Twins},
};
use crate::{
    ErrorKind,
    provider::{
        Domain, QpSpec, QueuePair,
        attributes::{QpCapacity, QpKind, Transition},
        work::{
            AtomicTarget, Bind, DatagramTarget, RdmaTarget, SendWr, Sge, Wc,
            opcode::*,
            send_flag::{FENCE, INLINE, SIGNALED, SOLICITED},
            status, wc_flag, wc_opcode,
        },
    },
    sys::{self, mlx5::mlx5dv_qp},
    verbs::Device,
};

/// The memory has four parts: sources, targets of writes, results, and receive buffers.
const PART: usize = MEMORY / 4;
const RECEIVE: usize = PART / DEPTH as usize;

#[derive(Clone)]
struct Request {
    wr: SendWr,
    elements: Vec<Sge>,
    /// Whether our side takes it by `post_short` or `push_inline`.
    is_short: bool,
}

impl Request {
    fn new(twins: &Twins, opcode: u32, flags: u32, elements: Vec<Sge>) -> Self {
        let mut wr = SendWr::new(opcode);
        let (remote_addr, rkey) = (twins.element(PART, 0).addr, twins.memory.rkey);
        wr.send_flags = flags;
        match opcode {
            COMPARE_SWAP | FETCH_ADD => {
                wr.target.atomic = AtomicTarget { remote_addr, compare_add: 1, swap: 2, rkey }
            }
            _ => wr.target.rdma = RdmaTarget { remote_addr, rkey },
        }
        Self { wr, elements, is_short: false }
    }

    fn random(twins: &Twins, random: &mut TestRng, is_ud: bool) -> Self {
        let opcodes = [SEND, SEND_WITH_IMM, WRITE, WRITE_WITH_IMM, READ, COMPARE_SWAP, FETCH_ADD];
        let opcode = opcodes[random.random_range(0..if is_ud { 2 } else { 7 })];
        let fetches = matches!(opcode, READ | COMPARE_SWAP | FETCH_ADD);
        let inline = if fetches { 0 } else { INLINE };
        let flags = random.next_u32() & (FENCE | SIGNALED | SOLICITED | inline);
        let most = twins.sides[0].qp.capacity().inline as usize;
        let mut left = [40, 100, most][random.random_range(0..3)].min(most);
        let mut elements = Vec::new();
        for _ in 0..random.random_range(0..=ELEMENTS) {
            let len = random.random_range(0..=left) * usize::from(random.random_ratio(5, 6));
            let at = usize::from(fetches) * 2 * PART + random.random_range(0..PART - len);
            elements.push(twins.element(at, len));
            left -= len;
        }
        if matches!(opcode, COMPARE_SWAP | FETCH_ADD) {
            elements = vec![twins.element(2 * PART + random.random_range(0..99), 8)];
        }
        let mut it = Self::new(twins, opcode, flags, elements);
        (it.wr.wr_id, it.wr.imm_data) = (random.next_u64(), random.next_u32());
        // SAFETY: every member of the union starts with the remote address, and all are plain data.
        unsafe {
            it.wr.target.rdma.remote_addr += 8 * random.random_range(0..999);
            if matches!(opcode, COMPARE_SWAP | FETCH_ADD) {
                it.wr.target.atomic.compare_add = random.next_u64();
                it.wr.target.atomic.swap = random.next_u64();
            }
        }
        if is_ud {
            let ah = twins.handle.raw();
            it.wr.target.ud = DatagramTarget { ah, remote_qpn: 0, remote_qkey: QKEY };
        }
        it
    }

    fn short(twins: &Twins, opcode: u32, len: usize, flags: u32) -> Self {
        let mut it = Self::new(twins, opcode, flags | INLINE, vec![twins.element(len, len)]);
        (it.wr.wr_id, it.wr.imm_data, it.is_short) = (len as u64, 0x0102_0304 + len as u32, true);
        it
    }

    /// Binds the side's window, or invalidates it if it `is_bound`.
    fn window(twins: &Twins, random: &mut TestRng, is_bound: &mut bool) -> Self {
        let opcode = if mem::replace(is_bound, !*is_bound) { INVALIDATE } else { BIND };
        let mut it = Self::new(twins, opcode, random.next_u32() & (FENCE | SIGNALED), Vec::new());
        it.wr.wr_id = random.next_u64();
        it.wr.bind = Bind {
            rkey: random.next_u32(),
            region: twins.region.handle(),
            addr: twins.element(random.random_range(0..PART), 0).addr,
            length: random.random_range(1..=Bind::LONGEST),
            access: random.next_u32() & ALL.0,
            ..it.wr.bind
        };
        it
    }

    fn takes_a_receive(&self) -> bool {
        matches!(self.wr.opcode, SEND | SEND_WITH_IMM | WRITE_WITH_IMM)
    }
}

fn post(side: &mut Side, chain: &mut [Request]) {
    let (number, is_ud, count) = (side.qp.number(), side.shared.is_none(), chain.len());
    let mut next = ptr::null_mut();
    for Request { wr, elements, .. } in chain.iter_mut().rev() {
        (wr.next, wr.sg_list, wr.num_sge) = (next, elements.as_mut_ptr(), elements.len() as i32);
        if is_ud {
            wr.target.ud.remote_qpn = number;
        }
        match (wr.opcode, &side.window) {
            (BIND, Some(window)) => wr.bind.window = window.handle(),
            (INVALIDATE, Some(window)) => wr.imm_data = window.rkey(),
            _ => {}
        }
        next = wr;
    }
    let Some((sends, ..)) = side.direct.as_mut().filter(|_| chain.iter().any(|it| it.is_short))
    else {
        // SAFETY: it is the chain's first.
        return assert_eq!(side.post(unsafe { &mut *next }), 0);
    };
    // SAFETY: the chain is no longer than the depth, and its elements are readable.
    unsafe {
        for (at, Request { wr, elements, is_short }) in chain.iter().enumerate() {
            if !is_short {
                sends.push(wr).unwrap();
                continue;
            }
            let operation = match wr.opcode {
                WRITE => Operation::Write(wr.target.rdma),
                _ => Operation::Send(u32::from_be(wr.imm_data)),
            };
            let (from, len) = (elements[0].addr as *const u8, elements[0].length as usize);
            let is_signalled = wr.send_flags & SIGNALED != 0;
            let request = Inline { operation, len, is_signalled };
            let fill = |to: *mut u8| to.copy_from(from, len);
            if at + 1 == count && len <= LONGEST_SHORT && sends.short_posts() != 0 {
                sends.post_short(request, || wr.wr_id, fill);
            } else {
                sends.push_inline(request, wr.wr_id, fill);
            }
        }
        sends.ring_doorbell();
    }
}

/// What is defined of a completion, but for the queue pair's own number.
fn essence(side: &Side, it: &Wc) -> String {
    assert_eq!(it.qp_num, side.qp.number());
    if it.status != status::SUCCESS {
        return format!("{} failed with {}, {}", it.wr_id, it.status, it.vendor_err);
    }
    // A scattered message lies over the sender's address.
    let is_datagram = side.shared.is_none() && it.opcode >= wc_opcode::RECV;
    assert!(!is_datagram || it.src_qp == side.qp.number());
    let source = is_datagram.then_some((it.slid, it.sl, it.dlid_path_bits, it.pkey_index));
    let opcode = if it.opcode == wc_opcode::INVALIDATE { wc_opcode::BIND } else { it.opcode };
    format!("{:?}", (it.wr_id, opcode, it.byte_len, it.imm_data, it.wc_flags, source))
}

/// Runs `chain` on both sides from the same memory, and compares all that either wrote. Returns the
/// block and the number of blocks of each WQE.
fn compare(twins: &mut Twins, chain: &mut [Request], memory: &[u8]) -> Vec<(u32, u32)> {
    chain.last_mut().unwrap().wr.send_flags |= SIGNALED;
    let receives = chain.iter().filter(|it| it.takes_a_receive()).count();
    let signalled = chain.iter().filter(|it| it.wr.send_flags & SIGNALED != 0).count();
    let blocks = twins.sides[0].work.sq.wqe_cnt;
    let [theirs, ours] = [0, 1].map(|side| {
        twins.fill(memory);
        let mut block = twins.sides[side].recorded()[0];
        let mut posted = Vec::new();
        for at in 0..receives {
            let (start, split) = (3 * PART + at * RECEIVE, block.is_multiple_of(2));
            let second = split.then(|| twins.element(start + 2000, 1000));
            let first = twins
                .element(start, if split && twins.sides[0].shared.is_none() { 64 } else { 1999 });
            twins.sides[side].receive(u64::from(block) << 8 | at as u64, first, second);
            posted.push(first.addr.to_be_bytes());
        }
        let side = &mut twins.sides[side];
        // Releases of libmlx5 differ in the order in which they reuse a shared queue's WQEs.
        let link = if side.shared.is_some() { 16 } else { 0 };
        let wqes = side.receive_ring().chunks(32).map(|wqe| wqe[link..].to_vec());
        let receive_wqes: BTreeSet<_> =
            wqes.filter(|wqe| link == 0 || wqe[8..] == *posted.last().unwrap_or(&[1; 8])).collect();
        mlx5_rig::take_doorbell_stores();
        post(side, chain);
        let mut wqes = Vec::new();
        for _ in 0..chain.len() {
            let wqe = side.wqe(block);
            block += wqe.len().div_ceil(64) as u32;
            wqes.push((block - wqe.len().div_ceil(64) as u32, wqe));
        }
        let doorbell = side.doorbell(wqes.last().unwrap().0);
        let completions = side.take(receives + signalled);
        assert!(completions.iter().all(|it| it.status == status::SUCCESS), "{completions:?}");
        let essences: Vec<_> = completions.iter().map(|it| essence(side, it)).collect();
        let (records, mut contents) = (side.recorded(), twins.contents());
        // We take a scattered message out of its entry as 32 bytes, whatever its length.
        for it in completions.iter().filter(|it| it.opcode == wc_opcode::RECV) {
            let buffer = &mut contents[3 * PART + usize::from(it.wr_id as u8) * RECEIVE..][..32];
            buffer[(it.byte_len as usize).min(32)..].fill(0);
        }
        ((wqes, doorbell, receive_wqes, records, essences), contents)
    });
    assert_eq!(theirs.0, ours.0);
    assert!(theirs.1 == ours.1, "the memory differs after {:?}", ours.0);
    ours.0.0.iter().map(|(block, wqe)| (block % blocks, wqe.len().div_ceil(64) as u32)).collect()
}

fn seeded() -> (TestRng, Vec<u8>) {
    let (mut random, mut memory) =
        (TestRng::from_seed(RngAlgorithm::ChaCha, &[16; 32]), vec![0; MEMORY]);
    random.fill_bytes(&mut memory);
    (random, memory)
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn generated_requests_leave_the_same_bytes_records_doorbells_and_completions() {
    mlx5_rig::run(|| {
        let (mut random, memory) = seeded();
        for (device, kind, inline, chains) in [
            ("mlx5_0", QpKind::Rc, 300, 700),
            ("mlx5_0", QpKind::Ud, 180, 150),
            ("vf0", QpKind::Ud, 0, 40),
            ("mlx5_roce", QpKind::Ud, 0, 40),
        ] {
            let (mut twins, is_ud) = (Twins::new(device, kind, inline), kind == QpKind::Ud);
            let blocks = twins.sides[0].work.sq.wqe_cnt;
            let (mut starts, mut has_wrapped, mut left) = (BTreeSet::new(), false, chains);
            let mut is_bound = false;
            while left > 0 || starts.len() < blocks as usize || !has_wrapped {
                left -= 1;
                assert!(left > -2000, "the requests never start at some blocks, or never wrap");
                let count = [1, 1, 2, DEPTH][random.random_range(0..4)];
                let mut generate = |_| match random.random_range(0..7) {
                    at @ (0 | 1) if !is_ud => {
                        let (len, flags) =
                            (random.random_range(1..=99), random.next_u32() & SIGNALED);
                        Request::short(&twins, [WRITE, SEND_WITH_IMM][at], len, flags)
                    }
                    2 if !is_ud => Request::window(&twins, &mut random, &mut is_bound),
                    _ => Request::random(&twins, &mut random, is_ud),
                };
                let mut chain: Vec<_> = (0..count).map(&mut generate).collect();
                for (block, count) in compare(&mut twins, &mut chain, &memory) {
                    starts.insert(block);
                    has_wrapped |= block + count > blocks;
                }
            }
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn inline_requests_of_every_length_and_at_every_distance_from_the_end_are_the_same() {
    mlx5_rig::run(|| {
        let (mut twins, memory) = (Twins::new("mlx5_0", QpKind::Rc, 300), seeded().1);
        let (blocks, most) = (twins.sides[0].work.sq.wqe_cnt, twins.sides[0].qp.capacity().inline);
        for opcode in [WRITE, SEND_WITH_IMM] {
            for len in 1..=most as usize {
                let request = Request::short(&twins, opcode, len, 0);
                compare(&mut twins, &mut [request], &memory);
            }
        }
        for (opcode, is_short) in [(WRITE, true), (SEND_WITH_IMM, true), (WRITE, false)] {
            for (len, left) in [(45, 1), (120, 1), (120, 2), (220, 1), (220, 3), (220, 4), (300, 5)]
            {
                loop {
                    let ahead =
                        (2 * blocks - left - twins.sides[0].recorded()[0] % blocks) % blocks;
                    let mut filler =
                        vec![Request::short(&twins, WRITE, 1, 0); ahead.min(DEPTH) as usize];
                    if filler.is_empty() {
                        break;
                    }
                    compare(&mut twins, &mut filler, &memory);
                }
                let request = Request { is_short, ..Request::short(&twins, opcode, len, 0) };
                assert_eq!(compare(&mut twins, &mut [request], &memory)[0].0, blocks - left);
            }
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn the_sixteen_bit_index_wraps_alike() {
    mlx5_rig::run(|| {
        let (mut twins, memory) = (Twins::new("mlx5_0", QpKind::Rc, 800), seeded().1);
        let long = Request::short(&twins, WRITE, 790, 0);
        let mut chain =
            [long.clone(), long.clone(), long, Request::short(&twins, WRITE, 790, SIGNALED)];
        for side in &mut twins.sides {
            while side.recorded()[0] < 0xff80 {
                post(side, &mut chain);
                side.take(1);
            }
        }
        for len in (8..100).cycle().step_by(7).take(150) {
            let request = Request::short(&twins, SEND_WITH_IMM, len, 0);
            compare(&mut twins, &mut [request], &memory);
        }
        assert!(twins.sides[1].recorded()[0] < 0x1000);
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn failed_requests_and_those_behind_them_complete_alike() {
    mlx5_rig::run(|| {
        use status::*;
        for expected in [LOCAL_PROTECTION, REMOTE_ACCESS, REMOTE_INVALID_REQUEST, RETRY_EXCEEDED] {
            let mut twins = Twins::new("mlx5_0", QpKind::Rc, 220);
            let opcode = if expected == REMOTE_INVALID_REQUEST { SEND } else { WRITE };
            let mut first = Request::new(&twins, opcode, 0, vec![twins.element(0, 100)]);
            match expected {
                LOCAL_PROTECTION => first.elements[0].lkey ^= 1,
                REMOTE_ACCESS => first.wr.target.rdma = RdmaTarget { remote_addr: 8, rkey: 1 },
                _ => {}
            }
            let (behind, too_short) =
                (Request::short(&twins, WRITE, 99, 0), twins.element(PART, 40));
            let [theirs, ours] = twins.sides.each_mut().map(|side| {
                side.receive(7, too_short, None);
                mlx5_rig::controls().lose_rc.store((expected == RETRY_EXCEEDED).into(), SeqCst);
                post(side, &mut [first.clone(), behind.clone()]);
                let completions = side.take(2 + usize::from(opcode == SEND));
                assert!(completions.iter().any(|it| it.status == expected), "{completions:?}");
                completions.iter().map(|it| essence(side, it)).collect::<Vec<_>>()
            });
            assert_eq!(theirs, ours);
        }
        let mut twins = Twins::new("mlx5_0", QpKind::Ud, 0);
        let buffer = twins.element(0, 99);
        let [theirs, ours] = twins.sides.each_mut().map(|side| {
            (1..=3).for_each(|id| side.receive(id, buffer, None));
            side.qp.modify(&Transition::Error).unwrap();
            side.take(3).iter().map(|it| essence(side, it)).collect::<Vec<_>>()
        });
        assert_eq!(theirs, ours);
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn a_request_past_the_queue_pairs_limits_is_refused_alike() {
    mlx5_rig::run(|| {
        let mut twins = Twins::new("mlx5_0", QpKind::Rc, 220);
        let too_long = twins.element(0, twins.sides[0].qp.capacity().inline as usize + 1);
        for (flags, mut elements) in [(INLINE, vec![too_long]), (0, vec![too_long; ELEMENTS + 1])] {
            let mut wr = Request::new(&twins, WRITE, flags, Vec::new()).wr;
            (wr.sg_list, wr.num_sge) = (elements.as_mut_ptr(), elements.len() as i32);
            let outcomes = twins.sides.each_mut().map(|side| (side.post(&mut wr), side.recorded()));
            assert_eq!(outcomes, [(libc::ENOMEM, [0; 4]); 2]);
        }
        let mut wr = Request::window(&twins, &mut seeded().0, &mut false).wr;
        for side in &mut twins.sides {
            (wr.bind.window, wr.bind.length) =
                (side.window.as_ref().unwrap().handle(), Bind::LONGEST + 1);
            assert_eq!((side.post(&mut wr), side.recorded()), (libc::EOPNOTSUPP, [0; 4]));
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn a_send_with_invalidate_gives_its_receive_back_with_no_immediate() {
    const SEND_WITH_INVALIDATE: u8 = 0x01;
    mlx5_rig::run(|| {
        let (mut twins, (mut random, _)) = (Twins::new("mlx5_0", QpKind::Rc, 220), seeded());
        // More than the shared queue holds, so that its entries must be freed.
        for (id, len) in (0..16).zip([8, 99].into_iter().cycle()) {
            let mut bind = Request::window(&twins, &mut random, &mut false);
            let (mut source, buffer) = (twins.element(0, len), twins.element(3 * PART, 99));
            let side = &mut twins.sides[1];
            let rkey = side.window.as_ref().unwrap().next_rkey();
            (bind.wr.bind.rkey, bind.wr.send_flags) = (rkey, SIGNALED);
            post(side, &mut [bind]);
            assert_eq!(side.take(1)[0].status, status::SUCCESS);
            side.receive(id, buffer, None);
            // No endpoint sends one, so it is made from a send with an immediate.
            let (sg_list, imm_data) = (&raw mut source, rkey.to_be());
            let send = SendWr { sg_list, num_sge: 1, imm_data, ..SendWr::new(SEND_WITH_IMM) };
            let at = (side.recorded()[0] % side.work.sq.wqe_cnt) as usize * 64;
            let (sends, _, cq) = side.direct.as_mut().unwrap();
            // SAFETY: there is room, and the adapter reads the WQE only after the doorbell.
            unsafe {
                sends.push(&send).unwrap();
                side.work.sq.buf.add(at + 3).write(SEND_WITH_INVALIDATE);
                sends.ring_doorbell();
            }
            assert!(cq.take_arrival().is_none());
            let Wc { wr_id, status, byte_len, wc_flags, .. } = side.take(1)[0];
            assert_eq!((wr_id, status, byte_len as usize), (id, status::SUCCESS, len));
            assert_eq!(wc_flags & wc_flag::WITH_IMM, 0);
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn arming_is_the_same_through_a_whole_cycle_of_events() {
    mlx5_rig::run(|| {
        let (mut twins, memory) = (Twins::new("mlx5_0", QpKind::Rc, 220), seeded().1);
        for _ in 0..6 {
            let [theirs, ours] = twins.sides.each_mut().map(|side| {
                mlx5_rig::take_doorbell_stores();
                side.arm();
                let [(address, value)] = mlx5_rig::take_doorbell_stores()[..] else { panic!() };
                (address, u64::from_be(value) ^ u64::from(side.completions.cqn), side.recorded())
            });
            assert_eq!(theirs, ours);
            let request = Request::short(&twins, WRITE, 8, 0);
            compare(&mut twins, &mut [request], &memory);
            assert!(twins.sides.iter().all(|side| side.channel.next_event().is_some()));
            twins.sides[1].direct.as_mut().unwrap().2.count_events(1);
        }
    });
}

/// What `work` does in turn: it writes a WQE (`W`) or a record (`R`), fences stores (`S`) or loads
/// (`L`), rings a doorbell (`D`), or reads the next completion entry's owner (`O`) or its rest (`E`).
fn order(side: &mut Side, mut work: impl FnMut(&mut Side)) -> String {
    let region = |start: *const u8, len, store, load| Region { start, len, store, load };
    let at = side.recorded()[2] % side.completions.cqe_cnt;
    let entry = side.completions.buf.wrapping_add(64 * at as usize);
    let rings = [side.send_ring(), side.receive_ring()];
    let mut regions = vec![region(entry, 63, 0, b'E'), region(entry.wrapping_add(63), 1, 0, b'O')];
    regions.extend(rings.map(|ring| region(ring.as_ptr(), ring.len(), b'W', 0)));
    regions.extend(side.records().map(|record| region(record.cast(), 4, b'R', 0)));
    let order = mlx5_rig::order(&regions, || work(side));
    // Once the entry is known to be written, its parts may be read, and its WQE freed, in any order.
    let Some((before, after)) = order.split_once('L') else { return order };
    let mut after: Vec<_> = after.replace(['O', 'W'], "E").into_bytes();
    after.dedup();
    format!("{before}L{}", String::from_utf8(after).unwrap())
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn stores_loads_and_fences_come_in_the_order_of_libmlx5() {
    mlx5_rig::run(|| {
        let mut twins = Twins::new("mlx5_0", QpKind::Rc, 300);
        let short = |opcode, len, flags| Request::short(&twins, opcode, len, flags);
        let mut chains = [
            vec![short(WRITE, 24, SIGNALED)],
            vec![short(WRITE, 100, SIGNALED)],
            vec![short(WRITE, 300, SIGNALED)],
            vec![short(WRITE, 24, 0), short(WRITE, 24, SIGNALED)],
            vec![Request::new(&twins, READ, SIGNALED, vec![twins.element(0, 99)])],
        ];
        let (send, buffer) = (short(SEND_WITH_IMM, 24, 0), twins.element(3 * PART, 99));
        let poll = |side: &mut Side| assert_eq!(side.poll(&mut [Wc::default()]), 1);
        let take_arrival = |side: &mut Side| match &mut side.direct {
            Some((.., cq)) => assert!(cq.take_arrival().is_some()),
            None => poll(side),
        };
        for (side, name) in twins.sides.iter_mut().zip(["libmlx5", "direct"]) {
            for chain in &mut chains {
                assert_eq!(order(side, |side| post(side, chain)), "WRSDS", "{name} posts");
                assert_eq!(order(side, poll), "OLER", "{name} polls");
            }
            for take in [&poll as &dyn Fn(&mut Side), &take_arrival] {
                assert_eq!(order(side, |side| side.receive(1, buffer, None)), "WR", "{name}");
                post(side, &mut [send.clone()]);
                assert_eq!(order(side, take), "OLER", "{name} takes a message");
            }
            assert_eq!(order(side, Side::arm), "RSDS", "{name} arms");
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn no_other_queue_pair_gets_the_direct_doorbell_register() {
    mlx5_rig::run(|| {
        let device = Device::open("mlx5_0").unwrap();
        let (context, driver) = (device.context(), sys::mlx5::get().unwrap());
        let cqs = [(); 2].map(|()| context.clone().create_cq(8, None).unwrap());
        let [ours, another] = cqs
            .each_ref()
            .map(|cq| CompletionQueue::take_over(&**context, device.domain(), cq).unwrap().0);
        let create = |domain: &Arc<dyn Domain>| {
            let capacity =
                QpCapacity { send_depth: 1, recv_depth: 1, send_sge: 1, recv_sge: 1, inline: 0 };
            let spec = QpSpec {
                kind: QpKind::Rc,
                send_cq: &cqs[0],
                recv_cq: &cqs[0],
                srq: None,
                capacity,
            };
            domain.clone().create_qp(&spec).unwrap()
        };
        let register = |qp: &dyn QueuePair| {
            describe::<mlx5dv_qp>(driver, qp.send_poster().queue).unwrap().bf.reg
        };
        let own = create(ours.domain());
        SendQueue::new(&ours, &*own, false).unwrap();
        // More than libmlx5 has registers for, so that they share.
        let others: Vec<_> =
            (0..40).map(|_| device.domain()).chain([another.domain()]).map(create).collect();
        for qp in others {
            assert_ne!(register(&*qp), register(&*own));
            assert!(SendQueue::new(&ours, &*qp, false).is_err());
        }
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn the_self_test_notices_wrong_bytes_and_failed_requests() {
    mlx5_rig::run_with(&["", "--lag 100"], &[], || {
        let (device, rig) = (Device::open("mlx5_0").unwrap(), mlx5_rig::controls());
        device.direct_verbs().unwrap();
        for (fault, finding) in [(&rig.misplace_writes, "wrong bytes"), (&rig.lose_rc, "RETRY_EXC")]
        {
            fault.store(1, SeqCst);
            let error = device.direct_verbs().unwrap_err();
            assert!(
                error.kind() == ErrorKind::Io && error.to_string().contains(finding),
                "{error}"
            );
        }
    });
}
