//! Entry points for fuzz targets. They are no part of the public interface.

use std::time::Duration;

use super::{
    Client, Thresholds,
    mad::{Outgoing, Transport},
};
use crate::{
    Result,
    sys::umad::{MAD_SIZE, Received},
    units::Lid,
};

/// Discovers, sweeps and checks a subnet whose every reply is cut from `input`.
///
/// Each reply takes a control byte and 64 bytes of attribute. The header is right unless the
/// control byte says to damage it, so that most inputs get past it to the decoders.
pub fn mad_replies(input: &[u8]) {
    let transport = Playback {
        input: input.iter().copied().rev().collect(),
        requests: Vec::new(),
        reply: [0; MAD_SIZE],
        now: Duration::ZERO,
    };
    let mut client = Client::builder().retries(0).over(Box::new(transport));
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

struct Playback {
    /// Reversed.
    input: Vec<u8>,
    requests: Vec<[u8; MAD_SIZE]>,
    reply: [u8; MAD_SIZE],
    now: Duration,
}

impl Transport for Playback {
    fn name(&self) -> &str {
        "playback"
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn send(&mut self, request: &Outgoing<'_>) -> Result<()> {
        self.requests.push(request.query.encode(request.transaction, 0));
        Ok(())
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        let (Some(request), Some(control)) = (self.requests.pop(), self.input.pop()) else {
            self.now += timeout;
            return Ok(None);
        };
        self.reply = request;
        self.reply[3] |= 0x80;
        self.reply[64..128].fill_with(|| self.input.pop().unwrap_or_default());
        let operand = usize::from(control & 0x1f);
        let mut length = MAD_SIZE;
        match control >> 5 {
            7 => self.reply[operand] = self.input.pop().unwrap_or_default(),
            6 => length = operand * 5,
            _ => {}
        }
        Ok(Some(Received::Reply(&self.reply[..length])))
    }
}
