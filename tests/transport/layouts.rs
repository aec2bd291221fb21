//! Values and lists of slices.

use std::io::{IoSlice, IoSliceMut};

use eagerlink::{Envelope, ErrorKind, Match};

use crate::support::{PATIENCE, Pair, pattern};

#[test]
fn values_arrive_whole_or_with_an_error() {
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[]).warm();
    let (to, mut got) = (Envelope::new(to_b, 1), [[0.0_f64; 2]; 3]);
    a.send_values(to, &[1.5, -2.0, 3.0, 4.0], None).unwrap();
    let (status, count) = b.recv_values(Match::any(), &mut got, Some(PATIENCE)).unwrap();
    assert_eq!((status.len, count, got), (32, 2, [[1.5, -2.0], [3.0, 4.0], [0.0; 2]]));

    a.send_values(to, &[7_u32; 5], None).unwrap();
    let error = b.recv_values(Match::any(), &mut got, Some(PATIENCE)).unwrap_err();
    assert_eq!((error.kind(), error.status().unwrap().len), (ErrorKind::InvalidInput, 20));

    a.send_values(to, &[(); 3], None).unwrap();
    assert_eq!(b.recv_values(Match::any(), &mut [(); 3], Some(PATIENCE)).unwrap().1, 0);
}

#[test]
fn the_two_ends_may_cut_a_message_differently() {
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[]).warm();
    let (to, bytes) = (Envelope::new(to_b, 1), pattern(1, 5000));
    let parts = [&bytes[..7], &[], &bytes[7..]].map(IoSlice::new);
    let (mut head, mut body) = ([0; 100], [0; 6000]);
    a.send_vectored(to, &parts, None).unwrap();
    let mut into = [&mut head[..], &mut [], &mut body].map(IoSliceMut::new);
    assert_eq!(b.recv_vectored(Match::any(), &mut into, Some(PATIENCE)).unwrap().len, 5000);

    a.send_vectored(to, &parts, None).unwrap();
    let error = b.recv_vectored(Match::any(), &mut into[..2], Some(PATIENCE)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Truncated);
    assert!([&head[..], &body[..4900]].concat() == bytes && body[4900..] == [0; 1100]);
}
