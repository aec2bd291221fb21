//! The flags of a soak.

use std::time::Duration;

use clap::value_parser;
use eagerlink::{
    Config, Endpoint, Error, ErrorKind, Result, Transport,
    params::Params,
    units::{parse_duration, parse_size},
};

use super::holdings;
use crate::common::DeviceArgs;

const MESSAGES_PER_WAVE: u64 = 250_000;
const MAX_WAVES: u64 = 100_000;

/// Short, because ranks outnumber cores on a small host.
const SLEEP_AFTER: Duration = Duration::from_micros(500);

/// Verify a long run of messages while peers join, leave, and are stopped and killed, and watch for leaks
#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// Verify at least this many messages
    #[arg(long, value_name = "N", default_value = "100000000", value_parser = parse_count)]
    pub messages: u64,
    /// Peer processes that join and leave in each wave, besides the one that stays
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u64).range(1..=64))]
    pub peers: u64,
    /// Waves of peers; resources are sampled after each [default: one for 250,000 messages, and at
    /// least 8]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(holdings::MIN_SAMPLES..=MAX_WAVES))]
    pub waves: Option<u64>,
    /// Decides the sizes, the bytes, and who leaves when and how
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// Report a hang when no message has moved for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    pub timeout: Duration,
    /// Be the peer with this number
    #[arg(long, hide = true)]
    pub serve: Option<u64>,
    #[command(flatten)]
    pub device: DeviceArgs,
}

impl Args {
    pub fn waves(&self) -> u64 {
        let usual = (self.messages / MESSAGES_PER_WAVE).clamp(holdings::MIN_SAMPLES, MAX_WAVES);
        self.waves.unwrap_or(usual)
    }

    pub fn open(&self, device: Option<&String>, params: Params, by: Transport) -> Result<Endpoint> {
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
