//! A count of something scarce, shared by the owner and the control task.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::AcqRel, Ordering::Acquire},
};

#[derive(Clone, Debug)]
pub(super) struct Budget(Arc<AtomicUsize>);

/// A part of a budget, which goes back when dropped.
#[derive(Debug)]
pub(super) struct Lease {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub fn new(amount: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(amount)))
    }

    pub fn left(&self) -> usize {
        self.0.load(Acquire)
    }

    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount, AcqRel);
    }

    pub fn empty_lease(&self) -> Lease {
        Lease { budget: self.clone(), amount: 0 }
    }

    pub fn lease(&self, amount: usize) -> Option<Lease> {
        let mut lease = self.empty_lease();
        lease.grow(amount).then_some(lease)
    }
}

impl Lease {
    #[must_use]
    pub fn grow(&mut self, by: usize) -> bool {
        let taken =
            self.budget.0.fetch_update(AcqRel, Acquire, |left| left.checked_sub(by)).is_ok();
        self.amount += if taken { by } else { 0 };
        taken
    }

    pub fn shrink(&mut self, by: usize) {
        let by = by.min(self.amount);
        self.amount -= by;
        self.budget.add(by);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(self.amount);
    }
}
