//! libibumad, opened at run time, behind a safe port that sends and receives datagrams.
//!
//! The datagram header is reached only through the library's accessors, because its size depends
//! on the kernel. `umad_port_t` and `umad_ca_pair` are the structures whose layout is relied on.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int, c_long, c_uint, c_void},
    io, ptr, slice,
    sync::OnceLock,
    time::Duration,
};

use parking_lot::Mutex;

use super::library::{Library, functions};
use crate::{Error, ErrorKind, Result};

/// The size of every management datagram.
pub(crate) const MAD_SIZE: usize = 256;

/// The destination of a datagram that follows a directed route.
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;

const LIBRARY: &str = "libibumad.so.3";
const NAME_SIZE: usize = 20;
const STATE_DOWN: c_uint = 1;
/// The default partition, as a full and as a limited member. Every port is in it.
const DEFAULT_P_KEYS: [u16; 2] = [0xffff, 0x7fff];

/// `umad_port_t`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct PortFacts {
    ca_name: [u8; NAME_SIZE],
    portnum: c_int,
    base_lid: c_uint,
    lmc: c_uint,
    sm_lid: c_uint,
    sm_sl: c_uint,
    state: c_uint,
    phys_state: c_uint,
    rate: c_uint,
    capmask: u32,
    gid_prefix: u64,
    port_guid: u64,
    pkeys_size: c_uint,
    pkeys: *mut u16,
    link_layer: [u8; NAME_SIZE],
}

/// `struct umad_ca_pair`: the ports with queue pair 0 and with queue pair 1.
#[repr(C)]
#[derive(Default)]
pub(crate) struct PortPair {
    smi_name: [u8; NAME_SIZE],
    smi_preferred_port: u32,
    gsi_name: [u8; NAME_SIZE],
    gsi_preferred_port: u32,
}

functions! {
    /// libibumad.
    struct Umad {
        umad_init @ c"IBUMAD_1.0" () -> c_int;
        umad_get_port @ c"IBUMAD_1.0" (*const c_char, c_int, *mut PortFacts) -> c_int;
        umad_release_port @ c"IBUMAD_1.0" (*mut PortFacts) -> c_int;
        umad_open_port @ c"IBUMAD_1.0" (*const c_char, c_int) -> c_int;
        umad_close_port @ c"IBUMAD_1.0" (c_int) -> c_int;
        umad_register @ c"IBUMAD_1.0" (c_int, c_int, c_int, u8, *mut c_long) -> c_int;
        umad_size @ c"IBUMAD_1.0" () -> usize;
        umad_status @ c"IBUMAD_1.0" (*mut c_void) -> c_int;
        umad_set_addr @ c"IBUMAD_1.0" (*mut c_void, c_int, c_int, c_int, c_int) -> c_int;
        umad_set_pkey @ c"IBUMAD_1.0" (*mut c_void, c_int) -> c_int;
        umad_send @ c"IBUMAD_1.0" (c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int;
        umad_recv @ c"IBUMAD_1.0" (c_int, *mut c_void, *mut c_int, c_int) -> c_int;
    }
    optional {
        umad_get_smi_gsi_pair_by_ca_name @ c"IBUMAD_1.4"
            (*const c_char, u8, *mut PortPair, c_uint) -> c_int;
    }
}

/// Loads libibumad at the first call.
fn functions() -> Result<&'static Umad> {
    static UMAD: OnceLock<Umad> = OnceLock::new();
    if let Some(umad) = UMAD.get() {
        return Ok(umad);
    }
    let packages = "rdma-core (Debian: libibumad3; Fedora: libibumad)";
    let umad = Umad::load(&Library::open(LIBRARY, "EAGERLINK_LIBIBUMAD", packages)?)?;
    Ok(UMAD.get_or_init(|| umad))
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

fn text(field: &[u8]) -> String {
    let end = field.iter().position(|&byte| byte == 0).unwrap_or(field.len());
    String::from_utf8_lossy(&field[..end]).into_owned()
}

fn c_name(device: &str) -> Result<CString> {
    CString::new(device)
        .ok()
        .filter(|_| (1..NAME_SIZE).contains(&device.len()) && !device.contains('/'))
        .ok_or_else(|| Error::invalid(format!("{device:?} is not a device name such as mlx5_0")))
}

/// Whole milliseconds, and never 0, which the library takes as "expect no reply".
fn milliseconds(time: Duration) -> c_int {
    time.as_micros().div_ceil(1000).clamp(1, c_int::MAX as u128) as c_int
}

/// Room for the library's header and one datagram.
#[repr(C, align(8))]
struct Buffer([u8; 2 * MAD_SIZE]);

/// A management class that was registered on a port.
#[derive(Clone, Copy)]
pub(crate) struct Agent(c_int);

/// Where a datagram goes.
pub(crate) struct Destination {
    pub lid: u16,
    pub queue_pair: u32,
    pub q_key: u32,
}

/// What [`UmadPort::receive`] got.
pub(crate) enum Received<'a> {
    Reply(&'a [u8]),
    /// The start of a request of ours that the kernel has given up on.
    Unanswered(&'a [u8]),
}

/// A local port that has a link.
struct LocalPort {
    device: CString,
    number: c_int,
    name: String,
    pkey_index: c_int,
}

impl LocalPort {
    fn find(functions: &Umad, device: Option<&str>, port: c_int) -> Result<Self> {
        let wanted = device.map(c_name).transpose()?;
        let wanted = wanted.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        let mut facts = PortFacts::default();
        // SAFETY: the name is null or a C string, and `facts` has the layout of `umad_port_t`.
        let found = unsafe {
            (functions.umad_init)() >= 0 && (functions.umad_get_port)(wanted, port, &mut facts) >= 0
        };
        if !found {
            let what = match (device, port) {
                (None, _) => "on this host".to_owned(),
                (Some(device), 0) => format!("on a device named {device:?}"),
                (Some(device), _) => format!("{port} on a device named {device:?}"),
            };
            return Err(unavailable(format!(
                "there is no InfiniBand port {what}; `ibstat` lists the ports, and RoCE and iWARP \
                 have no subnet to inspect"
            )));
        }
        let pkeys = match facts.pkeys.is_null() {
            true => &[][..],
            // SAFETY: the library has allocated and filled that many, and they are not yet released.
            false => unsafe { slice::from_raw_parts(facts.pkeys, facts.pkeys_size as usize) },
        };
        // The subnet manager may have put another partition first.
        let pkey_index =
            DEFAULT_P_KEYS.iter().find_map(|key| pkeys.iter().position(|it| it == key));
        // SAFETY: `facts` was filled by the library, and its table is not used again.
        unsafe { (functions.umad_release_port)(&mut facts) };

        let device = text(&facts.ca_name);
        let name = format!("{device}:{}", facts.portnum);
        if text(&facts.link_layer) == "Ethernet" {
            return Err(unavailable(format!("{name} is an Ethernet port: it has no subnet")));
        }
        if facts.state <= STATE_DOWN {
            return Err(unavailable(format!("{name} is down; check its cable")));
        }
        let pkey_index = pkey_index.unwrap_or(0) as c_int;
        Ok(Self { device: c_name(&device)?, number: facts.portnum, name, pkey_index })
    }

    /// A multi-plane adapter has queue pair 0 on one device and queue pair 1 on another. Returns
    /// both in that order, if this port is one of them.
    fn halves(&self, functions: &Umad) -> Result<Option<[Self; 2]>> {
        let Some(get_pair) = functions.umad_get_smi_gsi_pair_by_ca_name else { return Ok(None) };
        let mut pair = PortPair::default();
        // SAFETY: the name is a C string, the port exists, and `pair` has the C layout.
        let found = unsafe { get_pair(self.device.as_ptr(), self.number as u8, &mut pair, 1) } == 0;
        let (smi, gsi) = (text(&pair.smi_name), text(&pair.gsi_name));
        if !found || smi == gsi || smi.is_empty() || gsi.is_empty() {
            return Ok(None);
        }
        let find = |name, port| Self::find(functions, Some(name), port as c_int);
        Ok(Some([find(&smi, pair.smi_preferred_port)?, find(&gsi, pair.gsi_preferred_port)?]))
    }
}

/// An open `/dev/infiniband/umadN`.
pub(crate) struct UmadPort {
    functions: &'static Umad,
    id: c_int,
    name: String,
    /// Of the default partition.
    pkey_index: c_int,
    header_size: usize,
    buffer: Buffer,
}

impl UmadPort {
    /// Opens `port` of `device`. The library picks the device if it is `None`, and the port if it
    /// is 0, preferring an active one. The second result is the port for subnet management, where
    /// that is another.
    pub(crate) fn open(device: Option<&str>, port: u8) -> Result<(Self, Option<Self>)> {
        // Opening writes a global of the library.
        static OPENING: Mutex<()> = Mutex::new(());

        // A bad name is the caller's mistake, with or without the library.
        device.map(c_name).transpose()?;
        let functions = functions()?;
        let _guard = OPENING.lock();
        let local = LocalPort::find(functions, device, port.into())?;
        match local.halves(functions)? {
            Some([smi, gsi]) => Ok((Self::new(functions, gsi)?, Some(Self::new(functions, smi)?))),
            None => Ok((Self::new(functions, local)?, None)),
        }
    }

    fn new(functions: &'static Umad, local: LocalPort) -> Result<Self> {
        let LocalPort { device, number, name, pkey_index } = local;
        // SAFETY: the name is a C string. The header's size is settled once a port is open.
        let (id, cause, header_size) = unsafe {
            let id = (functions.umad_open_port)(device.as_ptr(), number);
            (id, io::Error::last_os_error(), (functions.umad_size)())
        };
        if id < 0 {
            // Only this result comes from a system call, and so with an `errno`.
            let cause = match -id {
                libc::EIO => format!("{cause}; /dev/infiniband/umad* is usually for root alone"),
                _ => "the kernel offers none there; try `modprobe ib_umad`".to_owned(),
            };
            return Err(unavailable(format!(
                "cannot open {name} for management datagrams: {cause}"
            )));
        }
        let buffer = Buffer([0; 2 * MAD_SIZE]);
        let port = Self { functions, id, name, pkey_index, header_size, buffer };
        if header_size > MAD_SIZE {
            return Err(unavailable(format!("{LIBRARY} has a {header_size}-byte header")));
        }
        Ok(port)
    }

    /// The device and port, as in `mlx5_0:1`.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Registers to send requests of `class`, and to receive nothing but their replies.
    pub(crate) fn register(&mut self, class: u8) -> Result<Agent> {
        // SAFETY: the port is open, and the method mask may be null.
        let agent =
            unsafe { (self.functions.umad_register)(self.id, class.into(), 1, 0, ptr::null_mut()) };
        if agent < 0 {
            let cause = io::Error::last_os_error();
            return Err(unavailable(format!(
                "cannot register management class {class:#04x} on {}: {cause}; a virtual function \
                 may not query the subnet, so use the physical one",
                self.name
            )));
        }
        Ok(Agent(agent))
    }

    /// Sends `mad` once. Without a reply in `timeout`, it comes back as unanswered.
    pub(crate) fn send(
        &mut self,
        agent: Agent,
        to: &Destination,
        mad: &[u8; MAD_SIZE],
        timeout: Duration,
    ) -> Result<()> {
        let (header, body) = self.buffer.0.split_at_mut(self.header_size);
        header.fill(0);
        body[..MAD_SIZE].copy_from_slice(mad);
        let buffer = (&raw mut self.buffer).cast();
        let (lid, queue_pair, q_key) = (to.lid.into(), to.queue_pair as c_int, to.q_key as c_int);
        let timeout = milliseconds(timeout);
        // Queue pair 0 is outside all partitions.
        let pkey_index = if to.queue_pair == 0 { 0 } else { self.pkey_index };
        // SAFETY: the port is open, and the aligned buffer holds a header and `MAD_SIZE` bytes.
        let sent = unsafe {
            (self.functions.umad_set_addr)(buffer, lid, queue_pair, 0, q_key);
            (self.functions.umad_set_pkey)(buffer, pkey_index);
            (self.functions.umad_send)(self.id, agent.0, buffer, MAD_SIZE as c_int, timeout, 0)
        };
        if sent < 0 {
            let cause = io::Error::last_os_error();
            // The kernel checks the first hop of a directed route.
            if cause.raw_os_error() == Some(libc::EINVAL) && to.lid == PERMISSIVE_LID {
                let name = &self.name;
                let advice = "a directed route from an adapter must leave by the port that asks";
                return Err(Error::invalid(format!("{name} refuses the route: {advice}")));
            }
            return Err(Error::os(format_args!("send a datagram on {}", self.name), cause));
        }
        Ok(())
    }

    /// Waits up to `timeout` for one datagram.
    pub(crate) fn receive(&mut self, timeout: Duration) -> Result<Option<Received<'_>>> {
        let buffer = (&raw mut self.buffer).cast();
        let mut length = MAD_SIZE as c_int;
        let timeout = milliseconds(timeout);
        // SAFETY: the port is open, and the aligned buffer has room for a header and `length` bytes.
        let agent = unsafe { (self.functions.umad_recv)(self.id, buffer, &mut length, timeout) };
        if agent < 0 {
            let cause = io::Error::last_os_error();
            let idle = matches!(-agent, libc::ETIMEDOUT | libc::EAGAIN);
            if idle || cause.kind() == io::ErrorKind::Interrupted {
                return Ok(None);
            }
            return Err(Error::os(format_args!("receive a datagram on {}", self.name), cause));
        }
        // SAFETY: the buffer starts with the header that was just received.
        let status = unsafe { (self.functions.umad_status)(buffer) };
        let length = usize::try_from(length).unwrap_or(0).min(MAD_SIZE);
        let mad = &self.buffer.0[self.header_size..][..length];
        Ok(Some(if status == 0 { Received::Reply(mad) } else { Received::Unanswered(mad) }))
    }
}

impl Drop for UmadPort {
    fn drop(&mut self) {
        // SAFETY: the port is open and is closed only here. Closing unregisters its agents.
        unsafe { (self.functions.umad_close_port)(self.id) };
    }
}

#[cfg(test)]
mod host_rig {
    use std::{
        fmt::Write,
        mem::offset_of,
        process::{Command, Output},
    };

    use super::*;

    #[test]
    #[ignore = "needs a C compiler and libibumad's header: run scripts/test"]
    fn the_structures_have_the_layout_of_the_c_header() {
        macro_rules! offsets {
            ($c:literal, $rust:ty: $($field:ident)*) => {
                [$((concat!("offsetof(", $c, ", ", stringify!($field), ")"),
                    offset_of!($rust, $field))),*]
            };
        }
        let fields = offsets!("umad_port_t", PortFacts:
            ca_name portnum base_lid lmc sm_lid sm_sl state phys_state rate capmask
            gid_prefix port_guid pkeys_size pkeys link_layer);
        let sizes = [
            ("sizeof(umad_port_t)", size_of::<PortFacts>()),
            ("_Alignof(umad_port_t)", align_of::<PortFacts>()),
            ("UMAD_CA_NAME_LEN", NAME_SIZE),
            ("(_Alignof(ib_user_mad_t) <= 8)", 1),
        ];
        let compiled = compile(fields.into_iter().chain(sizes));
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

        // Only newer headers have the pair. `CPATH` selects another copy of them.
        if compile([("(sizeof(struct umad_ca_pair) > 0)", 1)]).status.success() {
            let fields = offsets!("struct umad_ca_pair", PortPair:
                smi_name smi_preferred_port gsi_name gsi_preferred_port);
            let size = ("sizeof(struct umad_ca_pair)", size_of::<PortPair>());
            let compiled = compile(fields.into_iter().chain([size]));
            assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
        }
    }

    /// Has the C compiler check that each expression has its value.
    fn compile(claims: impl IntoIterator<Item = (&'static str, usize)>) -> Output {
        let mut source = "#include <stddef.h>\n#include <infiniband/umad.h>\n".to_owned();
        for (expression, ours) in claims {
            writeln!(source, "_Static_assert({expression} == {ours}, \"{expression}\");").unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("layout.c");
        std::fs::write(&file, source).unwrap();
        Command::new("cc").arg("-fsyntax-only").arg(file).output().unwrap()
    }
}
