//! An adapter's ports and their GID and P_Key tables.

use std::{cell::LazyCell, ffi::CString, fs, net::Ipv6Addr};

use super::{
    adapter::Adapter,
    convert::{Zeroed, check, count, gid_from_c, mtu_from_c},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        attributes::{GidEntry, GidKind, LinkLayer, PortAttributes, PortCounters, PortState},
        interfaces::{self, Interface},
    },
    sys::c,
    units::{Gid, Lid},
};

/// Valid GIDs of all ports that one call asks for. The kernel takes less than 64 KiB of them.
const GIDS_AT_ONCE: usize = 1024;

impl Adapter {
    pub fn port_attributes(&self, port: u8) -> Result<PortAttributes> {
        let attr = self.query_port(port)?;
        let ethernet = is_ethernet(&attr);
        let flagged = u32::from(attr.flags) & c::IB_UVERBS_QPF_GRH_REQUIRED != 0;
        Ok(PortAttributes {
            state: match attr.state {
                c::IBV_PORT_INIT => PortState::Init,
                c::IBV_PORT_ARMED => PortState::Armed,
                c::IBV_PORT_ACTIVE | c::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                _ => PortState::Down,
            },
            // EFA is neither, but like RoCE it has no LIDs and no subnet manager.
            link_layer: if ethernet || !self.ib_transport {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            },
            lid: Lid::new(attr.lid),
            sm_lid: Lid::new(attr.sm_lid),
            active_mtu: mtu_from_c(attr.active_mtu),
            max_message: attr.max_msg_sz,
            grh_required: flagged || ethernet || !self.ib_transport,
        })
    }

    pub fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let attr = self.query_port(port)?;
        let table =
            self.gids_in_one_call(port).unwrap_or_else(|| self.gids_one_by_one(port, &attr));
        let here = LazyCell::new(interfaces::all);
        let is_ours = |(entry, interface): &(GidEntry, Option<u32>)| {
            let interface = interface.filter(|_| entry.kind != GidKind::InfiniBand);
            interface.is_none_or(|it| here.as_ref().is_none_or(|here| is_here(entry.gid, it, here)))
        };
        let mut entries: Vec<_> = table.into_iter().filter(is_ours).map(|it| it.0).collect();
        // An unused slot on InfiniBand can show the subnet prefix with no GUID after it.
        entries.retain(|entry| entry.gid.to_bytes()[8..] != [0; 8] || self.attributes.iwarp);
        entries.retain(|entry| !entry.gid.is_zero());
        Ok(entries)
    }

    pub fn pkey_table(&self, port: u8) -> Result<Vec<u16>> {
        let read = |index: u16| {
            let mut pkey = 0;
            // SAFETY: the context is open, and the pointer is to a local.
            check(unsafe { (self.verbs.ibv_query_pkey)(self.raw(), port, index.into(), &mut pkey) })
                .map(|()| u16::from_be(pkey))
                .map_err(|cause| {
                    Error::os(format_args!("read P_Key {index} of {self}:{port}"), cause)
                })
        };
        (0..self.query_port(port)?.pkey_tbl_len).map(read).collect()
    }

    /// Each driver names its own. These are Soft-RoCE's and mlx5's.
    pub fn port_counters(&self, port: u8) -> PortCounters {
        let read = |folder: &str, name: &str| -> Option<u64> {
            let file = self.sysfs.join(format!("ports/{port}/{folder}/{name}"));
            fs::read_to_string(file).ok()?.trim().parse().ok()
        };
        let sum = |names: &[&str]| {
            names.iter().filter_map(|name| read("hw_counters", name)).reduce(u64::wrapping_add)
        };
        // On Ethernet these are not kept, and read as 0.
        let infiniband = self.query_port(port).is_ok_and(|it| !is_ethernet(&it));
        PortCounters {
            retransmissions: sum(&["completer_retry_err"])
                .or_else(|| sum(&["roce_adp_retrans"]).filter(|_| !infiniband)),
            naks: sum(&["rcvd_seq_err", "rcvd_rnr_err", "packet_seq_err", "rnr_nak_retry_err"]),
            timeouts: sum(&["local_ack_timeout_err"]),
            overflows: read("counters", "excessive_buffer_overrun_errors").filter(|_| infiniband),
        }
    }

    fn query_port(&self, port: u8) -> Result<c::ibv_port_attr> {
        let ports = self.attributes.ports;
        if !(1..=ports).contains(&port) {
            let message = format!("{self} has no port {port}: its ports are 1 to {ports}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let mut attr = c::ibv_port_attr::zeroed();
        // SAFETY: the context is open, and the pointer is to a local.
        check(unsafe { (self.verbs.ibv_query_port)(self.raw(), port, &mut attr) })
            .map_err(|cause| Error::os(format_args!("query {self}:{port}"), cause))?;
        Ok(attr)
    }

    /// Each with the index of its interface, if it has one.
    fn gids_in_one_call(&self, port: u8) -> Option<Vec<(GidEntry, Option<u32>)>> {
        let query = self.verbs._ibv_query_gid_table?;
        let mut table = vec![c::ibv_gid_entry::zeroed(); GIDS_AT_ONCE];
        let entry_size = size_of::<c::ibv_gid_entry>();
        // SAFETY: the context is open, and the table has this many entries of this size.
        let found = unsafe { query(self.raw(), table.as_mut_ptr(), table.len(), 0, entry_size) };
        table.truncate(usize::try_from(found).ok()?);
        table.retain(|entry| entry.port_num == u32::from(port));
        let convert = |entry: c::ibv_gid_entry| GidEntry {
            index: entry.gid_index,
            gid: gid_from_c(entry.gid),
            kind: match entry.gid_type {
                c::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                c::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            },
        };
        let interface = |entry: c::ibv_gid_entry| Some(entry.ndev_ifindex).filter(|&it| it != 0);
        Some(table.into_iter().map(|entry| (convert(entry), interface(entry))).collect())
    }

    /// For libraries before rdma-core 32. A slot that cannot be read is a hole, not the end.
    fn gids_one_by_one(&self, port: u8, attr: &c::ibv_port_attr) -> Vec<(GidEntry, Option<u32>)> {
        let read = |index: u32| {
            let mut gid = c::ibv_gid::zeroed();
            // SAFETY: the context is open, and the pointer is to a local.
            check(unsafe { (self.verbs.ibv_query_gid)(self.raw(), port, index as i32, &mut gid) })
                .ok()?;
            let gid = Some(gid_from_c(gid)).filter(|gid| !gid.is_zero())?;
            let file = self.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}"));
            let kind = match fs::read_to_string(file) {
                _ if !is_ethernet(attr) || !self.ib_transport => GidKind::InfiniBand,
                Ok(kind) if kind.trim() == "RoCE v2" => GidKind::RoceV2,
                // Kernels without that file have only version 1.
                _ => GidKind::RoceV1,
            };
            let file = self.sysfs.join(format!("ports/{port}/gid_attrs/ndevs/{index}"));
            let name = fs::read_to_string(file).ok().and_then(|it| CString::new(it.trim()).ok());
            // SAFETY: the name is a C string. One that is unknown here gives 0.
            let interface = name.map(|name| unsafe { libc::if_nametoindex(name.as_ptr()) });
            Some((GidEntry { index, gid, kind }, interface))
        };
        (0..count(attr.gid_tbl_len)).filter_map(read).collect()
    }
}

/// Whether a RoCE GID is of this network namespace. A table lists those of all, and two namespaces may
/// use one index, or one address.
fn is_here(gid: Gid, interface: u32, here: &[Interface]) -> bool {
    let mut listed = here.iter().filter(|it| it.index == interface).peekable();
    if listed.peek().is_some() {
        return listed.any(|it| it.has(gid));
    }
    // An interface without an address is not listed, and still has a link-local GID.
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call asks for.
    let exists = !unsafe { libc::if_indextoname(interface, name.as_mut_ptr()) }.is_null();
    exists && Ipv6Addr::from(gid).is_unicast_link_local()
}

fn is_ethernet(port: &c::ibv_port_attr) -> bool {
    u32::from(port.link_layer) == c::IBV_LINK_LAYER_ETHERNET
}
