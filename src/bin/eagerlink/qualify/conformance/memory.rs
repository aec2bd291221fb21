//! Memory as programs have it: typed, shared, read-only, long, and used by several threads.
#![allow(unsafe_code)]

use std::{fs::File, io::Write, os::fd::AsRawFd, ptr, slice, sync::Arc, thread};

use eagerlink::{
    ErrorKind::{InvalidInput, Unsupported},
    verbs::{Inline, Rc, RemoteAccess, Request, Status},
};

use super::{
    one_sided::contents,
    rig::{A_WHILE, End, Rig, assert_fails, filled, pattern},
};

pub fn slices_of_any_plain_data_are_sent_and_filled(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let numbers = vec![1.5_f64, -2.0, 1e300];
    pair.b
        .qp
        .receive(0, rig.b.memory().register_slice(Box::<[f64]>::from([0.0; 3])).unwrap())
        .unwrap();
    pair.a.qp.post(Request::send(rig.a.memory().register_slice(numbers.clone()).unwrap())).unwrap();
    let received = pair.success_at_b().into_buffer().unwrap();
    assert_eq!(received.into_owner::<Box<[f64]>>().unwrap()[..], numbers);

    let exposed = rig.b.memory().expose_slice(vec![7_u64, 8], RemoteAccess::NONE).unwrap();
    exposed.store_u64(8, exposed.load_u64(0).unwrap() * 2).unwrap();
    assert_eq!(exposed.into_owner::<Vec<u64>>().unwrap(), [7, 14]);
}

pub fn memory_on_demand_works_or_is_refused_by_name(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    match rig.b.memory().on_demand().buffer(8) {
        Ok(buffer) => pair.b.qp.receive(0, buffer).unwrap(),
        refused => return assert_fails(refused, Unsupported, &["`on_demand`"]),
    }
    pair.a.qp.post(Request::send(Inline(b"paged"))).unwrap();
    assert_eq!(pair.received(), b"paged");
}

pub fn a_read_only_file_mapping_is_sent_and_read(rig: &Rig) {
    struct Mapping(usize, usize);
    impl AsRef<[u8]> for Mapping {
        fn as_ref(&self) -> &[u8] {
            // SAFETY: the file has no name, so nothing changes it, and it is mapped until the drop.
            unsafe { slice::from_raw_parts(self.0 as *const u8, self.1) }
        }
    }
    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: this is the mapping's last use.
            unsafe { libc::munmap(self.0 as *mut _, self.1) };
        }
    }
    let file = rustix::fs::memfd_create("mapped", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let (bytes, mut file) = (pattern(3, 10_000), File::from(file));
    file.write_all(&bytes).unwrap();
    let (len, fd) = (bytes.len(), file.as_raw_fd());
    // SAFETY: the kernel chooses the address.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, fd, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    let readable = rig.a.capabilities().remote_read_of_caller_memory;
    let options = if readable { rig.a.memory().remote_read() } else { rig.a.memory() };
    let shared = options.share(Mapping(start as usize, len)).unwrap();

    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, rig.b.buffer(len).unwrap()).unwrap();
    pair.a.qp.post(Request::send(&shared)).unwrap();
    assert_eq!(pair.received(), bytes);
    if readable {
        let remote = shared.slice(100..200).unwrap().remote().unwrap();
        pair.b.qp.post(Request::read(rig.b.buffer(100).unwrap(), remote)).unwrap();
        assert_eq!(pair.received(), bytes[100..200]);
        pair.b.qp.post(Request::write(Inline(b"no"), remote)).unwrap();
        assert_eq!(pair.next_at_b().status(), Status::RemoteAccess);
    }
}

pub fn one_buffer_goes_to_many_peers_and_lives_until_the_last_has_it(rig: &Rig) {
    let bytes: Arc<[u8]> = pattern(1, 5000).into();
    let shared = rig.a.memory().share(bytes.clone()).unwrap();
    let mut pairs = [(); 3].map(|()| rig.pair::<Rc>());
    pairs.iter_mut().for_each(|pair| pair.a.qp.post(Request::send(&shared)).unwrap());
    drop(shared);
    for pair in &mut pairs {
        assert_eq!(Arc::strong_count(&bytes), 2);
        pair.b.qp.receive(0, rig.b.buffer(5000).unwrap()).unwrap();
        assert_eq!(pair.received(), bytes[..]);
        assert!(pair.success_at_a().into_buffer().is_none());
    }
    assert_eq!(Arc::strong_count(&bytes), 1);
}

pub fn a_shared_buffer_is_let_go_however_its_request_ends(rig: &Rig) {
    let thawed = |shared: eagerlink::verbs::SharedBuffer| shared.into_buffer().unwrap().share();
    let mut pair = rig.pair::<Rc>();
    let target = rig.b.expose(8, RemoteAccess::WRITE).unwrap();
    let shared = filled(&rig.a, b"shared").share();

    pair.a.qp.post(Request::write(&shared, target.remote()).unsignalled()).unwrap();
    let shared = shared.into_buffer().unwrap_err();
    pair.a.qp.post(Request::write((), target.remote())).unwrap();
    drop(pair.success_at_a());
    let shared = thawed(shared);

    assert!(pair.a.qp.post(Request::send([&shared, &shared])).is_err());
    let shared = thawed(shared);

    pair.a.qp.post(Request::send(&shared)).unwrap();
    pair.a.qp.post(Request::send(&shared).unsignalled()).unwrap();
    let End { qp, mut cq, .. } = pair.a;
    drop(qp);
    while cq.poll().unwrap().is_some() {}
    assert_eq!(&thawed(shared)[..], b"shared");
}

pub fn ranges_of_one_buffer_and_pieces_of_all_kinds_are_gathered(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_segments(4).send_depth(2));
    let shared = filled(&rig.a, b"0123456789").share();
    let exposed = rig.a.expose(8, RemoteAccess::NONE).unwrap();
    exposed.write(2, b"xyz").unwrap();
    pair.b.qp.receive(0, rig.b.buffer(64).unwrap()).unwrap();
    pair.a
        .qp
        .post(Request::send([shared.slice(7..).unwrap(), shared.slice(..2).unwrap()]))
        .unwrap();
    assert_eq!(pair.received(), b"78901");
    drop(pair.success_at_a());

    // Both wait for a receive, each with inline bytes that are gone by then.
    for round in b'a'..=b'b' {
        let head = vec![round; 2];
        let pieces =
            (Inline(&head), filled(&rig.a, b"-"), exposed.slice(2..5).unwrap(), Inline(b"!"));
        pair.a.qp.post(Request::send(pieces)).unwrap();
    }
    for expected in [b"aa-xyz!", b"bb-xyz!"] {
        pair.b.qp.receive(0, rig.b.buffer(64).unwrap()).unwrap();
        assert_eq!(pair.received(), expected);
        assert_eq!(&pair.success_at_a().into_buffer().unwrap()[..], b"-");
    }
    assert_fails(shared.slice(5..11), InvalidInput, &["5..11", "within 10"]);
    let foreign = rig.a.with_new_domain().unwrap();
    let shared = filled(&foreign, b"x").share();
    assert_fails(pair.a.qp.post(Request::send(shared)), InvalidInput, &["domain"]);
    let exposed = foreign.expose(8, RemoteAccess::NONE).unwrap();
    assert_fails(pair.a.qp.receive(0, exposed.slice(..).unwrap()), InvalidInput, &["domain"]);
}

pub fn exposed_memory_is_sent_and_filled_and_outlives_its_requests(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.receive_segments(3));
    let source = rig.a.expose(10, RemoteAccess::READ).unwrap();
    source.write(0, b"0123456789").unwrap();
    let target = rig.b.expose(8, RemoteAccess::NONE).unwrap();
    pair.b
        .qp
        .post(Request::read(target.slice(5..).unwrap(), source.remote().slice(1..3).unwrap()))
        .unwrap();
    assert_eq!(pair.success_at_b().byte_len(), 2);

    pair.a.qp.post(Request::send(source.slice(..).unwrap())).unwrap();
    assert!(source.is_in_use());
    drop(source);
    let buffer = |len| rig.b.buffer(len).unwrap();
    pair.b.qp.receive(0, (buffer(2), target.slice(..3).unwrap(), buffer(9))).unwrap();
    let pieces: Vec<_> = pair.success_at_b().into_buffers().map(|it| it.to_vec()).collect();
    assert_eq!(pieces, [&b"01"[..], b"56789"]);
    assert_eq!(contents(&target), b"234\0\x0012\0");
    assert!(!target.is_in_use());

    let owned = rig.b.memory().expose_owned(vec![0; 8], RemoteAccess::NONE).unwrap();
    pair.b.qp.receive(0, owned.slice(..).unwrap()).unwrap();
    assert_fails(owned.into_owner::<Vec<u8>>(), InvalidInput, &["still uses"]);
}

pub fn a_buffer_that_grows_shows_zeros_here_and_to_the_peer(rig: &Rig) {
    let pool = rig.a.buffer_pool(1, 8).unwrap();
    let used = || {
        pool.take().unwrap().extend_from_slice(b"secret!!").unwrap();
        pool.take().unwrap()
    };
    let mut buffer = used();
    buffer.set_len(8).unwrap();
    assert_eq!(buffer[..], [0; 8]);
    buffer.fill(1);
    buffer.set_len(2).unwrap();
    buffer.set_len(4).unwrap();
    assert_eq!(buffer[..], [1, 1, 0, 0]);
    drop(buffer);

    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    pair.a.qp.post(Request::send(used().slice(1..7))).unwrap();
    assert_eq!(pair.received(), [0; 6]);
    drop(pair.success_at_a());

    let mut receive = |into: Option<std::ops::Range<usize>>, buffer: eagerlink::verbs::Buffer| {
        match into {
            Some(range) => pair.a.qp.receive(0, buffer.slice(range)).unwrap(),
            None => pair.a.qp.receive(0, buffer).unwrap(),
        }
        pair.b.qp.post(Request::send(Inline(b"ab"))).unwrap();
        let mut buffer = pair.success_at_a().into_buffer().unwrap();
        buffer.set_len(8).unwrap();
        buffer
    };
    let buffer = receive(Some(3..8), used());
    assert_eq!(&buffer[..], b"\0\0\0ab\0\0\0");
    let buffer = receive(Some(0..2), buffer);
    assert_eq!(&buffer[..], b"ab\0ab\0\0\0");
    assert_eq!(&receive(None, buffer)[..], b"ab\0\0\0\0\0\0");
}

pub fn threads_write_neighbouring_bytes_of_exposed_memory(rig: &Rig) {
    /// It starts and ends within a word.
    #[repr(align(8))]
    struct Crooked([u8; 48]);
    impl AsMut<[u8]> for Crooked {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0[3..47]
        }
    }
    let memory = rig.a.memory().expose_owned(Crooked([0; 48]), RemoteAccess::NONE).unwrap();
    thread::scope(|scope| {
        for (index, memory) in (0..4).zip([&memory; 4]) {
            scope.spawn(move || {
                for round in 0..2000 {
                    let (bytes, mut seen) = ([(round + index) as u8; 11], [0; 11]);
                    memory.write(11 * index, &bytes).unwrap();
                    memory.read(11 * index, &mut seen).unwrap();
                    assert_eq!(seen, bytes);
                }
            });
        }
    });
    let Crooked(bytes) = memory.into_owner().unwrap();
    assert_eq!([bytes[2], bytes[3], bytes[46], bytes[47]], [0, 207, 210, 0]);
}

pub fn an_error_about_a_size_names_the_setting_and_a_value_that_works(rig: &Rig) {
    /// The number that follows `words` in the error.
    #[track_caller]
    fn advice<T: std::fmt::Debug>(
        result: Result<T, impl Into<eagerlink::Error>>,
        words: &str,
    ) -> u32 {
        let text = result.map_err(Into::into).unwrap_err().to_string();
        let rest = text.split_once(words).unwrap_or_else(|| panic!("no {words:?} in: {text}")).1;
        rest.split(|it: char| !it.is_ascii_digit()).next().unwrap().parse().unwrap()
    }
    let device = &rig.a;
    let builder = || device.queue_pair::<Rc>().send_depth(40).receive_depth(50);
    let small = device.completion_queue(16).unwrap();
    assert_eq!(advice(builder().build(&small), "`completion_queue("), 90);
    let cq = device.completion_queue(90).unwrap();
    let most = advice(builder().max_inline_data(1 << 15).build(&cq), "set `max_inline_data` to ");
    let qp = builder().max_inline_data(most as usize).build(&cq).unwrap();
    assert_eq!(qp.max_inline_data(), most as usize);
    let deepest = advice(builder().send_depth(u32::MAX).build(&cq), "set `send_depth` to ");
    assert_eq!(deepest, device.capabilities().max_queue_depth);

    let mut pair = rig.pair_with::<Rc>(|qp| qp.max_inline_data(8).send_segments(2));
    let (qp, buffer) = (&mut pair.a.qp, || filled(device, b"x"));
    let five = || [(); 5].map(|()| buffer());
    assert_eq!(advice(qp.post(Request::send(five())), "set `send_segments` to "), 5);
    assert_eq!(advice(qp.receive(0, five()), "set `receive_segments` to "), 5);
    let inline = [Inline(&[0; 9]), Inline(&[0; 11])];
    assert_eq!(advice(qp.post(Request::send(inline)), "set `max_inline_data` to "), 20);
    let mixed = (Inline(&[0; 9]), buffer());
    assert_eq!(advice(qp.post(Request::send(mixed)), "set `max_inline_data` to "), 9);
    assert_eq!(advice(buffer().extend_from_slice(b"yz"), "`capacity` of "), 3);
    pair.assert_quiet(A_WHILE);
}
