//! What a device tells only through a queue pair: its inline limit, its order of placement, and
//! whether it passes the self-test.

use super::{
    Device,
    raw::{Access, QpCapacity, QpKind, QpSpec, QueuePair, RemoteQp, Transition},
};
use crate::{
    Error, ErrorKind, Result,
    params::{GateDecision, GateFacts, InOrderAnswer},
    provider::mlx5,
};

/// No device takes more, so a larger setting need not be searched.
const INLINE_CEILING: u32 = 1 << 16;

impl Device {
    /// The inline bytes that an RC queue pair gets: what a probe finds, under the parameters' cap.
    pub fn max_inline_data(&self) -> usize {
        self.max_inline(QpKind::Rc) as usize
    }

    /// Whether an eager ring may be used for messages that arrive here, and why.
    ///
    /// It asks a loopback RC queue pair in RTS, because mlx5 answers no in any earlier state.
    pub fn eager_gate(&self) -> Result<GateDecision> {
        Ok(self.gate_on(self.in_order_answer()?))
    }

    /// What the device says of the order in which it places an RDMA write, whatever the params
    /// make of that. [`Device::eager_gate`] says whether it can be relied on.
    #[doc(alias = "ibv_query_qp_data_in_order")]
    pub fn in_order_answer(&self) -> Result<InOrderAnswer> {
        if self.attributes().iwarp {
            return Ok(InOrderAnswer::CannotAsk);
        }
        self.check_rc()?;
        Ok(in_order_answer(&*loopback(self)?))
    }

    /// The gate for writes that arrive at `qp`, an RC queue pair in RTS.
    pub(crate) fn gate_for(&self, qp: &dyn QueuePair) -> GateDecision {
        self.gate_on(in_order_answer(qp))
    }

    fn gate_on(&self, answer: InOrderAnswer) -> GateDecision {
        let facts = GateFacts::new(answer).with_relaxed_ordering(self.domain().is_always_relaxed());
        self.settings().eager_gate(&facts)
    }

    /// Checks that an endpoint on this device writes the adapter's work requests itself, in place of
    /// calling libibverbs. That takes a ConnectX on x86-64 that passes a loopback self-test.
    ///
    /// # Errors
    /// Why it does not. The endpoint then works the same, with more instructions for each message.
    pub fn direct_verbs(&self) -> Result<()> {
        self.settings().direct_verbs()?;
        self.check_rc()?;
        mlx5::self_test(self.context(), self.domain(), &self.loopback())
    }

    pub(crate) fn loopback(&self) -> mlx5::Loopback {
        let (path, pkey_index) = (self.path_to(&self.address()), self.partition().index);
        mlx5::Loopback { path, pkey_index, mtu: self.mtu() }
    }

    /// 0 if no queue pair of `kind` can be made just now; a later call then probes again.
    pub(crate) fn max_inline(&self, kind: QpKind) -> u32 {
        let known = &self.port.max_inline[kind as usize];
        known.get().copied().unwrap_or_else(|| {
            let limit = self.settings().max_inline_data();
            max_inline(self, kind, limit).map_or(0, |found| *known.get_or_init(|| found))
        })
    }

    /// Fails on an adapter without RC queue pairs, such as EFA. No attribute tells.
    pub(crate) fn check_rc(&self) -> Result<()> {
        let is_adapter = !self.context().handle().is_null();
        if *self.port.has_rc.get_or_init(|| !is_adapter || has_rc(self)) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, format!("{} has no RC queue pairs", self.name())))
    }
}

fn in_order_answer(qp: &dyn QueuePair) -> InOrderAnswer {
    match qp.in_order() {
        Some(true) => InOrderAnswer::Yes,
        Some(false) if qp.is_query_refused() => InOrderAnswer::Refused,
        Some(false) => InOrderAnswer::No,
        None => InOrderAnswer::CannotAsk,
    }
}

/// The most inline bytes, up to `limit`, that a queue pair of `kind` is granted.
pub(super) fn max_inline(device: &Device, kind: QpKind, limit: u32) -> Result<u32> {
    let grant = |inline| Ok(smallest_qp(device, kind, inline)?.capacity().inline);
    largest_grant(limit.min(INLINE_CEILING), grant)
}

/// Bisects, since a device refuses too much without saying what it would take.
fn largest_grant(limit: u32, grant: impl Fn(u32) -> Result<u32>) -> Result<u32> {
    if let Ok(granted) = grant(limit) {
        return Ok(granted.min(limit));
    }
    let mut best = grant(0)?;
    let (mut accepted, mut refused) = (0, limit);
    while refused - accepted > 1 {
        let middle = accepted.midpoint(refused);
        match grant(middle) {
            Ok(granted) => (accepted, best) = (middle, best.max(granted)),
            Err(_) => refused = middle,
        }
    }
    Ok(best.min(limit))
}

fn has_rc(device: &Device) -> bool {
    !smallest_qp(device, QpKind::Rc, 0).is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

/// An RC queue pair in RTS, connected to itself.
fn loopback(device: &Device) -> Result<Box<dyn QueuePair>> {
    let qp = smallest_qp(device, QpKind::Rc, 0)?;
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    let (port, pkey_index) = (device.port_number(), device.partition().index);
    qp.modify(&Transition::Init { port, pkey_index, access, qkey: 0 })?;
    qp.modify(&Transition::Rtr(Some(RemoteQp {
        path: device.path_to(&device.address()),
        mtu: device.mtu(),
        number: qp.number(),
        psn: 0,
        max_dest_rd_atomic: 0,
        min_rnr_timer: device.retry().min_rnr_timer,
    })))?;
    qp.modify(&Transition::Rts { psn: 0, retry: device.retry(), max_rd_atomic: 0 })?;
    Ok(qp)
}

fn smallest_qp(device: &Device, kind: QpKind, inline: u32) -> Result<Box<dyn QueuePair>> {
    let cq = device.context().clone().create_cq(2, None)?;
    let capacity = QpCapacity { send_depth: 1, recv_depth: 1, send_sge: 1, recv_sge: 1, inline };
    let spec = QpSpec { kind, send_cq: &cq, recv_cq: &cq, srq: None, capacity };
    device.domain().clone().create_qp(&spec)
}

#[cfg(test)]
mod tests {
    use super::largest_grant;
    use crate::Error;

    #[test]
    fn the_probe_finds_a_limit_below_what_was_asked() {
        let device = |asked| if asked <= 101 { Ok(asked) } else { Err(Error::invalid("EINVAL")) };
        assert_eq!(largest_grant(220, device).unwrap(), 101);
    }

    #[test]
    fn the_probe_believes_the_grant_and_keeps_to_the_cap() {
        assert_eq!(largest_grant(220, |_| Ok(0)).unwrap(), 0);
        assert_eq!(largest_grant(220, |_| Ok(512)).unwrap(), 220);
    }
}
