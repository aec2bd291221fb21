//! Memory windows.

use eagerlink::{
    ErrorKind::{InvalidInput, Unsupported},
    verbs::{
        Connected, ExposedMemory, Inline, MemoryWindow, Operation, Rc, RemoteAccess, RemoteMemory,
        Request, Status, Uc,
    },
};

use super::{
    one_sided::contents,
    rig::{Pair, Rig, assert_fails},
    soundness::Watched,
};

/// A window at `b`. `None`, after checking the error, on a device without windows.
fn window<K: Connected>(rig: &Rig) -> Option<(Pair<K>, ExposedMemory, MemoryWindow)> {
    let (mut pair, memory) = (rig.pair(), rig.b.expose(16, RemoteAccess::NONE).unwrap());
    let window = pair.b.qp.window(&memory);
    if !rig.b.capabilities().memory_windows {
        assert_fails(window, Unsupported, &["no memory windows"]);
        return None;
    }
    Some((pair, memory, window.unwrap()))
}

fn bind<K: Connected>(pair: &mut Pair<K>, window: &mut MemoryWindow, at: usize) -> RemoteMemory {
    let remote = pair.b.qp.bind(7, window, at..at + 4, RemoteAccess::WRITE).unwrap();
    let bound = pair.success_at_b();
    assert_eq!((bound.id(), bound.operation()), (7, Operation::Bind));
    remote
}

fn write(pair: &mut Pair, remote: RemoteMemory) -> Status {
    pair.a.qp.post(Request::write(Inline(b"peer"), remote)).unwrap();
    pair.next_at_a().status()
}

pub fn a_window_gives_one_range_and_takes_it_back(rig: &Rig) {
    let Some((mut pair, memory, mut window)) = window(rig) else { return };
    let mut old = None;
    for at in [2, 8, 12] {
        old = Some(bind(&mut pair, &mut window, at));
        assert_eq!(write(&mut pair, old.unwrap()), Status::Success);
        pair.b.qp.invalidate(8, &mut window).unwrap();
        let closed = pair.success_at_b();
        assert_eq!((closed.id(), closed.operation()), (8, Operation::Invalidate));
    }
    assert_eq!(contents(&memory), b"\0\0peer\0\0peerpeer");
    memory.write(0, &[0; 16]).unwrap();
    assert_eq!(write(&mut pair, old.unwrap()), Status::RemoteAccess);
    assert_eq!(contents(&memory), [0; 16]);
}

pub fn a_windows_key_gives_nothing_else(rig: &Rig) {
    for case in ["past its end", "a read", "another peer", "an old key", "dropped"] {
        let Some((mut pair, memory, mut window)) = window(rig) else { return };
        // Soft-RoCE checks only the bounds of the memory under the window.
        let at = if rig.is_soft_roce() && case == "past its end" { 12 } else { 4 };
        let remote = bind(&mut pair, &mut window, at);
        let status = match case {
            "past its end" => {
                write(&mut pair, RemoteMemory::new(remote.address() + 1, 4, remote.rkey()))
            }
            "a read" => {
                pair.a.qp.post(Request::read(rig.a.buffer(4).unwrap(), remote)).unwrap();
                pair.next_at_a().status()
            }
            "another peer" => write(&mut rig.pair(), remote),
            "an old key" => {
                pair.b.qp.invalidate(0, &mut window).unwrap();
                pair.b.qp.bind(0, &mut window, 4..8, RemoteAccess::WRITE).unwrap();
                drop((pair.success_at_b(), pair.success_at_b()));
                write(&mut pair, remote)
            }
            _ => {
                drop(window);
                write(&mut pair, remote)
            }
        };
        assert_eq!((status, contents(&memory)), (Status::RemoteAccess, vec![0; 16]), "{case}");
    }
}

pub fn a_window_works_on_uc(rig: &Rig) {
    let Some((mut pair, memory, mut window)) = window::<Uc>(rig) else { return };
    let remote = bind(&mut pair, &mut window, 0);
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::write(Inline(b"peer"), remote).immediate(1)).unwrap();
    drop(pair.success_at_b());
    assert_eq!(&contents(&memory)[..4], b"peer");
}

pub fn a_mistake_with_a_window_is_refused_and_leaves_the_connection_working(rig: &Rig) {
    let Some((mut pair, _memory, mut window)) = window(rig) else { return };
    let (qp, all) = (&mut pair.b.qp, RemoteAccess::WRITE);
    assert_fails(qp.invalidate(0, &mut window), InvalidInput, &["not bound"]);
    assert_fails(qp.bind(0, &mut window, 8..17, all), InvalidInput, &["not within 16"]);
    assert_fails(qp.bind(0, &mut window, 8..8, all), InvalidInput, &["empty"]);
    let foreign = rig.b.with_new_domain().unwrap().expose(8, RemoteAccess::NONE).unwrap();
    assert_fails(qp.window(&foreign), InvalidInput, &["domain"]);
    let mut other = rig.pair::<Rc>();
    assert_fails(other.b.qp.bind(0, &mut window, .., all), InvalidInput, &["another queue pair"]);
    let remote = bind(&mut pair, &mut window, 0);
    assert_fails(pair.b.qp.bind(0, &mut window, .., all), InvalidInput, &["invalidate it"]);
    assert_eq!(write(&mut pair, remote), Status::Success);

    let mut pair = pair.reconnect();
    assert_fails(pair.b.qp.invalidate(0, &mut window), InvalidInput, &["before a reset"]);
    assert_eq!(write(&mut pair, remote), Status::RemoteAccess);
}

pub fn a_bound_window_its_memory_and_its_queue_pair_go_in_any_order(rig: &Rig) {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    for order in orders.into_iter().filter(|_| rig.b.capabilities().memory_windows) {
        let (bytes, is_freed) = Watched::new();
        let memory = rig.b.memory().expose_owned(bytes, RemoteAccess::NONE).unwrap();
        let mut pair = rig.pair::<Rc>();
        let mut window = pair.b.qp.window(&memory).unwrap();
        bind(&mut pair, &mut window, 0);
        let mut parts: [Option<Box<dyn Send>>; 3] =
            [Some(Box::new(memory)), Some(Box::new(window)), Some(Box::new(pair))];
        for index in order {
            parts[index] = None;
            assert_eq!(is_freed(), parts[..2].iter().all(Option::is_none), "{order:?}");
        }
    }
}
