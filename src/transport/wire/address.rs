//! How to reach an endpoint.

use std::fmt;

use super::{Contact, WIRE_VERSION};
use crate::{Error, Result};

/// Names an endpoint and lets its holder send to it. Exchange it any way you like.
///
/// It holds a random key, so treat it as a password for that endpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    pub(in crate::transport) key: u64,
    /// A contact on `shm`, less the bytes that are always 0. They stay encoded, which is smaller.
    local: [u8; LOCAL_LEN],
    network: [[u8; Contact::LEN]; 2],
}

const LOCAL_LEN: usize = 15;
/// Where those bytes come from: the low two of the queue pair's number, and the place.
const LOCAL_BYTES: [usize; LOCAL_LEN] = [1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];
const _: () = assert!(1 + 8 + LOCAL_LEN + 2 * Contact::LEN == Address::ENCODED_LEN);

impl Address {
    /// The length of [`Address::to_bytes`].
    pub const ENCODED_LEN: usize = 64;

    /// `local` is on a device that was just opened, whose queue pairs have low numbers.
    pub(in crate::transport) fn new(
        key: u64,
        local: Option<Contact>,
        network: [Option<Contact>; 2],
    ) -> Self {
        let encode = |contact: Option<Contact>| contact.map_or([0; _], |it| it.encode());
        let whole = encode(local);
        let address =
            Self { key, local: LOCAL_BYTES.map(|at| whole[at]), network: network.map(encode) };
        debug_assert_eq!(address.local(), local);
        address
    }

    /// The address as opaque bytes.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [WIRE_VERSION; Self::ENCODED_LEN];
        bytes[1..9].copy_from_slice(&self.key.to_le_bytes());
        bytes[9..][..LOCAL_LEN].copy_from_slice(&self.local);
        bytes[9 + LOCAL_LEN..].copy_from_slice(self.network.as_flattened());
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
        Self::decode(&mut super::Reader(&bytes[1..])).ok_or_else(|| invalid("it is damaged".into()))
    }

    fn decode(reader: &mut super::Reader<'_>) -> Option<Self> {
        let (key, local) = (reader.u64()?, reader.array()?);
        let address = Self { key, local, network: [reader.array()?, reader.array()?] };
        let used = address.network.iter().filter(|bytes| **bytes != [0; _]).count();
        let is_whole = address.network().filter(|contact| !contact.is_local()).count() == used;
        (is_whole && (used != 0 || address.local().is_some())).then_some(address)
    }

    /// Its contact on `shm`.
    pub(in crate::transport) fn local(&self) -> Option<Contact> {
        let mut whole = [0; Contact::LEN];
        whole[0] = Contact::LOCAL * u8::from(self.local != [0; _]);
        LOCAL_BYTES.into_iter().zip(self.local).for_each(|(at, byte)| whole[at] = byte);
        Contact::decode(whole)
    }

    /// Its contacts on adapters, best first. There are two if it has any choice of port or GID.
    pub(in crate::transport) fn network(&self) -> impl Iterator<Item = Contact> + Clone + use<> {
        self.network.into_iter().filter_map(Contact::decode)
    }

    pub(in crate::transport) fn has_two_adapters(&self) -> bool {
        self.network().any(|contact| contact.adapter != 0)
    }

    /// An endpoint's address changes with its LIDs and GIDs, and its second contact comes and goes.
    pub(in crate::transport) fn is_same_endpoint(&self, other: &Self) -> bool {
        let constant = |it: &Self| (it.key, it.local, it.network().next().map(|it| it.qpn));
        constant(self) == constant(other)
    }
}

/// Leaves out the key.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Address");
        for contact in self.local().into_iter().chain(self.network()) {
            fields.field("at", &format_args!("{}, queue pair {:#x}", contact.place, contact.qpn));
        }
        fields.finish_non_exhaustive()
    }
}
