//! The writer, and the reader that trusts a write's last byte and then checks the rest.
//!
//! One write is in flight at a time: the reader invites each with an empty send.

use std::{thread, time::Duration};

use eagerlink::{
    Error, ErrorKind, Result,
    verbs::{
        Buffer, CompletionChannel, CompletionQueue, Device, ExposedMemory, Init, Operation,
        QpAddress, QueuePair, Rc, RemoteAccess, RemoteMemory, Request,
    },
};

use super::plan::Case;

/// How long to wait for the other end, beyond the connection's own time to failure.
const PATIENCE: Duration = Duration::from_secs(20);
/// How often a waiting writer asks whether the reader is still there.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);
/// Looks at the last byte between two rounds of housekeeping.
const SPINS: u32 = 1024;

/// Fails if the other end has gone.
pub type Liveness<'a> = &'a dyn Fn() -> Result<()>;

/// What write number `index` of a case is filled with: never 0, and never the value before.
fn fill_of(index: u64) -> u8 {
    (index % 255) as u8 + 1
}

/// An end that is not yet connected.
pub struct Unconnected {
    qp: QueuePair<Rc, Init>,
    cq: CompletionQueue,
    channel: CompletionChannel,
}

impl Unconnected {
    pub fn new(device: &Device) -> Result<Self> {
        let channel = device.completion_channel()?;
        let cq = channel.completion_queue(64)?;
        let qp = device.queue_pair::<Rc>().send_depth(16).receive_depth(2).build(&cq)?;
        Ok(Self { qp, cq, channel })
    }

    pub fn address(&self) -> QpAddress {
        self.qp.address()
    }

    pub fn into_writer(mut self, reader: &QpAddress, target: RemoteMemory) -> Result<Writer> {
        let buffer = Some(self.qp.device().buffer(target.len() as usize)?);
        self.qp.receive(0, ())?;
        Ok(Writer {
            qp: self.qp.connect(reader)?,
            cq: self.cq,
            channel: self.channel,
            target,
            buffer,
        })
    }

    pub fn into_reader(self, writer: &QpAddress, len: usize) -> Result<Reader> {
        let memory = self.qp.device().expose(len, RemoteAccess::WRITE)?;
        Ok(Reader { qp: self.qp.connect(writer)?, cq: self.cq, memory, seen: Vec::new() })
    }
}

fn deadline(device: &Device) -> Duration {
    device.now() + PATIENCE + device.retry().time_to_failure().unwrap_or_default()
}

fn check_deadline(device: &Device, deadline: Duration, what: &str) -> Result<()> {
    match device.now() < deadline {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::TimedOut, format!("{what} never reached {}", device.name())))
        }
    }
}

pub struct Writer {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    channel: CompletionChannel,
    target: RemoteMemory,
    buffer: Option<Buffer>,
}

impl Writer {
    /// Waits for the reader's invitation, and writes. It sleeps meanwhile, which leaves a
    /// processor for a software device to place data while the reader looks on.
    pub fn write(&mut self, case: Case, index: u64, alive: Liveness<'_>) -> Result<()> {
        let (mut invited, mut armed, deadline) = (false, false, deadline(self.qp.device()));
        let mut buffer = loop {
            if let Some(buffer) = self.buffer.take_if(|_| invited) {
                break buffer;
            }
            if let Some(completion) = self.cq.poll()? {
                completion.result()?;
                match completion.operation() {
                    Operation::Receive => invited = true,
                    _ => self.buffer = completion.into_buffer(),
                }
            } else if !armed {
                self.cq.arm()?;
                armed = true;
            } else if self.channel.wait_event(LIVENESS_INTERVAL).is_some() {
                armed = false;
            } else {
                alive()?;
                check_deadline(self.qp.device(), deadline, "the reader's answer")?;
            }
        };
        self.qp.receive(0, ())?;
        buffer.set_len(case.size)?;
        buffer.fill(fill_of(index));
        let place = self.target.slice(case.offset as u64..(case.offset + case.size) as u64);
        let place = place.ok_or_else(|| crate::common::dialogue::garbled("memory"))?;
        Ok(self.qp.post(Request::write(buffer, place))?)
    }
}

pub struct Reader {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
    memory: ExposedMemory,
    seen: Vec<u8>,
}

impl Reader {
    pub fn target(&self) -> RemoteMemory {
        self.memory.remote()
    }

    pub fn invite(&mut self, case: Case, index: u64) -> Result<()> {
        if index == 0 {
            // What an earlier case left here could pass for a last byte.
            self.seen = vec![0; case.size];
            self.memory.write(case.offset, &self.seen)?;
        }
        self.reap()?;
        Ok(self.qp.post(Request::send(()))?)
    }

    /// Returns whether the write's last byte was there before the rest.
    pub fn watch(&mut self, case: Case, index: u64, alive: Liveness<'_>) -> Result<bool> {
        let device = self.qp.device().clone();
        let (fill, deadline) = (fill_of(index), deadline(&device));
        let (first, last) = (case.offset, case.offset + case.size - 1);
        // Simulated time passes only in polls.
        let spins = if device.is_simulated() { 1 } else { SPINS };
        let housekeeping = |reader: &mut Self| {
            reader.reap()?;
            alive()?;
            if spins > 1 {
                thread::yield_now();
            }
            check_deadline(&device, deadline, "a whole write")
        };
        let first_byte = 'arrival: loop {
            for _ in 0..spins {
                if self.memory.load_u8(last)? == fill {
                    // The gap is nanoseconds wide, so one byte is looked at before the full check.
                    break 'arrival self.memory.load_u8(first)?;
                }
            }
            housekeeping(self)?;
        };
        let mut torn = first_byte != fill;
        // Late bytes must not be taken for part of the next write.
        while !self.is_whole(case, fill)? {
            torn = true;
            housekeeping(self)?;
        }
        Ok(torn)
    }

    fn is_whole(&mut self, case: Case, fill: u8) -> Result<bool> {
        self.memory.read(case.offset, &mut self.seen)?;
        Ok(self.seen[0] == fill && self.seen[1..] == self.seen[..case.size - 1])
    }

    fn reap(&mut self) -> Result<()> {
        self.cq.poll()?.map_or(Ok(()), |completion| completion.result())
    }
}
