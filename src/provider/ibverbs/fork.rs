//! Keeping registered pages with the parent of a `fork`.

use std::sync::Once;

use super::convert::check;
use crate::sys::verbs::Verbs;

/// `IBV_FORK_UNNEEDED`
const UNNEEDED: i32 = 2;

/// Unless the kernel copies pinned pages at a `fork`, a later write moves the parent to a new copy
/// while the adapter keeps the old one. libibverbs prevents that by hiding registered pages from
/// children, if it is told before the first registration. That also hides whatever shares their
/// pages, and some releases do it on any kernel, so it is asked for only where it is needed.
pub(super) fn protect_registered_memory(verbs: &Verbs) {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        // SAFETY: the call takes no pointer.
        if verbs.ibv_is_fork_initialized.is_some_and(|status| unsafe { status() } == UNNEEDED) {
            return;
        }
        // SAFETY: the call takes no pointer.
        if let Err(cause) = check(unsafe { (verbs.ibv_fork_init)() }) {
            tracing::warn!(
                "cannot protect registered memory against fork: {cause}; if this process forks, \
                 start it with RDMAV_FORK_SAFE=1"
            );
        }
    });
}
