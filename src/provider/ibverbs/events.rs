//! An adapter's asynchronous events.

use std::{io, mem};

use super::{adapter::Adapter, convert::Zeroed};
use crate::{provider::attributes::Event, sys::c};

impl Adapter {
    /// The next event, already acknowledged. A forked child gets none: they are the parent's.
    pub fn take_event(&self) -> Option<Event> {
        if !self.in_own_process() {
            return None;
        }
        let mut has_failed = self.reading_event.lock();
        if self.would_wait_for_event() {
            return None;
        }
        let mut raw = c::ibv_async_event::zeroed();
        // SAFETY: the context is open, and the pointer is to a local.
        if unsafe { (self.verbs.ibv_get_async_event)(self.raw(), &mut raw) } != 0 {
            // The kernel discards the unread events of a device that it removes.
            let is_gone = io::Error::last_os_error().raw_os_error() == Some(libc::EIO);
            return (is_gone && !mem::replace(&mut *has_failed, true))
                .then_some(Event::DeviceFatal);
        }
        // SAFETY: destroying the event's object waits for the acknowledgement, which comes once,
        // after the last look at the object.
        unsafe {
            let event = translate(&raw);
            (self.verbs.ibv_ack_async_event)(&mut raw);
            *has_failed |= event == Event::DeviceFatal;
            Some(event)
        }
    }
}

/// # Safety
/// The event has not been acknowledged.
unsafe fn translate(event: &c::ibv_async_event) -> Event {
    // SAFETY: each is called only for the types of event that set its member of the union, and the
    // object is alive until the acknowledgement.
    let (qp, cq, srq, port) = unsafe {
        (
            || (*event.element.qp).qp_num,
            || (*event.element.cq).cq_context as u64,
            || (*event.element.srq).srq_context as u64,
            || event.element.port_num as u8,
        )
    };
    match event.event_type {
        c::IBV_EVENT_QP_FATAL => Event::QpFatal(qp()),
        c::IBV_EVENT_QP_REQ_ERR => Event::QpInvalidRequest(qp()),
        c::IBV_EVENT_QP_ACCESS_ERR => Event::QpAccessViolation(qp()),
        c::IBV_EVENT_COMM_EST => Event::CommunicationEstablished(qp()),
        c::IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastWqeReached(qp()),
        c::IBV_EVENT_CQ_ERR => Event::CqError(cq()),
        c::IBV_EVENT_SRQ_LIMIT_REACHED => Event::SrqLimitReached(srq()),
        c::IBV_EVENT_SRQ_ERR => Event::SrqError(srq()),
        c::IBV_EVENT_PORT_ACTIVE => Event::PortActive(port()),
        c::IBV_EVENT_PORT_ERR => Event::PortDown(port()),
        c::IBV_EVENT_LID_CHANGE
        | c::IBV_EVENT_PKEY_CHANGE
        | c::IBV_EVENT_GID_CHANGE
        | c::IBV_EVENT_SM_CHANGE
        | c::IBV_EVENT_CLIENT_REREGISTER => Event::PortChanged(port()),
        c::IBV_EVENT_DEVICE_FATAL => Event::DeviceFatal,
        other => Event::Other(other),
    }
}
