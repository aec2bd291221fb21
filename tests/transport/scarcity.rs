//! Running out of descriptors, locked memory or queue pairs, and recovering.

use std::{fs::File, iter, time::Duration};

use eagerlink::{
    Address, Buffer, Endpoint, Envelope, Error, ErrorKind, Match, Path, PeerId, Request, Transport,
    sim::Fabric,
};
use rustix::process::Resource;

use crate::support::{
    MOMENT, PATIENCE, Pair, Process, STUCK, Settings, alone, announce, assert_exhausted, config,
    eventually, open, pattern, set_limit, starter,
};

const LONG: usize = 300_000;

mod descriptors {
    use super::*;

    /// Holds all but `spare` of the process's descriptors.
    fn hoard(spare: usize) -> Vec<File> {
        set_limit(Resource::Nofile, 256);
        let mut files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        files.truncate(files.len() - spare);
        files
    }

    /// A process with descriptors to spare. It answers each message with as many bytes of
    /// registered memory as the tag says, unless that is 0.
    fn serve(starved: Address) {
        let mut endpoint = open("shm", &[("peer_timeout", "3600s"), ("ack_timeout", "0")]);
        let (mut answer, mut buffer) = (endpoint.alloc(LONG).unwrap(), vec![0; LONG]);
        answer.copy_from_slice(&pattern(1, LONG));
        announce(endpoint.address());
        loop {
            let peer = endpoint.add_peer(&starved).unwrap();
            while let Ok(status) = endpoint.recv(Match::peer(peer), &mut buffer) {
                if status.tag != 0 {
                    let _ = endpoint.send(peer, 0, &answer[..status.tag as usize]);
                }
            }
            endpoint.remove_peer(peer).unwrap();
        }
    }

    /// The end that runs short, and the process at the other.
    struct Starved {
        endpoint: Endpoint,
        peer: PeerId,
        _server: Process,
    }

    impl Starved {
        fn run(settings: Settings, test: impl FnOnce(&mut Self)) {
            if let Some(starved) = starter() {
                return serve(starved);
            }
            alone(|| {
                let mut endpoint = open("shm", settings);
                let (_server, address) = Process::start(endpoint.address());
                let peer = endpoint.add_peer(&address).unwrap();
                test(&mut Self { endpoint, peer, _server });
            });
        }

        fn start_fetch(&mut self, len: usize) -> Request {
            let request = self.endpoint.start_send(Envelope::new(self.peer, len as u64), vec![]);
            self.endpoint.wait(request, Some(PATIENCE)).unwrap().result.unwrap();
            self.endpoint.start_recv(Match::peer(self.peer), vec![0; len])
        }

        fn finish_fetch(&mut self, request: Request) -> Result<(), Error> {
            let completion = self.endpoint.wait(request, Some(PATIENCE)).unwrap();
            let len = completion.result?.len;
            assert!(completion.buffer.unwrap()[..] == pattern(1, len));
            Ok(())
        }

        fn fetch(&mut self, len: usize) {
            let request = self.start_fetch(len);
            self.finish_fetch(request).unwrap();
        }
    }

    #[test]
    fn the_first_access_to_a_window_ends_at_whichever_step_they_run_out() {
        alone(|| {
            for (spare, is_own) in (0..6).flat_map(|spare| [(spare, false), (spare, true)]) {
                let mut pair = Pair::on("shm", &[("peer_timeout", "100ms")]);
                pair.transfer(0, 8);
                pair.a.add_peer(&pair.a.address()).unwrap();
                let owner = if is_own { &mut pair.a } else { &mut pair.b };
                let window = owner.create_window(8).unwrap();
                let remote = pair.a.remote_window(&window.key()).unwrap();
                println!("with {spare} to spare; its own window: {is_own}");
                let files = hoard(spare);
                let get = pair.a.start_get(&remote, 0, vec![0]);
                let outcome = pair.a.wait(get, Some(STUCK)).unwrap().result;
                let kind = outcome.err().map(|error| error.kind());
                assert!(
                    matches!(kind, None | Some(ErrorKind::Exhausted | ErrorKind::TimedOut)),
                    "{kind:?}"
                );
                drop(files);
            }
        });
    }

    #[test]
    fn opening_fails_cleanly_at_whichever_step_they_run_out() {
        alone(|| {
            let (config, free) = (config("shm", &[]), hoard(0).len());
            let mut endpoint = (0..)
                .find_map(|spare| {
                    let files = hoard(spare);
                    assert_eq!(files.len() + spare, free, "an attempt left some open");
                    let opened = Endpoint::open(config.clone());
                    opened.map_err(|error| assert_exhausted(error, "ulimit -n")).ok()
                })
                .unwrap();
            let files = hoard(0);
            assert_exhausted(endpoint.alloc(4096).unwrap_err(), "ulimit -n");
            assert_exhausted(endpoint.create_window(4096).unwrap_err(), "ulimit -n");
            assert_exhausted(endpoint.event_fd().unwrap_err(), "ulimit -n");
            drop(files);
            endpoint.alloc(4096).and(endpoint.create_window(4096)).unwrap();
            endpoint.event_fd().unwrap();
            Pair::of(endpoint, open("shm", &[])).transfer(0, LONG);
        });
    }

    #[test]
    fn connecting_with_both_ends_short_waits_or_fails_clearly_at_whichever_step() {
        alone(|| {
            for spare in 0..10 {
                let mut pair = Pair::on("shm", &[]);
                let files = hoard(spare);
                let hello = pair.a.start_send(Envelope::new(pair.to_b, 1), vec![]);
                let early = pair.a.wait(hello, Some(3 * MOMENT));
                drop(files);
                let outcome = early.unwrap_or_else(|_| pair.finish_on_a(hello)).result;
                println!("with {spare} to spare: {outcome:?}");
                if let Err(error) = outcome {
                    let theirs = || pair.until(|pair| pair.b.peer_info(pair.to_a).unwrap().failure);
                    let gave_up = error.to_string().contains("Its own error");
                    let cause = gave_up.then(theirs).unwrap_or(error);
                    assert!(cause.to_string().contains("ulimit -n"), "{cause}");
                    pair.a.remove_peer(pair.to_b).and(pair.b.remove_peer(pair.to_a)).unwrap();
                    pair = Pair::of(pair.a, pair.b);
                }
                pair.transfer(0, LONG);
            }
        });
    }

    #[test]
    fn a_shortage_that_is_over_does_not_fail_a_peer_that_is_paused_at_first_contact() {
        if starter().is_some() {
            let mut paused = open("shm", &[]);
            announce(paused.address());
            paused.recv(Match::any(), &mut []).unwrap();
            return;
        }
        alone(|| {
            let mut endpoint = open("shm", &[("peer_timeout", "2s")]);
            let (mut paused, address) = Process::start(endpoint.address());
            paused.stop();
            let (peer, files) = (endpoint.add_peer(&address).unwrap(), hoard(0));
            let send = endpoint.start_send(Envelope::new(peer, 0), vec![]);
            endpoint.wait(send, Some(5 * MOMENT)).unwrap_err();
            drop(files);
            endpoint.wait(send, Some(Duration::from_secs(3))).unwrap_err();
            paused.resume();
            endpoint.wait(send, Some(PATIENCE)).unwrap().result.unwrap();
            assert!(paused.succeeds());
        });
    }

    #[test]
    fn a_receiver_without_any_grants_its_ring_later() {
        Starved::run(&[], |this| {
            this.fetch(8);
            // The other direction gets its ring first.
            eventually(|| {
                this.endpoint.send(this.peer, 0, b"x").unwrap();
                this.endpoint.peer_info(this.peer).unwrap().sending_by_ring.then_some(())
            });
            // By its answer the ring is mapped.
            this.fetch(8);
            let files = hoard(0);
            (0..40).for_each(|_| this.fetch(8));
            assert_eq!(this.endpoint.counters().received(Path::EagerRdma).messages, 0);
            drop(files);
            eventually(|| {
                this.fetch(8);
                (this.endpoint.counters().received(Path::EagerRdma).messages > 0).then_some(())
            });
        });
    }

    #[test]
    fn a_sender_that_cannot_map_its_ring_loses_nothing() {
        Starved::run(&[("ack_timeout", "0")], |this| {
            this.fetch(8);
            let (files, envelope) = (hoard(0), Envelope::new(this.peer, 8));
            let sends: Vec<_> =
                (0..200).map(|_| this.endpoint.start_send(envelope, vec![])).collect();
            let recvs: Vec<_> =
                (0..200).map(|_| this.endpoint.start_recv(Match::any(), vec![0; 8])).collect();
            let _ = this.endpoint.recv_timeout(Match::any().tag(9), &mut [], 10 * MOMENT);
            drop(files);
            recvs.into_iter().for_each(|recv| this.finish_fetch(recv).unwrap());
            for send in sends {
                this.endpoint.wait(send, Some(PATIENCE)).unwrap().result.unwrap();
            }
        });
    }

    #[test]
    fn a_long_message_leaves_and_another_is_read_without_any() {
        Starved::run(&[("ack_timeout", "0")], |this| {
            this.fetch(8);
            let (registered, files) = (this.endpoint.alloc(LONG).unwrap(), hoard(0));
            this.endpoint.send(this.peer, 0, &registered).unwrap();
            this.fetch(LONG);
            drop(files);
        });
    }
}

mod locked_memory {
    use super::*;

    fn hoard(endpoint: &mut Endpoint) -> Vec<Buffer> {
        let mut buffers: Vec<_> = iter::from_fn(|| endpoint.alloc(1 << 18).ok()).collect();
        buffers.extend(iter::from_fn(|| endpoint.alloc(4096).ok()));
        assert_exhausted(endpoint.alloc(4096).unwrap_err(), "ulimit -l");
        assert_exhausted(endpoint.create_window(4096).unwrap_err(), "ulimit -l");
        buffers
    }

    /// Runs `test` with the sender short, and then the receiver. It gets a way to take all that
    /// this end has.
    fn either_end(test: impl Fn(&Fabric, Pair, &dyn Fn(&mut Pair) -> Vec<Buffer>)) {
        for (sender_is_short, srq) in [(true, "yes"), (false, "yes"), (true, "no"), (false, "no")] {
            println!("the sender is short: {sender_is_short}; shared receive queues: {srq}");
            let fabric = Fabric::new(&format!("locked_memory=4M,srq={srq}")).unwrap();
            test(&fabric, Pair::on(&fabric.device_name(), &[]), &|pair| {
                hoard(if sender_is_short { &mut pair.a } else { &mut pair.b })
            });
        }
    }

    #[test]
    fn opening_fails_cleanly_at_whichever_step_it_runs_out() {
        let fabric = Fabric::new("").unwrap();
        let opened = (0..).step_by(32).find_map(|limit| {
            let device = format!("{},locked_memory={limit}K", fabric.device_name());
            let opened = Endpoint::open(config(&device, &[]));
            opened.map_err(|error| assert_exhausted(error, "ulimit -l")).ok()
        });
        Pair::of(opened.unwrap(), open(&fabric.device_name(), &[])).transfer(1, LONG);
    }

    #[test]
    fn a_peer_met_without_any_uses_ud_and_the_next_gets_a_connection() {
        either_end(|fabric, mut pair, hoard| {
            let buffers = hoard(&mut pair);
            pair.transfer(1, LONG);
            assert_eq!(pair.a.peer_info(pair.to_b).unwrap().transport, Some(Transport::Ud));
            drop(buffers);
            for old in [pair.a, pair.b] {
                let mut pair = Pair::of(old, open(&fabric.device_name(), &[]));
                pair.transfer(1, LONG);
                assert_eq!(pair.a.peer_info(pair.to_b).unwrap().transport, Some(Transport::Rc));
            }
        });
    }

    #[test]
    fn messages_go_on_without_a_ring_until_there_is_memory_for_one() {
        either_end(|fabric, mut pair, hoard| {
            pair.transfer(0, 8);
            let buffers = hoard(&mut pair);
            (0..60).for_each(|seed| pair.transfer(seed, 5000));
            drop(buffers);
            // Each wait lets the receiver review its rings.
            let _ = pair.b.recv_timeout(Match::any(), &mut [], Duration::from_secs(1));
            fabric.advance(Duration::from_secs(1));
            pair.b.prepare_to_wait();
            pair.warm().transfer(1, 8);
        });
    }

    #[test]
    fn sends_that_wait_for_the_few_buffers_that_there_are_wake_when_one_is_free() {
        let fabric = Fabric::new("locked_memory=4M").unwrap();
        let (mut hub, mut peers) = (open(&fabric.device_name(), &[]), Vec::new());
        for _ in 0..24 {
            let mut pair = Pair::of(open(&fabric.device_name(), &[]), hub);
            pair.transfer(0, 8);
            hub = pair.b;
            peers.push((pair.a, pair.to_a));
        }
        let _hoard = hoard(&mut hub);
        // Each has the credits for them, and makes no call.
        let to_each = peers.iter().cycle().take(4 * peers.len()).map(|it| Envelope::new(it.1, 1));
        let sends: Vec<_> = to_each.map(|to| hub.start_send(to, vec![0; 8000])).collect();
        sends
            .into_iter()
            .for_each(|send| _ = hub.wait(send, Some(MOMENT)).unwrap().result.unwrap());
    }

    #[test]
    fn long_messages_are_copied_until_there_is_memory_to_register_them() {
        either_end(|_, mut pair, hoard| {
            pair.transfer(0, 8);
            let buffers = hoard(&mut pair);
            pair.transfer(1, LONG);
            assert_eq!(pair.b.counters().zero_copy_receives, 0);
            drop(buffers);
            pair.transfer(2, LONG);
            assert_eq!(pair.b.counters().zero_copy_receives, 1);
        });
    }
}

mod host_rig {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::mlx5_rig;

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn an_adapter_that_was_out_of_locked_memory_opens_once_the_limit_is_raised() {
        mlx5_rig::run(|| {
            mlx5_rig::controls().enforce_memlock.store(1, Relaxed);
            let opened = (0..).step_by(32 << 10).find_map(|limit| {
                set_limit(Resource::Memlock, limit);
                // With CAP_IPC_LOCK the default is for no limit, but the rig heeds only the limit.
                let opened = Endpoint::open(config("mlx5_0", &[("max_connections", "32")]));
                opened.map_err(|error| assert_exhausted(error, "ulimit -l")).ok()
            });
            mlx5_rig::controls().enforce_memlock.store(0, Relaxed);
            Pair::of(opened.unwrap(), open("mlx5_1", &[])).transfer(1, LONG);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn without_queue_pairs_opening_and_windows_fail_clearly_and_messages_use_ud() {
        mlx5_rig::run(|| {
            let allow = |count: i64| mlx5_rig::controls().max_qp.store(count + 1, Relaxed);
            let config = config("mlx5_0", &[("peer_timeout", "2s")]);
            let mut allowed = 0;
            let mut open_at_the_limit = || loop {
                allow(allowed);
                match Endpoint::open(config.clone()) {
                    Ok(endpoint) => break endpoint,
                    Err(error) => assert_exhausted(error, "queue pair"),
                }
                allowed += 1;
            };
            let mut pair = Pair::of(open_at_the_limit(), open_at_the_limit());
            // Each has two. The starting end gets the only one left, and the other none.
            for left in [0, 1] {
                allow(4 + left);
                pair.a.remove_peer(pair.to_b).and(pair.b.remove_peer(pair.to_a)).unwrap();
                pair = Pair::of(pair.a, pair.b);
                pair.transfer(1, LONG);
                assert_eq!(pair.a.peer_info(pair.to_b).unwrap().transport, Some(Transport::Ud));
            }
            allow(4);
            let window = pair.b.create_window(8).unwrap();
            let remote = pair.a.remote_window(&window.key()).unwrap();
            assert_exhausted(pair.a.fetch_add(&remote, 0, 1).unwrap_err(), "queue pair");
            allow(100);
            assert_eq!(pair.a.fetch_add(&remote, 0, 1).unwrap(), 0);
            pair.a.remove_peer(pair.to_b).and(pair.b.remove_peer(pair.to_a)).unwrap();
            Pair::of(pair.a, pair.b).warm();
        });
    }
}
