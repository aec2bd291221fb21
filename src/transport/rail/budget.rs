//! A count of something scarce, shared by the owner and the control task.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{AcqRel, Acquire},
    },
};

#[derive(Clone, Debug)]
pub struct Budget(Arc<Count>);

#[derive(Debug)]
struct Count {
    left: AtomicUsize,
    refused: AtomicBool,
}

/// A part of a budget, which goes back when dropped.
#[derive(Debug)]
pub struct Lease {
    budget: Budget,
    amount: usize,
}

impl Budget {
    pub fn new(amount: usize) -> Self {
        Self(Arc::new(Count { left: amount.into(), refused: false.into() }))
    }

    pub fn left(&self) -> usize {
        self.0.left.load(Acquire)
    }

    pub fn add(&self, amount: usize) {
        self.0.left.fetch_add(amount, AcqRel);
    }

    /// Whether somebody went without since the last call.
    pub fn take_demand(&self) -> bool {
        self.0.refused.swap(false, AcqRel)
    }

    pub fn note_demand(&self) {
        self.0.refused.fetch_or(true, AcqRel);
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
            self.budget.0.left.fetch_update(AcqRel, Acquire, |left| left.checked_sub(by)).is_ok();
        if taken {
            self.amount += by
        } else {
            self.budget.note_demand()
        }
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
