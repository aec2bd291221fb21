//! A peer's queue pair, as a sender acts on it.

use std::{
    mem::offset_of,
    os::fd::BorrowedFd,
    sync::atomic::{
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};

use rustix::param::page_size;

use super::{
    doorbell::Doorbell,
    layout::{Arrivals, Directory, Header, MAX_CQ, Mailbox, Parts, Phase, Shared},
    link::Link,
    offers::{Claim, Offers},
    socket::topic,
};
use crate::{
    Result,
    provider::{
        attributes::QpState,
        pages::{Pages, sealed_len},
    },
};

pub(super) struct RemoteInbox {
    pub number: u32,
    pub mailbox: Mailbox,
    pub offers: Offers,
    doorbell: Shared<Doorbell>,
}

impl RemoteInbox {
    /// Maps the files that the peer handed over, and of its directory one doorbell.
    pub fn adopt(
        number: u32,
        directory: BorrowedFd<'_>,
        mailbox: BorrowedFd<'_>,
        shared_offers: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let whole = |file| Pages::of_peer(file, 0, sealed_len(file)?, true).map(Parts::new);
        let mut parts = whole(mailbox)?;
        let mailbox = Mailbox::new(parts.take()?, &mut parts)?;
        let mut parts = shared_offers.map_or(Ok(parts), whole)?;
        let offers = Offers::new(&mut parts, mailbox.header.depth.load(Relaxed))?;

        let index = mailbox.header.doorbell.load(Relaxed) as usize % MAX_CQ;
        let at = offset_of!(Directory, doorbells) + index * size_of::<Doorbell>();
        let lead = at % page_size();
        let pages = Pages::of_peer(directory, at - lead, lead + size_of::<Doorbell>(), true)?;
        Ok(Self { number, mailbox, offers, doorbell: Parts::new(pages).skip(lead).take()? })
    }

    #[inline]
    pub fn header(&self) -> &Header {
        &self.mailbox.header
    }

    pub fn is_destroyed(&self) -> bool {
        self.header().phase().epoch() == 0
    }

    pub fn takes_datagrams(&self) -> bool {
        matches!(self.mailbox.arrivals, Arrivals::Datagrams(_))
    }

    /// Takes the next posted receive.
    #[inline]
    pub fn claim(&self, link: &Link, epoch: u32) -> Option<Claim> {
        let offers = &self.offers;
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
        let doorbell = &*self.doorbell;
        if self.header().hot.load(Relaxed) == 0 {
            doorbell.ring(self.header().member.load(Relaxed));
        }
        doorbell.trip(urgent, || link.wake(doorbell.channel()));
    }

    /// Fails the queue pair, as its adapter would on a bad request. `why` is a [`topic`].
    #[cold]
    pub fn fail(&self, link: &Link, epoch: u32, why: u16) {
        let unchanged = |phase: Phase| phase.epoch() == epoch && phase.receives();
        if self.header().enter(QpState::Error, unchanged) {
            self.doorbell.ring(self.header().member.load(Relaxed));
            self.notify(link, true);
            link.tell(why, self.number);
        }
    }
}
