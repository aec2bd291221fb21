//! From state to state.

use super::{
    Connected, Init, Kind, QpAddress, QueuePair, Rc, Rtr, Rts, Ud,
    address::{MASK_24, first_psn},
};
use crate::{
    Error, Result,
    params::GateDecision,
    units::Retry,
    verbs::{
        QpState,
        raw::{Access, Path, RemoteQp, Transition},
    },
};

impl<K: Connected> QueuePair<K, Init> {
    /// Connects to `peer`, which must do the same with this one's [`address`](Self::address). No
    /// packet is sent. Post the first receives before this, so that they are there in time.
    ///
    /// # Errors
    /// If the device refuses the address. The queue pair is then dropped, as after any failed
    /// transition.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(self, peer: &QpAddress) -> Result<QueuePair<K, Rts>> {
        self.ready_to_receive(peer)?.ready_to_send()
    }

    /// The first half of [`connect`](Self::connect), which is enough for receiving.
    pub fn ready_to_receive(mut self, peer: &QpAddress) -> Result<QueuePair<K, Rtr>> {
        self.start_receiving(peer)?;
        Ok(self.into_state())
    }
}

impl<K: Connected> QueuePair<K, Rts> {
    /// As [`connect`](QueuePair::connect), after [`reset_in_place`](Self::reset_in_place).
    ///
    /// # Errors
    /// If it has not been reset, or the device refuses the address. It can then be reset again.
    pub fn reconnect(&mut self, peer: &QpAddress) -> Result<()> {
        self.check_reset()?;
        self.start_receiving(peer)?;
        self.start_sending()
    }
}

impl QueuePair<Ud, Rts> {
    /// As [`activate`](QueuePair::activate), after [`reset_in_place`](Self::reset_in_place).
    pub fn reactivate(&mut self) -> Result<()> {
        self.check_reset()?;
        self.modify(Transition::Rtr(None))?;
        self.start_sending()
    }
}

impl<K: Kind> QueuePair<K, Rts> {
    /// As [`reset`](Self::reset), for a queue pair that stays where it is, such as in a table.
    /// Returns its new address. It takes receives, and refuses other requests until
    /// [`reconnect`](Self::reconnect) or [`reactivate`](Self::reactivate).
    ///
    /// # Errors
    /// As [`reset`](Self::reset). The queue pair then refuses every request until another call
    /// succeeds, for which it is enough to poll the flushes.
    pub fn reset_in_place(&mut self) -> Result<QpAddress> {
        self.start_again().map(|()| self.address())
    }

    fn check_reset(&self) -> Result<()> {
        match self.state()? {
            QpState::Init => Ok(()),
            _ => Err(Error::invalid(format!("{self:?} is in use; call `reset_in_place` first"))),
        }
    }
}

impl QueuePair<Rc, Init> {
    /// Replaces the retry settings that the next connection will have.
    pub fn set_retry(&mut self, retry: Retry) {
        self.options.retry = retry;
    }

    /// The retry settings that the next connection will have.
    pub(crate) fn planned_retry(&self) -> Retry {
        self.options.retry
    }

    /// `path`, with the service level, the traffic class and the hop limit that were set.
    pub(crate) fn mark(&self, path: Path) -> Path {
        self.options.mark(path)
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.queues.shares_receives()
    }

    /// For a queue pair that was taken to RTS through [`QueuePair::raw`], with these settings.
    pub(crate) fn assume_connected(
        mut self,
        peer: impl std::fmt::Display,
        retry: Retry,
        max_rd_atomic: u8,
    ) -> QueuePair<Rc, Rts> {
        self.queues.open_for_sends(max_rd_atomic != 0);
        self.options.retry = retry;
        self.relabel(Some(&peer));
        self.into_state()
    }
}

impl QueuePair<Ud, Init> {
    /// Starts sending and receiving.
    pub fn activate(self) -> Result<QueuePair<Ud, Rts>> {
        self.modify(Transition::Rtr(None))?;
        self.into_state::<Rtr>().ready_to_send()
    }
}

impl<K: Kind> QueuePair<K, Rtr> {
    /// The second half of [`connect`](QueuePair::connect).
    pub fn ready_to_send(mut self) -> Result<QueuePair<K, Rts>> {
        self.start_sending()?;
        Ok(self.into_state())
    }
}

impl QueuePair<Rc, Rts> {
    /// The retry settings as the device holds them.
    pub fn retry(&self) -> Result<Retry> {
        self.raw().retry()
    }

    /// Whether the last byte of a write that arrives here may be trusted to land last, and why.
    /// That holds only for memory without relaxed ordering.
    pub fn eager_gate(&self) -> GateDecision {
        self.device().gate_for(self.raw())
    }
}

impl<K: Kind, S> QueuePair<K, S> {
    /// Moves to the error state. What is in flight, and whatever is posted later, completes as
    /// [`Flushed`](crate::verbs::Status::Flushed).
    pub fn fail(&mut self) -> Result<()> {
        self.modify(Transition::Error)
    }

    /// Starts again from any state, with the same number and a new [`address`](Self::address).
    ///
    /// What is in flight completes as [`Flushed`](crate::verbs::Status::Flushed), and keeps its
    /// completion entries until then. Its memory windows are closed for good.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if requests are in flight and a completion queue
    /// has no room for their queue's depth a second time. The queue pair is then dropped. To need
    /// no such room, [`fail`](Self::fail) and poll the flushes first.
    pub fn reset(mut self) -> Result<QueuePair<K, Init>> {
        self.start_again()?;
        Ok(self.into_state())
    }

    fn start_again(&mut self) -> Result<()> {
        let outcome = self.queues.reset();
        self.peer = None;
        self.relabel(None);
        outcome?;
        // Half the sequence space away, late packets of the old connection are out of the window.
        self.psn =
            (self.psn + MASK_24 / 2 + first_psn(self.device(), self.number()) % 4096) & MASK_24;
        self.initialise()
    }

    fn start_receiving(&mut self, peer: &QpAddress) -> Result<()> {
        let remote = RemoteQp {
            path: self.options.path(self.device(), &peer.port),
            mtu: self.options.mtu.min(peer.mtu),
            number: peer.number,
            psn: peer.psn,
            max_dest_rd_atomic: self.options.max_reads,
            min_rnr_timer: self.options.retry.min_rnr_timer,
        };
        self.peer = Some(*peer);
        self.relabel(Some(peer));
        self.modify(Transition::Rtr(Some(remote)))
    }

    fn start_sending(&mut self) -> Result<()> {
        let max_rd_atomic = self.options.max_reads.min(self.peer.map_or(0, |it| it.max_reads));
        self.modify(Transition::Rts { psn: self.psn, retry: self.options.retry, max_rd_atomic })?;
        self.queues.open_for_sends(max_rd_atomic != 0);
        Ok(())
    }

    /// What peers may ask of this queue pair. Each registration has its own say too.
    pub(crate) fn access(&self) -> Access {
        let mut possible = Access::REMOTE_WRITE;
        if K::RELIABLE {
            possible = possible | Access::REMOTE_READ;
            if self.device().attributes().atomics {
                possible = possible | Access::REMOTE_ATOMIC;
            }
        }
        Access::LOCAL_WRITE | Access(possible.0 & self.options.remote_access.0.0)
    }

    pub(super) fn initialise(&self) -> Result<()> {
        let access = self.access();
        let (pkey_index, qkey) = (self.options.pkey_index, self.options.qkey);
        let port = self.device().port_number();
        self.modify(Transition::Init { port, pkey_index, access, qkey })
    }

    fn modify(&self, transition: Transition) -> Result<()> {
        self.raw().modify(&transition).map_err(|error| match &self.peer {
            Some(peer) => Error::new(error.kind(), format!("{error} (the peer is {peer})")),
            None => error,
        })
    }
}
