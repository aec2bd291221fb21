//! How to reach an endpoint.

use std::fmt;

use super::{Reader, WIRE_VERSION};
use crate::{
    Error, Result,
    verbs::{Device, PortAddress},
};

/// Names an endpoint and lets its holder send to it. Exchange it any way you like.
///
/// It holds a random key, so treat it as a password for that endpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    pub(in crate::transport) key: u64,
    pub(in crate::transport) host_id: u64,
    pub(in crate::transport) local: Option<Contact>,
    pub(in crate::transport) network: Option<Contact>,
}

/// The UD queue pair that takes handshakes on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::transport) struct Contact {
    pub port: PortAddress,
    pub qpn: u32,
}

const CONTACT_LEN: usize = PortAddress::ENCODED_LEN + 3;
const _: () = assert!(18 + 2 * CONTACT_LEN <= Address::ENCODED_LEN);

impl Address {
    /// The length of [`Address::to_bytes`].
    pub const ENCODED_LEN: usize = 64;

    /// The address as opaque bytes.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[0] = WIRE_VERSION;
        bytes[2..10].copy_from_slice(&self.key.to_le_bytes());
        bytes[10..18].copy_from_slice(&self.host_id.to_le_bytes());
        for (i, contact) in [self.local, self.network].into_iter().enumerate() {
            let Some(contact) = contact else { continue };
            bytes[1] |= 1 << i;
            let (qpn, port) = bytes[18 + i * CONTACT_LEN..][..CONTACT_LEN].split_at_mut(3);
            qpn.copy_from_slice(&contact.qpn.to_le_bytes()[..3]);
            port.copy_from_slice(&contact.port.to_bytes());
        }
        bytes
    }

    /// Reads what [`Address::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: String| Error::invalid(format!("not an eagerlink address: {why}"));
        if bytes.len() != Self::ENCODED_LEN {
            return Err(invalid(format!(
                "it has {} bytes, not {}",
                bytes.len(),
                Self::ENCODED_LEN
            )));
        }
        if bytes[0] != WIRE_VERSION {
            let why = format!("it has wire version {}, and this is {WIRE_VERSION}", bytes[0]);
            return Err(invalid(why));
        }
        Self::decode(&mut Reader(&bytes[1..]))
            .filter(|address| address.local.or(address.network).is_some())
            .filter(|address| address.to_bytes() == bytes)
            .ok_or_else(|| invalid("it is damaged".into()))
    }

    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (present, key, host_id) = (reader.u8()?, reader.u64()?, reader.u64()?);
        let mut contacts = [None; 2];
        for (i, contact) in contacts.iter_mut().enumerate() {
            let ([a, b, c], port) = (reader.array()?, reader.array()?);
            if present & 1 << i != 0 {
                let qpn = u32::from_le_bytes([a, b, c, 0]);
                *contact = Some(Contact { port: PortAddress::from_bytes(&port), qpn });
            }
        }
        Some(Self { key, host_id, local: contacts[0], network: contacts[1] })
    }

    /// The places of those `devices` that may reach it. `shm` comes first, so both ends choose alike.
    pub(in crate::transport) fn rails<'a>(
        &self,
        devices: impl Iterator<Item = &'a Device>,
    ) -> impl Iterator<Item = usize> {
        devices.enumerate().filter_map(|(rail, device)| self.contact(device).map(|_| rail))
    }

    /// The contact that `device` reaches.
    pub(in crate::transport) fn contact(&self, device: &Device) -> Option<Contact> {
        match device.attributes().host_id {
            Some(id) => self.local.filter(|_| id == self.host_id),
            None => self.network,
        }
    }
}

/// Leaves out the key.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Address");
        fields.field("local", &self.local).field("network", &self.network).finish_non_exhaustive()
    }
}
