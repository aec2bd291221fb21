//! The eager gate: whether a receiver may poll the last byte of an RDMA write.
//!
//! No specification promises that the last byte lands last, and where it does not, the receiver
//! silently reads half a message. So the gate opens only on permission and evidence together.

use std::{env, fmt};

use super::{
    HostArch, Settings, Source,
    value::{Placement, Value},
};

/// Switches on out-of-order placement in NVIDIA's drivers. Its value lists devices, or is `all`.
const OUT_OF_ORDER_VARIABLE: &str = "MLX5_RELAXED_PACKET_ORDERING_ON";

const CAUSES_OF_NO: &str = "the likely causes are adaptive routing on this service level, and relaxed ordering forced by firmware (`mlxconfig query PCI_WR_ORDERING`)";

/// What `ibv_query_qp_data_in_order` says of RDMA writes into a queue pair that is in RTS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InOrderAnswer {
    /// The device places each write in order.
    Yes,
    /// The device was asked and said no. This stands even against `guaranteed`.
    No,
    /// The driver, the library or this host architecture has no such query.
    CannotAsk,
    /// The driver has the query, but the kernel keeps it from the device. This counts as a no.
    Refused,
}

/// What the gate needs to know of a connection, its host and its process.
///
/// ```
/// use eagerlink::params::{GateFacts, InOrderAnswer, Params};
///
/// let connectx_6 = Params::builder().ignore_environment().load()?.settings(0x2c9, 4123);
/// let facts = GateFacts::new(InOrderAnswer::Yes).with_out_of_order_placement(false);
/// assert!(connectx_6.eager_gate(&facts).is_open());
/// assert!(!connectx_6.eager_gate(&facts.with_relaxed_ordering(true)).is_open());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct GateFacts {
    answer: InOrderAnswer,
    host_arch: HostArch,
    reliable_connection: bool,
    relaxed_ordering: bool,
    out_of_order_placement: bool,
}

impl GateFacts {
    /// A reliable connection of this process on this host, whose ring is registered without
    /// relaxed ordering. It reads `MLX5_RELAXED_PACKET_ORDERING_ON`.
    pub fn new(answer: InOrderAnswer) -> Self {
        Self {
            answer,
            host_arch: HostArch::CURRENT,
            reliable_connection: true,
            relaxed_ordering: false,
            out_of_order_placement: env::var_os(OUT_OF_ORDER_VARIABLE)
                .is_some_and(|devices| !devices.is_empty() && devices != "0"),
        }
    }

    /// These facts on another architecture.
    pub fn with_host_arch(self, host_arch: HostArch) -> Self {
        Self { host_arch, ..self }
    }

    /// Says whether the queue pair is RC, and not UC or UD.
    pub fn with_reliable_connection(self, reliable_connection: bool) -> Self {
        Self { reliable_connection, ..self }
    }

    /// Says whether the ring is registered with relaxed ordering.
    pub fn with_relaxed_ordering(self, relaxed_ordering: bool) -> Self {
        Self { relaxed_ordering, ..self }
    }

    /// Says whether out-of-order placement is switched on.
    pub fn with_out_of_order_placement(self, out_of_order_placement: bool) -> Self {
        Self { out_of_order_placement, ..self }
    }
}

/// Whether the eager ring may be used, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GateDecision {
    open: bool,
    reason: String,
}

impl GateDecision {
    /// Whether the ring may be used.
    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Why, with the file and line of each setting behind it.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for GateDecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.open { "on" } else { "off" };
        write!(f, "eager RDMA is {state}: {}", self.reason)
    }
}

/// Why a condition holds, or why it does not.
type Verdict = Result<String, String>;

pub(super) fn decide(settings: &Settings, facts: &GateFacts) -> GateDecision {
    let verdict = permitted(settings).and_then(|permission| {
        let evidence = guaranteed(settings, facts)?;
        match veto(facts).or_else(|| no_room(settings)) {
            Some(veto) => Err(veto),
            None => Ok(format!("{permission}, and {evidence}")),
        }
    });
    let open = verdict.is_ok();
    let (Ok(reason) | Err(reason)) = verdict;
    GateDecision { open, reason }
}

fn permitted(settings: &Settings) -> Verdict {
    let Settings { vendor_id, part_id, values, slip, .. } = settings;
    if let Some(slip) = slip {
        return Err(format!("the unknown name at {slip} may be meant to turn it off"));
    }
    let source = &values.use_eager_rdma.source;
    if values.use_eager_rdma.value {
        return Ok(format!("use_eager_rdma = 1 ({source}) permits it"));
    }
    let refusal = match source {
        Source::BuiltIn => format!(
            "not permitted: no params section sets use_eager_rdma = 1 for vendor {vendor_id:#x}, part {part_id}"
        ),
        Source::File { .. } => format!("not permitted: use_eager_rdma = 0 ({source})"),
        Source::Variable { .. } | Source::Explicit => {
            return Err(format!("turned off by {source} (use_eager_rdma = 0)"));
        }
    };
    // Permission would not help such a device, so say so at once.
    match values.in_order_placement.value {
        Placement::Never => Err(format!("{refusal}, and {}", placement_rule(settings))),
        Placement::Query | Placement::Guaranteed => Err(refusal),
    }
}

fn placement_rule(settings: &Settings) -> String {
    let placement = &settings.values.in_order_placement;
    format!("in_order_placement = {} ({})", placement.value.show(), placement.source)
}

fn guaranteed(settings: &Settings, facts: &GateFacts) -> Verdict {
    use InOrderAnswer::{CannotAsk, No, Refused, Yes};

    let rule = placement_rule(settings);
    let (hosts, host) = (&settings.values.in_order_hosts, facts.host_arch);
    match (settings.values.in_order_placement.value, facts.answer) {
        (Placement::Never, _) => {
            Err(format!("{rule}: the last byte of a write may land before the others"))
        }
        (Placement::Query, Yes) => {
            Ok(format!("the device answers yes to the in-order query, as {rule} requires"))
        }
        (Placement::Query, No) => Err(format!(
            "the device answers no to the in-order query, and {rule} requires a yes; {CAUSES_OF_NO}"
        )),
        (Placement::Query, CannotAsk) => Err(format!(
            "use_eager_rdma = 1 ({}) is no guarantee: {rule} requires a yes to the in-order query, which cannot be put to this device on this host",
            settings.values.use_eager_rdma.source
        )),
        (Placement::Guaranteed, No) => Err(format!(
            "the device answers no to the in-order query, which overrules {rule}; {CAUSES_OF_NO}"
        )),
        (Placement::Query | Placement::Guaranteed, Refused) => Err(format!(
            "the kernel refuses the in-order query, which counts as a no under {rule}; the query needs DEVX, so use Linux 5.0 or later and current firmware, with `mlxconfig set UCTX_EN=1`"
        )),
        (Placement::Guaranteed, Yes | CannotAsk) if hosts.value.contains(&host) => {
            Ok(format!("{rule} vouches for the device on {host}"))
        }
        (Placement::Guaranteed, Yes | CannotAsk) => Err(format!(
            "{rule} holds only on in_order_hosts = {} ({}), and this host is {host}",
            hosts.value.show(),
            hosts.source
        )),
    }
}

/// A setting under which no ring would ever be granted.
fn no_room(settings: &Settings) -> Option<String> {
    let (rings, connections) = (&settings.values.max_eager_rdma, &settings.values.max_connections);
    if rings.value.0 == 0 {
        Some(format!("max_eager_rdma = 0 ({}) allows no ring", rings.source))
    } else if connections.value.0 == 0 {
        Some(format!("max_connections = 0 ({}) keeps every peer on UD", connections.source))
    } else {
        None
    }
}

fn veto(facts: &GateFacts) -> Option<String> {
    if !facts.reliable_connection {
        Some(
            "the connection is not reliable, so a last byte says nothing of earlier packets".into(),
        )
    } else if facts.relaxed_ordering {
        Some(
            "the ring is registered with relaxed ordering, so its bytes may land in any order"
                .into(),
        )
    } else if facts.out_of_order_placement {
        Some(format!("out-of-order placement is switched on ({OUT_OF_ORDER_VARIABLE})"))
    } else {
        None
    }
}
