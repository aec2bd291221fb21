//! Finding a device, a port and a GID.

use std::fmt::Display;

use super::{
    Device,
    address::{best_gid, is_usable},
    raw::{Context, GidEntry, LinkLayer, PortAttributes, PortState},
};
use crate::{Error, ErrorKind, Result, params::Params, provider, units::Quoted};

/// How to open a [`Device`].
///
/// ```
/// use eagerlink::verbs::Device;
///
/// let options = Device::options();
/// let device = match options.open_adapter()? {
///     Some(adapter) => adapter,
///     None => options.open("shm")?,
/// };
/// println!("{} is at {}", device.name(), device.address());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    params: Option<Params>,
    gid_index: Option<u32>,
}

impl DeviceOptions {
    /// Uses these parameters instead of [`Params::load`].
    #[must_use]
    pub fn params(mut self, params: Params) -> Self {
        self.params = Some(params);
        self
    }

    /// Uses this entry of the port's GID table instead of the most routable one. `shm` has one
    /// GID, and ignores this.
    #[must_use]
    pub fn gid_index(mut self, index: u32) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// Opens the device called `name`, as [`Device::open`] describes.
    pub fn open(&self, name: &str) -> Result<Device> {
        let (name, port) = split_port(name)?;
        let context = provider::open(name).map_err(|error| match error.kind() {
            ErrorKind::Unavailable => unavailable_among_others(error),
            _ => error,
        })?;
        let port = port.or_else(|| first_active_port(&*context)).unwrap_or(1);
        Device::from_context(context, port, self)
    }

    /// Opens the first adapter that has an active port and that the parameters do not mark with
    /// `ignore_device`. A machine without libibverbs or without such an adapter gives `None`.
    ///
    /// # Errors
    /// If an adapter is there but cannot be opened for a reason that the caller can cure, such as a
    /// lack of descriptors. One that this user may not open is skipped.
    pub fn open_adapter(&self) -> Result<Option<Device>> {
        let params = self.load_params()?;
        let options = self.clone().params(params.clone());
        let mut first_failure = None;
        let names = match provider::ibverbs::names() {
            Err(error) if is_curable(&error) => return Err(error),
            names => names.unwrap_or_default(),
        };
        for name in names {
            let context = match provider::open(&name) {
                Ok(context) => context,
                Err(error) => {
                    tracing::warn!(%error, "skipping an adapter");
                    first_failure = first_failure.or(Some(error).filter(is_curable));
                    continue;
                }
            };
            let attributes = context.attributes();
            if params.settings(attributes.vendor_id, attributes.vendor_part_id).ignore_device() {
                continue;
            }
            let Some(port) = first_active_port(&*context) else { continue };
            match Device::from_context(context, port, &options) {
                Ok(device) => return Ok(Some(device)),
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
        first_failure.map_or(Ok(None), Err)
    }

    pub(super) fn load_params(&self) -> Result<Params> {
        self.params.clone().map_or_else(Params::load, Ok)
    }

    pub(super) fn choose_gid(
        &self,
        name: &str,
        link: LinkLayer,
        table: &[GidEntry],
    ) -> Result<GidEntry> {
        let Some(index) = self.gid_index.filter(|_| link != LinkLayer::Memory) else {
            return best_gid(link, table).ok_or_else(|| {
                unavailable(format!("{name} has no GID; give its network interface an IP address"))
            });
        };
        let usable = || table.iter().filter(|entry| is_usable(entry));
        usable().find(|entry| entry.index == index).copied().ok_or_else(|| {
            let known: Vec<_> = usable().map(|it| format!("{} ({})", it.index, it.gid)).collect();
            unavailable(format!("{name} has no GID at index {index}; it has {}", known.join(", ")))
        })
    }
}

/// Whether going on without the adapter would hide a passing or self-made fault.
fn is_curable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::InvalidInput)
}

/// `problem`, with the devices to choose from.
fn unavailable_among_others(problem: impl Display) -> Error {
    unavailable(format!("{problem} (devices here: {}, sim)", Device::list().join(", ")))
}

/// The attributes of `port`, if it exists and can carry traffic.
pub(super) fn active_port(context: &dyn Context, port: u8) -> Result<PortAttributes> {
    let (name, ports) = (&context.attributes().name, context.attributes().ports);
    if !(1..=ports).contains(&port) {
        return Err(unavailable(format!("{name} has no port {port}; it has {ports}, from 1")));
    }
    let attributes = context.port(port)?;
    let problem = match attributes.state {
        PortState::Active => return Ok(attributes),
        PortState::Down => "is down; check the cable and the network interface",
        PortState::Init | PortState::Armed => "is not active; start a subnet manager (opensm)",
    };
    Err(unavailable_among_others(format_args!("port {port} of {name} {problem}")))
}

pub(super) fn first_active_port(context: &dyn Context) -> Option<u8> {
    (1..=context.attributes().ports)
        .find(|&port| context.port(port).is_ok_and(|port| port.state == PortState::Active))
}

pub(super) fn split_port(name: &str) -> Result<(&str, Option<u8>)> {
    match name.split_once(':') {
        None | Some(("sim", _)) => Ok((name, None)),
        Some((device, port)) => match port.parse() {
            Ok(port) => Ok((device, Some(port))),
            Err(_) => Err(Error::invalid(format!(
                "{} is not a device name; write NAME or NAME:PORT, as in mlx5_0:1",
                Quoted(name)
            ))),
        },
    }
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
