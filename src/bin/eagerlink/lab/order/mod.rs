//! `eagerlink lab order`.

mod probe;
mod report;
mod run;

use eagerlink::{Result, units::parse_size};

use super::ends::{Devices, HostArgs};
use crate::common::{DeviceArgs, Outcome, Output, usage};
use probe::Case;

const COMMAND: &str = "lab order";
const MAX_BYTES: u64 = 1 << 30;
const MAX_CASES: usize = 1024;
const MAX_ITERS: u64 = 1 << 40;

/// Test whether the last byte of an RDMA write can arrive before the rest; exit 1 if it does
///
/// The device under test is the one that receives: --peer-device, or the end with --listen.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    hosts: HostArgs,
    /// Lengths of the writes
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "24,64,256,2K,3900,7900")]
    sizes: Vec<u64>,
    /// Where they land, in bytes from the start of a page
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "0,64,112,127,4085")]
    offsets: Vec<u64>,
    /// Writes for each size and offset
    #[arg(long, value_name = "N", default_value_t = 500)]
    iters: u64,
}

/// The writes of one run.
struct Plan {
    sizes: Vec<u64>,
    offsets: Vec<u64>,
    iters: u64,
}

impl Plan {
    fn new(sizes: Vec<u64>, offsets: Vec<u64>, iters: u64) -> Result<Self> {
        let problem = if !sizes.iter().all(|size| (2..=MAX_BYTES).contains(size)) {
            "--sizes takes 2 bytes to 1G".into()
        } else if offsets.iter().any(|&offset| offset > MAX_BYTES) {
            "--offsets takes 0 to 1G".into()
        } else if !(1..=MAX_CASES).contains(&(sizes.len() * offsets.len())) {
            format!("--sizes and --offsets must make 1 to {MAX_CASES} combinations")
        } else if !(1..=MAX_ITERS).contains(&iters) {
            format!("--iters takes 1 to {MAX_ITERS}")
        } else {
            return Ok(Self { sizes, offsets, iters });
        };
        Err(usage(problem))
    }

    fn cases(&self) -> impl Iterator<Item = Case> {
        self.sizes.iter().flat_map(|&size| {
            self.offsets.iter().map(move |&at| Case { size: size as usize, offset: at as usize })
        })
    }

    fn messages(&self) -> u64 {
        self.cases().count() as u64 * self.iters
    }

    fn memory(&self) -> usize {
        self.cases().map(|case| case.offset + case.size).max().unwrap_or(0)
    }

    /// Calls `one` for each write, and returns for each case how often it said "torn".
    fn count(&self, mut one: impl FnMut(Case, u64) -> Result<bool>) -> Result<Vec<u64>> {
        let mut of_case = |case| (0..self.iters).map(|index| one(case, index).map(u64::from)).sum();
        self.cases().map(&mut of_case).collect()
    }
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let plan = Plan::new(args.sizes.clone(), args.offsets.clone(), args.iters)?;
    let devices = Devices { flags: &args.device.port, params: args.device.params()? };
    let found = match (&args.hosts.listen, &args.hosts.connect) {
        (Some(address), _) => run::listen(&devices.for_two_processes()?, address)?,
        (_, Some(address)) => run::connect(&devices.for_two_processes()?, address, plan)?,
        _ => run::local(&devices.pair()?, plan)?,
    };
    out.report(&found.json(), found.text())?;
    Ok(if found.torn() == 0 { Outcome::Fine } else { Outcome::Problem })
}
