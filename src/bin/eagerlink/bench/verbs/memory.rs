//! What the lanes of a rank share: their completion queues, their buffers and the bytes in those.

use std::ops::Range;

use eagerlink::{
    Error, ErrorKind, Result,
    verbs::{
        Buffer, BufferPool, CompletionChannel, CompletionQueue, Device, ExposedMemory, RemoteAccess,
    },
};

use super::{
    mode::{Any, Mode},
    queue::Depths,
};
use crate::{
    bench::{
        flags::Op,
        host, payload,
        round::{Pattern, Round},
    },
    common::usage,
};

/// The notices that a lane can have under way: four credits and two barriers.
pub const CONTROLS: u32 = 6;

pub struct Memory {
    pub round: Round,
    pub rank: u64,
    pub initiates: bool,
    pub is_target: bool,
    pub depths: Depths,
    pub send_cq: CompletionQueue,
    pub receive_cq: CompletionQueue,
    pub exposed: ExposedMemory,
    pub stride: u64,
    /// Whether each request carries its number.
    pub has_immediates: bool,
    pub corrupt: u64,
    /// Of a write to the first place: the offset of its word, and the bits of that before it.
    last_byte: (u32, u8),
    /// Those for the send queues that no request holds.
    buffers: Vec<Buffer>,
    receives: Option<BufferPool>,
    /// The source of inline payloads, and where exposed memory is copied to be read.
    scratch: Vec<u8>,
    /// The inline payloads of a list.
    list: Vec<u8>,
}

impl Memory {
    pub fn new(
        device: &Device,
        round: &Round,
        rank: usize,
        channel: Option<&CompletionChannel>,
    ) -> Result<Self> {
        let both = round.bidirectional || round.pattern == Pattern::PingPong;
        let (initiates, is_target) = (both || rank == 0, both || rank == 1);
        let takes_sends = is_target && round.op == Op::Send;
        let window = round.window as u32;
        let depths = Depths {
            // A queue that is half full of unsignalled requests would signal of its own accord.
            send: CONTROLS + if initiates { window.max(2 * round.signal_every as u32) } else { 0 },
            receive: CONTROLS + if takes_sends { 2 * window } else { 0 },
        };
        check_limits(device, round, depths)?;
        let cq = |depth| match channel {
            Some(channel) => channel.completion_queue(round.qps as u32 * depth),
            None => device.completion_queue(round.qps as u32 * depth),
        };
        let (send_cq, receive_cq) = (cq(depths.send)?, cq(depths.receive)?);

        // Nothing polls a stream's memory, so the host may order it as it likes, as under perftest.
        // `sim` takes that as a reason to be slow.
        let options = || match round.pattern {
            Pattern::Stream if !device.is_simulated() => device.memory().relaxed_ordering(),
            _ => device.memory(),
        };
        let (size, places) = (round.size as usize, (round.qps * round.window) as usize);
        let pool = |count| options().buffer_pool(count, size.max(1));
        let mut buffers = Vec::new();
        if initiates {
            let pool = pool(places)?;
            while let Some(mut buffer) = pool.take() {
                buffer.set_len(size)?;
                buffer.fill(0xa5);
                buffers.push(buffer);
            }
        }
        let receives = takes_sends.then(|| pool(round.qps as usize * depths.receive as usize));
        let access = match round.op {
            Op::Write => RemoteAccess::WRITE,
            Op::Read => RemoteAccess::READ,
            Op::FetchAdd | Op::CompareSwap => RemoteAccess::ATOMIC,
            _ => RemoteAccess::NONE,
        };
        let exposed = if is_target && round.op != Op::Send { places * round.stride() } else { 1 };
        let last = size.saturating_sub(1);
        let mut memory = Self {
            round: *round,
            rank: rank as u64,
            initiates,
            is_target,
            depths,
            send_cq,
            receive_cq,
            exposed: options().expose(exposed, access)?,
            stride: round.stride() as u64,
            has_immediates: false,
            corrupt: 0,
            last_byte: (last as u32 / 8 * 8, (last % 8 * 8) as u8),
            buffers,
            receives: receives.transpose()?,
            list: Vec::new(),
            scratch: host::filled(size, 0xa5)?,
        };
        for place in (0..places as u64).filter(|_| is_target && round.op == Op::Read) {
            let (lane, number) = (place / round.window, place % round.window);
            payload::write(&mut memory.scratch, true, lane, number);
            memory.exposed.write(memory.offset(lane, number), &memory.scratch)?;
        }
        Ok(memory)
    }

    /// Where in exposed memory request `number` of `lane` goes.
    pub fn offset(&self, lane: u64, number: u64) -> usize {
        ((lane * self.round.window + number % self.round.window) * self.stride) as usize
    }

    /// A receive that only notices will take needs none.
    pub fn receive_buffer(&self) -> Option<Buffer> {
        self.receives.as_ref()?.take()
    }

    #[inline(always)]
    pub fn inline_payload<M: Mode>(&mut self, lane: u64, number: u64, flags: bool) -> &[u8] {
        write::<M>(&self.round, &mut self.scratch, (lane, number), flags);
        &self.scratch
    }

    pub fn inline_payloads(
        &mut self,
        lane: u64,
        numbers: Range<u64>,
    ) -> impl Iterator<Item = &[u8]> {
        let (size, count) = (self.round.size as usize, (numbers.end - numbers.start) as usize);
        self.list.resize(self.list.len().max(size * count), 0xa5);
        for (nth, number) in numbers.enumerate() {
            write::<Any>(&self.round, &mut self.list[nth * size..][..size], (lane, number), false);
        }
        let list = &self.list;
        (0..count).map(move |nth| &list[nth * size..][..size])
    }

    #[inline(always)]
    pub fn payload<M: Mode>(&mut self, lane: u64, number: u64, flags: bool) -> Buffer {
        let mut buffer = self.buffers.pop().expect("the window has room");
        write::<M>(&self.round, &mut buffer, (lane, number), flags);
        buffer
    }

    /// A buffer to fetch into.
    #[inline(always)]
    pub fn sink<M: Mode>(&mut self) -> Buffer {
        let mut buffer = self.buffers.pop().expect("the window has room");
        if !M::IS_PLAIN && self.round.verify {
            // What an earlier request brought must not pass for this one's.
            buffer.fill(0xff);
        }
        buffer
    }

    /// Takes the buffer of request `number`, and reads what that has fetched.
    #[inline(always)]
    pub fn give_back<M: Mode>(&mut self, buffer: Buffer, lane: u64, number: u64) {
        if !M::IS_PLAIN && self.round.touches() {
            self.check_fetched(&buffer, lane, number);
        }
        self.buffers.push(buffer);
    }

    #[inline(never)]
    fn check_fetched(&mut self, bytes: &[u8], lane: u64, number: u64) {
        let Round { op, size, window, verify, .. } = self.round;
        self.corrupt += u64::from(match op {
            Op::Read => {
                bytes.len() as u64 != size || !payload::read(bytes, verify, lane, number % window)
            }
            Op::FetchAdd | Op::CompareSwap => bytes != (number / window).to_ne_bytes(),
            _ => false,
        });
    }

    /// For a send that came in `buffer`, or a write whose immediate came.
    #[inline(always)]
    pub fn check_arrival(
        &mut self,
        buffer: Option<&Buffer>,
        len: usize,
        lane: u64,
        number: u64,
    ) -> Result<()> {
        match buffer {
            _ if len as u64 != self.round.size => self.corrupt += 1,
            _ if !self.round.touches() => {}
            Some(bytes) => {
                self.corrupt += u64::from(!payload::read(bytes, self.round.verify, lane, number));
            }
            None => self.read_write(lane, number)?,
        }
        Ok(())
    }

    /// Whether the last byte of a ping-pong's write `number` is here.
    #[inline(always)]
    pub fn has_landed<M: Mode>(&mut self, number: u64) -> Result<bool> {
        let (word, shift) = self.last_byte;
        let has_landed =
            (self.exposed.load_u64(word as usize)?.to_le() >> shift) as u8 == flag(number);
        if !M::IS_PLAIN && has_landed && self.round.touches() {
            self.read_write(0, number)?;
        }
        Ok(has_landed)
    }

    #[inline(never)]
    pub fn read_write(&mut self, lane: u64, number: u64) -> Result<()> {
        self.exposed.read(self.offset(lane, number), &mut self.scratch)?;
        let bytes = &self.scratch[..self.scratch.len() - usize::from(self.round.polls)];
        self.corrupt += u64::from(!payload::read(bytes, self.round.verify, lane, number));
        Ok(())
    }
}

#[inline(always)]
fn write<M: Mode>(round: &Round, bytes: &mut [u8], (lane, number): (u64, u64), flags: bool) {
    if !M::IS_PLAIN && round.touches() {
        payload::write(bytes, round.verify, lane, number);
    }
    if flags && let Some(last) = bytes.last_mut() {
        *last = flag(number);
    }
}

/// The last byte of a polled write. Memory starts as zeros.
#[inline(always)]
fn flag(number: u64) -> u8 {
    (number as u8).wrapping_add(1)
}

fn check_limits(device: &Device, round: &Round, depths: Depths) -> Result<()> {
    let (name, limits) = (device.name(), device.capabilities());
    let deepest = depths.send.max(depths.receive);
    let entries = round.qps * u64::from(deepest);
    if round.op.is_atomic() && !limits.atomics {
        Err(Error::new(ErrorKind::Unsupported, format!("{name} has no atomics")))
    } else if deepest > limits.max_queue_depth {
        let most = limits.max_queue_depth;
        Err(usage(format!(
            "a queue on {name} holds {most} requests, not {deepest}; lower --window"
        )))
    } else if entries > limits.max_completions.into() {
        let most = limits.max_completions;
        Err(usage(format!(
            "a completion queue on {name} holds {most} entries, not {entries}; lower --qps or --window"
        )))
    } else {
        Ok(())
    }
}
