//! One rdma_cm identifier, with an event channel of its own.
//!
//! librdmacm never sees our queue pairs, only their numbers. It finds the path and carries the
//! handshake; the caller makes every change of state, with the attributes that it chooses.

use std::{
    ffi::c_int,
    fs::File,
    io,
    mem::ManuallyDrop,
    net::SocketAddr,
    os::fd::BorrowedFd,
    process, ptr, slice,
    time::{Duration, Instant},
};

use super::{
    adapter::set_nonblocking,
    convert::{Zeroed, gid_from_c, mtu_from_c, path_from_c, text},
    socket_address::{address_from_c, address_to_c},
};
use crate::{
    Error, ErrorKind, Result,
    provider::attributes::RemoteQp,
    provider::process::StdioGuard,
    sys::{self, c, rdmacm::RdmaCm},
    units::{Gid, Lid, RnrTimer},
};

/// Whether this process can use rdma_cm, and if not, why.
pub(crate) fn check_access() -> Result<()> {
    const NODE: &str = "/dev/infiniband/rdma_cm";
    sys::rdmacm::get()?;
    File::options().read(true).write(true).open(NODE).map(drop).map_err(|cause| {
        let advice = "run `modprobe rdma_ucm`, and give this user access";
        Error::new(ErrorKind::Unavailable, format!("cannot open {NODE}: {cause}; {advice}"))
    })
}

pub(crate) struct CmId {
    library: &'static RdmaCm,
    raw: *mut c::rdma_cm_id,
    /// Outlives the identifier, and a forked child leaks both.
    channel: ManuallyDrop<EventChannel>,
    process: u32,
    /// The multicast group that it has asked to join.
    group: Option<Box<libc::sockaddr_storage>>,
}

// SAFETY: an identifier is tied to no thread. Whatever changes it takes `&mut self`.
unsafe impl Send for CmId {}
// SAFETY: as above.
unsafe impl Sync for CmId {}

/// An event, copied and acknowledged.
pub(crate) enum CmEvent {
    Resolved,
    Request(CmId, Offer),
    /// The peer accepted, and waits for [`CmId::establish`]. iWARP skips this.
    Response(Offer),
    Established(Offer),
    /// With InfiniBand's reason code or a negated `errno`, and the peer's private data.
    Rejected(i32, Vec<u8>),
    Disconnected,
    /// The MGID and the MLID of the group.
    Joined(Gid, Lid),
    Failed(io::Error),
}

/// What the peer sent. The read limits are as this end should use them.
pub(crate) struct Offer {
    pub private_data: Vec<u8>,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
}

/// What this end sends.
pub(crate) struct Proposal<'a> {
    pub qp_number: u32,
    pub on_srq: bool,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    /// At most 255 bytes.
    pub private_data: &'a [u8],
}

/// What the handshake settled for a queue pair on InfiniBand or RoCE.
pub(crate) struct Agreement {
    pub pkey_index: u16,
    pub remote: RemoteQp,
    pub psn: u32,
}

impl CmId {
    pub fn new() -> Result<Self> {
        Self::in_port_space(c::RDMA_PS_TCP)
    }

    pub(super) fn for_datagrams() -> Result<Self> {
        Self::in_port_space(c::RDMA_PS_UDP)
    }

    fn in_port_space(space: c::rdma_port_space) -> Result<Self> {
        let library = sys::rdmacm::get()?;
        let (channel, mut raw) = (EventChannel::new(library)?, ptr::null_mut());
        // SAFETY: the channel is alive, and the pointer is to a local.
        check(unsafe { (library.rdma_create_id)(channel.raw, &mut raw, ptr::null_mut(), space) })
            .map_err(|cause| Error::os("create an rdma_cm identifier", cause))?;
        Ok(Self {
            library,
            raw,
            channel: ManuallyDrop::new(channel),
            process: process::id(),
            group: None,
        })
    }

    pub(super) fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let address = address_to_c(address);
        // SAFETY: the identifier is alive, and the pointer is to a local of the family's size.
        check(unsafe { (self.library.rdma_bind_addr)(self.raw, ptr::from_ref(&address).cast()) })
    }

    pub fn listen(&mut self, address: SocketAddr, backlog: c_int) -> io::Result<()> {
        self.bind(address)?;
        // SAFETY: the identifier is alive.
        check(unsafe { (self.library.rdma_listen)(self.raw, backlog) })
    }

    /// Asks to join one group. [`CmEvent::Joined`] answers.
    pub(super) fn join(
        &mut self,
        group: libc::sockaddr_storage,
        send_only: bool,
    ) -> io::Result<()> {
        let mut request = c::rdma_cm_join_mc_attr_ex {
            comp_mask: c::RDMA_CM_JOIN_MC_ATTR_ADDRESS | c::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
            join_flags: match send_only {
                true => c::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
                false => c::RDMA_MC_JOIN_FLAG_FULLMEMBER,
            },
            addr: ptr::from_ref(&group).cast(),
        };
        // SAFETY: the identifier is alive, and the request and its address are copied.
        check(unsafe {
            (self.library.rdma_join_multicast_ex)(self.raw, &mut request, ptr::null_mut())
        })?;
        self.group = Some(Box::new(group));
        Ok(())
    }

    pub fn resolve_address(
        &mut self,
        from: Option<SocketAddr>,
        to: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (from, to) = (from.map(address_to_c), address_to_c(to));
        let from = from.as_ref().map_or(ptr::null(), ptr::from_ref).cast();
        let (to, timeout) = (ptr::from_ref(&to).cast(), milliseconds(timeout).max(1));
        // SAFETY: the identifier is alive, and the pointers are to locals, or null for any source.
        check(unsafe { (self.library.rdma_resolve_addr)(self.raw, from, to, timeout) })
    }

    pub fn resolve_route(&mut self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { (self.library.rdma_resolve_route)(self.raw, milliseconds(timeout).max(1)) })
    }

    pub fn connect(&mut self, proposal: &Proposal<'_>) -> io::Result<()> {
        // SAFETY: the identifier is alive, and the private data is copied during the call.
        check(unsafe { (self.library.rdma_connect)(self.raw, &mut proposal.to_c()) })
    }

    pub fn accept(&mut self, proposal: &Proposal<'_>) -> io::Result<()> {
        // SAFETY: as in `connect`.
        check(unsafe { (self.library.rdma_accept)(self.raw, &mut proposal.to_c()) })
    }

    pub fn reject(&mut self, private_data: &[u8]) -> io::Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: the identifier is alive, and at most the slice's bytes are copied.
        check(unsafe { (self.library.rdma_reject)(self.raw, data, len) })
    }

    pub fn establish(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { (self.library.rdma_establish)(self.raw) })
    }

    pub fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is alive.
        check(unsafe { (self.library.rdma_disconnect)(self.raw) })
    }

    /// Valid after a request or a response.
    pub fn agreement(&mut self, min_rnr_timer: RnrTimer) -> io::Result<Agreement> {
        let query = |qp_state| {
            let (mut attr, mut mask) = (c::ibv_qp_attr { qp_state, ..Zeroed::zeroed() }, 0);
            // SAFETY: the identifier is alive, and the pointers are to locals.
            check(unsafe { (self.library.rdma_init_qp_attr)(self.raw, &mut attr, &mut mask) })
                .map(|()| attr)
        };
        let (init, rtr, rts) =
            (query(c::IBV_QPS_INIT)?, query(c::IBV_QPS_RTR)?, query(c::IBV_QPS_RTS)?);
        let remote = RemoteQp {
            path: path_from_c(&rtr.ah_attr),
            mtu: mtu_from_c(rtr.path_mtu),
            number: rtr.dest_qp_num,
            psn: rtr.rq_psn,
            max_dest_rd_atomic: rtr.max_dest_rd_atomic,
            min_rnr_timer,
        };
        Ok(Agreement { pkey_index: init.pkey_index, remote, psn: rts.sq_psn })
    }

    /// The adapter's name and port, once the address is resolved.
    pub fn adapter(&self) -> Option<(String, u8)> {
        // SAFETY: the identifier is alive, and holds a reference to its context once it has one.
        unsafe {
            let context = Some((*self.raw).verbs).filter(|context| !context.is_null())?;
            Some((text(&(*(*context).device).name), (*self.raw).port_num))
        }
    }

    /// The local and the remote address.
    pub fn addresses(&self) -> (SocketAddr, SocketAddr) {
        // SAFETY: the identifier is alive, and each union is a `sockaddr_storage`.
        unsafe {
            let both = &raw const (*self.raw).route.addr;
            (
                address_from_c((&raw const (*both).__bindgen_anon_1).cast()),
                address_from_c((&raw const (*both).__bindgen_anon_2).cast()),
            )
        }
    }

    /// Readable while an event waits.
    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel.fd) }
    }

    /// The next event, or `None` once `deadline` has passed. No deadline is never.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<Option<CmEvent>> {
        loop {
            if let Some(event) = self.next_event()? {
                return Ok(Some(event));
            }
            let left =
                deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return Ok(None);
            }
            let mut poll = libc::pollfd { fd: self.channel.fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: the pointer is to a local. After a signal, the loop goes round again.
            unsafe { libc::poll(&mut poll, 1, milliseconds(left)) };
        }
    }

    fn next_event(&mut self) -> Result<Option<CmEvent>> {
        if self.process != process::id() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "cannot use the parent's rdma_cm in a forked child",
            ));
        }
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is alive, and the pointer is to a local.
            match check(unsafe { (self.library.rdma_get_cm_event)(self.channel.raw, &mut raw) }) {
                Ok(()) => {}
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(Error::os("read an rdma_cm event", cause)),
            }
            // SAFETY: the event is ours until it is acknowledged, and by then it has been copied.
            // Both members of `param` start with the private data, zeroed where there is none.
            let (event, offer) = unsafe {
                let copy = (*raw, Offer::from_c(&(*raw).param.conn));
                (self.library.rdma_ack_cm_event)(raw);
                copy
            };
            let failed = |default: c_int| {
                let errno = if event.status < -1 { event.status.saturating_neg() } else { default };
                CmEvent::Failed(io::Error::from_raw_os_error(errno))
            };
            return Ok(Some(match event.event {
                c::RDMA_CM_EVENT_ADDR_RESOLVED | c::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    CmEvent::Resolved
                }
                c::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    // SAFETY: a request brings a new identifier, which nothing else owns.
                    CmEvent::Request(unsafe { self.adopt(event.id) }?, offer)
                }
                c::RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Response(offer),
                c::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established(offer),
                c::RDMA_CM_EVENT_REJECTED => CmEvent::Rejected(event.status, offer.private_data),
                c::RDMA_CM_EVENT_DISCONNECTED => CmEvent::Disconnected,
                c::RDMA_CM_EVENT_ADDR_ERROR | c::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    failed(libc::ENODEV)
                }
                c::RDMA_CM_EVENT_ROUTE_ERROR | c::RDMA_CM_EVENT_UNREACHABLE => {
                    failed(libc::EHOSTUNREACH)
                }
                c::RDMA_CM_EVENT_MULTICAST_JOIN => {
                    // SAFETY: only identifiers for datagrams join, and their events use `ud`.
                    let path = unsafe { event.param.ud.ah_attr };
                    CmEvent::Joined(gid_from_c(path.grh.dgid), Lid::new(path.dlid))
                }
                c::RDMA_CM_EVENT_MULTICAST_ERROR => failed(libc::ENETUNREACH),
                c::RDMA_CM_EVENT_CONNECT_ERROR => failed(libc::ECONNABORTED),
                _ => continue,
            }));
        }
    }

    /// Moves a request's identifier to a channel of its own, or else destroys it, which rejects.
    ///
    /// # Safety
    /// Nothing else owns `raw`.
    unsafe fn adopt(&self, raw: *mut c::rdma_cm_id) -> Result<Self> {
        let library = self.library;
        let moved = EventChannel::new(library).and_then(|channel| {
            // SAFETY: both are alive, and no event is unacknowledged for the call to wait for.
            check(unsafe { (library.rdma_migrate_id)(raw, channel.raw) })
                .map(|()| ManuallyDrop::new(channel))
                .map_err(|cause| Error::os("take a connection request", cause))
        });
        if moved.is_err() {
            // SAFETY: the caller's contract; this is its last use.
            unsafe { (library.rdma_destroy_id)(raw) };
        }
        Ok(Self { library, raw, channel: moved?, process: self.process, group: None })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: this is the last use of both, and no event is unacknowledged.
        unsafe {
            if self.process != process::id() {
                return;
            }
            if let Some(group) = &self.group {
                // Destroying leaves the group too, but librdmacm would keep its record.
                (self.library.rdma_leave_multicast)(self.raw, ptr::from_ref(&**group).cast());
            }
            if (self.library.rdma_destroy_id)(self.raw) == 0 {
                ManuallyDrop::drop(&mut self.channel);
            }
        }
    }
}

struct EventChannel {
    library: &'static RdmaCm,
    raw: *mut c::rdma_event_channel,
    fd: c_int,
}

impl EventChannel {
    fn new(library: &'static RdmaCm) -> Result<Self> {
        let _stdio = StdioGuard::new();
        // SAFETY: the call takes no pointer.
        let raw = unsafe { (library.rdma_create_event_channel)() };
        if raw.is_null() {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => {
                    Error::os("open rdma_cm", cause)
                }
                _ => Error::new(
                    ErrorKind::Unavailable,
                    format!(
                        "cannot open rdma_cm: {cause}; it needs an adapter and access to \
                         /dev/infiniband/rdma_cm (`modprobe rdma_ucm`): run `eagerlink doctor`"
                    ),
                ),
            });
        }
        // SAFETY: the channel is alive, and the field is fixed.
        let channel = Self { library, raw, fd: unsafe { (*raw).fd } };
        set_nonblocking(channel.fd)?;
        Ok(channel)
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: no identifier is left on it, and this is its last use.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw) };
    }
}

impl Offer {
    /// # Safety
    /// The private data is readable, or null.
    unsafe fn from_c(param: &c::rdma_conn_param) -> Self {
        let (data, len) = (param.private_data.cast::<u8>(), param.private_data_len.into());
        let private_data = if data.is_null() {
            &[]
        } else {
            // SAFETY: the caller's contract.
            unsafe { slice::from_raw_parts(data, len) }
        };
        Self {
            private_data: private_data.to_vec(),
            max_rd_atomic: param.initiator_depth,
            max_dest_rd_atomic: param.responder_resources,
        }
    }
}

impl Proposal<'_> {
    fn to_c(&self) -> c::rdma_conn_param {
        c::rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len() as u8,
            responder_resources: self.max_dest_rd_atomic,
            initiator_depth: self.max_rd_atomic,
            flow_control: 1,
            // These govern the peer's queue pair, if it leaves that to librdmacm. Our own settings
            // are not meant for it, so it gets librdmacm's defaults.
            retry_count: 7,
            rnr_retry_count: 7,
            srq: self.on_srq.into(),
            qp_num: self.qp_number,
        }
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Rounded up, so that a wait never spins.
fn milliseconds(duration: Duration) -> c_int {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(c_int::MAX)
}
