//! What the queues around one completion queue share.

use std::sync::Arc;

use super::{
    driver::{describe, driver_of},
    entries::Entries,
    ledger::Ledgers,
    register::Register,
};
use crate::{
    Result,
    provider::{CompletionQueue, Context, Domain},
    sys::mlx5::Mlx5,
};

/// Any thread may add queues. One at a time posts sends to them, since they have one doorbell register.
pub(crate) struct Direct {
    pub(super) register: Register,
    pub(super) entries: Entries,
    pub(super) ledgers: Ledgers,
    pub(super) driver: &'static Mlx5,
    domain: Arc<dyn Domain>,
}

impl Direct {
    pub(super) fn new(
        context: &dyn Context,
        domain: &Arc<dyn Domain>,
        cq: &Arc<dyn CompletionQueue>,
    ) -> Result<Self> {
        let driver = driver_of(context)?;
        let domain = domain.clone().for_one_thread()?;
        let entries = Entries::new(describe(driver, cq.poller().queue)?, cq.clone())?;
        let (register, ledgers) = Default::default();
        Ok(Self { register, entries, ledgers, driver, domain })
    }

    /// Where to create the queue pairs. No others get its doorbell register.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }
}
