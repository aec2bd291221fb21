//! A seeded fabric inside one process, on a virtual clock.
//!
//! All state is one [`world::World`] behind one lock, changed by calls and by timed events. A
//! message goes from `transmit` over the `wire` to `receive`. The rules of a reliable connection
//! are in `requester` and `responder`, which touch neither memory nor the clock. `clock` lets time
//! pass, and `device`, `handles` and `scheduler` put the provider seam on top.

mod agenda;
mod clock;
mod completion;
mod context;
mod device;
mod handles;
mod memory;
mod options;
mod packet;
mod queue_pair;
mod queues;
mod random;
mod receive;
mod requester;
mod responder;
mod scheduler;
mod table;
#[cfg(test)]
mod tests;
mod transmit;
mod wakeups;
mod wire;
mod world;

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;

use super::Context;
use crate::{Error, ErrorKind, Result};
pub(crate) use clock::Fabric;
use options::{AdapterOptions, FabricOptions, Options};
pub use world::Counters;
pub use world::Resources;

/// How a device name finds its fabric.
#[derive(PartialEq)]
enum Key {
    Number(u64),
    Options(FabricOptions),
}

struct Entry {
    key: Key,
    fabric: Weak<Fabric>,
    defaults: AdapterOptions,
}

static FABRICS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// Makes a fabric that only `sim:fabric=NUMBER` joins, and returns that number too.
pub(crate) fn isolated(options: &str) -> Result<(u64, Arc<Fabric>)> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let options = Options::parse(options, AdapterOptions::default())?;
    if options.join.is_some() {
        return Err(Error::invalid("a new fabric cannot take the sim option `fabric`"));
    }
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let fabric = Fabric::new(options.fabric);
    enter(&mut FABRICS.lock(), Key::Number(number), &fabric, options.adapter);
    Ok((number, fabric))
}

/// Adds an adapter to the fabric that the options name.
pub(crate) fn open(text: &str) -> Result<Arc<dyn Context>> {
    let options = Options::parse(text, AdapterOptions::default())?;
    let (fabric, defaults) = find(&options)?;
    let name = if text.is_empty() { "sim".into() } else { format!("sim:{text}") };
    device::open(fabric, name, Options::parse(text, defaults)?.adapter)
}

fn find(options: &Options) -> Result<(Arc<Fabric>, AdapterOptions)> {
    let key = options.join.map_or(Key::Options(options.fabric), Key::Number);
    let mut fabrics = FABRICS.lock();
    let mut matching = fabrics.iter().filter(|entry| entry.key == key);
    if let Some(found) = matching.find_map(|entry| Some((entry.fabric.upgrade()?, entry.defaults)))
    {
        return Ok(found);
    }
    if let Key::Number(number) = key {
        let message = format!(
            "this process has no simulated fabric {number}; keep its `eagerlink::sim::Fabric` alive"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    let (fabric, defaults) = (Fabric::new(options.fabric), AdapterOptions::default());
    enter(&mut fabrics, key, &fabric, defaults);
    Ok((fabric, defaults))
}

fn enter(fabrics: &mut Vec<Entry>, key: Key, fabric: &Arc<Fabric>, defaults: AdapterOptions) {
    fabrics.retain(|entry| entry.fabric.strong_count() > 0);
    fabrics.push(Entry { key, fabric: Arc::downgrade(fabric), defaults });
}
