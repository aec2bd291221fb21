//! The choice of an entry in a port's P_Key table.

use super::raw::{Context, LinkLayer};
use crate::{Error, ErrorKind, Result};

/// The top bit of a P_Key says whether the port is a full member of the partition. Two limited
/// members drop each other's packets.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

/// A P_Key, and where it is in its port's table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Partition {
    pub index: u16,
    pub key: u16,
}

impl Partition {
    /// The only one that there is off InfiniBand.
    const EVERYONE: Self = Self { index: 0, key: 0xffff };

    /// The entry for `pkey`, whatever its membership bit says. Without one, it is the first in which
    /// the port is a full member, or else the first: partitioned subnets leave hosts a limited
    /// membership at index 0, for reaching the subnet manager alone.
    pub(super) fn find(context: &dyn Context, port: u8, pkey: Option<u16>) -> Result<Self> {
        let Some(pkey) = pkey else {
            let is_infiniband = context.port(port)?.link_layer == LinkLayer::InfiniBand;
            let table = is_infiniband.then(|| context.pkeys(port).ok()).flatten();
            return Ok(best(&table.unwrap_or_default(), |_| true).unwrap_or(Self::EVERYONE));
        };
        let table = context.pkeys(port)?;
        best(&table, |key| key | FULL_MEMBER == pkey | FULL_MEMBER).ok_or_else(|| {
            let known: Vec<_> = valid(&table).map(|it| format!("{:#06x}", it.key)).collect();
            let (name, known) = (&context.attributes().name, known.join(", "));
            let message = format!("{name} is not in partition {pkey:#06x}; its P_Keys are {known}");
            Error::new(ErrorKind::Unavailable, message)
        })
    }
}

fn valid(table: &[u16]) -> impl Iterator<Item = Partition> {
    let all = table.iter().zip(0..=u16::MAX).map(|(&key, index)| Partition { index, key });
    all.filter(|it| it.key & !FULL_MEMBER != 0)
}

fn best(table: &[u16], wanted: impl Fn(u16) -> bool) -> Option<Partition> {
    valid(table).filter(|it| wanted(it.key)).min_by_key(|it| it.key & FULL_MEMBER == 0)
}

#[cfg(test)]
mod tests {
    use super::best;

    #[test]
    fn full_membership_comes_first_and_empty_entries_never() {
        let index = |table: &[u16]| best(table, |_| true).map(|it| it.index);
        assert_eq!(index(&[0xffff, 0x8001]), Some(0));
        assert_eq!(index(&[0x7fff, 0x8000, 0x8002, 0x8001]), Some(2));
        assert_eq!(index(&[0, 0x0005, 0x7fff]), Some(1));
        assert_eq!(index(&[0, 0x8000]), None);
    }
}
