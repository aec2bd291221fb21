//! The messages of a soak. Both ends derive each from its stream's seed and its number.

use std::time::Duration;

use eagerlink::{Buffer, Endpoint, Envelope, Match, PeerId, Result, Status};

use super::problem::Problem;

/// Above the default `register_threshold`.
const LONGEST: usize = 512 << 10;
/// A message is a piece of one random text, from one of this many places.
const OFFSETS: usize = 1 << 16;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

    /// What the generator gives after skipping `count` numbers.
    pub fn nth(seed: u64, count: u64) -> u64 {
        Self(seed.wrapping_add(count.wrapping_mul(Self::STEP))).next()
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(Self::STEP);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }
}

/// The messages in one direction between the hub and one peer. Each one's tag is its number.
pub struct Stream {
    seed: u64,
    pub count: u64,
    pub bytes: u64,
}

struct Message {
    tag: u64,
    offset: usize,
    len: usize,
    data: Option<u64>,
    registered: bool,
    synchronous: bool,
    blocking: bool,
}

impl Stream {
    /// The streams to and from the peer with this number.
    pub fn pair(seed: u64, peer: u64) -> (Self, Self) {
        let stream = |count| Self { seed: Random::nth(seed, count), count: 0, bytes: 0 };
        (stream(2 * peer), stream(2 * peer + 1))
    }

    fn next(&mut self) -> Message {
        let word = Random::nth(self.seed, self.count);
        let bits = |from: u32, count: u32| (word >> from) as usize & ((1 << count) - 1);
        let (shortest, longest) = match bits(0, 14) {
            0 => (64 << 10, LONGEST),
            1..16 => (Endpoint::EAGER_LIMIT + 1, 64 << 10),
            16..512 => (129, Endpoint::EAGER_LIMIT),
            _ => (0, 128),
        };
        let message = Message {
            tag: self.count,
            offset: bits(14, 16),
            len: shortest + bits(30, 20) % (longest - shortest + 1),
            data: (bits(50, 2) == 0).then_some(word),
            registered: bits(52, 1) == 0,
            synchronous: bits(53, 11) == 0,
            blocking: bits(53, 6) != 1,
        };
        self.count += 1;
        self.bytes += message.len as u64;
        message
    }
}

/// An endpoint, and the memory that its messages leave from and land in.
pub struct Talker {
    pub endpoint: Endpoint,
    /// On the heap and registered, as are the buffers.
    texts: [Buffer; 2],
    /// Away while a request has them.
    buffers: [Option<Buffer>; 2],
    receives: u64,
}

impl Talker {
    pub fn new(mut endpoint: Endpoint, seed: u64) -> Result<Self> {
        let mut random = Random(!seed);
        let text: Vec<_> =
            (0..(LONGEST + OFFSETS) / 8).flat_map(|_| random.next().to_le_bytes()).collect();
        let mut registered = endpoint.alloc(text.len())?;
        registered.copy_from_slice(&text);
        let buffers = [vec![0; LONGEST].into(), endpoint.alloc(LONGEST)?].map(Some);
        Ok(Self { endpoint, texts: [text.into(), registered], buffers, receives: 0 })
    }

    pub fn send(&mut self, peer: PeerId, stream: &mut Stream) -> Result<()> {
        let message = stream.next();
        let memory = usize::from(message.registered);
        let bytes = &self.texts[memory][message.offset..][..message.len];
        let mut envelope = Envelope::new(peer, message.tag);
        envelope = message.data.map_or(envelope, |data| envelope.data(data));
        if message.synchronous {
            return self.endpoint.send_with(envelope.synchronous(), bytes, None);
        }
        match (message.blocking, message.data) {
            (true, None) => self.endpoint.send(peer, message.tag, bytes),
            (true, Some(_)) => self.endpoint.send_with(envelope, bytes, None),
            (false, _) => {
                let mut buffer = self.buffers[memory].take().expect("no request is under way");
                buffer.set_len(bytes.len())?;
                buffer.copy_from_slice(bytes);
                let request = self.endpoint.start_send(envelope, buffer);
                let completion = self.endpoint.wait(request, None)?;
                self.put_back(memory, completion.buffer)?;
                completion.result.map(drop)
            }
        }
    }

    /// Receives a message, for [`Talker::verify`] to check.
    pub fn recv(&mut self, wanted: Match, timeout: Option<Duration>) -> Result<Status> {
        self.receives += 1;
        let memory = self.last_memory();
        let buffer = &mut self.buffers[memory];
        if timeout.is_none() && self.receives.is_multiple_of(61) {
            let buffer = buffer.take().expect("no request is under way");
            let request = self.endpoint.start_recv(wanted, buffer);
            let completion = self.endpoint.wait(request, None)?;
            self.put_back(memory, completion.buffer)?;
            return completion.result;
        }
        let buffer = buffer.as_mut().expect("no request is under way");
        match timeout {
            Some(timeout) => self.endpoint.recv_timeout(wanted, buffer, timeout),
            None => self.endpoint.recv(wanted, buffer),
        }
    }

    /// Checks that the message that was received last is the next of `stream`, in every byte.
    pub fn verify(&self, status: &Status, stream: &mut Stream) -> Result<(), Problem> {
        let buffer = self.buffers[self.last_memory()].as_ref().expect("no request is under way");
        compare(status, &buffer[..status.len], &stream.next(), &self.texts[0])
    }

    fn last_memory(&self) -> usize {
        (self.receives % 2) as usize
    }

    fn put_back(&mut self, memory: usize, buffer: Option<Buffer>) -> Result<()> {
        self.buffers[memory].insert(buffer.expect("a request's own buffer")).set_len(LONGEST)
    }
}

fn compare(status: &Status, got: &[u8], due: &Message, text: &[u8]) -> Result<(), Problem> {
    let (Status { tag, len, data, .. }, bytes) = (*status, &text[due.offset..][..due.len]);
    if tag != due.tag {
        return Err(Problem::loss(format_args!("message {tag} came when {} was due", due.tag)));
    }
    if (len, data) != (due.len, due.data) {
        return Err(Problem::corruption(format_args!(
            "message {tag} has {len} bytes and side data {data:x?}, not {} and {:x?}",
            due.len, due.data
        )));
    }
    if got != bytes {
        let at = got.iter().zip(bytes).take_while(|(got, sent)| got == sent).count();
        return Err(Problem::corruption(format_args!(
            "byte {at} of {len} of message {tag} is wrong"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use eagerlink::Config;

    use super::*;

    #[test]
    fn a_wrong_byte_a_wrong_length_and_a_gap_are_each_found() {
        let mut endpoint = Endpoint::open(Config::default().device("shm")).unwrap();
        let me = endpoint.add_peer(&endpoint.address()).unwrap();
        let mut talker = Talker::new(endpoint, 1).unwrap();
        let stream = || Stream::pair(1, 0).0;
        talker.send(me, &mut stream()).unwrap();
        let status = talker.recv(Match::any(), None).unwrap();
        let verdict = |talker: &Talker, status| {
            talker.verify(&status, &mut stream()).err().map(|problem| problem.kind)
        };
        assert_eq!(verdict(&talker, status), None);
        let (mut later, mut shorter) = (status, status);
        (later.tag, shorter.len) = (1, status.len - 1);
        assert_eq!(verdict(&talker, later).as_deref(), Some("loss"));
        assert_eq!(verdict(&talker, shorter).as_deref(), Some("corruption"));
        talker.buffers[talker.last_memory()].as_mut().unwrap()[status.len - 1] ^= 1;
        assert_eq!(verdict(&talker, status).as_deref(), Some("corruption"));
    }
}
