//! Thread domains, which libibverbs reaches only through inline functions.

use std::{ptr, sync::Arc};

use super::{handle::Handle, pd::Pd};
use crate::{Error, ErrorKind, Result, sys::c};

/// A parent domain of `domain` with a new thread domain.
pub(super) fn create(domain: Arc<Pd>) -> Result<Pd> {
    let adapter = domain.adapter()?;
    let context = adapter.raw();
    // SAFETY: the context is open. One that is marked as extended ends a `verbs_context`, whose
    // size stands before it. None of these fields changes.
    let calls = unsafe {
        let tail = context.add(1).cast::<c::verbs_context_tail>().wrapping_sub(1);
        let is_whole = (*context).abi_compat.addr() == usize::MAX
            && context.cast::<usize>().sub(1).read() >= size_of::<c::verbs_context_tail>();
        is_whole.then(|| ((*tail).alloc_td, (*tail).dealloc_td, (*tail).alloc_parent_domain))
    };
    let Some((Some(alloc_td), Some(dealloc_td), Some(alloc_parent_domain))) = calls else {
        return Err(Error::new(ErrorKind::Unsupported, format!("{adapter} has no thread domains")));
    };
    let failed = |cause| Error::os(format_args!("create a thread domain on {adapter}"), cause);
    // SAFETY: the context and the domain are alive, the pointers are to locals, and each result is
    // a new object or null.
    let (parent, thread) = unsafe {
        let raw = alloc_td(context, &mut 0);
        let thread = Handle::new(adapter, "thread domain", raw, dealloc_td).map_err(failed)?;
        let mut init = c::ibv_parent_domain_init_attr {
            pd: domain.0.raw(),
            td: thread.raw(),
            comp_mask: 0,
            allocator: [ptr::null_mut(); 3],
        };
        let (raw, free) = (alloc_parent_domain(context, &mut init), adapter.verbs.ibv_dealloc_pd);
        (Handle::new(adapter, "parent domain", raw, free).map_err(failed)?, thread)
    };
    Ok(Pd(parent, Some(Box::new((thread, domain)))))
}
