//! Finding a device, a port and a GID.

use std::{
    fmt::Display,
    sync::{Arc, OnceLock},
};

use super::{
    Device, RankedPort,
    device::Port,
    partition::Partition,
    ranking,
    raw::{Context, DeviceAttributes, Domain, GidEntry, LinkLayer, PortAttributes, PortState},
    sources::{best_gid, is_usable},
};
use crate::{
    Error, ErrorKind, Result,
    params::{Params, Settings},
    provider,
    units::Quoted,
};

impl Device {
    /// Opens `shm`, `sim`, `sim:OPTIONS`, an adapter at its first active port (`mlx5_0`), or one
    /// port of an adapter (`mlx5_0:2`), with the parameters of
    /// [`Params::load`](crate::params::Params::load). Of a list such as `shm,mlx5_0,mlx5_1` it opens
    /// the adapter that [ranks](DeviceOptions::rank) first.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the device is missing or its port is
    /// down. No other device is tried.
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        Self::options().open(name)
    }

    /// For opening a device with other parameters or another GID.
    pub fn options() -> DeviceOptions {
        DeviceOptions::default()
    }

    /// The names of this machine's adapters, then `shm`.
    pub fn list() -> Vec<String> {
        let mut names = provider::ibverbs::names().unwrap_or_default();
        names.push("shm".into());
        names
    }

    pub(crate) fn from_context(
        context: Arc<dyn Context>,
        number: u8,
        options: &DeviceOptions,
    ) -> Result<Self> {
        Self::from_parts(context, None, number, options)
    }

    /// Makes a protection domain unless it is given one.
    pub(super) fn from_parts(
        context: Arc<dyn Context>,
        domain: Option<Arc<dyn Domain>>,
        number: u8,
        options: &DeviceOptions,
    ) -> Result<Self> {
        let attributes = active_port(&*context, number)?;
        let DeviceAttributes { name, vendor_id, vendor_part_id, .. } = context.attributes();
        let name = if number == 1 { name.clone() } else { format!("{name}:{number}") };
        let settings = options.load_params()?.settings_of(&name, *vendor_id, *vendor_part_id);
        let settings = settings.under_limit(context.locked_memory());
        let (link, index) = (attributes.link_layer, options.gid_index_under(&settings));
        let gid = choose_gid(&name, link, &context.gids(number)?, index)?;
        tracing::debug!(device = name, index = gid.index, gid = %gid.gid, "chose a GID");
        let pkey = settings.pkey().filter(|_| link != LinkLayer::Memory);
        let partition = Partition::find(&*context, number, pkey)?;
        let domain = domain.map_or_else(|| context.clone().create_domain(), Ok)?;
        let (scheduler, max_inline) = (context.scheduler(), Default::default());
        let port = Port {
            context,
            scheduler,
            name,
            number,
            attributes,
            gid,
            is_gid_fixed: index.is_some(),
            partition: partition.into(),
            settings,
            max_inline,
            has_rc: OnceLock::new(),
        };
        Ok(Self::new(port, domain))
    }
}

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

    /// Uses this entry of the port's GID table instead of the `gid_index` parameter's, or the most
    /// routable one. `shm` has one GID, and ignores this.
    #[must_use]
    pub fn gid_index(mut self, index: u32) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// Opens the device called `name`, as [`Device::open`] describes.
    pub fn open(&self, name: &str) -> Result<Device> {
        let names = split_list(name)?;
        let [name] = names[..] else {
            let best = self.rank(Some(name))?.into_iter().next();
            return best.map_or_else(|| self.open("shm"), |best| Ok(best.device));
        };
        let (name, port) = split_port(name)?;
        let context = open_named(name)?;
        let port = port.or_else(|| first_active_port(&*context)).unwrap_or(1);
        Device::from_context(context, port, self)
    }

    /// Opens the port that [ranks](DeviceOptions::rank) first. A machine without libibverbs or without
    /// an active adapter gives `None`.
    pub fn open_adapter(&self) -> Result<Option<Device>> {
        Ok(self.rank(None)?.into_iter().next().map(|best| best.device))
    }

    /// Opens the adapters' active ports, best first: the fastest, and of those the nearest to the
    /// calling thread's processors. Equal ones take turns at being first, by the local rank that a
    /// launcher has given the process.
    ///
    /// A `list` such as `mlx5_0,mlx5_1:2` says which adapters to consider; `shm` in it is passed over.
    /// Without one it is all that this user may open and the parameters do not mark with `ignore_device`.
    ///
    /// # Errors
    /// If a listed adapter is missing. Also if no port is left and one was listed, or failed for a
    /// reason that the caller can cure, such as a lack of descriptors.
    pub fn rank(&self, list: Option<&str>) -> Result<Vec<RankedPort>> {
        let params = self.load_params()?;
        let options = self.clone().params(params.clone());
        let names = match list {
            Some(list) => split_list(list)?.into_iter().map(str::to_owned).collect(),
            None => match provider::ibverbs::names() {
                Err(error) if is_curable(&error) => return Err(error),
                names => names.unwrap_or_default(),
            },
        };
        let (mut devices, mut first_failure) = (Vec::<Device>::new(), None);
        for name in names.iter().filter(|&name| name != "shm") {
            let (name, port) = split_port(name)?;
            let context = match list.map_or_else(|| provider::open(name), |_| open_named(name)) {
                Ok(context) => context,
                Err(error) if list.is_some() => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, "skipping an adapter");
                    first_failure = first_failure.or(Some(error).filter(is_curable));
                    continue;
                }
            };
            let DeviceAttributes { ports, vendor_id, vendor_part_id, .. } = *context.attributes();
            for port in port.map_or(1..=ports, |port| port..=port) {
                let settings =
                    params.settings_of(&format!("{name}:{port}"), vendor_id, vendor_part_id);
                if list.is_none() && (settings.ignore_device() || !is_active(&*context, port)) {
                    continue;
                }
                match Device::from_context(context.clone(), port, &options) {
                    // Each opening of a simulated adapter makes another.
                    Ok(new)
                        if !new.is_simulated()
                            && devices.iter().any(|it| it.name() == new.name()) => {}
                    Ok(device) => devices.push(device),
                    Err(error) if !(1..=ports).contains(&port) => return Err(error),
                    Err(error) => first_failure = first_failure.or(Some(error)),
                }
            }
        }
        first_failure.filter(|_| devices.is_empty()).map_or_else(|| Ok(ranking::rank(devices)), Err)
    }

    pub(super) fn load_params(&self) -> Result<Params> {
        self.params.clone().map_or_else(Params::load, Ok)
    }

    pub(super) fn gid_index_under(&self, settings: &Settings) -> Option<u32> {
        self.gid_index.or(settings.gid_index())
    }
}

pub(super) fn choose_gid(
    name: &str,
    link: LinkLayer,
    table: &[GidEntry],
    index: Option<u32>,
) -> Result<GidEntry> {
    let Some(index) = index.filter(|_| link != LinkLayer::Memory) else {
        return best_gid(link, table).ok_or_else(|| {
            let advice = "give its network interface an IP address there";
            unavailable(format!("{name} has no GID in this network namespace; {advice}"))
        });
    };
    let usable = || table.iter().filter(|entry| is_usable(entry));
    usable().find(|entry| entry.index == index).copied().ok_or_else(|| {
        let known: Vec<_> = usable().map(|it| format!("{} ({})", it.index, it.gid)).collect();
        unavailable(format!("{name} has no GID at index {index}; it has {}", known.join(", ")))
    })
}

fn open_named(name: &str) -> Result<Arc<dyn Context>> {
    provider::open(name).map_err(|error| match error.kind() {
        ErrorKind::Unavailable => unavailable_among_others(error),
        _ => error,
    })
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
fn active_port(context: &dyn Context, port: u8) -> Result<PortAttributes> {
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
    (1..=context.attributes().ports).find(|&port| is_active(context, port))
}

fn is_active(context: &dyn Context, port: u8) -> bool {
    context.port(port).is_ok_and(|port| port.state == PortState::Active)
}

/// The names in a list of devices. Commas also separate the options of `sim`, which can only be listed
/// with its like.
pub(crate) fn split_list(list: &str) -> Result<Vec<&str>> {
    let is_sim = |name: &str| name.split([':', ',']).next().map(str::trim) == Some("sim");
    let (mut names, mut start) = (Vec::new(), 0);
    for (at, _) in list.match_indices(',') {
        if !list[start..at].trim_start().starts_with("sim:") || is_sim(&list[at + 1..]) {
            names.push(list[start..at].trim());
            start = at + 1;
        }
    }
    names.push(list[start..].trim());
    names.retain(|name| !name.is_empty());
    let Some(first) = names.first() else { return Ok(vec![list]) };
    if names.iter().any(|name| is_sim(name) != is_sim(first)) {
        let problem = "lists sim, which has a clock of its own, with real devices";
        return Err(Error::invalid(format!("{} {problem}", Quoted(list))));
    }
    Ok(names)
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

#[cfg(test)]
mod tests {
    use super::split_list;

    #[test]
    fn a_list_is_split_at_commas_but_not_within_the_options_of_sim() {
        let split = |list| split_list(list).unwrap();
        assert_eq!(split("shm, mlx5_0:2 ,mlx5_1,"), ["shm", "mlx5_0:2", "mlx5_1"]);
        assert_eq!(split("sim:loss=1,seed=2,oops"), ["sim:loss=1,seed=2,oops"]);
        assert_eq!(
            split("sim:seed=2,srq=no,sim:seed=2,sim"),
            ["sim:seed=2,srq=no", "sim:seed=2", "sim"]
        );
        assert!(split_list("shm,sim").is_err() && split_list("sim,shm").is_err());
    }
}
