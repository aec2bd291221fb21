//! Per-adapter parameters, their layering, and the eager gate.
