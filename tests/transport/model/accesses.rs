//! The one-sided calls among the random traffic. Each endpoint has a part of every window to itself.

use std::collections::HashMap;

use eagerlink::{
    Atomic, Batch, Block, Endpoint, Envelope, ErrorKind, RemoteWindow, Result, Rights, Status,
    Window,
};

use super::{Message, Started, World};
use crate::support::pattern;

/// A part starts with a counter, and the number of the last notice.
const PART: usize = 40_000;
const NOTICE: usize = 8;
const DATA: usize = 16;

pub struct Windows {
    open: Vec<Window>,
    /// By the origin and the owner.
    parts: HashMap<(usize, usize), Part>,
}

struct Part {
    open: RemoteWindow,
    closed: RemoteWindow,
    /// What it holds once the access that is under way has ended.
    bytes: Vec<u8>,
    under_way: Option<Expected>,
}

enum Expected {
    Put,
    Get(Vec<u8>),
    Atomic(u64),
    Refusal,
}

impl Windows {
    pub fn new(endpoints: &mut [Endpoint]) -> Self {
        let (len, mut this) =
            (endpoints.len() * PART, Self { open: Vec::new(), parts: HashMap::new() });
        for owner in 0..endpoints.len() {
            let [closed, open] = [(); 2].map(|()| match owner % 2 {
                0 => endpoints[owner].create_window(len).unwrap(),
                _ => endpoints[owner].expose(vec![0; len], Rights::ReadWrite).unwrap(),
            });
            for (origin, endpoint) in endpoints.iter().enumerate() {
                let [closed, open] =
                    [&closed, &open].map(|it| endpoint.remote_window(&it.key()).unwrap());
                let part = Part { open, closed, bytes: vec![0; PART], under_way: None };
                this.parts.insert((origin, owner), part);
            }
            this.open.push(open);
        }
        this
    }

    /// Returns the kind of access that has ended.
    pub fn check(
        &mut self,
        origin: usize,
        owner: usize,
        result: Result<Status>,
        buffer: &[u8],
    ) -> &'static str {
        let part = self.parts.get_mut(&(origin, owner)).unwrap();
        let mut found = vec![0; PART];
        self.open[owner].read(origin * PART, &mut found).unwrap();
        let (kind, is_right) = match (part.under_way.take().unwrap(), &result) {
            (Expected::Put, Ok(_)) => ("put", true),
            (Expected::Get(bytes), Ok(_)) => ("get", bytes == buffer),
            (Expected::Atomic(old), Ok(status)) => ("atomic", status.data == Some(old)),
            // It times out if the fabric loses the refusal.
            (Expected::Refusal, Err(error)) => {
                ("refusal", matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::TimedOut))
            }
            _ => ("access", false),
        };
        assert!(is_right && found == part.bytes, "{kind} from {origin} to {owner}: {result:?}");
        kind
    }

    pub fn check_notice(&self, origin: usize, owner: usize, number: usize) {
        let mut last = [0; 8];
        self.open[owner].read(origin * PART + NOTICE, &mut last).unwrap();
        assert!(u64::from_ne_bytes(last) > number as u64, "notice {number} came before its data");
    }
}

impl World {
    pub(super) fn start_access(&mut self, origin: usize, owner: usize) {
        let (len, tag, number) =
            (self.length().min(PART - DATA), self.common_tag(), self.messages.len());
        let (at, start) = (DATA + self.random.below(PART - DATA - len + 1), origin * PART);
        let mut buffer = self.buffer(origin, pattern(self.history.len() as u64, 8 + len));
        let part = self.windows.parts.get_mut(&(origin, owner)).unwrap();
        let (endpoint, None) = (&mut self.endpoints[origin], &part.under_way) else { return };
        let (request, expected) = match self.random.below(9) {
            0..2 => {
                buffer.set_len(len).unwrap();
                part.bytes[at..][..len].copy_from_slice(&buffer);
                (endpoint.start_put(&part.open, start + at, buffer), Expected::Put)
            }
            2..4 => {
                buffer.set_len(len).unwrap();
                let expected = Expected::Get(part.bytes[at..][..len].to_vec());
                (endpoint.start_get(&part.open, start + at, buffer), expected)
            }
            4..6 => {
                let old = u64::from_ne_bytes(*part.bytes.first_chunk().unwrap());
                part.bytes[..8].copy_from_slice(&(old + len as u64).to_ne_bytes());
                let add = Atomic::FetchAdd(len as u64);
                (endpoint.start_atomic(&part.open, start, add), Expected::Atomic(old))
            }
            6..8 => {
                buffer[..8].copy_from_slice(&(number as u64 + 1).to_ne_bytes());
                let blocks = [(at, 8, len), (NOTICE, 0, 8)].map(|(remote, local, len)| {
                    part.bytes[remote..][..len].copy_from_slice(&buffer[local..][..len]);
                    Block { remote: start + remote, local, len }
                });
                let notice = Envelope::new(self.ids[origin][owner], tag).data(number as u64);
                let (from, to) = (origin, owner);
                self.messages.push(Message {
                    from,
                    to,
                    tag,
                    len: 0,
                    cancelled: false,
                    is_notice: true,
                });
                (
                    endpoint.start_batch(&part.open, Batch::put(blocks).notice(notice), buffer),
                    Expected::Put,
                )
            }
            _ => (endpoint.start_get(&part.closed, 0, buffer), Expected::Refusal),
        };
        part.under_way = Some(expected);
        self.started(origin, request, Started::Access(owner));
    }
}
