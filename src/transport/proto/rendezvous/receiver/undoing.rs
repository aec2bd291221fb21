//! Transfers that do not run to their end, because the sender or the receive gives up, or the peer is lost.

use std::mem;

use super::Receiver;
use crate::{
    Error, ErrorKind,
    transport::{
        matching::{Body, Matching},
        memory::device_out_of_control,
        op::OpId,
        peer::{Fault, Peer},
        proto::rendezvous::fetch::{Fetch, Stage},
        wire::{Match, Signal, Status, Terms},
    },
};

impl Receiver {
    /// Forgets a message that its sender gave up. A receive that has got a part of it fails. One
    /// that has only matched it is returned, and wants another.
    pub fn on_withdraw(
        &mut self,
        matching: &mut Matching,
        serial: u64,
    ) -> Result<Option<(OpId, Match)>, Fault> {
        let is_being_read = |it: &Fetch| it.source.is_some() && it.requested > it.moved;
        if self.fetches.get(&serial).is_some_and(is_being_read) {
            return Err("the withdrawal of a message that we are reading".into());
        }
        let Some(Fetch { status, entry, receive, moved, .. }) = self.remove(serial) else {
            return Ok(None);
        };
        // A claimed one stays, and fails when it is received.
        if let Some(entry) =
            entry.filter(|&it| receive.is_some() || !matching.unexpected.is_claimed(it))
        {
            matching.unexpected.remove(entry);
        }
        let receive = receive.map(|(id, wanted)| (id, wanted.filter(|_| moved == 0)));
        if let Some((id, None)) = receive {
            matching.ops.fail(id, withdrawn(status));
        }
        Ok(receive.and_then(|(id, wanted)| Some((id, wanted?))))
    }

    /// Drops a message whose sender wants it back, unless a receive or a claim has it, or it is being
    /// read. Returns whether it did.
    pub fn on_recall(&mut self, matching: &mut Matching, wanted: &Match, serial: u64) -> bool {
        let entry = match self.fetches.get_mut(&serial) {
            // It has been pulled, and its send ends with the last packet.
            Some(fetch) if fetch.terms.has(Terms::COMMITS) && fetch.copy.is_some() => None,
            Some(fetch) if fetch.receive.is_some() || fetch.requested > fetch.moved => {
                fetch.is_recalled = true;
                None
            }
            Some(fetch) => fetch.entry.filter(|&entry| !matching.unexpected.is_claimed(entry)),
            None => matching.unexpected.find_awaited(wanted, serial),
        };
        entry
            .inspect(|_| _ = self.remove(serial))
            .map(|it| matching.unexpected.remove(it))
            .is_some()
    }

    /// Takes a message away from its receive, which has timed out, and leaves it for the next. Returns
    /// false if that cannot be done yet.
    pub fn detach(&mut self, peer: &mut Peer, matching: &mut Matching, serial: u64) -> bool {
        let Some(fetch) = self.fetches.get_mut(&serial) else { return false };
        let (Some(entry), Some((id, _))) = (fetch.entry, fetch.receive) else { return false };
        // The send ends with the part that fits this receive, so no other could have the rest.
        if fetch.terms.has(Terms::COMMITS) && fetch.wanted < fetch.status.len {
            matching.ops.fail(id, cut_off(fetch.status));
            matching.unexpected.remove(entry);
            self.remove(serial);
            return false;
        }
        // It has passed messages that are held back, and its sender cannot take it back.
        if fetch.terms.has(Terms::FOUND) {
            return fetch.go_on(peer, serial);
        }
        if fetch.copy.is_none() {
            if fetch.requested > fetch.moved {
                fetch.stage = Stage::Pausing;
                return false;
            }
            let (asked, bound) =
                (fetch.wanted, matching.ops[id].memory().1.max(matching.unexpected.cap()));
            let is_kept =
                (fetch.status.len <= bound || fetch.comes_once()) && fetch.keep(matching, serial);
            if !is_kept && fetch.comes_once() {
                return fetch.go_on(peer, serial);
            }
            if !is_kept {
                (fetch.moved, fetch.requested, fetch.pinned) = (0, 0, None);
            }
            if !is_kept || fetch.stage != Stage::Pulling || asked != fetch.wanted {
                fetch.stage = Stage::Announced;
                self.started.retain(|&started| started != serial);
            }
        }
        fetch.receive = None;
        self.matched -= 1;
        matching.unexpected.take_back(entry);
        let (Status { peer: from, tag, .. }, has_copy) = (fetch.status, fetch.copy.is_some());
        if fetch.is_recalled && self.on_recall(matching, &Match::any(), serial) {
            peer.signal(Signal::Recalled { serial });
            return true;
        }
        if matching.admits(from, tag, Some(entry))
            && let Some(next) = matching.posted.take(&mut matching.ops, from, tag)
        {
            self.attach(peer, matching, serial, next, false);
            return true;
        }
        if has_copy {
            self.begin(peer, serial);
        }
        matching.notice(entry);
        true
    }

    /// Forgets a message that goes back to its sender. Returns its length, unless reads are under way.
    pub fn give_back(&mut self, matching: &mut Matching, serial: u64) -> Option<usize> {
        let fetch = self.fetches.get_mut(&serial)?;
        if fetch.requested > fetch.moved {
            fetch.stage = Stage::Pausing;
            return None;
        }
        let Fetch { status, entry, .. } = self.remove(serial)?;
        entry.into_iter().for_each(|entry| _ = matching.unexpected.remove(entry));
        Some(status.len)
    }

    /// Copies nothing more into the receives that are in mid-transfer, which then never end.
    pub fn stop_fetching(&mut self) {
        (self.ready, self.started, self.reads) = Default::default();
        let receiving = self.fetches.values_mut().filter(|fetch| fetch.receive.is_some());
        receiving.for_each(|fetch| (fetch.stage, fetch.requested) = (Stage::Pausing, usize::MAX));
    }

    /// Messages whose sends have completed, and of which only a part has come.
    pub fn cut_short(&self) -> u64 {
        let is_cut = |it: &&Fetch| {
            it.terms.has(Terms::COMMITS) && (it.terms.has(Terms::PUSHED) || it.moved > 0)
        };
        self.fetches.values().filter(is_cut).count() as u64
    }

    /// Ends every receive, once the queue pair is gone or could not be stopped.
    pub fn fail(&mut self, matching: &mut Matching, error: &Error, is_stopped: bool) {
        for (serial, fetch) in mem::take(self).fetches {
            let Fetch { status, receive, entry, pinned, copy, .. } = fetch;
            drop(pinned);
            if fetch.requested > fetch.moved && !is_stopped {
                match (copy, receive) {
                    (None, Some((id, _))) if !matching.ops.leak_buffer(id) => {
                        device_out_of_control()
                    }
                    (copy, _) => mem::forget(copy),
                }
            }
            match (receive, entry) {
                (None, Some(entry)) => {
                    matching.unexpected.replace(entry, Body::Announced { serial, kept: 0 })
                }
                (_, entry) => {
                    entry.into_iter().for_each(|entry| _ = matching.unexpected.remove(entry))
                }
            }
            // A wildcard receive has no other way to tell which peer it lost.
            receive
                .into_iter()
                .for_each(|(id, _)| matching.ops.fail(id, error.about_message(status)));
        }
    }
}

fn cut_off(status @ Status { peer, tag, len, .. }: Status) -> Error {
    let message = format!(
        "the message from {peer} with tag {tag:#x} was discarded: its {len} bytes are more than \
         the buffer and max_unexpected hold, and time ran out"
    );
    Error::new(ErrorKind::Truncated, message).about_message(status)
}

pub fn withdrawn(status: Status) -> Error {
    let Status { peer, tag, .. } = status;
    let message = format!("{peer} gave up sending its message with tag {tag:#x}");
    Error::new(ErrorKind::Cancelled, message).about_message(status)
}
