//! Address handles, and sending on UD.

use std::{
    ffi::c_void,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    device::Device, inbox::Inbox, layout::Arrivals, link::Link, request::Request, staging::Record,
};
use crate::{
    ErrorKind, Result,
    provider::{
        AddressHandle,
        attributes::GlobalRoute,
        work::{GRH_BYTES, send_flag},
    },
    units::Gid,
};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

pub(super) struct Address {
    link: Arc<Link>,
    /// What the peer knows the link by.
    client: u32,
    /// The global route header, but for its payload length.
    header: [u8; GRH_BYTES],
    _device: Arc<Device>,
}

impl Address {
    pub fn new(device: Arc<Device>, link: Arc<Link>, route: GlobalRoute) -> Result<Self> {
        let client = link.await_greeting()?.client;
        let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
        let mut header = [0; GRH_BYTES];
        header[..4].copy_from_slice(&first.to_be_bytes());
        // The next header is InfiniBand's transport header.
        header[6..8].copy_from_slice(&[0x1b, route.hop_limit]);
        header[8..24].copy_from_slice(&device.hub.gid.to_bytes());
        header[24..].copy_from_slice(&route.gid.to_bytes());
        Ok(Self { link, client, header, _device: device })
    }
}

impl AddressHandle for Address {
    fn raw(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    fn prepare(&self, qpn: u32) -> Result<()> {
        match self.link.await_inbox(qpn) {
            // Datagrams to nobody are dropped, as on a fabric.
            Err(error) if error.kind() != ErrorKind::PeerFailed => Err(error),
            _ => Ok(()),
        }
    }
}

/// The route to the sender of a datagram that came with `header`.
pub(super) fn route_back(header: &[u8; GRH_BYTES]) -> GlobalRoute {
    let first = u32::from_be_bytes(std::array::from_fn(|index| header[index]));
    GlobalRoute {
        gid: Gid::from_bytes(std::array::from_fn(|index| header[8 + index])),
        source_gid_index: 0,
        hop_limit: u8::MAX,
        traffic_class: (first >> 20) as u8,
        flow_label: first & 0xf_ffff,
    }
}

/// Stages a datagram of at most the MTU, or returns `None` having dropped it.
///
/// # Safety
/// The request's address handle is a live [`Address`].
pub(super) unsafe fn send(request: Request<'_>, sender: &Inbox) -> Option<()> {
    // SAFETY: any bits are a value of the target; the handle is the caller's contract.
    let (target, address) = unsafe {
        let target = request.wr().target.ud;
        (target, &*target.ah.cast::<Address>())
    };
    let remote = address.link.inbox(target.remote_qpn)?;
    let Arrivals::Datagrams(cells) = &remote.mailbox.arrivals else { return None };
    let qkey = match target.remote_qkey & OWN_QKEY {
        0 => target.remote_qkey,
        _ => sender.header().qkey.load(Relaxed),
    };
    let phase = remote.header().phase();
    if !phase.receives() || remote.header().qkey.load(Relaxed) != qkey {
        return None;
    }

    let len = request.len() as usize;
    let last = request.last_record(phase.epoch(), 0, sender.number);
    let record = Record { len: (GRH_BYTES + len) as u32, ..last };
    let mut route = address.header;
    route[4..6].copy_from_slice(&(len as u16).to_be_bytes());
    // SAFETY: a cell has room for a route header and the MTU.
    let fill = |payload: *mut u8| unsafe {
        payload.copy_from_nonoverlapping(route.as_ptr(), GRH_BYTES);
        request.gather(0, payload.add(GRH_BYTES), len);
    };
    cells.push(cells.take(address.client)?, record, fill).then(|| {
        let urgent = request.has(send_flag::SOLICITED) || cells.may_overflow(record.len);
        address.link.notify(&remote, urgent);
    })
}
