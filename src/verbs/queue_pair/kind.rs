//! The kind and the state of a queue pair, as types.

use crate::verbs::{op, raw::QpKind};

/// Reliable connection: sends, writes, reads and atomics, acknowledged and in order.
#[derive(Debug)]
pub enum Rc {}

/// Unreliable connection: sends and writes. A message that loses a packet is dropped.
#[derive(Debug)]
pub enum Uc {}

/// Unreliable datagram: sends of up to one MTU, to any number of peers.
#[derive(Debug)]
pub enum Ud {}

/// The state in which a queue pair takes receives, and nothing arrives yet.
#[derive(Debug)]
pub enum Init {}

/// Ready to receive.
#[derive(Debug)]
pub enum Rtr {}

/// Ready to send, and to receive.
#[derive(Debug)]
pub enum Rts {}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Kind: sealed::Kind {}

/// The kinds that have one peer: [`Rc`] and [`Uc`].
pub trait Connected: Kind {}

/// The kinds that can use a [`SharedReceiveQueue`](super::SharedReceiveQueue): [`Rc`] and [`Ud`].
pub trait SharesReceives: Kind {}

/// The kinds that can carry out the operation `O`.
#[diagnostic::on_unimplemented(
    message = "a queue pair of kind `{Self}` cannot do `{O}`",
    note = "RC does send, write, read and atomics; UC send and write; UD only `Request::send_to`"
)]
pub trait Supports<O>: Kind + sealed::Supports<O> {}

mod sealed {
    pub trait Kind: 'static {
        const RELIABLE: bool = false;
        const DATAGRAMS: bool = false;
    }

    pub trait Supports<O> {}
}

pub(super) fn raw_kind<K: Kind>() -> QpKind {
    match (K::RELIABLE, K::DATAGRAMS) {
        (true, _) => QpKind::Rc,
        (false, false) => QpKind::Uc,
        (false, true) => QpKind::Ud,
    }
}

impl sealed::Kind for Rc {
    const RELIABLE: bool = true;
}
impl sealed::Kind for Uc {}
impl sealed::Kind for Ud {
    const DATAGRAMS: bool = true;
}

impl Kind for Rc {}
impl Kind for Uc {}
impl Kind for Ud {}
impl Connected for Rc {}
impl Connected for Uc {}
impl SharesReceives for Rc {}
impl SharesReceives for Ud {}

impl<K: Kind, O: op::Any> sealed::Supports<O> for K {}
impl Supports<op::Send> for Rc {}
impl Supports<op::Write> for Rc {}
impl Supports<op::Read> for Rc {}
impl Supports<op::Atomic> for Rc {}
impl Supports<op::Send> for Uc {}
impl Supports<op::Write> for Uc {}
impl Supports<op::Datagram<'_>> for Ud {}
