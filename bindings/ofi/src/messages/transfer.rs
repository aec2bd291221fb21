//! The arguments of any send or receive.

use std::ffi::c_void;

use eagerlink::{Match, PeerId};

use crate::{errno::Result, offer::tags, port::Port, resources::Resources, sys::*};

#[derive(Clone, Copy)]
pub struct Transfer {
    /// `FI_TAGGED` or `FI_MSG`.
    pub interface: u64,
    pub buffer: *mut u8,
    pub len: usize,
    pub address: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub data: Option<u64>,
    pub context: *mut c_void,
}

impl Transfer {
    #[inline(always)]
    pub fn tagged(self, tag: u64, ignore: u64) -> Self {
        Self { interface: FI_TAGGED, tag, ignore, ..self }
    }

    #[inline(always)]
    pub fn carrying(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    #[inline(always)]
    pub(super) fn wire_tag(&self, port: &Port) -> u64 {
        if self.interface == FI_MSG { tags::UNTAGGED } else { self.tag & port.usable_tag() }
    }

    /// The one peer that a receive takes messages from, if it names one.
    #[inline(always)]
    pub(super) fn source(&self, port: &mut Port, resources: &Resources) -> Result<Option<PeerId>> {
        let is_directed = self.address != FI_ADDR_UNSPEC && port.can(FI_DIRECTED_RECV);
        if is_directed { port.peer(self.address, resources).map(Some) } else { Ok(None) }
    }

    #[inline(always)]
    pub(super) fn wanted(&self, port: &Port, source: Option<PeerId>) -> Match {
        let source = source.map_or(Match::any(), Match::peer);
        source.masked_tag(self.wire_tag(port), !(self.ignore & port.usable_tag()))
    }
}
