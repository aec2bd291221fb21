//! Joining a multicast group through rdma_cm, which asks the subnet administrator on InfiniBand
//! and sends IGMP or MLD on RoCE.

use std::{
    io, iter,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ptr,
    time::Instant,
};

use super::{
    adapter::Adapter,
    cm::{CmEvent, CmId},
    socket_address::{address_from_c, address_to_c, gid_address_to_c},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{Join, Membership, attributes::LinkLayer},
    units::Gid,
};

pub(super) fn join(adapter: &Adapter, request: &Join) -> Result<Membership> {
    adapter.check_process()?;
    let action = format!("join multicast group {} on {adapter}", request.group);
    let refuse =
        |kind, why: &dyn std::fmt::Display| Error::new(kind, format!("cannot {action}: {why}"));
    let group = ip_of(request.group);
    let mut id = bound_to_port(adapter, request).map_err(|error| refuse(error.kind(), &error))?;
    let infiniband = adapter.port_attributes(request.port)?.link_layer == LinkLayer::InfiniBand;
    let address = match group {
        IpAddr::V6(_) if infiniband => gid_address_to_c(request.group),
        _ => address_to_c(SocketAddr::new(group, 0)),
    };
    id.join(address, request.send_only).map_err(|cause| Error::os(&action, cause))?;
    let deadline = Instant::now().checked_add(request.timeout);
    loop {
        match id.wait(deadline)? {
            Some(CmEvent::Joined(gid, lid)) => {
                return Ok(Membership { gid, lid, _ticket: Box::new(id) });
            }
            Some(CmEvent::Failed(cause)) => return Err(Error::os(&action, cause)),
            Some(_) => {}
            None => {
                let why = format!("the subnet did not answer within {:?}", request.timeout);
                return Err(refuse(ErrorKind::TimedOut, &why));
            }
        }
    }
}

fn ip_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// rdma_cm knows a port only by an IP address of its interface. On RoCE the GID is one.
fn bound_to_port(adapter: &Adapter, request: &Join) -> Result<CmId> {
    let mut addresses = local_addresses().map_err(|cause| Error::os("list IP addresses", cause))?;
    let (source, group) = (ip_of(request.source), ip_of(request.group));
    addresses.sort_by_key(|it| (it.is_ipv4() != group.is_ipv4(), it.ip() != source));
    let port = Some((adapter.attributes.name.clone(), request.port));
    for address in addresses {
        let mut id = CmId::for_datagrams()?;
        if id.bind(address).is_ok() && id.adapter() == port {
            return Ok(id);
        }
    }
    let message =
        "rdma_cm needs an IP address on the port's interface, which on InfiniBand is IPoIB's";
    Err(Error::new(ErrorKind::Unavailable, message))
}

fn local_addresses() -> io::Result<Vec<SocketAddr>> {
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid until it is freed, after the last look at it. Each address is as
    // long as its family says.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        let addresses = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            .map(|entry| entry.ifa_addr)
            .filter(|&it| {
                !it.is_null() && [libc::AF_INET, libc::AF_INET6].contains(&(*it).sa_family.into())
            })
            .map(|address| address_from_c(address.cast()))
            .filter(|address| !address.ip().is_loopback())
            .collect();
        libc::freeifaddrs(list);
        Ok(addresses)
    }
}
