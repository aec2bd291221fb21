//! A peer as its user would name it.

use std::{env, fmt, fs, process};

use crate::transport::wire::Reader;

const LONGEST_NAME: usize = 32;
/// Where launchers put the rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
const NO_RANK: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    id: u32,
    rank: u32,
    /// Printable ASCII, then zeros.
    host: [u8; LONGEST_NAME],
}

impl Process {
    pub fn this() -> Self {
        let name = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let mut host = [0; LONGEST_NAME];
        let printable = name.into_iter().filter(u8::is_ascii_graphic);
        host.iter_mut().zip(printable).for_each(|(to, byte)| *to = byte);
        let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok());
        Self { id: process::id(), rank: rank.unwrap_or(NO_RANK), host }
    }

    fn host(&self) -> &[u8] {
        self.host.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.rank.to_le_bytes());
        bytes.extend(self.id.to_le_bytes().into_iter().chain([self.host().len() as u8]));
        bytes.extend(self.host());
    }

    pub fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let rank = reader.u32()?;
        let (id, len, mut host) = (reader.u32()?, reader.u8()?.into(), [0; LONGEST_NAME]);
        let name =
            reader.0.split_off(..len).filter(|name| name.iter().all(u8::is_ascii_graphic))?;
        host.get_mut(..len)?.copy_from_slice(name);
        Some(Self { id, rank, host })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rank != NO_RANK {
            write!(f, "rank {}, ", self.rank)?;
        }
        write!(f, "process {} on {}", self.id, String::from_utf8_lossy(self.host()))
    }
}
