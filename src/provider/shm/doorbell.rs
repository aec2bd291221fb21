//! The shared side of a completion queue: which members need a look, and whether to wake it.

use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
    fence,
};

use super::{MAX_QP, parts::Line};

/// Each queue pair can be a member twice, for its sends and for its receives.
pub(super) const MAX_MEMBERS: usize = 2 * MAX_QP as usize;

const WORDS: usize = MAX_MEMBERS / 64;
const WORDS_PER_GROUP: usize = WORDS / 64;

const ARMED_FOR_URGENT: u32 = 1;
const ARMED_FOR_ALL: u32 = 1 << 1;
const FIRED: u32 = 1 << 2;
/// From firing until the channel has been woken. Whoever finds it set wakes the channel too, since
/// the process that fired may be stopped.
const WAKE_DUE: u32 = 1 << 3;
/// The bits from here up count firings, so that a late waker cannot clear a later `WAKE_DUE`.
const ONE_FIRING: u32 = 1 << 4;

#[repr(C)]
pub(super) struct Doorbell {
    alarm: Line<Alarm>,
    /// One bit for each group of `members` that has a bit set.
    groups: AtomicU64,
    members: [AtomicU64; WORDS],
}

#[repr(C)]
struct Alarm {
    state: AtomicU32,
    channel: AtomicU32,
}

impl Doorbell {
    /// Starts a new life. Bits left from the last one cost a needless look, and no more.
    pub fn assign(&self, channel: u32) {
        self.alarm.state.store(0, SeqCst);
        self.alarm.channel.store(channel, SeqCst);
    }

    pub fn channel(&self) -> u32 {
        self.alarm.channel.load(Relaxed)
    }

    pub fn ring(&self, member: u32) {
        let word = member as usize / 64 % WORDS;
        self.members[word].fetch_or(1 << (member % 64), SeqCst);
        self.groups.fetch_or(1 << (word / WORDS_PER_GROUP), SeqCst);
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.groups.load(Relaxed) != 0
    }

    /// Clears the bits that are set, and passes on their members.
    pub fn answer(&self, mut each: impl FnMut(u32)) {
        for group in set_bits(self.groups.swap(0, SeqCst)) {
            for word in group * WORDS_PER_GROUP..(group + 1) * WORDS_PER_GROUP {
                if self.members[word].load(SeqCst) != 0 {
                    set_bits(self.members[word].swap(0, SeqCst))
                        .for_each(|bit| each((word * 64 + bit) as u32));
                }
            }
        }
    }

    pub fn arm(&self, urgent_only: bool) {
        let bits = if urgent_only { ARMED_FOR_URGENT } else { ARMED_FOR_URGENT | ARMED_FOR_ALL };
        self.alarm.state.fetch_or(bits, SeqCst);
        // Either the poll that follows sees a sender's record, or that sender sees these bits.
        fence(SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.alarm.state.load(SeqCst) & ARMED_FOR_URGENT != 0
    }

    /// Fires if armed for this, and calls `wake` unless the channel is known to have been woken.
    /// Solicited messages and errors are `urgent`, and so is anything that cannot go on without a
    /// poll.
    #[inline]
    pub fn trip(&self, urgent: bool, wake: impl FnOnce()) {
        let wanted = if urgent { ARMED_FOR_URGENT } else { ARMED_FOR_ALL };
        let firings = |state: u32| state / ONE_FIRING * ONE_FIRING;
        let fired = |state| firings(state).wrapping_add(ONE_FIRING) | FIRED | WAKE_DUE;
        let fire = |state| (state & wanted != 0).then(|| fired(state));
        let seen = self.alarm.state.fetch_update(SeqCst, SeqCst, fire).map_or_else(|it| it, fired);
        if seen & WAKE_DUE != 0 {
            wake();
            let settle = |state| (firings(state) == firings(seen)).then_some(state & !WAKE_DUE);
            let _ = self.alarm.state.fetch_update(SeqCst, SeqCst, settle);
        }
    }

    pub fn has_fired(&self) -> bool {
        self.alarm.state.load(SeqCst) & FIRED != 0
    }

    pub fn acknowledge(&self) {
        self.alarm.state.fetch_and(!(FIRED | WAKE_DUE), SeqCst);
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
