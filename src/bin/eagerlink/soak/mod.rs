//! `eagerlink soak`: a long run of verified traffic, with peers that come and go.

mod holdings;
mod hub;
mod peer;
mod report;
mod traffic;

use std::{
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use clap::value_parser;
use eagerlink::{
    Config, Endpoint, Error, ErrorKind, Result, Transport,
    params::Params,
    units::{parse_duration, parse_size},
};

use self::{
    hub::Hub,
    report::{Board, Problem},
};
use crate::common::{DeviceArgs, Outcome, Output, progress};

const MESSAGES_PER_WAVE: u64 = 250_000;
const MAX_WAVES: u64 = 100_000;

/// Short, because ranks outnumber cores on a small host.
const SLEEP_AFTER: Duration = Duration::from_micros(500);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Verify a long run of messages while peers join, leave, and are stopped and killed, and watch for leaks
#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Verify at least this many messages
    #[arg(long, value_name = "N", default_value = "100000000", value_parser = parse_count)]
    messages: u64,
    /// Peer processes that join and leave in each wave, besides the one that stays
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u64).range(1..=64))]
    peers: u64,
    /// Waves of peers; resources are sampled after each [default: one for 250,000 messages, and at
    /// least 8]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(holdings::MIN_SAMPLES..=MAX_WAVES))]
    waves: Option<u64>,
    /// Decides the sizes, the bytes, and who leaves when and how
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Report a hang when no message has moved for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// Be the peer with this number
    #[arg(long, hide = true)]
    serve: Option<u64>,
    #[command(flatten)]
    device: DeviceArgs,
}

impl Args {
    fn waves(&self) -> u64 {
        let usual = (self.messages / MESSAGES_PER_WAVE).clamp(holdings::MIN_SAMPLES, MAX_WAVES);
        self.waves.unwrap_or(usual)
    }

    fn open(&self, device: Option<&String>, params: Params, by: Transport) -> Result<Endpoint> {
        let config = Config::default().params(params).transport(by).sleep_after(SLEEP_AFTER);
        let config = device.into_iter().fold(config, Config::device);
        let gid_index = self.device.port.gid_index.map(u32::from);
        let endpoint = Endpoint::open(gid_index.into_iter().fold(config, Config::gid_index))?;
        if endpoint.devices().any(|device| device.is_simulated()) {
            let message = "soak needs peer processes, which a simulated fabric cannot reach";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(endpoint)
    }
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    let count = parse_size(text).ok().filter(|count| (1..=1 << 48).contains(count));
    count.ok_or("expected a count from 1 to 2^48, such as 1000000 or 64M")
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    if let Some(number) = args.serve {
        return Ok(peer::serve(&args, number));
    }
    let (start, board) = (Instant::now(), Arc::new(Board::new(&args)));
    let hub = Hub::assemble(args.clone(), board.clone())?;
    let problem = watch(hub, &args, &board)?;
    board.publish(problem, start.elapsed(), out)
}

/// Runs the hub on a thread of its own, so that this one can report it if it hangs.
fn watch(hub: Hub, args: &Args, board: &Board) -> Result<Option<Problem>> {
    let (sender, end) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(hub.run().err()))
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")))?;
    let bar = progress("soak", Some(args.messages));
    // Silence is added up, not read off the clock, so that a suspended run is not a hung one.
    let (mut last, mut silence) = (0, Duration::ZERO);
    while silence <= args.timeout {
        match end.recv_timeout(WATCH_INTERVAL) {
            Ok(problem) => return Ok(problem),
            Err(RecvTimeoutError::Disconnected) => return Ok(Some(Problem::failure("a panic"))),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let pulse = board.pulse.load(Relaxed);
        silence = if pulse == last { silence + WATCH_INTERVAL } else { Duration::ZERO };
        last = pulse;
        bar.set_position(board.tally().messages);
    }
    Ok(Some(Problem::hang(format_args!("no message moved for {:?}", args.timeout))))
}
