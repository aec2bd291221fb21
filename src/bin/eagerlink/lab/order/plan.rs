//! The writes of one run.

use eagerlink::{Result, units::parse_size};
use serde::{Deserialize, Serialize};

use crate::common::usage;

const MAX_BYTES: u64 = 1 << 30;
const MAX_CASES: usize = 1024;
const MAX_ITERS: u64 = 1 << 40;

#[derive(Clone, Copy)]
pub struct Case {
    pub size: usize,
    /// From the start of a page.
    pub offset: usize,
}

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
pub struct Plan {
    /// Lengths of the writes
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "24,64,256,2K,3900,7900")]
    pub sizes: Vec<u64>,
    /// Where they land, in bytes from the start of a page
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "0,64,112,127,4085")]
    pub offsets: Vec<u64>,
    /// Writes for each size and offset
    #[arg(long, value_name = "N", default_value_t = 500)]
    pub iters: u64,
    /// Write the other way, to test --device, or the end with --connect
    #[arg(long)]
    pub reverse: bool,
}

impl Plan {
    pub fn check(&self) -> Result<()> {
        let Self { sizes, offsets, iters, .. } = self;
        let problem = if !sizes.iter().all(|size| (2..=MAX_BYTES).contains(size)) {
            "--sizes takes 2 bytes to 1G".into()
        } else if offsets.iter().any(|&offset| offset > MAX_BYTES) {
            "--offsets takes 0 to 1G".into()
        } else if !(1..=MAX_CASES).contains(&(sizes.len() * offsets.len())) {
            format!("--sizes and --offsets must make 1 to {MAX_CASES} combinations")
        } else if !(1..=MAX_ITERS).contains(iters) {
            format!("--iters takes 1 to {MAX_ITERS}")
        } else {
            return Ok(());
        };
        Err(usage(problem))
    }

    pub fn cases(&self) -> impl Iterator<Item = Case> {
        self.sizes.iter().flat_map(|&size| {
            self.offsets.iter().map(move |&at| Case { size: size as usize, offset: at as usize })
        })
    }

    pub fn messages(&self) -> u64 {
        self.cases().count() as u64 * self.iters
    }

    pub fn memory(&self) -> usize {
        self.cases().map(|case| case.offset + case.size).max().unwrap_or(0)
    }

    /// Calls `one` for each write, and returns for each case how often it said "torn".
    pub fn count(&self, mut one: impl FnMut(Case, u64) -> Result<bool>) -> Result<Vec<u64>> {
        let mut of_case = |case| (0..self.iters).map(|index| one(case, index).map(u64::from)).sum();
        self.cases().map(&mut of_case).collect()
    }
}
