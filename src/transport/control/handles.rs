//! Address handles: one for each remote port, while any of its endpoints is a peer.
//!
//! On RoCE making one waits for ARP, which takes a second if the host is down or on another network. So
//! short-lived threads make them, and the control task goes on answering meanwhile.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
    thread::JoinHandle,
    time::Duration,
};

use crate::{
    Result,
    verbs::{
        Device, LinkLayer,
        raw::{AddressHandle, Path, Time, Waiter, spawn_without_signals},
    },
};

const MOST_THREADS: usize = 16;
/// How long an outcome is kept for those who asked. A failure stands for as long.
const KEPT: Duration = Duration::from_millis(250);

type Outcome = Result<Arc<dyn AddressHandle>>;

pub(super) struct Handles {
    device: Device,
    known: HashMap<Path, Weak<dyn AddressHandle>>,
    pending: HashMap<Path, Arc<OnceLock<Outcome>>>,
    /// Pending ones that have no thread yet. They keep their order, so dead hosts starve nobody.
    waiting: VecDeque<Path>,
    threads: HashMap<Path, JoinHandle<()>>,
    recent: HashMap<Path, (Time, Outcome)>,
}

impl Handles {
    pub fn new(device: Device) -> Self {
        let (known, pending, waiting, threads, recent) = Default::default();
        Self { device, known, pending, waiting, threads, recent }
    }

    /// `None` while it is being made. `task` is woken when it is time to ask again.
    pub fn get(
        &mut self,
        path: &Path,
        task: &Arc<dyn Waiter>,
    ) -> Result<Option<Arc<dyn AddressHandle>>> {
        if let Some(handle) = self.known.get(path).and_then(Weak::upgrade) {
            return Ok(Some(handle));
        } else if let Some((_, outcome)) = self.recent.get(path) {
            return outcome.clone().map(Some);
        } else if self.device.link_layer() != LinkLayer::Ethernet {
            let made = self.device.domain().clone().create_ah(path);
            return made.inspect(|handle| self.note(*path, handle)).map(Some);
        }
        self.pending.entry(*path).or_insert_with(|| {
            self.waiting.push_back(*path);
            Arc::default()
        });
        while let Some(path) = self.waiting.pop_front_if(|_| self.threads.len() < MOST_THREADS) {
            let (domain, place, task) =
                (self.device.domain().clone(), self.pending[&path].clone(), task.clone());
            let make = move || {
                place.get_or_init(|| domain.create_ah(&path));
                task.wake();
            };
            match spawn_without_signals("eagerlink-arp", make.clone()) {
                Ok(thread) => _ = self.threads.insert(path, thread),
                Err(_) => make(),
            }
        }
        Ok(None)
    }

    /// Takes in what the threads have made. Call it before asking again.
    pub fn collect(&mut self, now: Time) {
        self.recent.retain(|_, (until, _)| *until > now);
        let ended: Vec<_> = self.pending.extract_if(|_, outcome| outcome.get().is_some()).collect();
        for (path, outcome) in ended {
            self.threads.remove(&path).map(JoinHandle::join);
            let Some(outcome) = outcome.get() else { continue };
            outcome.iter().for_each(|handle| self.note(path, handle));
            self.recent.insert(path, (now + KEPT, outcome.clone()));
        }
    }

    fn note(&mut self, path: Path, handle: &Arc<dyn AddressHandle>) {
        if self.known.len() == self.known.capacity() {
            self.known.retain(|_, handle| handle.strong_count() != 0);
            self.known.reserve(self.known.len());
        }
        self.known.insert(path, Arc::downgrade(handle));
    }

    /// For when a path may no longer mean what it did.
    pub fn clear(&mut self) {
        self.threads.drain().for_each(|(_, thread)| drop(thread.join()));
        (self.known, self.pending, self.waiting, self.recent) = Default::default();
    }
}

/// The kernel bounds the wait.
impl Drop for Handles {
    fn drop(&mut self) {
        self.clear();
    }
}
