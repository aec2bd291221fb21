//! A peer's queue pair, as a sender acts on it.

use std::sync::atomic::{
    Ordering::{Relaxed, SeqCst},
    fence,
};

use super::{
    doorbell::Doorbell,
    layout::{Header, MAX_CQ, Mailbox, Phase, Shared},
    link::Link,
    offers::{Claim, Offers},
    socket::topic,
};
use crate::provider::attributes::QpState;

pub(super) struct RemoteInbox {
    pub number: u32,
    pub mailbox: Shared<Mailbox>,
    shared_offers: Option<Shared<Offers>>,
}

impl RemoteInbox {
    pub fn new(number: u32, mailbox: Shared<Mailbox>, offers: Option<Shared<Offers>>) -> Self {
        Self { number, mailbox, shared_offers: offers }
    }

    #[inline]
    pub fn header(&self) -> &Header {
        &self.mailbox.header
    }

    #[inline]
    pub fn offers(&self) -> &Offers {
        self.shared_offers.as_deref().unwrap_or(&self.mailbox.offers)
    }

    pub fn is_destroyed(&self) -> bool {
        self.header().phase().epoch() == 0
    }

    fn doorbell<'a>(&self, link: &'a Link) -> &'a Doorbell {
        &link.directory.doorbells[self.header().doorbell.load(Relaxed) as usize % MAX_CQ]
    }

    /// Takes the next posted receive.
    #[inline]
    pub fn claim(&self, link: &Link, epoch: u32) -> Option<Claim> {
        let offers = self.offers();
        let claim = offers.claim(epoch)?;
        if offers.crossed_limit(claim) {
            link.tell(topic::LIMIT_REACHED, offers.id());
        }
        Some(claim)
    }

    /// Makes the owner look at what was just staged.
    #[inline]
    pub fn notify(&self, link: &Link, urgent: bool) {
        // Pairs with the fences after the owner clears `hot` and after it arms the doorbell.
        fence(SeqCst);
        let doorbell = self.doorbell(link);
        if self.header().hot.load(Relaxed) == 0 {
            doorbell.ring(self.header().member.load(Relaxed));
        }
        if doorbell.trip(urgent) {
            link.wake(doorbell.channel());
        }
    }

    /// After [`RemoteInbox::notify`]: whether the record that ends at `end` will be received.
    #[inline]
    pub fn has_accepted(&self, epoch: u32, end: u64) -> bool {
        let phase = self.header().phase();
        if phase.epoch() == epoch && phase.receives() {
            return true;
        }
        self.offers().report_orphan();
        self.mailbox.staging.was_delivered(end)
    }

    /// Fails the queue pair, as its adapter would on a bad request. `why` is a [`topic`].
    #[cold]
    pub fn fail(&self, link: &Link, epoch: u32, why: u32) {
        let unchanged = |phase: Phase| phase.epoch() == epoch && phase.receives();
        if self.header().enter(QpState::Error, unchanged) {
            self.doorbell(link).ring(self.header().member.load(Relaxed));
            self.notify(link, true);
            link.tell(why, self.number);
        }
    }
}
