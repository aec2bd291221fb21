//! Safe wrappers over verbs.

pub(crate) mod raw;
