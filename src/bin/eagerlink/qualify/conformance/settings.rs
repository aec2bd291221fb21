//! Queue pairs that are set up as another program needs them, or set up again where they lie.

use eagerlink::{
    ErrorKind::{Exhausted, InvalidInput},
    verbs::{Inline, Rc, RemoteAccess, Request, Status},
};

use super::rig::{DEADLINE, End, Pair, Rig, assert_fails};

pub fn reconnect_in_place(pair: &mut Pair) {
    let (a, b) = (pair.a.qp.reset_in_place().unwrap(), pair.b.qp.reset_in_place().unwrap());
    pair.a.qp.reconnect(&b).unwrap();
    pair.b.qp.reconnect(&a).unwrap();
}

pub fn a_queue_pair_is_reset_and_reconnected_in_its_table(rig: &Rig) {
    let mut table = [rig.pair::<Rc>()];
    let pair = &mut table[0];
    let (number, peer) = (pair.a.qp.number(), pair.b.qp.address());
    assert_fails(pair.a.qp.reconnect(&peer), InvalidInput, &["reset_in_place"]);
    pair.a.qp.receive(1, rig.a.buffer(8).unwrap()).unwrap();

    assert_eq!(pair.a.qp.reset_in_place().unwrap().number(), number);
    let refused = pair.a.qp.post(Request::send(rig.a.buffer(8).unwrap())).unwrap_err();
    assert!(refused.to_string().contains("was reset") && refused.into_buffer().is_some());
    let flushed = pair.next_at_a();
    assert_eq!((flushed.id(), flushed.status()), (1, Status::Flushed));

    reconnect_in_place(pair);
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    pair.a.qp.post(Request::send(Inline(b"again"))).unwrap();
    assert_eq!(pair.received(), b"again");

    let mut pair = rig.datagram_pair(|qp| qp);
    pair.b.qp.reset_in_place().unwrap();
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    pair.b.qp.reactivate().unwrap();
    let to_b = pair.a.qp.destination(&pair.b.qp.address()).unwrap();
    pair.a.qp.post(Request::send_to(Inline(b"again"), &to_b)).unwrap();
    assert_eq!(pair.received(), b"again");
}

pub fn a_reset_in_place_that_finds_no_room_can_be_repeated(rig: &Rig) {
    let tight = End::on(rig.a.completion_queue(128).unwrap(), rig.a.queue_pair::<Rc>());
    let mut pair = Pair::connect(tight, End::new(&rig.b, |qp| qp));
    pair.a.qp.receive(1, rig.a.buffer(8).unwrap()).unwrap();
    assert_fails(pair.a.qp.reset_in_place(), Exhausted, &["poll it"]);
    assert_fails(pair.a.qp.receive(0, ()), InvalidInput, &["reset it again"]);
    assert!(pair.a.qp.post(Request::send(())).is_err());
    assert!(pair.a.cq.wait(DEADLINE).unwrap().into_buffer().is_some());
    assert!(pair.a.cq.poll().unwrap().is_none());

    reconnect_in_place(&mut pair);
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send(())).unwrap();
    drop(pair.success_at_a());
}

pub fn the_psn_the_reads_and_the_peers_rights_are_the_builders(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| {
        qp.psn(0xff_fffe).max_outstanding_reads(2).remote_access(RemoteAccess::READ)
    });
    let address = pair.b.qp.address();
    assert_eq!((address.psn(), address.max_outstanding_reads()), (0xff_fffe, 2));
    let memory = rig.b.expose(8, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    (0..5).for_each(|_| {
        pair.a.qp.post(Request::read(rig.a.buffer(8).unwrap(), memory.remote())).unwrap()
    });
    (0..5).for_each(|_| assert_eq!(pair.success_at_a().vendor_error(), 0));
    pair.a.qp.post(Request::write(Inline(b"no"), memory.remote())).unwrap();
    let failed = pair.next_at_a().status();
    assert!(["REM_INV_REQ_ERR", "REM_ACCESS_ERR"].contains(&&*failed.to_string()), "{failed}");
    assert_eq!(memory.load_u64(0).unwrap(), 0);

    let builder = || rig.a.queue_pair::<Rc>();
    assert_fails(builder().psn(1 << 24).build(&pair.a.cq), InvalidInput, &["0xffffff"]);
    assert_fails(builder().max_outstanding_reads(255).build(&pair.a.cq), InvalidInput, &["reads"]);
}

pub fn a_device_lists_its_gids_and_has_a_guid(rig: &Rig) {
    assert!(rig.a.gids().unwrap().contains(&(rig.a.gid_index(), rig.a.gid(), rig.a.gid_kind())));
    assert_eq!(rig.a.guid() == 0, rig.a.provider() == "shm");
}
