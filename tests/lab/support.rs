use serde_json::Value;

pub use crate::process::*;

pub const EAGERLINK: &str = env!("CARGO_BIN_EXE_eagerlink");

pub fn lab(arguments: &str) -> Process {
    Process::start(EAGERLINK, &format!("lab {arguments}"))
}

pub fn count(object: &Value, key: &str) -> u64 {
    object[key].as_u64().unwrap_or_else(|| panic!("no count `{key}` in {object}"))
}

/// Loss on the cable from `rxe0` to `rxe1`, until it is dropped.
pub struct Loss;

impl Loss {
    pub fn percent(percent: u32) -> Self {
        Self::by(&format!("netem loss {percent}%"))
    }

    pub fn by(discipline: &str) -> Self {
        run("tc", &format!("qdisc add dev veth0 root {discipline}"));
        Self
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        Process::start("tc", "qdisc del dev veth0 root").wait();
    }
}
