//! Ping-pong by RDMA read and write over rdma_cm, as client or server of rdma-core's `rping`.
//!
//! ```text
//! cargo run --example rping -- -s -a 192.0.2.1
//! cargo run --example rping -- -c -a 192.0.2.1 -C 10 -v
//! ```
//!
//! For each ping the client says where its text is, and the server reads it. The client then says
//! where the echo should go, and the server writes it there. A send follows each step.
#![forbid(unsafe_code)]

use std::{env, error::Error, process::ExitCode, time::Duration};

use eagerlink::{
    ErrorKind,
    verbs::{
        BufferPool, Completion, CompletionQueue, Device, Init, Operation, QueuePair, Rc,
        RemoteAccess, RemoteMemory, Request, Status,
        cm::{Connection, Listener, Route},
    },
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: rping -s|-c -a ADDRESS [-p PORT] [-C PINGS] [-S BYTES] [-v]";
const TIMEOUT: Duration = Duration::from_secs(30);

/// `rping`'s own limits on a ping's size.
const SIZES: std::ops::RangeInclusive<usize> = 23..=65535;

/// Every send is an address, a key and a length, big-endian.
const NOTICE_BYTES: usize = 16;

struct Options {
    server: bool,
    address: String,
    port: u16,
    pings: u64,
    size: usize,
    verbose: bool,
}

fn main() -> ExitCode {
    let options = match options() {
        Ok(options) => options,
        Err(error) => {
            eprintln!("rping: {error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    match if options.server { serve(&options) } else { ping(&options) } {
        Ok(pings) => println!("{pings} pings"),
        Err(error) => {
            eprintln!("rping: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn ping(options: &Options) -> Result<u64> {
    let route = Route::resolve((options.address.as_str(), options.port), TIMEOUT)?;
    let device = Device::open(route.device_name())?;
    let mut session = Session::new(&device, |qp| Ok(route.connect(qp, &[], TIMEOUT)?))?;
    let source = device.expose(options.size, RemoteAccess::READ)?;
    let sink = device.expose(options.size, RemoteAccess::WRITE)?;
    for number in 0..options.pings {
        let letters = (b'A'..=b'z').cycle().skip((number % 58) as usize);
        let label = format!("rdma-ping-{number}: ").into_bytes();
        let text: Vec<u8> =
            label.into_iter().chain(letters).take(options.size - 1).chain([0]).collect();
        source.write(0, &text)?;
        for memory in [&source, &sink] {
            session.send(memory.remote())?;
            session.receive()?.ok_or("the server disconnected")?;
        }
        let mut echo = vec![0; options.size];
        sink.read(0, &mut echo)?;
        if echo != text {
            return Err(format!("the echo of ping {number} differs").into());
        }
        if options.verbose {
            println!("ping data: {}", printable(&echo));
        }
    }
    session.connection.disconnect()?;
    Ok(options.pings)
}

fn serve(options: &Options) -> Result<u64> {
    let mut listener = Listener::bind((options.address.as_str(), options.port))?;
    println!("listening on {}", listener.local_addr());
    let request = listener.next_request(Duration::MAX)?;
    let device = Device::open(request.device_name())?;
    let mut text = device.buffer(*SIZES.end())?;
    let mut session = Session::new(&device, |qp| Ok(request.accept(qp, &[], TIMEOUT)?))?;
    let go_ahead = RemoteMemory::new(0, 0, 0);
    let mut pings = 0;
    while let Some(source) = session.receive()? {
        session.connection.queue_pair_mut().post(Request::read(text, source))?;
        text = session.finish(Operation::Read)?.into_buffer().ok_or("the buffer is missing")?;
        if options.verbose {
            println!("server ping data: {}", printable(&text));
        }
        session.send(go_ahead)?;

        let sink = session.receive()?.ok_or("the client disconnected within a ping")?;
        session.connection.queue_pair_mut().post(Request::write(text, sink))?;
        text = session.finish(Operation::Write)?.into_buffer().ok_or("the buffer is missing")?;
        session.send(go_ahead)?;
        pings += 1;
    }
    Ok(pings)
}

struct Session {
    connection: Connection,
    sends: CompletionQueue,
    receives: CompletionQueue,
    notices: BufferPool,
}

impl Session {
    fn new(
        device: &Device,
        connect: impl FnOnce(QueuePair<Rc, Init>) -> Result<Connection>,
    ) -> Result<Self> {
        let (sends, receives) = (device.completion_queue(4)?, device.completion_queue(1)?);
        let mut qp = device
            .queue_pair::<Rc>()
            .send_depth(4)
            .receive_depth(1)
            .build_split(&sends, &receives)?;
        qp.receive(0, device.buffer(NOTICE_BYTES)?)?;
        let notices = device.buffer_pool(4, NOTICE_BYTES)?;
        Ok(Self { connection: connect(qp)?, sends, receives, notices })
    }

    fn send(&mut self, memory: RemoteMemory) -> Result<()> {
        // Completions of earlier notices give their buffers back to the pool.
        while let Some(completion) = self.sends.poll()? {
            completion.result()?;
        }
        let mut notice = self.notices.take().ok_or("too many sends are in flight")?;
        notice.clear();
        notice.extend_from_slice(&memory.address().to_be_bytes())?;
        notice.extend_from_slice(&memory.rkey().to_be_bytes())?;
        notice.extend_from_slice(&u32::try_from(memory.len())?.to_be_bytes())?;
        Ok(self.connection.queue_pair_mut().post(Request::send(notice))?)
    }

    /// The peer's next notice, or `None` once it has disconnected.
    fn receive(&mut self) -> Result<Option<RemoteMemory>> {
        let completion = loop {
            match self.receives.wait(Duration::from_millis(50)) {
                // A disconnection flushes the receive, which ends this loop.
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    self.connection.wait_for_disconnect(Duration::ZERO)?;
                }
                other => break other?,
            }
        };
        if completion.status() == Status::Flushed && self.connection.wait_for_disconnect(TIMEOUT)? {
            return Ok(None);
        }
        completion.result()?;
        let buffer = completion.into_buffer().ok_or("the buffer is missing")?;
        let notice =
            u128::from_be_bytes(buffer[..].try_into().map_err(|_| "the peer is not rping")?);
        self.connection.queue_pair_mut().receive(0, buffer)?;
        let (address, rkey, len) = ((notice >> 64) as u64, (notice >> 32) as u32, notice as u32);
        Ok(Some(RemoteMemory::new(address, len.into(), rkey)))
    }

    /// Waits for the send queue's `operation`.
    fn finish(&mut self, operation: Operation) -> Result<Completion> {
        loop {
            let completion = self.sends.wait(TIMEOUT)?;
            completion.result()?;
            if completion.operation() == operation {
                return Ok(completion);
            }
        }
    }
}

fn printable(text: &[u8]) -> String {
    let text = text.iter().take_while(|&&byte| byte != 0);
    text.map(|&byte| if byte.is_ascii_graphic() { byte.into() } else { ' ' }).collect()
}

fn options() -> Result<Options> {
    let (mut server, mut address) = (None, None);
    let (mut port, mut pings, mut size, mut verbose) = (7174, u64::MAX, 64, false);
    let mut args = env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned());
    while let Some(flag) = args.next() {
        let mut value = || args.next().ok_or(format!("{flag} needs a value"));
        let bad_number = |error| format!("{flag}: {error}");
        match flag.as_str() {
            "-s" | "-c" => server = Some(flag == "-s"),
            "-a" => address = Some(value()?),
            "-p" => port = value()?.parse().map_err(bad_number)?,
            "-C" => pings = value()?.parse().map_err(bad_number)?,
            "-S" => size = value()?.parse().map_err(bad_number)?,
            "-v" => verbose = true,
            // The client always checks the echo.
            "-V" => {}
            _ => return Err(format!("unknown flag {flag:?}").into()),
        }
    }
    if !SIZES.contains(&size) {
        return Err(format!("-S is {} to {}", SIZES.start(), SIZES.end()).into());
    }
    let server = server.ok_or("give -s or -c")?;
    let address = address.or(server.then(|| "0.0.0.0".into())).ok_or("-c needs -a")?;
    Ok(Options { server, address, port, pings, size, verbose })
}
