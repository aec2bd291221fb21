//! The loops of blocking calls on one buffer. Every instruction counts here, so `VERIFY` is a constant.

use eagerlink::{Match, Result};

use super::{DATA, Laps, Rank, payload};

impl Rank {
    /// The clock is read while the ping is on its way, so that it adds nothing to the round trip.
    #[inline(never)]
    pub(super) fn ping_pong<const VERIFY: bool>(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, own, serves) = (self.next(), self.peers[self.number], self.number == 0);
        let (there, back) = (self.route(own, peer), self.route(peer, own));
        let [outgoing, incoming] = &mut self.buffers[..] else {
            unreachable!("a ping-pong has two buffers")
        };
        let (outgoing, incoming) = (&mut outgoing[..], &mut incoming[..]);
        for leg in 0..count + u64::from(serves) {
            if leg > 0 || !serves {
                let len = self.endpoint.recv(Match::peer(peer).tag(DATA), incoming)?.len;
                let number = self.iteration + leg - u64::from(serves);
                self.tally.corrupt += u64::from(is_corrupt::<VERIFY>(incoming, len, back, number));
            }
            if leg < count {
                if VERIFY {
                    payload::fill(outgoing, there, self.iteration + leg);
                }
                self.endpoint.send(peer, DATA, outgoing)?;
            }
            if let Some(laps) = laps.as_mut().filter(|_| leg > 0) {
                laps.tick(self.device.now());
            }
        }
        self.tally.delivered += count;
        Ok(())
    }

    #[inline(never)]
    pub(super) fn stream<const VERIFY: bool>(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, own) = (self.next(), self.peers[self.number]);
        let (there, back) = (self.route(own, peer), self.route(peer, own));
        let (numbers, buffer) = (self.iteration..self.iteration + count, &mut self.buffers[0][..]);
        if self.number == 0 {
            for number in numbers {
                if VERIFY {
                    payload::fill(buffer, there, number);
                }
                self.endpoint.send(peer, DATA, buffer)?;
                laps.iter_mut().for_each(|laps| laps.tick(self.device.now()));
            }
            return Ok(());
        }
        for number in numbers {
            let len = self.endpoint.recv(Match::peer(peer).tag(DATA), buffer)?.len;
            self.tally.corrupt += u64::from(is_corrupt::<VERIFY>(buffer, len, back, number));
        }
        self.tally.delivered += count;
        Ok(())
    }
}

#[inline(always)]
fn is_corrupt<const VERIFY: bool>(buffer: &[u8], len: usize, route: u64, number: u64) -> bool {
    len != buffer.len() || VERIFY && !payload::is_intact(buffer, route, number)
}
