//! Between Rust's socket addresses and C's.

use std::{
    ffi::c_int,
    mem,
    net::{SocketAddr, SocketAddrV6},
    ptr,
};

use crate::units::Gid;

pub(super) fn address_to_c(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: the storage is plain data, large and aligned enough for either family.
    unsafe {
        let mut storage = mem::zeroed();
        let start = ptr::from_mut::<libc::sockaddr_storage>(&mut storage);
        match address {
            SocketAddr::V4(v4) => start.cast::<libc::sockaddr_in>().write(libc::sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: v4.port().to_be(),
                sin_addr: libc::in_addr { s_addr: v4.ip().to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(v6) => start.cast::<libc::sockaddr_in6>().write(libc::sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: v6.flowinfo(),
                sin6_addr: libc::in6_addr { s6_addr: v6.ip().octets() },
                sin6_scope_id: v6.scope_id(),
            }),
        }
        storage
    }
}

/// A `sockaddr_ib` that names `gid`.
pub(super) fn gid_address_to_c(gid: Gid) -> libc::sockaddr_storage {
    const AF_IB: u16 = 27;
    let mut bytes = [0; size_of::<libc::sockaddr_storage>()];
    bytes[..2].copy_from_slice(&AF_IB.to_ne_bytes());
    bytes[8..24].copy_from_slice(&gid.to_bytes());
    // SAFETY: the storage is plain data of this size.
    unsafe { mem::transmute(bytes) }
}

/// # Safety
/// `address` is readable: a `sockaddr_in6` if its family says so, and else a `sockaddr_in`. One
/// that was never set gives 0.0.0.0:0.
pub(super) unsafe fn address_from_c(address: *const libc::sockaddr_storage) -> SocketAddr {
    // SAFETY: the caller's contract.
    let v4 = unsafe { *address.cast::<libc::sockaddr_in>() };
    if c_int::from(v4.sin_family) != libc::AF_INET6 {
        return (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into();
    }
    // SAFETY: the caller's contract.
    let v6 = unsafe { *address.cast::<libc::sockaddr_in6>() };
    let port = u16::from_be(v6.sin6_port);
    SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, v6.sin6_flowinfo, v6.sin6_scope_id).into()
}
