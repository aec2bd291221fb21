//! Peers that are processes, and are stopped, killed or forked; and the process around the device.

use std::{
    fs,
    io::{self, PipeReader, PipeWriter, Read, Write},
    panic::{self, AssertUnwindSafe},
    thread,
    time::Duration,
};

use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};

use super::rig::*;
use crate::{
    ErrorKind,
    provider::{
        Context,
        attributes::*,
        pages::Pages,
        work::{send_flag::*, status::*, *},
    },
    units::{Gid, Retry},
};

/// A forked process, which is killed when this is dropped.
struct Child(Pid);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let failed = panic::catch_unwind(AssertUnwindSafe(work)).is_err();
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(failed.into()) };
        }
        Self(Pid::from_raw(child).unwrap())
    }

    fn stop(&self) {
        process::kill_process(self.0, Signal::STOP).unwrap();
        let (_, status) = process::waitpid(Some(self.0), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped());
    }

    fn resume(&self) {
        process::kill_process(self.0, Signal::CONT).unwrap();
    }

    fn wait(self) -> WaitStatus {
        let child = std::mem::ManuallyDrop::new(self).0;
        process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = process::kill_process(self.0, Signal::KILL);
        let _ = process::waitpid(Some(self.0), WaitOptions::empty());
    }
}

/// Tells the other end of the pipe the way to `end`, and some numbers.
fn publish<const N: usize>(to: &mut PipeWriter, end: &End, numbers: [u64; N]) {
    to.write_all(&end.device.hub.gid.to_bytes()).unwrap();
    numbers.iter().for_each(|number| to.write_all(&number.to_ne_bytes()).unwrap());
}

fn learn<const N: usize>(from: &mut PipeReader) -> (Path, [u64; N]) {
    fn bytes<const LEN: usize>(from: &mut PipeReader) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        from.read_exact(&mut bytes).unwrap();
        bytes
    }
    (path_to(Gid::from_bytes(bytes(from))), [(); N].map(|()| u64::from_ne_bytes(bytes(from))))
}

fn linger() {
    thread::sleep(Duration::from_secs(60));
}

#[test]
fn a_stopped_peer_is_alive_makes_no_call_wait_and_fails_no_request() {
    alone(|| {
        let (a, (mut from_child, mut to_parent)) = (End::new(), io::pipe().unwrap());
        let (qp, ud) = (a.qp(QpKind::Rc, None), a.datagram_qp(1));
        let (home, own) = (a.path(), qp.number());
        let child = Child::fork(move || {
            let b = End::new();
            let (peer, ud, region) = (b.qp(QpKind::Rc, None), b.datagram_qp(1), b.block(8));
            connect(&peer, home, own, Retry::default());
            let RdmaTarget { remote_addr, rkey } = target(&region);
            let numbers = [peer.number().into(), ud.number().into(), remote_addr, rkey.into()];
            publish(&mut to_parent, &b, numbers);
            eventually(|| (contents(&region, 1) == b"x").then_some(()));
            publish(&mut to_parent, &b, []);
            linger();
        });
        let (path, [rc_number, ud_number, remote_addr, rkey]) = learn(&mut from_child);
        connect(&qp, path, rc_number as u32, impatient());
        let (to, newcomer) = (a.domain.clone().create_ah(&path).unwrap(), End::new());
        let resolve = || newcomer.device.resolve(&path, ud_number as u32);
        child.stop();

        let mut write = request(opcode::WRITE, 1, INLINE);
        let region = RdmaTarget { remote_addr, rkey: rkey as u32 };
        write.target.rdma = region;
        post(&qp, write, &[sge(b"x")]);
        // This lasts many times as long as the retries of the write would.
        for _ in 0..50 {
            send_datagram(&ud, &to, ud_number as u32, b"x");
            assert!(!resolve().unwrap() && qp.map(region, Access::REMOTE_WRITE).is_none());
            assert!(a.poll().is_none() && !is_readable(newcomer.device.event_fd().unwrap()));
            thread::sleep(Duration::from_millis(1));
        }

        // The write lands without another call here.
        child.resume();
        learn::<0>(&mut from_child);
        eventually(|| is_readable(newcomer.device.event_fd().unwrap()).then_some(()));
        eventually(|| resolve().unwrap().then_some(()));
        drop(child);
        assert_eq!(eventually(|| resolve().err()).kind(), ErrorKind::PeerFailed);
    });
}

#[test]
fn a_sender_that_is_stopped_at_any_moment_holds_up_no_other() {
    alone(|| {
        let (a, b, (mut from_child, mut to_parent)) = (End::new(), End::new(), io::pipe().unwrap());
        let (srq, ud) = (b.domain.clone().create_srq(4, 1).unwrap(), b.datagram_qp(4));
        let (healthy, theirs) = (pair(&a, &b, Some(&srq)), b.qp(QpKind::Rc, Some(&srq)));
        let (path, rc_number, ud_number) = (b.path(), theirs.number(), ud.number());
        let child = Child::fork(move || {
            let c = End::new();
            let (rc, ud, to) =
                (c.qp(QpKind::Rc, None), c.datagram_qp(1), c.address(path, ud_number));
            connect(&rc, path, rc_number, Retry::default());
            publish(&mut to_parent, &c, [rc.number().into()]);
            loop {
                send(&rc, 0, b"c");
                send_datagram(&ud, &to, ud_number, b"c");
                while c.poll().is_none() {
                    send_datagram(&ud, &to, ud_number, b"c");
                }
            }
        });
        let (back, [number]) = learn(&mut from_child);
        connect(&theirs, back, number as u32, Retry::default());
        let (own_ud, to, mut buffer) = (a.datagram_qp(1), a.address(path, ud_number), [0; 64]);
        let mut post_receive = |is_ud: bool| {
            let poster = if is_ud { ud.recv_poster() } else { srq.poster() };
            receive(poster, is_ud.into(), &mut buffer[..]);
        };
        (0..8).for_each(|index| post_receive(index < 4));
        let mut drain = |most: usize| {
            let taken = std::iter::from_fn(|| b.poll()).take(most);
            let healthy =
                |it: &Wc| it.qp_num == healthy.1.number() || it.wr_id == 1 && it.byte_len == 42;
            taken.inspect(|it| post_receive(it.wr_id == 1)).filter(healthy).count()
        };
        for round in 0..2000 {
            // The stop comes while the sender has receives to fill.
            for _ in 0..round % 17 {
                b.cq.arm(false).unwrap();
                drain(4);
            }
            child.stop();
            drain(usize::MAX);
            while b.channel.next_event().is_some() {}
            b.cq.arm(false).unwrap();
            send(&healthy.0, round, b"aa");
            send_datagram(&own_ud, &to, ud_number, b"aa");
            assert!(is_readable(b.channel.fd().unwrap()), "round {round}");
            assert_eq!((drain(usize::MAX), a.outcome()), (2, (round, SUCCESS)));
            child.resume();
        }
    });
}

#[test]
fn a_forked_child_does_not_keep_its_dead_parent_alive() {
    alone(|| {
        let (mut from_child, mut to_parent) = io::pipe().unwrap();
        let (mut go, mut goes) = io::pipe().unwrap();
        let a = End::new();
        let child = Child::fork(|| {
            // SAFETY: the copy is not used again in this process.
            unsafe { libc::close(std::os::fd::AsRawFd::as_raw_fd(&goes)) };
            let b = End::new();
            let ud = b.datagram_qp(1);
            publish(&mut to_parent, &b, [ud.number().into()]);
            go.read_exact(&mut [0]).unwrap();
            let _grandchild = Child::fork(|| {
                to_parent.write_all(&[0]).unwrap();
                // Until the test ends.
                let _ = go.read(&mut [0]);
            });
            linger();
        });
        let (path, [number]) = learn(&mut from_child);
        let _address = a.address(path, number as u32);
        goes.write_all(&[0]).unwrap();
        from_child.read_exact(&mut [0]).unwrap();
        assert!(a.device.resolve(&path, number as u32).unwrap());
        drop(child);
        a.await_event(Event::PeerGone(path.global.unwrap().gid));
        let refusal = End::new().device.resolve(&path, number as u32).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::PeerFailed);
    });
}

#[test]
fn a_forked_child_cannot_write_shared_memory() {
    alone(|| {
        let pages = Pages::shareable(1).unwrap();
        let child = Child::fork(|| {
            process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable).unwrap();
            // SAFETY: it is not, and the child is to end by it.
            unsafe { pages.start().write_volatile(1) };
        });
        assert_eq!(child.wait().terminating_signal(), Some(libc::SIGSEGV));
        // SAFETY: the page is mapped here.
        assert_eq!(unsafe { pages.start().read_volatile() }, 0);
    });
}

#[test]
fn no_descriptor_takes_the_place_of_a_closed_standard_stream() {
    alone(|| {
        let child = Child::fork(|| {
            for stream in 0..3 {
                // SAFETY: nothing in this process relies on them.
                unsafe { libc::close(stream) };
            }
            let (a, b) = (End::new(), End::new());
            let ((qp, _peer), region) = (pair(&a, &b, None), b.block(8));
            let waiter =
                a.device.scheduler().waiter(std::slice::from_ref(&a.channel), &[]).unwrap();
            let _held = (waiter.fd().unwrap(), map(&qp, &region));
            let is_closed = |stream| fs::read_link(format!("/proc/self/fd/{stream}")).is_err();
            eventually(|| (0..3).all(is_closed).then_some(()));
        });
        assert_eq!(child.wait().exit_status(), Some(0));
    });
}

mod rxe {
    use super::*;

    fn become_user(user: libc::uid_t) {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(user) }, 0);
    }

    #[test]
    #[ignore = "needs root, as in the Soft-RoCE VM: run scripts/test"]
    fn peers_meet_as_the_users_that_they_are_now() {
        alone(|| {
            let (mut from_child, mut to_parent) = io::pipe().unwrap();
            let (mut go, mut goes) = io::pipe().unwrap();
            let stranger = Child::fork(move || {
                let end = End::new();
                become_user(65533);
                publish(&mut to_parent, &end, []);
                go.read_exact(&mut [0]).unwrap();
            });
            let (path, []) = learn(&mut from_child);
            let (a, b) = (End::new(), End::new());
            become_user(65534);
            let late = End::new();
            assert_eq!(late.device.attributes().host_id, a.device.attributes().host_id);
            for (from, to) in [(&a, &b), (&late, &b), (&b, &late)] {
                let ((qp, peer), mut buffer) = (pair(from, to, None), [0]);
                receive(peer.recv_poster(), 1, &mut buffer[..]);
                send(&qp, 1, b"x");
                assert_eq!([from.outcome(), to.outcome()], [(1, SUCCESS); 2]);
            }
            let refusal = eventually(|| a.device.resolve(&path, 2).err());
            assert!(refusal.to_string().contains("another user"), "{refusal}");
            goes.write_all(&[0]).unwrap();
            assert_eq!(stranger.wait().exit_status(), Some(0));
        });
    }
}
