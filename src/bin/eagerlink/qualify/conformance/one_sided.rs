//! RDMA writes, reads and atomics, and the kinds of memory that they work on.

use eagerlink::{
    ErrorKind,
    verbs::{
        Connected, ExposedMemory, Inline, Operation, RawSegments, Rc, RemoteAccess, Request,
        Supports, Uc, op,
    },
};

use super::rig::{A_WHILE, End, Rig, assert_fails, filled, pattern};

pub fn contents(memory: &ExposedMemory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

fn a_write_lands_in_its_range<K: Connected + Supports<op::Write>>(rig: &Rig) {
    let mut pair = rig.pair::<K>();
    let memory = rig.b.expose(10_006, RemoteAccess::WRITE).unwrap();
    let (bytes, range) = (pattern(5, 10_000), memory.remote().slice(3..10_003).unwrap());
    pair.b.qp.receive(9, filled(&rig.b, b"untouched")).unwrap();
    pair.a.qp.post(Request::write(filled(&rig.a, &bytes), range).immediate(42)).unwrap();

    assert_eq!(pair.success_at_a().operation(), Operation::Write);
    let notice = pair.success_at_b();
    assert_eq!((notice.id(), notice.operation()), (9, Operation::WriteReceived));
    assert_eq!((notice.immediate(), notice.byte_len()), (Some(42), 10_000));
    assert!(notice.into_buffer().unwrap().is_empty());
    assert!(contents(&memory) == [&[0; 3], &bytes[..], &[0; 3]].concat());
}

pub fn an_rc_write_with_immediate_data_lands_and_says_so(rig: &Rig) {
    a_write_lands_in_its_range::<Rc>(rig);
}

pub fn a_uc_write_with_immediate_data_lands_and_says_so(rig: &Rig) {
    a_write_lands_in_its_range::<Uc>(rig);
}

pub fn a_plain_write_leaves_the_peer_undisturbed(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(16, RemoteAccess::WRITE).unwrap();
    assert_eq!(contents(&memory), [0; 16], "memory is zeroed before a peer hears of it");
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::write((), memory.remote())).unwrap();
    pair.a.qp.post(Request::write(Inline(&7_u64.to_ne_bytes()), memory.remote())).unwrap();
    drop((pair.success_at_a(), pair.success_at_a()));
    pair.until(|_| (memory.load_u64(0).unwrap() == 7).then_some(()));
    pair.assert_quiet(A_WHILE);
}

pub fn a_read_fills_as_much_as_the_remote_range(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_segments(3));
    let bytes = pattern(9, 70_000);
    let mut source = rig.b.memory().remote_read().buffer_pool(2, 70_000).unwrap().take().unwrap();
    source.extend_from_slice(&bytes).unwrap();
    for len in [0, 1, 101, 70_000] {
        let into = [100, 80_000, 100].map(|len| filled(&rig.a, &vec![0; len]));
        let range = source.remote().unwrap().slice(0..len as u64).unwrap();
        pair.a.qp.post(Request::read(into, range)).unwrap();
        let read = pair.success_at_a();
        assert_eq!((read.operation(), read.byte_len()), (Operation::Read, len));
        let pieces: Vec<_> = read.into_buffers().map(|buffer| buffer.to_vec()).collect();
        assert!(pieces.len() == 3 && pieces.concat() == bytes[..len], "{len} bytes");
    }
}

pub fn more_reads_than_the_device_has_under_way_all_complete(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(64, RemoteAccess::READ).unwrap();
    memory.write(0, &pattern(0, 64)).unwrap();
    let pool = rig.a.buffer_pool(64, 1).unwrap();
    for at in 0..64 {
        let byte = memory.remote().slice(at..at + 1).unwrap();
        pair.a.qp.post(Request::read(pool.take().unwrap(), byte)).unwrap();
    }
    let read: Vec<_> = (0..64).map(|_| pair.success_at_a().buffer().unwrap()[0]).collect();
    assert_eq!(read, pattern(0, 64));
}

pub fn unsignalled_reads_come_back_filled_with_the_next_signal(rig: &Rig) {
    fn signal_last<P>(read: Request<op::Read, P>, id: u64) -> Request<op::Read, P> {
        if id < 4 { read.id(id).unsignalled() } else { read.id(id) }
    }
    let mut pair = rig.pair::<Rc>();
    let (memory, bytes) = (rig.b.expose(13, RemoteAccess::READ).unwrap(), pattern(3, 13));
    memory.write(0, &bytes).unwrap();
    assert!((0..13).map(|at| memory.load_u8(at).unwrap()).eq(bytes.iter().copied()));
    for round in 0..2 {
        for id in 0..5 {
            let from = memory.remote().slice(id..13).unwrap();
            let (qp, into) = (&mut pair.a.qp, filled(&rig.a, &[7; 20]));
            match round {
                0 => qp.post(signal_last(Request::read(into, from), id)),
                _ => qp.post(signal_last(Request::read(into.slice(2..20), from), id)),
            }
            .unwrap();
        }
        for id in 0..5 {
            let (read, expected) = (pair.success_at_a(), &bytes[id..]);
            assert_eq!((read.id(), read.operation()), (id as u64, Operation::Read));
            assert_eq!(read.byte_len(), expected.len());
            assert_eq!(read.buffer().unwrap()[..], [&[7; 2][..2 * round], expected].concat());
        }
    }
}

pub fn a_peer_that_serves_no_reads_is_sent_none(rig: &Rig) {
    let end = End::<Rc, _>::new(&rig.a, |qp| qp);
    assert_ne!(end.qp.address().max_outstanding_reads(), 0);
    let peer = end.qp.address().with_max_outstanding_reads(0);
    let mut end = end.then(|qp| qp.connect(&peer).unwrap());
    let memory = rig.a.expose(8, RemoteAccess::READ).unwrap();
    let refused = end.qp.post(Request::read(rig.a.buffer(8).unwrap(), memory.remote()));
    assert_fails(refused, ErrorKind::Unsupported, &["serves no reads"]);
}

pub fn atomics_return_what_the_word_held(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(16, RemoteAccess::ATOMIC).unwrap();
    memory.store_u64(8, u64::MAX - 1).unwrap();
    let word = memory.remote().slice(8..16).unwrap();
    let result = || rig.a.buffer(64).unwrap();
    if !rig.a.capabilities().atomics {
        let refused = pair.a.qp.post(Request::fetch_add(result(), word, 1));
        return assert_fails(refused, ErrorKind::Unsupported, &["no atomics"]);
    }
    pair.a.qp.post(Request::fetch_add(result(), word, 5)).unwrap();
    pair.a.qp.post(Request::compare_swap(result(), word, 4, 100)).unwrap();
    pair.a.qp.post(Request::compare_swap(result().slice(16..32), word, 3, 200)).unwrap();
    let outcomes = [(); 3].map(|()| pair.success_at_a()).map(|it| (it.operation(), it.previous()));
    let (add, swap) = (Operation::FetchAdd, Operation::CompareSwap);
    assert_eq!(outcomes, [(add, Some(u64::MAX - 1)), (swap, Some(3)), (swap, Some(3))]);
    assert_eq!([0, 8].map(|at| memory.load_u64(at).unwrap()), [0, 200]);

    let crooked = memory.remote().slice(4..12).unwrap();
    let refused = pair.a.qp.post(Request::fetch_add(result(), crooked, 1));
    assert_fails(refused, ErrorKind::InvalidInput, &["aligned"]);
}

pub fn a_fenced_write_waits_for_the_read_before_it(rig: &Rig) {
    const LEN: usize = 100_000;
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(LEN, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    memory.write(0, &pattern(1, LEN)).unwrap();
    let end = memory.remote().slice(LEN as u64 - 8..LEN as u64).unwrap();
    let mut batch = pair.a.qp.batch();
    batch.post(Request::read(rig.a.buffer(LEN).unwrap(), memory.remote())).unwrap();
    batch.post(Request::write(Inline(&[0; 8]), end).fence()).unwrap();
    batch.submit().unwrap();
    assert!(pair.success_at_a().buffer().unwrap()[..] == pattern(1, LEN));
    pair.until(|_| (memory.load_u64(LEN - 8).unwrap() == 0).then_some(()));
}

pub fn relaxed_memory_is_whole_at_the_completion(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.memory().relaxed_ordering().expose(20_000, RemoteAccess::WRITE).unwrap();
    let bytes = pattern(2, 20_000);
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::write(filled(&rig.a, &bytes), memory.remote()).immediate(0)).unwrap();
    drop(pair.success_at_b());
    assert!(contents(&memory) == bytes);
}

pub fn the_callers_memory_is_sent_filled_and_given_back(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let (bytes, target) = (pattern(4, 5000), vec![0; 5000].into_boxed_slice());
    let place = target.as_ptr();
    pair.b.qp.receive(0, rig.b.memory().register(target).unwrap()).unwrap();
    pair.a.qp.post(Request::send(rig.a.memory().register(bytes.clone()).unwrap())).unwrap();
    let target: Box<[u8]> = pair.success_at_b().into_buffer().unwrap().into_owner().unwrap();
    assert!(target.as_ptr() == place && target[..] == bytes);

    let wrong_type = pair.success_at_a().into_buffer().unwrap().into_owner::<Box<[u8]>>();
    assert_fails(wrong_type, ErrorKind::InvalidInput, &["not registered from"]);
}

pub fn peers_reach_the_callers_memory_as_the_capabilities_say(rig: &Rig) {
    let (mut pair, can) = (rig.pair::<Rc>(), rig.b.capabilities());
    let readable = rig.b.memory().remote_read().register(b"theirs".to_vec());
    assert_eq!(readable.is_ok(), can.remote_read_of_caller_memory);
    if let Ok(source) = readable {
        pair.a.qp.post(Request::read(rig.a.buffer(6).unwrap(), source.remote().unwrap())).unwrap();
        assert_eq!(&pair.success_at_a().buffer().unwrap()[..], b"theirs");
    }
    let memory = rig.b.memory().expose_owned(b"theirs".to_vec(), RemoteAccess::WRITE).unwrap();
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::write(Inline(b"ou"), memory.remote()).immediate(0)).unwrap();
    drop(pair.success_at_b());
    assert_eq!(memory.into_owner::<Vec<u8>>().unwrap(), b"oueirs");
}

#[allow(unsafe_code)]
pub fn raw_segments_do_what_buffers_do(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_segments(2));
    let mut bytes = *b"raw pointers";
    let start = bytes.as_mut_ptr();
    // SAFETY: `bytes` outlives the registration.
    let keys = unsafe { rig.a.memory().register_raw(start, 12, RemoteAccess::NONE) }.unwrap();
    assert_fails(keys.segment(start.wrapping_add(5), 8), ErrorKind::InvalidInput, &["12"]);
    let from = [(4, 8), (0, 3)].map(|(at, len)| keys.segment(start.wrapping_add(at), len).unwrap());
    let memory = rig.b.expose(12, RemoteAccess::NONE).unwrap();
    // SAFETY: neither range is touched, or deregistered, before the completions below.
    unsafe {
        pair.b.qp.receive(0, RawSegments::new(&[memory.segment(1, 11).unwrap()])).unwrap();
        pair.a.qp.post(Request::send(RawSegments::new(&from))).unwrap();
    }
    assert_eq!(pair.success_at_b().byte_len(), 11);
    assert!(pair.success_at_a().into_buffer().is_none());
    assert_eq!(contents(&memory), b"\0pointersraw");
    keys.deregister().unwrap();
}

pub fn exposed_memory_is_copied_at_any_alignment_and_within_bounds(rig: &Rig) {
    let memory = rig.a.expose(40, RemoteAccess::WRITE).unwrap();
    let mut model = [0; 40];
    for (offset, len) in (0..10).flat_map(|offset| (0..30).map(move |len| (offset, len))) {
        let bytes = pattern(offset * len, len);
        memory.write(offset, &bytes).unwrap();
        model[offset..offset + len].copy_from_slice(&bytes);
        let mut copy = vec![0; len];
        memory.read(offset, &mut copy).unwrap();
        assert_eq!((copy, contents(&memory)), (bytes, model.to_vec()));
    }
    assert_fails(memory.write(39, &[0; 2]), ErrorKind::InvalidInput, &["not within 40"]);
    assert_fails(memory.read(usize::MAX, &mut [0; 2]), ErrorKind::InvalidInput, &["not within"]);
    assert_fails(memory.load_u8(40), ErrorKind::InvalidInput, &["not within"]);
    assert_fails(memory.load_u64(4), ErrorKind::InvalidInput, &["aligned"]);
}
