//! What the two ping-pongs share: the flags, the exchange of addresses over TCP, and the game.
//! All three follow rdma-core's `ibv_rc_pingpong` and `ibv_ud_pingpong`.

use std::{
    env,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::ExitCode,
    time::{Duration, Instant},
};

use eagerlink::{
    units::{Gid, Lid},
    verbs::{
        Buffer, CompletionQueue, Device, Init, Kind, Operation, PortAddress, PostError, QpAddress,
        QueuePair,
    },
};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: [-d DEVICE] [-g GID_INDEX] [-p TCP_PORT] [-s BYTES] [-n ROUND_TRIPS] [HOST]
Without HOST it is the server. The default device is the first adapter, or else shm.";

/// `LID:QPN:PSN:GID` in hex, and a NUL.
const ADDRESS_LEN: usize = 52;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Game {
    pub device: Device,
    size: usize,
    round_trips: u32,
    port: u16,
    server: Option<String>,
}

/// Reads the flags, opens the device and calls `play`.
pub fn run(default_size: usize, play: fn(&Game) -> Result) -> ExitCode {
    let (error, code) = match Game::from_arguments(default_size).map(|game| play(&game)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (error.to_string(), 1),
        Err(error) => (format!("{error}\n{USAGE}"), 2),
    };
    eprintln!("{error}");
    ExitCode::from(code)
}

impl Game {
    fn from_arguments(mut size: usize) -> Result<Self> {
        let (mut options, mut name) = (Device::options(), None);
        let (mut round_trips, mut port, mut server) = (1000, 18515, None);
        let mut arguments = env::args().skip(1);
        while let Some(flag) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{flag} needs a value"));
            let not_a_number = |error| format!("{flag} takes a number: {error}");
            match flag.as_str() {
                "-d" => name = Some(value()?),
                "-g" => options = options.gid_index(value()?.parse().map_err(not_a_number)?),
                "-p" => port = value()?.parse().map_err(not_a_number)?,
                "-s" => size = value()?.parse().map_err(not_a_number)?,
                "-n" => round_trips = value()?.parse().map_err(not_a_number)?,
                host if !host.starts_with('-') && server.is_none() => server = Some(flag),
                _ => return Err(format!("unexpected argument {flag}").into()),
            }
        }
        let device = match name {
            Some(name) => options.open(&name)?,
            None => options.open_adapter()?.map_or_else(|| options.open("shm"), Ok)?,
        };
        Ok(Self { device, size, round_trips, port, server })
    }

    /// Posts the first receives, swaps addresses with the peer, and calls `ready` with the peer's.
    /// The server does that before it answers, so the client's first message is not early.
    pub fn meet<K: Kind, T>(
        &self,
        mut qp: QueuePair<K, Init>,
        ready: impl FnOnce(QueuePair<K, Init>, QpAddress) -> eagerlink::Result<T>,
    ) -> Result<T> {
        let pool = self.device.buffer_pool(4, self.size.max(1))?;
        while let Some(buffer) = pool.take() {
            qp.receive(0, buffer)?;
        }
        let mine = qp.address();
        println!("  local address:  {mine}");
        let mut stream = match &self.server {
            Some(host) => TcpStream::connect((host.as_str(), self.port))
                .map_err(|error| format!("cannot connect to {host}:{}: {error}", self.port))?,
            None => TcpListener::bind(("0.0.0.0", self.port))?.accept()?.0,
        };
        stream.set_read_timeout(Some(PATIENCE))?;
        if self.server.is_some() {
            stream.write_all(encode(&mine).as_bytes())?;
        }
        let mut text = [0; ADDRESS_LEN];
        stream.read_exact(&mut text)?;
        let theirs = decode(&text).ok_or("the peer did not send an address")?;
        println!("  remote address: {theirs}");
        let outcome = ready(qp, theirs)?;
        if self.server.is_some() {
            stream.write_all(b"done\0")?;
        } else {
            stream.write_all(encode(&mine).as_bytes())?;
            stream.read_exact(&mut [0; 5])?;
        }
        Ok(outcome)
    }

    /// The client sends first, and each side answers what it gets.
    pub fn play<K: Kind>(
        &self,
        qp: &mut QueuePair<K>,
        cq: &mut CompletionQueue,
        send: impl Fn(&mut QueuePair<K>, Buffer) -> std::result::Result<(), PostError>,
    ) -> Result {
        let mut ball = self.device.buffer(self.size.max(1))?;
        ball.set_len(self.size)?;
        // `None` while the device has it.
        let mut ball = Some(ball);
        let head_start = u32::from(self.server.is_some());
        let (mut sent, mut received, started) = (0, 0, Instant::now());
        while sent < self.round_trips || received < self.round_trips {
            let my_turn = sent < self.round_trips && sent < received + head_start;
            if let Some(ball) = ball.take_if(|_| my_turn) {
                send(qp, ball)?;
            }
            let completion = cq.wait(PATIENCE)?;
            completion.result()?;
            if completion.operation() == Operation::Send {
                (ball, sent) = (completion.into_buffer(), sent + 1);
            } else {
                qp.receive(0, completion.into_buffer().ok_or("a receive without a buffer")?)?;
                received += 1;
            }
        }
        let (seconds, trips) = (started.elapsed().as_secs_f64(), f64::from(self.round_trips));
        let bytes = 2.0 * trips * self.size as f64;
        println!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", bytes * 8e-6 / seconds);
        println!("{trips} iters in {seconds:.2} seconds = {:.2} usec/iter", seconds * 1e6 / trips);
        Ok(())
    }
}

fn encode(address: &QpAddress) -> String {
    let port = address.port();
    let gid = if port.is_global() { u128::from_be_bytes(port.gid().to_bytes()) } else { 0 };
    format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", port.lid().get(), address.number(), address.psn())
}

fn decode(text: &[u8; ADDRESS_LEN]) -> Option<QpAddress> {
    let mut fields = str::from_utf8(text).ok()?.trim_end_matches('\0').split(':');
    let mut field = || u128::from_str_radix(fields.next()?, 16).ok();
    let (lid, number, psn) = (field()?.try_into().ok()?, field()?, field()?);
    let port = PortAddress::new(Lid::new(lid), Gid::from_bytes(field()?.to_be_bytes()));
    QpAddress::new(port, number.try_into().ok()?, psn.try_into().ok()?).ok()
}
