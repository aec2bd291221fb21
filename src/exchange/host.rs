//! `host:port` as people write it.

use std::{
    fmt::Display,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
};

use crate::{Error, Result};

pub(super) fn to_listen_on(text: &str) -> Result<Vec<SocketAddr>> {
    match split(text)? {
        ("" | "*", port) => {
            Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()])
        }
        place => resolve(text, place),
    }
}

pub(super) fn to_call(text: &str) -> Result<Vec<SocketAddr>> {
    match split(text)? {
        ("" | "*", _) => Err(unusable(text, "it names no host")),
        (_, 0) => Err(unusable(text, "nothing listens on port 0")),
        place => resolve(text, place),
    }
}

fn split(text: &str) -> Result<(&str, u16)> {
    let place = text.trim().trim_start_matches("tcp://");
    // In a bare `::1` or `[::1]`, what follows the last colon is no port.
    let (host, port) = (place.rsplit_once(':'))
        .filter(|(host, port)| !port.ends_with(']') && (!host.ends_with(':') || *host == "::"))
        .ok_or_else(|| unusable(text, "it needs both a host and a port"))?;
    let port = port.parse().map_err(|_| unusable(text, "a port is a number up to 65535"))?;
    Ok((host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port))
}

fn resolve(text: &str, place: (&str, u16)) -> Result<Vec<SocketAddr>> {
    place.to_socket_addrs().map(Iterator::collect).map_err(|cause| unusable(text, cause))
}

fn unusable(text: &str, why: impl Display) -> Error {
    let advice = "write ADDR:PORT, as in node1:18515 or [2001:db8::1]:18515";
    Error::invalid(format!("cannot use {text:?}: {why}; {advice}"))
}
