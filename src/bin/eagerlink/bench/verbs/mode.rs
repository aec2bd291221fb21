//! What a timed loop asks about its round for each request.
//!
//! The loops are compiled once for [`Any`] round, and again for each [`Plain`] one. There the
//! answers are constants, so the loop costs little more than its verbs.

use crate::bench::{flags::Op, round::Round};

pub trait Mode {
    fn op(round: &Round) -> Op;

    fn is_inline(round: &Round) -> bool;

    /// Whether payloads are left alone, and requests have no immediates.
    const IS_PLAIN: bool;
}

pub enum Any {}

impl Mode for Any {
    #[inline(always)]
    fn op(round: &Round) -> Op {
        round.op
    }

    #[inline(always)]
    fn is_inline(round: &Round) -> bool {
        round.inline.is_some_and(|limit| round.size <= limit)
    }

    const IS_PLAIN: bool = false;
}

const OPS: [Op; 5] = [Op::Send, Op::Write, Op::Read, Op::FetchAdd, Op::CompareSwap];
pub const SEND: usize = 0;
pub const WRITE: usize = 1;
pub const READ: usize = 2;
pub const FETCH_ADD: usize = 3;
pub const COMPARE_SWAP: usize = 4;

pub enum Plain<const OP: usize, const INLINE: bool = false> {}

impl<const OP: usize, const INLINE: bool> Mode for Plain<OP, INLINE> {
    #[inline(always)]
    fn op(_: &Round) -> Op {
        const { OPS[OP] }
    }

    #[inline(always)]
    fn is_inline(_: &Round) -> bool {
        INLINE
    }

    const IS_PLAIN: bool = true;
}
