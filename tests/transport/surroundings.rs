//! The process around an endpoint: its limits and its standard streams.
#![allow(unsafe_code)]

use std::{fs, io::Write, os::fd::FromRawFd, time::Duration};

use eagerlink::{Buffer, Endpoint, Envelope, ErrorKind, Match};
use rustix::process::Resource;

use crate::support::{Pair, alone, assert_exhausted, config, pattern, set_limit, status_bytes};

/// Leaves the process this much more address space.
fn cap_address_space(headroom: u64) {
    set_limit(Resource::As, status_bytes("VmSize") + headroom);
}

#[test]
fn a_receive_that_times_out_without_room_for_a_copy_leaves_its_message_whole() {
    const LEN: usize = 96 << 20;
    alone(|| {
        let mut pair = Pair::on("shm", &[("register_threshold", "never")]).warm();
        let (bytes, mut got) = (pattern(1, LEN), vec![0; LEN]);
        pair.deliver(1, &bytes);
        cap_address_space(8 << 20);
        let error = pair.b.recv_timeout(Match::any(), &mut got, Duration::ZERO).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        let recv = pair.b.start_recv(Match::any(), got);
        assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == bytes);
        assert_exhausted(pair.b.alloc(LEN * 4).unwrap_err(), "ulimit -v");
    });
}

#[test]
fn a_flood_under_a_cap_on_address_space_is_held_back_and_loses_nothing() {
    const SENDS: u64 = 100_000;
    alone(|| {
        let mut pair = Pair::on("shm", &[]).warm();
        let bytes = pattern(1, 2000);
        for tag in 0..SENDS {
            // SAFETY: the bytes outlive the requests.
            unsafe { pair.a.start_send_raw(Envelope::new(pair.to_b, tag), bytes.as_ptr(), 2000) };
        }
        let mut got = Buffer::from(vec![0; 2000]);
        cap_address_space(16 << 20);
        pair.until(|pair| pair.a.holds_back_for(pair.to_b).then_some(()));
        for tag in 0..SENDS / 5 {
            let recv = pair.b.start_recv(Match::any(), got);
            let done = pair.finish_on_b(recv);
            got = done.buffer.unwrap();
            assert!(done.result.unwrap().tag == tag && got[..] == bytes);
        }
    });
}

#[test]
fn a_limit_on_file_size_fails_only_what_exceeds_it() {
    alone(|| {
        let mut pair = Pair::on("shm", &[]);
        pair.transfer(0, 8);
        set_limit(Resource::Fsize, 64 << 10);
        assert_exhausted(Endpoint::open(config("shm", &[])).unwrap_err(), "ulimit -f");
        assert_exhausted(pair.a.alloc(1 << 20).unwrap_err(), "ulimit -f");
        assert_exhausted(pair.a.create_window(1 << 20).unwrap_err(), "ulimit -f");
        // There is no room for a ring either.
        (0..100).for_each(|seed| pair.transfer(seed, 1000 * seed as usize));
    });
}

#[test]
fn no_descriptor_takes_the_place_of_a_closed_standard_stream() {
    alone(|| {
        // SAFETY: nothing in this process holds these two but by their numbers.
        [0, 2].into_iter().for_each(|stream| drop(unsafe { fs::File::from_raw_fd(stream) }));
        let mut pair = Pair::on("shm", &[]).warm();
        let _held = (pair.a.alloc(8).unwrap(), pair.b.create_window(8).unwrap());
        pair.a.event_fd().unwrap();
        std::io::stderr().write_all(&[0xff; 4096]).unwrap();
        for stream in [0, 2] {
            // A placeholder may be there for a moment.
            let found = fs::read_link(format!("/proc/self/fd/{stream}")).unwrap_or("/".into());
            assert_eq!(found.to_str(), Some("/"));
        }
        pair.transfer(1, 100_000);
    });
}
