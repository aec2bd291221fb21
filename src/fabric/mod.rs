//! Fabric diagnostics: discovery, port counters and routes of an InfiniBand subnet.
