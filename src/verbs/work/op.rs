//! The operations that a [`Request`](super::Request) can be. Which of them a queue pair takes is
//! part of its type: see [`Supports`](crate::verbs::Supports).

use std::sync::Arc;

use super::{
    Fault,
    ring::{Entry, Tag},
    segments::{Role, SegmentList},
};
use crate::verbs::{
    Destination, RemoteMemory,
    raw::{AtomicTarget, DatagramTarget, RdmaTarget, opcode},
};

/// A send on a connection.
#[derive(Debug)]
pub struct Send(pub(super) ());

/// A send on UD.
#[derive(Debug)]
pub struct Datagram<'a>(pub(super) &'a Destination);

/// An RDMA write.
#[derive(Debug)]
pub struct Write(pub(super) RemoteMemory);

/// An RDMA read.
#[derive(Debug)]
pub struct Read(pub(super) RemoteMemory);

/// A compare-and-swap or a fetch-and-add.
#[derive(Debug)]
pub struct Atomic {
    pub(super) word: RemoteMemory,
    pub(super) compare_or_add: u64,
    pub(super) swap: Option<u64>,
}

/// Any of this module's operations.
pub trait Any: sealed::Prepare {}

/// The operations that carry bytes to the peer. They alone take immediate data.
pub trait Outgoing: Any {}

impl<T: sealed::Prepare> Any for T {}
impl Outgoing for Send {}
impl Outgoing for Datagram<'_> {}
impl Outgoing for Write {}

pub(super) mod sealed {
    use super::{Entry, Fault, Role, SegmentList, Tag};

    pub trait Prepare {
        const ROLE: Role = Role::Source;

        /// Checks the lengths, and fills in the opcode and the remote side of the entry's request.
        fn prepare(
            &self,
            immediate: bool,
            list: &mut SegmentList<'_>,
            entry: &mut Entry,
        ) -> Result<Tag, Fault>;
    }
}

impl sealed::Prepare for Send {
    #[inline(always)]
    fn prepare(
        &self,
        immediate: bool,
        _: &mut SegmentList<'_>,
        entry: &mut Entry,
    ) -> Result<Tag, Fault> {
        entry.request.send.opcode = if immediate { opcode::SEND_WITH_IMM } else { opcode::SEND };
        Ok(Tag::SEND)
    }
}

impl sealed::Prepare for Datagram<'_> {
    #[inline(always)]
    fn prepare(
        &self,
        immediate: bool,
        list: &mut SegmentList<'_>,
        entry: &mut Entry,
    ) -> Result<Tag, Fault> {
        let Destination { handle, raw_handle, domain, queue_pair, qkey, .. } = self.0;
        if *domain != list.limits.domain {
            return Err(Fault::ForeignDestination);
        }
        if list.bytes > list.limits.message.into() {
            return Err(Fault::MessageTooLong { bytes: list.bytes });
        }
        if !entry.handle.as_ref().is_some_and(|held| Arc::ptr_eq(held, handle)) {
            entry.handle = Some(handle.clone());
        }
        let ah = std::ptr::with_exposed_provenance_mut(*raw_handle);
        entry.request.send.target.ud =
            DatagramTarget { ah, remote_qpn: *queue_pair, remote_qkey: *qkey };
        Send(()).prepare(immediate, list, entry)
    }
}

impl sealed::Prepare for Write {
    #[inline(always)]
    fn prepare(
        &self,
        immediate: bool,
        list: &mut SegmentList<'_>,
        entry: &mut Entry,
    ) -> Result<Tag, Fault> {
        if list.bytes > self.0.len() {
            return Err(Fault::RemoteTooSmall { bytes: list.bytes });
        }
        entry.request.send.opcode = if immediate { opcode::WRITE_WITH_IMM } else { opcode::WRITE };
        entry.request.send.target.rdma = rdma_target(&self.0);
        Ok(Tag::WRITE)
    }
}

impl sealed::Prepare for Read {
    const ROLE: Role = Role::Sink;

    #[inline(always)]
    fn prepare(
        &self,
        _: bool,
        list: &mut SegmentList<'_>,
        entry: &mut Entry,
    ) -> Result<Tag, Fault> {
        if !list.limits.reads {
            return Err(Fault::NoReads);
        }
        list.clip(self.0.len())?;
        entry.request.send.opcode = opcode::READ;
        entry.request.send.target.rdma = rdma_target(&self.0);
        Ok(Tag::READ)
    }
}

impl sealed::Prepare for Atomic {
    const ROLE: Role = Role::Sink;

    #[inline(always)]
    fn prepare(
        &self,
        _: bool,
        list: &mut SegmentList<'_>,
        entry: &mut Entry,
    ) -> Result<Tag, Fault> {
        const WORD: u64 = size_of::<u64>() as u64;
        if !list.limits.atomics {
            return Err(if list.limits.reads { Fault::NoAtomics } else { Fault::NoReads });
        }
        list.clip(WORD)?;
        if list.count != 1 || self.word.len() < WORD || !self.word.address().is_multiple_of(WORD) {
            return Err(Fault::NotAWord);
        }
        entry.request.send.target.atomic = AtomicTarget {
            remote_addr: self.word.address(),
            compare_add: self.compare_or_add,
            swap: self.swap.unwrap_or(0),
            rkey: self.word.rkey(),
        };
        let (opcode, tag) = match self.swap {
            Some(_) => (opcode::COMPARE_SWAP, Tag::COMPARE_SWAP),
            None => (opcode::FETCH_ADD, Tag::FETCH_ADD),
        };
        entry.request.send.opcode = opcode;
        Ok(tag)
    }
}

#[inline(always)]
fn rdma_target(remote: &RemoteMemory) -> RdmaTarget {
    RdmaTarget { remote_addr: remote.address(), rkey: remote.rkey() }
}
