//! More unexpected messages than the receiver will hold.

use eagerlink::{Envelope, Match, Path};

use crate::support::{Pair, pattern};

#[test]
fn a_flood_stays_under_the_cap_and_a_later_message_still_gets_through() {
    const CAP: usize = 2 << 20;
    Pair::each(&[("max_unexpected", "2M")], |mut pair| {
        for tag in 0..1500 {
            pair.a.start_send(Envelope::new(pair.to_b, tag), pattern(tag, 4000));
        }
        pair.transfer(9999, 8);
        assert!(
            (CAP / 2..CAP).contains(&pair.b.unexpected_bytes()),
            "{}",
            pair.b.unexpected_bytes()
        );
        for tag in 0..1500 {
            let recv = pair.b.start_recv(Match::any(), vec![0; 4000]);
            assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(tag, 4000));
        }
        assert_eq!(pair.b.unexpected_bytes(), 0);

        let announced = pair.a.counters().sent(Path::Rendezvous);
        pair.transfer(1, 8);
        assert_eq!(pair.a.counters().sent(Path::Rendezvous), announced, "the flood is over");
    });
}
