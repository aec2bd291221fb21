//! The timed loops of puts, gets and atomics, on memory from `create_window`.
//!
//! Each request under way has a place of its own in the other rank's window.

use eagerlink::{Atomic, Batch, Block, Completion, Envelope, Match, RemoteWindow, Request, Result};

use super::{
    DATA, EndpointRank,
    windows::{WORD, Windows},
};
use crate::bench::{
    flags::Op,
    laps::{Laps, tick},
    payload,
    round::{Pattern, Round},
    wait::Wait,
};

/// The word at `offset` of polled put `number`. Each of its bytes differs from the last put's.
#[inline(always)]
fn ping_word(number: u64, offset: usize) -> u64 {
    u64::from_le_bytes([number as u8; WORD]) ^ ((offset as u64 + 1) * 0x0001_0203_0405_0600)
}

#[inline(always)]
fn write_ping(buffer: &mut [u8], number: u64) {
    let (words, rest) = buffer.as_chunks_mut();
    for (index, word) in words.iter_mut().enumerate() {
        *word = ping_word(number, index * WORD).to_le_bytes();
    }
    let last = ping_word(number, words.len() * WORD).to_le_bytes();
    rest.iter_mut().zip(last).for_each(|(byte, value)| *byte = value);
}

impl EndpointRank {
    /// Does `count` iterations. With `blocks` the calls are the blocking ones.
    pub(super) async fn access(
        &mut self,
        windows: &mut Windows,
        count: u64,
        blocks: bool,
        laps: Option<&mut Laps>,
    ) -> Result<()> {
        match windows.round.pattern {
            Pattern::PingPong if windows.is_polled() => {
                self.polled_ping_pong(windows, count, blocks, laps).await
            }
            Pattern::PingPong => self.noticed_ping_pong(windows, count, blocks, laps).await,
            _ => self.access_stream(windows, count, blocks, laps).await,
        }
    }

    /// Ends a run of accesses, for which the target waits here. It then checks the sum of atomics.
    pub(super) async fn settle(&mut self, windows: &Windows) -> Result<()> {
        self.barrier().await?;
        let round = &windows.round;
        if round.op.is_atomic() && (self.number == 1 || round.bidirectional) {
            let words = (0..windows.words.len()).map(|at| windows.word(at * round.stride()));
            let sum = words.sum::<Result<u64>>()?;
            self.payloads.count_corrupt(sum != windows.done);
        }
        Ok(())
    }

    /// Each rank puts, and turns its endpoint until it sees the other's put in its own window.
    async fn polled_ping_pong(
        &mut self,
        windows: &mut Windows,
        count: u64,
        blocks: bool,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (remote, size) = (windows.remote(), windows.round.size as usize);
        let (serves, first) = (self.number == 0, windows.done + 1);
        let (mut next, mut wait) = (first, Wait::new(&self.device));
        write_ping(self.buffers.last_mut().expect("there is a buffer"), next);
        for leg in 0..count + u64::from(!serves) {
            if leg > 0 || serves {
                self.put(&remote, blocks).await?;
                next += 1;
                write_ping(self.buffers.last_mut().expect("there is a buffer"), next);
            }
            if leg == count {
                break;
            }
            if leg > 0 {
                tick(&mut laps);
            }
            for offset in (0..size).step_by(WORD) {
                let mask = u64::MAX >> (8 * (offset + WORD).saturating_sub(size));
                let wanted = ping_word(first + leg, offset) & mask;
                while windows.word(offset)? != wanted {
                    self.endpoint.progress();
                    if wait.is_due() {
                        wait.pause(leg, "a put").await?;
                    }
                }
            }
        }
        tick(&mut laps);
        windows.done += count;
        self.payloads.count_received(count);
        Ok(())
    }

    #[inline(always)]
    async fn put(&mut self, remote: &RemoteWindow, blocks: bool) -> Result<()> {
        if blocks {
            return self.endpoint.put(remote, 0, self.buffers.last().expect("there is a buffer"));
        }
        let request = self.endpoint.start_put(remote, 0, self.buffers.pop().expect("there is one"));
        self.finish_send(request).await
    }

    /// Each rank puts, and waits for the notice that follows the other's put.
    async fn noticed_ping_pong(
        &mut self,
        windows: &mut Windows,
        count: u64,
        blocks: bool,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        for _ in 0..count {
            windows.done += 1;
            let notice = self.endpoint.start_recv(Match::peer(self.next()).tag(DATA), Vec::new());
            if self.number == 0 {
                self.put_with_notice(windows, blocks).await?;
            }
            self.finish(notice).await?.result?;
            if windows.round.touches() {
                self.payloads.count_corrupt(!windows.holds(0, windows.done)?);
            }
            if self.number == 1 {
                self.put_with_notice(windows, blocks).await?;
            }
            tick(&mut laps);
        }
        self.payloads.count_received(count);
        Ok(())
    }

    async fn put_with_notice(&mut self, windows: &Windows, blocks: bool) -> Result<()> {
        let (remote, round) = (windows.remote(), &windows.round);
        let mut buffer = self.buffers.pop().expect("there is a buffer");
        if round.touches() {
            payload::write(&mut buffer, round.verify, 0, windows.done);
        }
        if blocks {
            self.endpoint.put(&remote, 0, self.buffers.push_mut(buffer))?;
            self.endpoint.flush(&remote)?;
            return self.endpoint.send(remote.peer(), DATA, &[]);
        }
        let whole = Block { remote: 0, local: 0, len: buffer.len() };
        let batch = Batch::put([whole]).notice(Envelope::new(remote.peer(), DATA));
        let request = self.endpoint.start_batch(&remote, batch, buffer);
        self.finish_send(request).await
    }

    /// The target takes no part, unless it is to read what was put. It does so after each window.
    async fn access_stream(
        &mut self,
        windows: &mut Windows,
        mut count: u64,
        blocks: bool,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let round = windows.round;
        let is_read = round.op == Op::Put && round.touches();
        while count > 0 {
            let run = if is_read { count.min(round.window) } else { count };
            if self.number == 0 || round.bidirectional {
                match blocks {
                    true => self.blocking_accesses(windows, run, &mut laps)?,
                    false => self.posted_accesses(windows, run, &mut laps).await?,
                }
                self.payloads.count_received(run);
            }
            if is_read {
                self.barrier().await?;
                for place in (0..run).filter(|_| self.number == 1 || round.bidirectional) {
                    let is_intact = windows.holds(place as usize, windows.done + place)?;
                    self.payloads.count_corrupt(!is_intact);
                }
                self.barrier().await?;
            }
            windows.done += run;
            count -= run;
        }
        Ok(())
    }

    /// Replaces each request as it completes.
    async fn posted_accesses(
        &mut self,
        windows: &mut Windows,
        count: u64,
        laps: &mut Option<&mut Laps>,
    ) -> Result<()> {
        let (remote, first) = (windows.remote(), windows.done);
        let depth = count.min(windows.round.window);
        let mut requests: Vec<_> = (0..depth)
            .map(|at| self.start_access(windows, &remote, at as usize, first + at))
            .collect();
        let mut place = 0;
        for next in depth..count + depth {
            let completion = self.finish(requests[place]).await?;
            self.end_access(windows, place, completion)?;
            tick(laps);
            if next < count {
                requests[place] = self.start_access(windows, &remote, place, first + next);
            }
            place = if place + 1 == requests.len() { 0 } else { place + 1 };
        }
        Ok(())
    }

    #[inline(always)]
    fn start_access(
        &mut self,
        windows: &Windows,
        remote: &RemoteWindow,
        place: usize,
        number: u64,
    ) -> Request {
        let (round, expected) = (&windows.round, windows.words[place]);
        let offset = place * round.stride();
        let atomic = match round.op {
            Op::FetchAdd => Atomic::FetchAdd(1),
            Op::CompareSwap => Atomic::CompareSwap { expected, new: expected + 1 },
            op => {
                let mut buffer = self.buffers.pop().expect("the window has room");
                prepare_transfer(round, &mut buffer, number);
                return match op {
                    Op::Put => self.endpoint.start_put(remote, offset, buffer),
                    _ => self.endpoint.start_get(remote, offset, buffer),
                };
            }
        };
        self.endpoint.start_atomic(remote, offset, atomic)
    }

    #[inline(always)]
    fn end_access(
        &mut self,
        windows: &mut Windows,
        place: usize,
        completion: Completion,
    ) -> Result<()> {
        let (status, round) = (completion.result?, &windows.round);
        if let Some(buffer) = completion.buffer {
            self.payloads.count_corrupt(!is_right(round, &buffer, place));
            self.buffers.push(buffer);
        } else {
            self.payloads.count_corrupt(status.data != Some(windows.words[place]));
            windows.words[place] += 1;
        }
        Ok(())
    }

    /// Puts are in place once the flush at the end has returned.
    #[inline(never)]
    fn blocking_accesses(
        &mut self,
        windows: &mut Windows,
        count: u64,
        laps: &mut Option<&mut Laps>,
    ) -> Result<()> {
        let (remote, round, first) = (&windows.remote(), &windows.round, windows.done);
        let (endpoint, buffer) = (&mut self.endpoint, &mut self.buffers[0][..]);
        for number in first..first + count {
            let is_intact = match round.op {
                Op::FetchAdd => endpoint.fetch_add(remote, 0, 1)? == number,
                Op::CompareSwap => endpoint.compare_swap(remote, 0, number, number + 1)? == number,
                op => {
                    prepare_transfer(round, buffer, number);
                    match op {
                        Op::Put => endpoint.put(remote, 0, buffer)?,
                        _ => endpoint.get(remote, 0, buffer)?,
                    }
                    is_right(round, buffer, 0)
                }
            };
            self.payloads.count_corrupt(!is_intact);
            tick(laps);
        }
        if round.op == Op::Put { endpoint.flush(remote) } else { Ok(()) }
    }
}

#[inline(always)]
fn prepare_transfer(round: &Round, buffer: &mut [u8], number: u64) {
    match round.op {
        Op::Put if round.touches() => payload::write(buffer, round.verify, 0, number),
        // The bytes of an earlier get must not pass for this one's.
        Op::Get if round.verify => buffer.fill(0),
        _ => {}
    }
}

/// Reads what a get from `place` has brought.
#[inline(always)]
fn is_right(round: &Round, buffer: &[u8], place: usize) -> bool {
    round.op != Op::Get || !round.touches() || payload::read(buffer, round.verify, 0, place as u64)
}
