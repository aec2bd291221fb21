//! What the layers come to for one device.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    GateDecision, GateFacts, gate,
    keys::{KEYS, Key, Values},
    value::{Sourced, Value},
};
use crate::{
    Error, ErrorKind, Result,
    units::{Mtu, Retry},
};

/// The value of every key for one device, from [`Params::settings`](super::Params::settings).
/// Cloning is cheap. Keys without a method of their own are read with [`Settings::get`].
///
/// ```
/// let settings = eagerlink::params::Params::load()?.settings(0x2c9, 4123);
/// for setting in settings.iter() {
///     println!("{} = {} ({})", setting.key(), setting.text(), setting.source());
/// }
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Settings {
    pub(super) vendor_id: u32,
    pub(super) part_id: u32,
    pub(super) values: Arc<Values>,
    unapplied: Arc<[Unapplied]>,
    /// An unknown key or variable that may be meant to turn the ring off.
    pub(super) slip: Option<Source>,
    locked_memory: u64,
}

impl Settings {
    pub(super) fn new(
        vendor_id: u32,
        part_id: u32,
        values: Values,
        unapplied: Vec<Unapplied>,
        slip: Option<Source>,
    ) -> Self {
        let (values, unapplied) = (values.into(), unapplied.into());
        Self { vendor_id, part_id, values, unapplied, slip, locked_memory: 0 }
    }

    /// Raises the caps that nothing has set, as far as that much locked memory allows.
    pub(crate) fn under_limit(mut self, locked_memory: u64) -> Self {
        self.locked_memory = locked_memory;
        let (scale, values) = (self.memory_scale(), Arc::make_mut(&mut self.values));
        if values.max_connections.source == Source::BuiltIn {
            values.max_connections.value.0 *= scale;
        }
        // Each ring must be polled.
        if values.max_eager_rdma.source == Source::BuiltIn {
            values.max_eager_rdma.value.0 *= scale.min(4);
        }
        self
    }

    pub(crate) fn locked_memory(&self) -> u64 {
        self.locked_memory
    }

    /// How many times their least size the default caps and pools are.
    pub(crate) fn memory_scale(&self) -> usize {
        (self.locked_memory / (32 << 20)).clamp(1, 8) as usize
    }

    /// Decides whether a receiver may use the eager ring on a connection with these `facts`.
    /// It depends on nothing else.
    pub fn eager_gate(&self, facts: &GateFacts) -> GateDecision {
        gate::decide(self, facts)
    }

    /// The retransmission settings of a reliable connection.
    pub fn retry(&self) -> Retry {
        Retry {
            retry_cnt: self.values.retry_cnt.value,
            rnr_retry: self.values.rnr_retry.value,
            ack_timeout: self.values.ack_timeout.value,
            min_rnr_timer: self.values.min_rnr_timer.value,
        }
    }

    /// The cap on the port's MTU, if there is one.
    pub fn mtu(&self) -> Option<Mtu> {
        self.values.mtu.value
    }

    pub(crate) fn traffic_class(&self) -> u8 {
        self.values.traffic_class.value.0 as u8
    }

    pub(crate) fn service_level(&self) -> u8 {
        self.values.service_level.value.0 as u8
    }

    pub(crate) fn hop_limit(&self) -> u8 {
        self.values.hop_limit.value.0 as u8
    }

    pub(crate) fn pkey(&self) -> Option<u16> {
        self.values.pkey.value.map(|key| key.0)
    }

    pub(crate) fn gid_index(&self) -> Option<u32> {
        self.values.gid_index.value.map(|index| index.0 as u32)
    }

    /// The cap on inline data in bytes; `u32::MAX` if only the probe limits it.
    pub(crate) fn max_inline_data(&self) -> u32 {
        self.values.max_inline_data.value.0.unwrap_or(u32::MAX)
    }

    /// Fails if the parameters keep an endpoint from writing its work requests itself.
    pub(crate) fn direct_verbs(&self) -> Result<()> {
        let Sourced { value, source } = &self.values.direct_verbs;
        let off = || Error::new(ErrorKind::Unsupported, format!("direct_verbs = off ({source})"));
        value.0.then_some(()).ok_or_else(off)
    }

    /// Whether to leave the device out when one is chosen automatically.
    pub fn ignore_device(&self) -> bool {
        self.values.ignore_device.value
    }

    /// The longest packets that an eager ring holds: a power of two from 8 to 128.
    pub(crate) fn eager_rdma_num(&self) -> usize {
        self.values.eager_rdma_num.value.0
    }

    /// Rings that an endpoint grants on this device.
    pub(crate) fn max_eager_rdma(&self) -> usize {
        self.values.max_eager_rdma.value.0
    }

    /// Messages from a peer before it gets a ring.
    pub(crate) fn eager_rdma_threshold(&self) -> usize {
        self.values.eager_rdma_threshold.value.0
    }

    /// Reliable connections on this device before further peers stay on datagrams.
    pub(crate) fn max_connections(&self) -> usize {
        self.values.max_connections.value.0
    }

    /// The size up to which a standard send needs no matching receive.
    pub(crate) fn rendezvous_threshold(&self) -> usize {
        self.values.rendezvous_threshold.value.0
    }

    /// Whether registered memory keeps one readable key on an adapter.
    pub(crate) fn trusted_peers(&self) -> bool {
        self.values.trusted_peers.value
    }

    /// The size from which unregistered memory is registered for one transfer instead of
    /// pipelined; `usize::MAX` is never.
    pub(crate) fn register_threshold(&self) -> usize {
        self.values.register_threshold.value.map_or(usize::MAX, |size| size.0)
    }

    /// The cap on the payload held for unmatched messages, in bytes.
    pub(crate) fn max_unexpected(&self) -> usize {
        self.values.max_unexpected.value.0
    }

    /// How long a peer on an adapter may leave probes unanswered before it counts as failed.
    pub fn peer_timeout(&self) -> Duration {
        self.values.peer_timeout.value.0
    }

    /// How long a drop, an exit or removing a peer waits for what was sent to arrive.
    pub fn linger(&self) -> Duration {
        self.values.linger.value.0
    }

    /// Every key, with its value and source.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Setting> {
        KEYS.iter().map(|key| (key.read)(key, &self.values))
    }

    /// The key called `key`, if there is one.
    pub fn get(&self, key: &str) -> Option<Setting> {
        Key::find(key).map(|key| (key.read)(key, &self.values))
    }

    /// Lines that concern this device and have no effect, with the reasons.
    pub fn unapplied(&self) -> &[Unapplied] {
        &self.unapplied
    }
}

/// One key's value and source.
#[derive(Clone, Debug)]
pub struct Setting {
    key: &'static Key,
    number: Option<u64>,
    text: String,
    source: Source,
}

impl Setting {
    pub(super) fn new(key: &'static Key, Sourced { value, source }: &Sourced<impl Value>) -> Self {
        Self { key, number: value.number(), text: value.show(), source: source.clone() }
    }

    /// The key's name.
    pub fn key(&self) -> &str {
        self.key.name
    }

    /// What the key does.
    pub fn help(&self) -> &str {
        self.key.help
    }

    /// The values that the key takes.
    pub fn allowed(&self) -> String {
        (self.key.allowed)()
    }

    /// The value as a number: a timer's code, bytes, a count, nanoseconds, or 0 or 1 for a switch.
    /// It is `None` for a word, and where there is no cap.
    pub fn number(&self) -> Option<u64> {
        self.number
    }

    /// The value for people.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Where the value came from.
    pub fn source(&self) -> &Source {
        &self.source
    }
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nothing set the key.
    BuiltIn,
    /// A line of a params file.
    #[non_exhaustive]
    File {
        /// The file's path or label.
        path: Arc<str>,
        /// The line, counted from 1.
        line: usize,
    },
    /// An environment variable.
    #[non_exhaustive]
    Variable {
        /// Its name.
        name: Arc<str>,
    },
    /// A call on [`ParamsBuilder`](super::ParamsBuilder), or the flag behind one.
    Explicit,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("built-in"),
            Self::File { path, line } => write!(f, "{path}:{line}"),
            Self::Variable { name } => f.write_str(name),
            Self::Explicit => f.write_str("a flag or API call"),
        }
    }
}

/// A line of a params file that is understood and has no effect.
#[derive(Clone, Debug)]
pub struct Unapplied {
    key: &'static str,
    source: Source,
    reason: &'static str,
}

impl Unapplied {
    pub(super) fn new(key: &'static str, source: Source, reason: &'static str) -> Self {
        Self { key, source, reason }
    }

    /// The key that the line sets.
    pub fn key(&self) -> &str {
        self.key
    }

    /// The file and line.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Why it has no effect.
    pub fn reason(&self) -> &str {
        self.reason
    }
}

#[cfg(test)]
mod tests {
    use crate::params::Params;

    #[test]
    fn each_of_the_transports_keys_reaches_its_own_getter() {
        let read = |keys: &str| {
            let keys = keys.split(' ').filter_map(|pair| pair.split_once('='));
            let builder = Params::builder().ignore_environment();
            let params = keys.fold(builder, |builder, (key, value)| builder.set(key, value)).load();
            let it = params.unwrap().settings(1, 1);
            [
                it.eager_rdma_num(),
                it.max_eager_rdma(),
                it.eager_rdma_threshold(),
                it.max_connections(),
                it.register_threshold(),
                it.max_unexpected(),
                it.max_inline_data() as usize,
            ]
        };
        let numbers = "eager_rdma_num=8 max_eager_rdma=1 eager_rdma_threshold=2 max_connections=3 \
                       register_threshold=4K max_unexpected=5 max_inline_data=6";
        assert_eq!(read(numbers), [8, 1, 2, 3, 4096, 5, 6]);
        let unlimited = read("register_threshold=never max_inline_data=-1");
        assert_eq!([unlimited[4], unlimited[6]], [usize::MAX, u32::MAX as usize]);
    }
}
