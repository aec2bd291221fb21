use super::*;
use crate::ErrorKind;

#[test]
fn a_send_slot_is_taken_until_a_later_completion_is_polled() {
    let (fabric, a, b) = pair("", QpKind::Rc, retry(7, 7));
    let unsignalled = SendWr { send_flags: 0, ..End::request(opcode::WRITE, &b, 0) };
    for _ in 1..DEPTH {
        a.try_post(unsignalled, a.sge(0, 8)).unwrap();
    }
    a.access(opcode::WRITE, &b, 0, 8);
    fabric.advance(Duration::from_secs(1));
    assert_eq!(a.try_post(unsignalled, a.sge(0, 8)), Err(libc::ENOMEM));
    a.next();
    assert!((0..DEPTH).all(|_| a.try_post(unsignalled, a.sge(0, 8)).is_ok()));
}

#[test]
fn an_overrun_fails_the_completion_queue_and_its_queue_pair() {
    let fabric = Fabric::new("").unwrap();
    let a = End::new(&fabric.device_name(), QpKind::Rc, 2);
    a.connect(&a, retry(7, 7));
    (0..3).for_each(|_| a.access(opcode::WRITE, &a, 0, 0));
    fabric.advance(Duration::from_millis(1));
    assert_eq!(a.device.next_event(), Some(Event::CqError(a.cq.id())));
    assert_eq!(a.device.next_event(), Some(Event::QpFatal(a.qp.number())));
    // SAFETY: the queue is alive, and this thread alone polls it.
    assert!(unsafe { a.cq.poller().poll(&mut [Wc::default()]) } < 0);
}

#[test]
fn a_bad_local_key_fails_in_its_turn() {
    let (_fabric, a, b) = pair("", QpKind::Rc, retry(7, 7));
    a.access(opcode::WRITE, &b, 0, 8);
    a.try_post(signalled(opcode::SEND), Sge { lkey: a.block.rkey, ..a.sge(0, 8) }).unwrap();
    a.send(0, 8);
    let statuses = [(); 3].map(|()| a.next().status);
    assert_eq!(statuses, [status::SUCCESS, status::LOCAL_PROTECTION, status::FLUSHED]);
}

#[test]
fn a_write_past_the_region_changes_nothing_and_fails_both_ends() {
    let (_fabric, a, b) = pair("placement=shuffled", QpKind::Rc, retry(7, 7));
    a.fill(0, &[1; 9000]);
    a.try_post(End::request(opcode::WRITE, &b, MEMORY - 8999), a.sge(0, 9000)).unwrap();
    assert_eq!(a.next().status, status::REMOTE_ACCESS);
    assert_eq!(b.device.next_event(), Some(Event::QpAccessViolation(b.qp.number())));
    assert!(b.bytes(MEMORY - 8999, 8999) == [0; 8999]);
}

#[test]
fn a_message_past_max_message_is_a_length_error() {
    let (_fabric, a, b) = pair("max_message=64K", QpKind::Rc, retry(7, 7));
    a.access(opcode::WRITE, &b, 0, 65_536);
    a.access(opcode::READ, &b, 0, 65_537);
    assert_eq!([a.next().status, a.next().status], [status::SUCCESS, status::LOCAL_LENGTH]);
}

#[test]
fn locked_memory_runs_out_and_comes_back() {
    let fabric = Fabric::new("locked_memory=64K,srq=no").unwrap();
    let domain = provider::open(&fabric.device_name()).unwrap().create_domain().unwrap();
    let register = |len| Block::new(&domain, Pages::private(len).unwrap(), len, ALL);
    let first = register(65_536).unwrap();
    assert_eq!(register(1).err().map(|error| error.kind()), Some(ErrorKind::Exhausted));
    drop(first);
    assert!(register(1).is_ok());
    assert_eq!(domain.create_srq(1, 1).err().map(|it| it.kind()), Some(ErrorKind::Unsupported));
}
