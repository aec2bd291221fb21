//! A transport on a virtual clock, where a script decides what becomes of each reply.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::agents::{Mad, Subnet};
use crate::{
    Result,
    fabric::{
        Client, ClientBuilder,
        mad::{Outgoing, Transport},
    },
    sys::umad::Received,
};

/// Something that comes back, and how long after the request.
pub enum Event {
    Reply(Duration, Vec<u8>),
    /// The kernel gives the request back when its timeout has passed.
    KernelTimeout,
}

pub fn after(milliseconds: u64, reply: &[u8]) -> Event {
    Event::Reply(Duration::from_millis(milliseconds), reply.to_vec())
}

#[derive(Default)]
pub struct Log {
    /// Each request with its destination LID.
    pub sent: Vec<(u16, Mad)>,
    /// The most requests that were on their way at once.
    pub most_in_flight: usize,
}

struct Scripted<F> {
    subnet: Subnet,
    script: F,
    log: Arc<Mutex<Log>>,
    now: Duration,
    /// When, whether it is a reply, and its bytes.
    queue: Vec<(Duration, bool, Vec<u8>)>,
    current: Vec<u8>,
}

/// A client whose `script` is given each request's destination LID and its true reply.
pub fn scripted(
    settings: ClientBuilder,
    subnet: &Subnet,
    script: impl FnMut(u16, &Mad) -> Vec<Event> + Send + 'static,
) -> (Client, Arc<Mutex<Log>>) {
    let log = Arc::<Mutex<Log>>::default();
    let transport = Scripted {
        subnet: subnet.clone(),
        script,
        log: log.clone(),
        now: Duration::ZERO,
        queue: Vec::new(),
        current: Vec::new(),
    };
    (settings.over(Box::new(transport)), log)
}

pub fn faithful(subnet: &Subnet) -> (Client, Arc<Mutex<Log>>) {
    scripted(Client::builder(), subnet, |_, reply| vec![after(1, reply)])
}

impl<F: FnMut(u16, &Mad) -> Vec<Event> + Send> Transport for Scripted<F> {
    fn name(&self) -> &str {
        "scripted:1"
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn send(&mut self, request: &Outgoing<'_>) -> Result<()> {
        let lid = request.query.lid().unwrap_or(0xffff);
        let mad = request.query.encode(request.transaction, 0);
        let reply = self.subnet.answer(lid, &mad);
        for event in reply.map_or(vec![Event::KernelTimeout], |reply| (self.script)(lid, &reply)) {
            self.queue.push(match event {
                Event::Reply(delay, bytes) => (self.now + delay, true, bytes),
                // The kernel returns only the common header.
                Event::KernelTimeout => (self.now + request.timeout, false, mad[..24].to_vec()),
            });
        }
        let mut log = self.log.lock();
        log.sent.push((lid, mad));
        log.most_in_flight = log.most_in_flight.max(self.queue.len());
        assert!(log.sent.len() < 100_000, "the client does not stop");
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        let first = (0..self.queue.len()).min_by_key(|&index| self.queue[index].0);
        let Some(first) = first.filter(|&index| self.queue[index].0 <= self.now + timeout) else {
            self.now += timeout;
            return Ok(None);
        };
        let (due, is_reply, bytes) = self.queue.remove(first);
        (self.now, self.current) = (self.now.max(due), bytes);
        Ok(Some(if is_reply {
            Received::Reply(&self.current)
        } else {
            Received::Unanswered(&self.current)
        }))
    }
}
