//! Completing work, and polling for it.

use super::{
    agenda::Happening,
    queues::{Armed, Cq, Slot},
    table::Id,
    wakeups::Notice,
    world::World,
};
use crate::provider::{
    attributes::{Event, QpState},
    work::{Wc, status},
};

impl World {
    pub fn complete(&mut self, id: Id, completion: Wc, slot: Slot, solicited: bool) {
        let cq = &mut self.cqs[id];
        if cq.overrun || cq.entries.len() == cq.capacity {
            self.agenda.schedule(self.agenda.now, Happening::QpFatal(completion.qp_num));
            if !std::mem::replace(&mut cq.overrun, true) {
                let lid = cq.lid;
                self.raise(lid, Event::CqError(id.into()));
            }
            return;
        }
        cq.entries.push_back((completion, slot));
        let urgent = solicited || completion.status != status::SUCCESS;
        if cq.armed == Armed::ForAny || (cq.armed == Armed::ForSolicited && urgent) {
            cq.armed = Armed::No;
            if let Some(channel) = cq.channel {
                self.wakeups.post(channel, Notice::Completion(id));
            }
        }
    }

    pub fn qp_fatal(&mut self, id: Id) {
        let running = |state| !matches!(state, QpState::Reset | QpState::Error);
        if let Some(qp) = self.qps.get(id).filter(|qp| running(qp.state)) {
            self.raise(qp.lid, Event::QpFatal(id));
            self.fail_qp(id);
        }
    }

    pub fn take_completion(&mut self, id: Id) -> Option<Wc> {
        let (completion, slot) = self.cqs[id].entries.pop_front()?;
        self.free_slot(completion.qp_num, slot);
        Some(completion)
    }

    /// Removes a queue pair's completions, as mlx5 does when it is reset or destroyed.
    pub fn purge_completions(&mut self, cq: Id, qp: Id) {
        let mut entries = std::mem::take(&mut self.cqs[cq].entries);
        entries.retain(|&(completion, slot)| {
            if completion.qp_num == qp {
                self.free_slot(qp, slot);
            }
            completion.qp_num != qp
        });
        self.cqs[cq].entries = entries;
    }

    pub fn free_slot(&mut self, qp: Id, slot: Slot) {
        match slot {
            Slot::Send(serial) => self.qps[qp].sends_freed = serial + 1,
            Slot::Recv => self.qps[qp].receives.taken -= 1,
            Slot::Shared(srq) => self.srqs[srq].queue.taken -= 1,
        }
    }

    pub fn remove_cq(&mut self, id: Id) {
        if let Some(Cq { channel: Some(channel), .. }) = self.cqs.remove(id) {
            self.wakeups.retract(channel, Notice::Completion(id));
        }
    }
}
