//! One endpoint for several threads and tasks.
//!
//! Whoever waits takes turns on behalf of all, and an operation that ends wakes its own waiter alone.
//! Of the tasks, one at a time polls for as long as the endpoint is busy. Behind them stands one
//! watcher, an idle thread or else the driver: it naps while others are calling, and sleeps on the
//! devices once nobody is.

mod driver;
mod futures;
mod hub;
mod job;
#[cfg(feature = "tokio")]
mod on_tokio;
mod tasks;
mod threads;

pub(super) use self::{hub::thread_waker, job::Job};
pub use self::{tasks::AsyncEndpoint, threads::SharedEndpoint};
