//! The table of keys. The parser, the environment, `params explain` and the reference page all
//! derive from it.

use std::{collections::BTreeSet, fmt};

use super::{
    HostArch, Setting, Source,
    value::{Auto, Count, InlineCap, Pkey, Placement, Size, Slots, Sourced, Value, Wait},
};
use crate::{
    Result,
    units::{AckTimeout, Mtu, RetryCount, RnrRetry, RnrTimer, not_allowed, parse_unsigned},
};

/// Who may set a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// Any section, a variable or a call.
    Tuning,
    /// As `Tuning`, but not a default section.
    Device,
    /// A device's own section turns it on or off; anything else only off.
    Permission,
    /// A device's own section alone, unless it is `never`.
    Guarantee,
}

/// One row of the table.
pub(super) struct Key {
    pub name: &'static str,
    pub scope: Scope,
    pub help: &'static str,
    pub allowed: fn() -> String,
    accepts: fn(&str) -> bool,
    store: fn(&mut Values, &Assignment),
    pub read: fn(&'static Key, &Values) -> Setting,
}

macro_rules! keys {
    ($($scope:ident $name:ident: $kind:ty = $default:literal, $help:literal;)*) => {
        /// The value of every key, for one device.
        #[derive(Clone, Debug)]
        pub(super) struct Values {
            $(pub $name: Sourced<$kind>,)*
        }

        impl Default for Values {
            fn default() -> Self {
                Self {$(
                    $name: Sourced {
                        value: Value::parse($default).expect("built-in values are valid"),
                        source: Source::BuiltIn,
                    },
                )*}
            }
        }

        pub(super) static KEYS: &[Key] = &[$(Key {
            name: stringify!($name),
            scope: Scope::$scope,
            help: $help,
            allowed: <$kind as Value>::allowed,
            accepts: |text| <$kind as Value>::parse(text).is_some(),
            store: |values, assignment| {
                let value = Value::parse(&assignment.text).expect("assignments are checked");
                values.$name = Sourced { value, source: assignment.source.clone() };
            },
            read: |key, values| Setting::new(key, &values.$name),
        },)*];
    };
}

keys! {
    Permission use_eager_rdma: bool = "0",
        "Permits the eager ring on this device. It guarantees nothing by itself.";
    Guarantee in_order_placement: Placement = "query",
        "How it is known that the last byte of a write lands last.";
    Guarantee in_order_hosts: BTreeSet<HostArch> = "x86_64",
        "The host architectures on which `guaranteed` holds.";
    Tuning retry_cnt: RetryCount = "7",
        "Retransmissions after an ACK timeout or a sequence error.";
    Tuning rnr_retry: RnrRetry = "7",
        "Retransmissions when the peer has no receive posted.";
    Tuning ack_timeout: AckTimeout = "18",
        "How long a sender waits for an acknowledgement. A duration rounds up.";
    Tuning min_rnr_timer: RnrTimer = "12",
        "How long a receiver with no receive posted makes the sender wait. A duration rounds up.";
    Tuning mtu: Option<Mtu> = "port",
        "A cap on the port's active MTU.";
    Tuning traffic_class: Count<255> = "0",
        "The traffic class of all packets. On RoCE v2 it is the IP header's ToS byte: 4 x DSCP + ECN.";
    Tuning service_level: Count<15> = "0",
        "The service level of all packets. On RoCE it is the priority in the VLAN tag.";
    Tuning pkey: Option<Pkey> = "auto",
        "The partition, by its key and not its index. Full membership is used if the port has it.";
    Tuning gid_index: Option<Count<255>> = "auto",
        "The one entry of the port's GID table to send from.";
    Tuning hop_limit: Count<255> = "255",
        "The routers that a packet may cross. On RoCE, Linux mostly puts the IP route's limit in its place.";
    Tuning max_inline_data: InlineCap = "220",
        "A cap on the bytes that are copied into a work request.";
    Tuning direct_verbs: Auto = "auto",
        "Whether an endpoint on a ConnectX writes its work requests itself, if a self-test passes.";
    Device ignore_device: bool = "0",
        "Leaves the device out when one is chosen automatically.";
    Tuning eager_rdma_num: Slots = "32",
        "How many packets of 8 KiB an eager ring holds. Shorter ones take less room.";
    Tuning max_eager_rdma: Count<1024> = "8",
        "Rings that an endpoint grants on a device. The built-in value grows with the locked-memory limit.";
    Tuning eager_rdma_threshold: Count<65535> = "16",
        "Messages from a peer before it gets a ring.";
    Tuning max_connections: Count<65535> = "32",
        "Reliable connections on a device. Further peers use datagrams. The built-in value grows with the locked-memory limit.";
    Tuning rendezvous_threshold: Size = "64k",
        "The size up to which a standard send needs no matching receive.";
    Tuning register_threshold: Option<Size> = "256k",
        "The size from which unregistered memory is always registered for one transfer, not pipelined.";
    Tuning trusted_peers: bool = "0",
        "Whether registered memory keeps one readable key on an adapter, in place of one for each transfer.";
    Tuning max_unexpected: Size = "64m",
        "A cap on the payload held for messages that no receive has matched yet.";
    Tuning peer_timeout: Wait<1> = "30s",
        "How long a peer on an adapter may leave probes unanswered before it counts as failed.";
    Tuning linger: Wait<0> = "10s",
        "How long a drop, an exit or removing a peer waits for what was sent to arrive.";
}

pub(super) const VENDOR_ID: &str = "vendor_id";
pub(super) const PART_ID: &str = "vendor_part_id";
pub(super) const DEVICE_NAME: &str = "device_name";

/// Open MPI's keys that have no meaning here, and why.
pub(super) const FOREIGN_KEYS: &[(&str, &str)] = &[
    (
        "receive_queues",
        "eagerlink uses one queue pair for each peer and sizes its receive buffers itself",
    ),
    (
        "rdmacm_reject_causes_connect_error",
        "eagerlink does not reject connections to settle who connects, so the quirk cannot matter",
    ),
];

impl Key {
    /// The key called `name`, in any letter case.
    pub fn find(name: &str) -> Option<&'static Self> {
        KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name))
    }

    pub fn is_of_the_gate(&self) -> bool {
        matches!(self.scope, Scope::Permission | Scope::Guarantee)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// A checked `key = value`.
#[derive(Clone, Debug)]
pub(super) struct Assignment {
    pub key: &'static Key,
    pub source: Source,
    text: String,
}

impl Assignment {
    pub fn new(key: &'static Key, value: &str, source: Source) -> Result<Self> {
        let text = value.trim().to_ascii_lowercase();
        if !(key.accepts)(&text) {
            return Err(not_allowed(value, key.name, &(key.allowed)()));
        }
        Ok(Self { key, source, text })
    }

    pub fn apply(&self, values: &mut Values) {
        (self.key.store)(values, self);
    }

    /// Whether it sets a switch to off.
    pub fn turns_off(&self) -> bool {
        bool::parse(&self.text) == Some(false)
    }

    /// Whether it is a way of saying that there is to be no eager ring.
    pub fn shuts_gate(&self) -> bool {
        match self.key.name {
            "use_eager_rdma" => self.turns_off(),
            "max_eager_rdma" => parse_unsigned(&self.text) == Some(0),
            _ => self.says_never(),
        }
    }

    pub fn says_never(&self) -> bool {
        self.key.scope == Scope::Guarantee && Placement::parse(&self.text) == Some(Placement::Never)
    }

    pub fn vouches(&self) -> bool {
        Placement::parse(&self.text) == Some(Placement::Guaranteed)
    }
}
