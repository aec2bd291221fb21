//! A client whose replies come from a fuzzer. It is no part of the public interface.

use std::{ops::Range, time::Duration};

use super::{
    Client, Thresholds,
    mad::{Outgoing, Transport},
};
use crate::{
    Result,
    sys::umad::{MAD_SIZE, Received},
    units::Lid,
};

/// Where the reply to `request` holds its attribute. Only PortCountersExtended needs all the room.
pub fn attribute(request: &[u8; MAD_SIZE]) -> Range<usize> {
    if (request[1], request[17]) == (0x04, 0x1d) { 64..MAD_SIZE } else { 64..128 }
}

/// Discovers, sweeps and checks the subnet that [`playback`] makes of `input`.
pub fn mad_replies(input: &[u8]) {
    let mut client = playback(input);
    let Ok(topology) = client.discover() else { return };
    let _ = (topology.to_string(), topology.slow_links());
    if let Ok(sweep) = client.sweep(topology.ports()) {
        let thresholds = Thresholds::default();
        let _ = sweep.readings().iter().flat_map(|reading| reading.exceeded(&thresholds)).count();
    }
    if let Ok(tables) = client.tables(&topology) {
        let _ = (tables.check(), tables.trace(Lid::new(1), Lid::new(2)));
        let _ = tables.write_fdbs(std::io::sink());
    }
}

/// A client whose every reply is cut from `input`.
///
/// Each reply takes a control byte and its attribute. The header is right unless the
/// control byte says to damage it, so that most inputs get past it to the decoders.
pub fn playback(input: &[u8]) -> Client {
    let mut input = Vec::from(input).into_iter();
    answered_by(move |_, request| {
        let control = input.next()?;
        let mut reply = request.to_vec();
        reply[3] |= 0x80;
        reply[attribute(request)].fill_with(|| input.next().unwrap_or_default());
        let operand = usize::from(control & 0x1f);
        match control >> 5 {
            7 => reply[operand] = input.next().unwrap_or_default(),
            6 => reply.truncate(operand * 5),
            _ => {}
        }
        Some(reply)
    })
}

/// A client that shows each request and its LID to `agent`, the newest first, and never retries.
pub fn answered_by(
    agent: impl FnMut(u16, &[u8; MAD_SIZE]) -> Option<Vec<u8>> + Send + 'static,
) -> Client {
    let transport = Answered { agent, requests: Vec::new(), reply: None, now: Duration::ZERO };
    Client::builder().retries(0).over(Box::new(transport))
}

struct Answered<A> {
    agent: A,
    requests: Vec<(u16, [u8; MAD_SIZE])>,
    reply: Option<Vec<u8>>,
    now: Duration,
}

impl<A: FnMut(u16, &[u8; MAD_SIZE]) -> Option<Vec<u8>> + Send> Transport for Answered<A> {
    fn name(&self) -> &str {
        "playback"
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn send(&mut self, request: &Outgoing<'_>) -> Result<()> {
        let lid = request.query.lid().unwrap_or_default();
        self.requests.push((lid, request.query.encode(request.transaction, 0)));
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        self.reply = self.requests.pop().and_then(|(lid, request)| (self.agent)(lid, &request));
        if self.reply.is_none() {
            self.now += timeout;
        }
        Ok(self.reply.as_deref().map(Received::Reply))
    }
}
