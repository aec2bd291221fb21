//! Between the seam's plain values and libibverbs' structures.

use std::{
    ffi::{c_char, c_int},
    io, mem,
};

use crate::{
    provider::attributes::{GlobalRoute, Path},
    sys::c,
    units::{Gid, Lid, Mtu},
};

/// A C structure of integers and raw pointers.
///
/// # Safety
/// All zero bytes are a value of the type.
pub(super) unsafe trait Zeroed: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait's contract.
        unsafe { mem::zeroed() }
    }
}

macro_rules! zeroed {
    ($($name:ident)*) => {$(
        // SAFETY: it holds only integers and raw pointers.
        unsafe impl Zeroed for c::$name {}
    )*};
}

zeroed!(ibv_ah_attr ibv_async_event ibv_device_attr ibv_gid ibv_gid_entry ibv_port_attr ibv_qp_attr
    ibv_qp_init_attr);

/// The text in a C array, which lacks its terminator if it fills the array.
pub(super) fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> =
        array.iter().map(|char| char.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A limit that C keeps in an `int`.
pub(super) fn count(value: i32) -> u32 {
    value.max(0) as u32
}

pub(super) fn gid_from_c(gid: c::ibv_gid) -> Gid {
    // SAFETY: both members of the union are 16 bytes of integers.
    Gid::from_bytes(unsafe { gid.raw })
}

pub(super) fn gid_to_c(gid: Gid) -> c::ibv_gid {
    c::ibv_gid { raw: gid.to_bytes() }
}

/// A port that is down may report 0, and Omni-Path has sizes past the last that verbs can name.
pub(super) fn mtu_from_c(mtu: c::ibv_mtu) -> Mtu {
    Mtu::from_code(mtu.min(c::IBV_MTU_4096)).unwrap_or(Mtu::MIN)
}

pub(super) fn path_to_c(path: &Path) -> c::ibv_ah_attr {
    let mut attr = c::ibv_ah_attr {
        dlid: path.lid.get(),
        sl: path.service_level,
        src_path_bits: path.source_path_bits,
        port_num: path.port,
        ..Zeroed::zeroed()
    };
    if let Some(route) = path.global {
        attr.is_global = 1;
        attr.grh = c::ibv_global_route {
            dgid: gid_to_c(route.gid),
            flow_label: route.flow_label,
            sgid_index: route.source_gid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        };
    }
    attr
}

pub(super) fn path_from_c(attr: &c::ibv_ah_attr) -> Path {
    Path {
        port: attr.port_num,
        lid: Lid::new(attr.dlid),
        source_path_bits: attr.src_path_bits,
        service_level: attr.sl,
        global: (attr.is_global != 0).then(|| GlobalRoute {
            gid: gid_from_c(attr.grh.dgid),
            source_gid_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            flow_label: attr.grh.flow_label,
        }),
    }
}

/// The result of a call that returns an `errno`. Some drivers negate it, or return -1 and set it.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mtus_map_to_their_codes_and_back() {
        for (bytes, code) in
            [(256, c::IBV_MTU_256), (1024, c::IBV_MTU_1024), (4096, c::IBV_MTU_4096)]
        {
            assert_eq!(Mtu::new(bytes).unwrap().code(), code);
            assert_eq!(mtu_from_c(code).bytes(), bytes);
        }
        assert_eq!((mtu_from_c(0), mtu_from_c(7)), (Mtu::MIN, Mtu::MAX));
    }
}
