//! Which node has which IP address. A TUN device has no ARP, so this is learnt from the packets
//! that arrive, as a bridge learns.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

/// An address stays with its node until that has not used it for this long, so that a newcomer
/// with the same address does not take over a living flow.
const HELD_FOR: Duration = Duration::from_secs(5);
const MOST_ADDRESSES: usize = 1 << 16;

pub struct Neighbours<Node>(HashMap<IpAddr, (Node, Instant)>);

impl<Node: Copy + PartialEq> Neighbours<Node> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn learn(&mut self, packet: &[u8], from: Node, now: Instant) {
        let Some((source, _)) = ends(packet) else { return };
        if source.is_unspecified() || source.is_multicast() {
            return;
        }
        if self.0.len() == MOST_ADDRESSES {
            self.0.clear();
        }
        let known = self.0.entry(source).or_insert((from, now));
        if known.0 == from || now - known.1 >= HELD_FOR {
            *known = (from, now);
        }
    }

    /// The node that `packet` is for. With none it goes to all.
    pub fn target(&self, packet: &[u8]) -> Option<Node> {
        Some(self.0.get(&ends(packet)?.1)?.0)
    }

    pub fn forget(&mut self, node: Node) {
        self.0.retain(|_, (owner, _)| *owner != node);
    }
}

/// The source and the destination of an IP packet.
fn ends(packet: &[u8]) -> Option<(IpAddr, IpAddr)> {
    fn at<const N: usize>(packet: &[u8], start: usize) -> Option<IpAddr>
    where
        IpAddr: From<[u8; N]>,
    {
        Some((*packet.get(start..)?.first_chunk::<N>()?).into())
    }
    match packet.first()? >> 4 {
        4 => at::<4>(packet, 12).zip(at::<4>(packet, 16)),
        6 => at::<16>(packet, 8).zip(at::<16>(packet, 24)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v4(from: u8, to: u8) -> Vec<u8> {
        [&[0x45; 12][..], &[10, 0, 0, from, 10, 0, 0, to]].concat()
    }

    #[test]
    fn an_address_moves_only_once_its_node_is_silent_or_gone() {
        let (mut known, start) = (Neighbours::new(), Instant::now());
        assert_eq!(known.target(&v4(1, 2)), None);
        known.learn(&v4(2, 1), 'b', start);
        known.learn(&v4(2, 1), 'c', start + HELD_FOR / 2);
        assert_eq!([known.target(&v4(1, 2)), known.target(&v4(1, 3))], [Some('b'), None]);
        known.learn(&v4(2, 1), 'c', start + HELD_FOR);
        assert_eq!(known.target(&v4(1, 2)), Some('c'));
        known.forget('c');
        assert_eq!(known.target(&v4(1, 2)), None);
    }

    #[test]
    fn ipv6_is_learnt_too_and_a_short_packet_names_nobody() {
        let v6 = |from, to| [&[0x60; 8][..], &[from; 16], &[to; 16]].concat();
        let mut known = Neighbours::new();
        known.learn(&v6(2, 1), 'b', Instant::now());
        assert_eq!(known.target(&v6(1, 2)), Some('b'));
        assert!((0..40).all(|len| known.target(&v6(1, 2)[..len]).is_none()));
    }
}
