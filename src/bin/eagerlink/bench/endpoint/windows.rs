//! A rank's own window, and the other rank's.

use eagerlink::{Endpoint, RemoteWindow, Result, Window};

use crate::bench::{
    flags::Op,
    host, payload,
    round::{Pattern, Round},
};

/// A put lands in no order, so a ping-pong must watch all of it. A longer one carries a notice.
const LONGEST_POLLED: u64 = 256;

pub const WORD: usize = size_of::<u64>();

pub struct Windows {
    pub round: Round,
    pub own: Window,
    pub remote: Option<RemoteWindow>,
    /// The iterations so far, those of the warm-up included.
    pub done: u64,
    /// What each place's next atomic is to find.
    pub words: Vec<u64>,
    /// For copies from and to the rank's own window.
    pub scratch: Vec<u8>,
}

impl Windows {
    pub fn new(endpoint: &mut Endpoint, round: &Round) -> Result<Self> {
        let places = round.window as usize;
        let mut own = endpoint.create_window(round.stride() * places)?;
        let mut scratch = host::filled(round.size as usize, 0)?;
        for place in (0..places).filter(|_| round.op == Op::Get) {
            payload::write(&mut scratch, true, 0, place as u64);
            own.write(place * round.stride(), &scratch)?;
        }
        Ok(Self { round: *round, own, remote: None, done: 0, words: vec![0; places], scratch })
    }

    pub fn key(&self) -> [u8; Window::KEY_LEN] {
        self.own.key()
    }

    pub fn aim(&mut self, remote: RemoteWindow) {
        self.remote = Some(remote);
    }

    pub fn remote(&self) -> RemoteWindow {
        self.remote.expect("a rank is aimed before it runs")
    }

    pub fn path(&self) -> &'static str {
        match self.round.pattern {
            Pattern::PingPong if self.is_polled() => "polled",
            Pattern::PingPong => "notice",
            _ => "window",
        }
    }

    pub fn is_polled(&self) -> bool {
        (1..=LONGEST_POLLED).contains(&self.round.size)
    }

    /// Reads what put `number` left at `place`.
    pub fn holds(&mut self, place: usize, number: u64) -> Result<bool> {
        self.own.read(place * self.round.stride(), &mut self.scratch)?;
        Ok(payload::read(&self.scratch, self.round.verify, 0, number))
    }

    #[inline(always)]
    pub fn word(&self, offset: usize) -> Result<u64> {
        let mut word = [0; WORD];
        self.own.read(offset, &mut word).map(|()| u64::from_le_bytes(word))
    }
}
