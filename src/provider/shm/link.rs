//! One remote context, and what is mapped of it.

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering, fence},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{
    client::{Client, IDLE_SWEEPS, Waiter, peer_failure},
    hub::Hub,
    layout::Phase,
    offers::Claim,
    peer_memory::{PeerMemory, Window},
    remote::RemoteInbox,
    socket::{Message, Received, WakeSocket, is_transient, topic},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        attributes::{Event, QpState},
        pages::unfit,
    },
    units::Gid,
};

/// How long the calls that do wait give a peer's service thread to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// A context's links. Upgrade them only after unlocking, because dropping a link takes the lock.
#[derive(Default)]
pub(super) struct Links {
    by_gid: HashMap<Gid, Weak<Link>>,
    by_serial: HashMap<u32, Weak<Link>>,
}

impl Links {
    pub fn by_serial(&self, serial: u32) -> Weak<Link> {
        self.by_serial.get(&serial).cloned().unwrap_or_default()
    }

    pub fn all(&self) -> Vec<Weak<Link>> {
        self.by_serial.values().cloned().collect()
    }
}

/// The peer's first answer.
pub(super) struct Greeting {
    pub memory: PeerMemory,
    /// What the peer knows this link by.
    pub client: u32,
}

pub(super) struct Link {
    pub gid: Gid,
    pub gone: AtomicBool,
    pub hub: Arc<Hub>,
    all: Arc<Mutex<Links>>,
    serial: u32,
    greeting: OnceLock<Arc<Greeting>>,
    /// Never held across a wait or a copy.
    state: Mutex<State>,
    answered: Condvar,
}

struct State {
    client: Client,
    /// Each with the sweeps since it was last asked for.
    inboxes: BTreeMap<u32, (Arc<RemoteInbox>, u8)>,
    windows: BTreeMap<u32, Arc<Window>>,
    /// At this many windows the dead ones are looked for, without waiting for a sweep.
    crowded: usize,
    /// Keeps the link from a `resolve` until its use, with the sweeps since.
    lease: Option<(Arc<Link>, u8)>,
    /// A `resolve` said no, and is owed a readable event descriptor.
    resolving: bool,
}

impl Link {
    /// The link to `gid`. Its first use finds out whether anybody is there.
    pub fn to(hub: &Arc<Hub>, all: &Arc<Mutex<Links>>, gid: Gid) -> Result<Arc<Self>> {
        hub.check_owner("reach a peer")?;
        let mut links = all.lock();
        if let Some(known) = links.by_gid.get(&gid).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let serial = hub.serial();
        let client = Client::new(hub.clone(), gid, serial.into())?;
        let (inboxes, windows, greeting, answered) = Default::default();
        let state = State { client, inboxes, windows, crowded: 0, lease: None, resolving: false };
        let (hub, gone, state) = (hub.clone(), AtomicBool::new(false), Mutex::new(state));
        let link =
            Arc::new(Self { gid, gone, hub, all: all.clone(), serial, greeting, state, answered });
        links.by_gid.insert(gid, Arc::downgrade(&link));
        links.by_serial.insert(serial, Arc::downgrade(&link));
        if links.by_serial.len() == 1 {
            // It starts sweeping.
            link.hub.nudge.set();
        }
        Ok(link)
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    /// Whether queue pair `number` is mapped. If not, it has been asked for.
    pub fn resolve(self: &Arc<Self>, number: u32) -> Result<bool> {
        let state = &mut *self.state.lock();
        let found = self.find_inbox(state, number).map(|found| found.is_some());
        self.renew_lease(state);
        state.resolving |= matches!(found, Ok(false));
        found
    }

    /// Waits for the peer's first answer. `PeerFailed` means that nobody is there.
    pub fn await_greeting(&self) -> Result<Arc<Greeting>> {
        self.wait_for(|state| Ok(self.find_greeting(state)?.cloned()))
    }

    /// Waits for the mapping of queue pair `number`. `PeerFailed` means that there is none.
    pub fn await_inbox(&self, number: u32) -> Result<Arc<RemoteInbox>> {
        self.wait_for(|state| self.find_inbox(state, number))
    }

    /// The mapping of queue pair `number`, or `None` having asked for it.
    pub fn inbox(self: &Arc<Self>, number: u32) -> Option<Arc<RemoteInbox>> {
        let state = &mut *self.state.lock();
        let found = self.find_inbox(state, number).ok().flatten();
        if found.is_none() {
            // Otherwise a caller that makes an address handle for each datagram would lose them all.
            self.renew_lease(state);
        }
        found
    }

    fn renew_lease(self: &Arc<Self>, state: &mut State) {
        state.lease = state.client.check().is_ok().then(|| (self.clone(), 0));
    }

    /// The mapping of `key`, or `None` having asked for it; `waiter` goes on when it has come.
    pub fn window(
        &self,
        key: u32,
        waiter: Option<&Weak<dyn Waiter>>,
    ) -> Result<Option<Arc<Window>>> {
        let mut state = self.state.lock();
        match state.windows.get(&key) {
            Some(window) => Ok(Some(window.clone())),
            None => state.client.ask(Message::new(topic::REGION, key), waiter).map(|_| None),
        }
    }

    /// The answer to a read, a write or an atomic, or `None` having asked for it with that `body`.
    pub fn ask(
        &self,
        question: Message,
        body: impl FnOnce() -> Vec<u8>,
        waiter: &Weak<dyn Waiter>,
    ) -> Result<Option<Vec<u8>>> {
        self.state.lock().client.ask_with(question, body, Some(waiter))
    }

    fn find_greeting(&self, state: &mut State) -> Result<Option<&Arc<Greeting>>> {
        state.client.check()?;
        if self.greeting.get().is_none() {
            state.client.ask(Message::new(topic::DIRECTORY, 0), None)?;
        }
        Ok(self.greeting.get())
    }

    fn find_inbox(&self, state: &mut State, number: u32) -> Result<Option<Arc<RemoteInbox>>> {
        let greeted = self.find_greeting(state)?.is_some();
        if let Some((inbox, sweeps)) = state.inboxes.get_mut(&number) {
            *sweeps = 0;
            if inbox.is_destroyed() {
                return Err(peer_failure(self.gid, "it has destroyed that queue pair"));
            }
            return Ok(greeted.then(|| inbox.clone()));
        }
        state.client.ask(Message::new(topic::MAILBOX, number), None).map(|_| None)
    }

    /// Patience runs from when the peer fell silent, so a stopped peer is waited for only once.
    fn wait_for<T>(&self, find: impl Fn(&mut State) -> Result<Option<T>>) -> Result<T> {
        let (mut state, mut has_slept) = (self.state.lock(), false);
        loop {
            if let Some(found) = find(&mut state).inspect_err(|_| state.client.forget_failures())? {
                return Ok(found);
            }
            let silence = state.client.silent_since().map_or(PATIENCE, |since| since.elapsed());
            if silence < PATIENCE {
                self.answered.wait_for(&mut state, PATIENCE - silence);
                has_slept = true;
            } else if std::mem::take(&mut has_slept) {
                // It may be this process that was stopped, with the answer waiting for its service thread.
                self.answered.wait_for(&mut state, PATIENCE / 10);
            } else {
                let message = format!(
                    "cannot reach {} on shm: its process lives, but has not answered for {PATIENCE:?}",
                    self.gid
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
        }
    }

    /// For the service thread: takes an answer, or finds the connection closed.
    pub fn receive(&self) {
        let mut state = self.state.lock();
        let Some((question, answer)) = state.client.receive() else {
            return self.check_connection(&mut state);
        };
        drop(state);
        let body = answer.and_then(|answer| self.adopt(question, answer)).transpose();
        let mut state = self.state.lock();
        let waiters = state.client.settle(question, body);
        self.announce(&mut state);
        drop(state);
        waiters.iter().filter_map(Weak::upgrade).for_each(|queue| queue.resume());
    }

    /// Maps what `answer` hands over, or returns its bytes.
    fn adopt(&self, question: Message, answer: Received) -> Result<Option<Vec<u8>>> {
        let (id, files): (_, Vec<_>) =
            (question.id, answer.files.iter().map(OwnedFd::as_fd).collect());
        match (question.topic, &files[..]) {
            (topic::DIRECTORY, &[directory]) => {
                let client = u32::from_ne_bytes(answer.body.try_into().map_err(|_| unfit())?);
                let memory = PeerMemory::adopt(directory, self.state.lock().client.process())?;
                let _ = self.greeting.set(Arc::new(Greeting { memory, client }));
            }
            (topic::MAILBOX, &[directory, mailbox, ref offers @ ..]) => {
                let inbox = RemoteInbox::adopt(id, directory, mailbox, offers.first().copied())?;
                self.state.lock().inboxes.insert(id, (Arc::new(inbox), 0));
            }
            (topic::REGION, &[file]) => {
                let window = self.greeting.get().ok_or_else(unfit)?.memory.map(id, file)?;
                let mut state = self.state.lock();
                if state.windows.len() >= state.crowded {
                    self.unmap_dead_windows(&mut state);
                }
                state.windows.insert(id, Arc::new(window));
                state.client.tell(Message::new(topic::MAPPED, id));
            }
            (topic::READ | topic::ATOMIC, _) if answer.body.len() == question.len as usize => {
                return Ok(Some(answer.body));
            }
            (topic::WRITE, _) => return Ok(Some(Vec::new())),
            _ => return Err(unfit()),
        }
        Ok(None)
    }

    fn announce(&self, state: &mut State) {
        self.answered.notify_all();
        if std::mem::take(&mut state.resolving) {
            self.hub.signal();
        }
    }

    /// For the service thread: sends what could not be sent before.
    pub fn retry(&self) {
        let mut state = self.state.lock();
        state.client.flush();
        self.check_connection(&mut state);
    }

    fn check_connection(&self, state: &mut State) {
        if state.client.check().is_ok() || self.gone.swap(true, Ordering::SeqCst) {
            return;
        }
        (state.inboxes, state.windows) = Default::default();
        // Otherwise the lease keeps the reason for the next `resolve`.
        if self.greeting.get().is_some() {
            state.lease = None;
            self.hub.raise(Event::PeerGone(self.gid));
        }
        self.announce(state);
    }

    /// For the service thread: unmaps what the peer has given up, and what nobody came for. A
    /// request that is using a mapping keeps it that long.
    pub fn sweep(&self) {
        let state = &mut *self.state.lock();
        self.unmap_dead_windows(state);
        let is_recent = |sweeps: &mut u8| {
            *sweeps = sweeps.saturating_add(1);
            *sweeps <= IDLE_SWEEPS
        };
        let is_in_use =
            |inbox: &Arc<RemoteInbox>| inbox.takes_datagrams() || Arc::strong_count(inbox) > 1;
        state.inboxes.retain(|_, (inbox, sweeps)| {
            !inbox.is_destroyed() && (is_recent(sweeps) || is_in_use(inbox))
        });
        if state.client.silent_since().is_none() {
            state.lease.take_if(|(_, sweeps)| !is_recent(sweeps));
        }
        state.client.sweep();
    }

    fn unmap_dead_windows(&self, state: &mut State) {
        let Some(greeting) = self.greeting.get() else { return };
        state.windows.retain(|&key, _| greeting.memory.key(key).is_ok_and(|it| it.is_live(key)));
        state.crowded = 2 * state.windows.len();
    }

    /// For the service thread, as it ends.
    pub fn end_lease(&self) {
        self.state.lock().lease = None;
    }

    /// Takes the next receive that is posted at `remote`.
    #[inline]
    pub fn claim(&self, remote: &RemoteInbox, epoch: u32) -> Option<Claim> {
        let offers = &remote.offers;
        let claim = offers.claim(epoch)?;
        if offers.is_below_limit(claim) {
            self.tell_of_limit(offers.id(), claim);
        }
        Some(claim)
    }

    #[cold]
    fn tell_of_limit(&self, queue: u32, claim: Claim) {
        let note = Message { address: claim.ticket, ..Message::new(topic::LIMIT_REACHED, queue) };
        self.state.lock().client.tell(note);
    }

    /// Makes the owner of `remote` look at what was just staged.
    #[inline]
    pub fn notify(&self, remote: &RemoteInbox, urgent: bool) {
        // Pairs with the fences after the owner clears `hot` and after it arms the doorbell.
        fence(Ordering::SeqCst);
        let doorbell = &*remote.doorbell;
        if remote.header().hot.load(Ordering::Relaxed) == 0 {
            doorbell.ring(remote.header().member.load(Ordering::Relaxed));
        }
        doorbell.trip(urgent, || self.wake(doorbell.channel()));
    }

    /// Fails `remote`, as its adapter would on a bad request. `why` is a [`topic`].
    #[cold]
    pub fn fail(&self, remote: &RemoteInbox, epoch: u32, why: u16) {
        let unchanged = |phase: Phase| phase.epoch() == epoch && phase.receives();
        if remote.header().enter(QpState::Error, unchanged) {
            remote.doorbell.ring(remote.header().member.load(Ordering::Relaxed));
            self.notify(remote, true);
            self.tell(why, remote.number);
        }
    }

    /// Tells the peer's service thread something that needs no answer.
    #[cold]
    pub fn tell(&self, topic: u16, id: u32) {
        self.state.lock().client.tell(Message::new(topic, id));
    }

    /// Makes the peer's completion channel readable.
    #[cold]
    pub fn wake(&self, channel: u32) {
        if self.hub.waker.wake(self.gid, channel).is_err_and(|cause| is_transient(&cause)) {
            // Unread wakes count against their sender, so the fault may lie with other sleepers.
            // A new socket is refused only if this channel is full, and so readable already.
            match WakeSocket::new() {
                Ok(waker) => drop(waker.wake(self.gid, channel)),
                Err(_) => self.tell(topic::WAKE, 0),
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.hub.is_inherited() {
            return;
        }
        let mut links = self.all.lock();
        links.by_serial.remove(&self.serial);
        if links.by_gid.get(&self.gid).is_some_and(|link| link.strong_count() == 0) {
            links.by_gid.remove(&self.gid);
        }
    }
}
