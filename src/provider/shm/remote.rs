//! A peer's queue pair, as a sender has it mapped.

use std::{mem::offset_of, os::fd::BorrowedFd, sync::atomic::Ordering::Relaxed};

use rustix::param::page_size;

use super::{
    doorbell::Doorbell,
    layout::{Arrivals, Directory, Header, MAX_CQ, Mailbox},
    offers::Offers,
    parts::{Parts, Shared},
};
use crate::{
    Result,
    provider::pages::{Pages, sealed_len},
};

pub(super) struct RemoteInbox {
    pub number: u32,
    pub mailbox: Mailbox,
    pub offers: Offers,
    pub doorbell: Shared<Doorbell>,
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
}
