//! The 16-byte segments of which work requests and receives are made.

use crate::provider::work::Sge;

pub(super) const SEGMENT: usize = 16;

pub(super) type Segment = [u64; 2];

#[inline(always)]
pub(super) fn pointer(sge: Sge) -> Segment {
    [(u64::from(sge.length) << 32 | u64::from(sge.lkey)).to_be(), sge.addr.to_be()]
}
