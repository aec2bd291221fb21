//! Entry points for fuzz targets. They are no part of the public interface.

/// The device and the port in `name`. Nothing is opened.
pub fn split_device_name(name: &str) -> crate::Result<(&str, Option<u8>)> {
    super::open::split_port(name)
}
