//! Between Rust's socket addresses and C's.

use std::{
    ffi::c_int,
    mem,
    net::{SocketAddr, SocketAddrV6},
    ptr,
};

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

/// # Safety
/// `storage` is readable. One that was never set gives 0.0.0.0:0.
pub(super) unsafe fn address_from_c(storage: *const libc::sockaddr_storage) -> SocketAddr {
    // SAFETY: the caller's contract; the storage is large and aligned enough for either family.
    let (v4, v6) =
        unsafe { (*storage.cast::<libc::sockaddr_in>(), *storage.cast::<libc::sockaddr_in6>()) };
    if c_int::from(v6.sin6_family) == libc::AF_INET6 {
        let port = u16::from_be(v6.sin6_port);
        SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, v6.sin6_flowinfo, v6.sin6_scope_id)
            .into()
    } else {
        (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()
    }
}
