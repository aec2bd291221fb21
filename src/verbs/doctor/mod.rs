//! Finds what keeps RDMA from working on this machine, and what to do about it.

mod loopback;

use std::{fmt::Display, fs, path::Path, sync::Arc};

use super::{
    Device, DeviceOptions,
    open::{choose_gid, first_active_port, split_list, split_port},
    raw::{Context, DeviceAttributes, GidKind, LinkLayer, PortState},
    sources::is_link_local,
};
use crate::{
    ErrorKind, Result,
    provider::{
        self,
        ibverbs::{self, locked_memory},
    },
};

/// What the default pools are sized for.
const ENOUGH_LOCKED_MEMORY: u64 = 8 << 20;

const RAISING: &str = "`ulimit -l unlimited`, `memlock` in /etc/security/limits.conf, systemd's \
                       `LimitMEMLOCK=infinity`, or Docker's `--ulimit memlock=-1`";

const WITHOUT_RDMA: &str = "Processes on this host can still talk through the `shm` device";

/// One finding of [`DeviceOptions::diagnose`].
///
/// ```
/// use eagerlink::verbs::Device;
///
/// for check in Device::options().diagnose(None)? {
///     if let Some(advice) = check.advice() {
///         println!("{}: {}. {advice}.", check.name(), check.finding());
///     }
/// }
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Check {
    name: String,
    finding: String,
    advice: Option<String>,
}

impl Check {
    pub(crate) const LOCKED_MEMORY: &str = "locked memory";

    pub(crate) fn passed(name: impl Display, finding: impl Display) -> Self {
        Self { name: name.to_string(), finding: finding.to_string(), advice: None }
    }

    /// Tells in the check of locked memory what is needed.
    pub(crate) fn add_need(&mut self, need: &str, is_too_much: bool) {
        self.finding = format!("{}; {need}", self.finding);
        if is_too_much {
            self.advice.get_or_insert(format!("Lower `max_connections`, or raise it: {RAISING}"));
        }
    }

    /// What was checked: `libibverbs`, `locked memory`, `mlx5_0:1 link` and so on.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether there is nothing to mend.
    pub fn is_ok(&self) -> bool {
        self.advice.is_none()
    }

    /// What was found.
    pub fn finding(&self) -> &str {
        &self.finding
    }

    /// The remedy, if the check failed.
    pub fn advice(&self) -> Option<&str> {
        self.advice.as_deref()
    }
}

impl DeviceOptions {
    /// Checks the libraries, the locked-memory limit, and each adapter's driver, permissions, links
    /// and GIDs, and moves bytes through each active port to itself. With a `device`, or a list of them, it
    /// checks only what those need.
    ///
    /// # Errors
    /// Only for a malformed device name or bad parameters. Anything else is a failed [`Check`].
    pub fn diagnose(&self, device: Option<&str>) -> Result<Vec<Check>> {
        let options = self.clone().params(self.load_params()?);
        let mut doctor = Doctor { options, checks: Vec::new() };
        let names = device.map(split_list).transpose()?;
        let is_software = |name: &&str| matches!(name.split(':').next(), Some("shm" | "sim"));
        let (software, adapters): (Vec<_>, Vec<_>) =
            names.unwrap_or(vec!["shm"]).into_iter().partition(is_software);
        let adapters: Vec<_> = adapters.into_iter().map(split_port).collect::<Result<_>>()?;
        if device.is_none() || !adapters.is_empty() {
            doctor.adapters(&adapters);
        }
        for name in software {
            split_port(name)?;
            doctor.software_device(name);
        }
        Ok(doctor.checks)
    }
}

struct Doctor {
    options: DeviceOptions,
    checks: Vec<Check>,
}

impl Doctor {
    fn pass(&mut self, name: impl Display, finding: impl Display) {
        self.checks.push(Check::passed(name, finding));
    }

    fn fail(&mut self, name: impl Display, finding: impl Display, advice: impl Display) {
        let (name, finding) = (name.to_string(), finding.to_string());
        self.checks.push(Check { name, finding, advice: Some(advice.to_string()) });
    }

    /// The crate's errors give the remedy after a semicolon.
    fn fail_with(&mut self, name: impl Display, error: impl Display) {
        let error = error.to_string();
        let (finding, advice) =
            error.split_once("; ").unwrap_or((&error, "look in `dmesg` for the cause"));
        let mut advice = advice.to_owned();
        if let Some(first) = advice.get_mut(..1) {
            first.make_ascii_uppercase();
        }
        self.fail(name, finding, advice);
    }

    fn software_device(&mut self, name: &str) {
        match self.options.open(name) {
            Ok(device) => {
                self.pass(name, "opens, and needs no adapter, library or locked memory");
                self.exercise(name, &device);
            }
            Err(error) => self.fail_with(name, error),
        }
    }

    /// For a device that has nothing else.
    fn datagrams(&mut self, name: &str, device: &Device) {
        let finding =
            "UD alone: endpoints send messages over it, with no eager ring and no windows";
        self.pass(format_args!("{name} queue pair"), finding);
        let transfer = format!("{name} transfer");
        match loopback::send_datagram(device) {
            Ok(len) => {
                self.pass(transfer, format_args!("a datagram of {len} bytes arrives intact"))
            }
            Err(error) => self.fail_with(transfer, error),
        }
    }

    /// Moves bytes, and reports the ring. A shut gate is no fault: sends and receives work as well.
    fn exercise(&mut self, name: &str, device: &Device) {
        let (transfer, len) = (format!("{name} transfer"), loopback::LEN);
        match loopback::move_bytes(device) {
            Ok(()) => self.pass(
                transfer,
                format_args!("{len} registered bytes arrive intact, by send and by RDMA write"),
            ),
            Err(error) => self.fail_with(transfer, error),
        }
        match device.eager_gate() {
            Ok(gate) => self.pass(format_args!("{name} eager ring"), gate),
            Err(error) => self.fail_with(format_args!("{name} eager ring"), error),
        }
        // A device that it is not for is no fault, but a failed self-test is.
        let direct = format!("{name} direct verbs");
        match device.direct_verbs() {
            Ok(()) => self.pass(direct, "on: every kind of request passed the self-test"),
            Err(error) if error.kind() == ErrorKind::Io => self.fail(
                direct,
                format_args!("off, because {error}"),
                "Endpoints work through libibverbs meanwhile. Set `direct_verbs = off` to spare \
                 them the test, and report this with the adapter's firmware version",
            ),
            Err(error) if device.provider() == "ibverbs" => {
                self.pass(direct, format_args!("off: {error}"))
            }
            Err(_) => {}
        }
    }

    /// All of them, if `only` is empty.
    fn adapters(&mut self, only: &[(&str, Option<u8>)]) {
        let mut usable = match ibverbs::names() {
            Ok(names) => names,
            Err(error) => {
                return self.fail_with("libibverbs", format_args!("{error}. {WITHOUT_RDMA}"));
            }
        };
        let file = ibverbs::library_file().map(|file| format!(" from {}", file.display()));
        self.pass("libibverbs", format_args!("loaded{}", file.unwrap_or_default()));
        let mut unusable = folder_names("/sys/class/infiniband");
        unusable.retain(|name| !usable.contains(name));
        let known = [&usable[..], &unusable].concat();
        for names in [&mut usable, &mut unusable] {
            names.retain(|name| only.is_empty() || only.iter().any(|it| it.0 == name));
        }
        if known.is_empty() {
            let advice = "Load the adapter's kernel driver, or make a software adapter with \
                          `rdma link add rxe0 type rxe netdev INTERFACE`";
            let asked = only.iter().map(|(name, _)| format!(", so there is no {name}")).next();
            return self.fail(
                "adapters",
                format_args!("the kernel has none{}", asked.unwrap_or_default()),
                format_args!("{advice}. {WITHOUT_RDMA}"),
            );
        }
        match only.iter().find(|(name, _)| !known.iter().any(|it| it == name)) {
            Some((name, _)) => {
                let advice = format!("Use one of {}", known.join(", "));
                return self.fail("adapters", format_args!("there is no {name}"), advice);
            }
            None => self.pass("adapters", known.join(", ")),
        }
        self.locked_memory();
        unusable.iter().for_each(|name| self.missing_driver(name));
        let mut iwarp = false;
        for name in usable {
            match provider::open(&name) {
                Ok(context) => {
                    iwarp |= context.attributes().iwarp;
                    let ports = only.iter().filter(|it| it.0 == name).map(|it| it.1);
                    let ports: Option<Vec<_>> = ports.collect();
                    self.adapter(&context, ports.filter(|ports| !ports.is_empty()));
                }
                Err(error) => self.fail_with(format_args!("{name} access"), error),
            }
        }
        self.rdma_cm(iwarp);
    }

    fn locked_memory(&mut self) {
        let name = Check::LOCKED_MEMORY;
        let Some(limit) = locked_memory::limit() else {
            return self.pass(name, "unlimited");
        };
        let finding = format!("limited to {}", locked_memory::size(limit));
        if locked_memory::may_exceed_limit() {
            self.pass(name, format_args!("{finding}, which CAP_IPC_LOCK lifts"));
        } else if limit >= ENOUGH_LOCKED_MEMORY {
            self.pass(name, finding);
        } else {
            let advice = format!(
                "Raise it to {} or more: {RAISING}",
                locked_memory::size(ENOUGH_LOCKED_MEMORY)
            );
            self.fail(name, finding, advice);
        }
    }

    /// For an adapter that the kernel has and libibverbs does not list.
    fn missing_driver(&mut self, adapter: &str) {
        let class = Path::new("/sys/class/infiniband_verbs");
        let node = folder_names(class).into_iter().find(|node| {
            fs::read_to_string(class.join(node).join("ibdev")).is_ok_and(|it| it.trim() == adapter)
        });
        let name = format!("{adapter} driver");
        match node.map(|node| Path::new("/dev/infiniband").join(node)) {
            None => self.fail(name, "the kernel does not offer it to programs", "Run `modprobe ib_uverbs`"),
            Some(node) if !node.exists() => self.fail(
                format_args!("{adapter} access"),
                format_args!("{} is missing", node.display()),
                "In a container, pass it in with `--device`; elsewhere run `udevadm trigger`",
            ),
            Some(_) => self.fail(
                name,
                "libibverbs has no provider driver for it",
                "Install the drivers (Debian: ibverbs-providers; Fedora: libibverbs), or update rdma-core",
            ),
        }
    }

    fn adapter(&mut self, context: &Arc<dyn Context>, only: Option<Vec<u8>>) {
        let device = context.attributes();
        let finding = format!("vendor {:#x}, part {}", device.vendor_id, device.vendor_part_id);
        self.pass(format_args!("{} access", device.name), finding);
        // Many adapters have a second port that was never cabled.
        let spare = only.is_none() && first_active_port(&**context).is_some();
        for port in only.unwrap_or_else(|| (1..=device.ports).collect()) {
            let name = format!("{}:{port}", device.name);
            if self.link(&**context, port, &name, spare) && self.gid(&**context, port, &name) {
                let opened =
                    Device::from_context(context.clone(), port, &self.options).and_then(|it| {
                        it.check_rc().map_or(Ok(()), |()| it.eager_gate().map(drop)).map(|()| it)
                    });
                match opened {
                    Ok(opened) if opened.check_rc().is_err() => self.datagrams(&name, &opened),
                    Ok(opened) => {
                        if !device.iwarp {
                            let finding = format!("reaches RTS, with {}", marking(&opened));
                            self.pass(format_args!("{name} queue pair"), finding);
                        }
                        self.exercise(&name, &opened);
                    }
                    Err(error) => self.fail_with(format_args!("{name} queue pair"), error),
                }
            }
        }
    }

    /// Whether the port is active.
    fn link(&mut self, context: &dyn Context, port: u8, name: &str, spare: bool) -> bool {
        let (link, manager) = (format!("{name} link"), format!("{name} subnet manager"));
        let attributes = match context.port(port) {
            Ok(attributes) => attributes,
            Err(error) => {
                self.fail(link, error, "Name a port that exists");
                return false;
            }
        };
        let infiniband = attributes.link_layer == LinkLayer::InfiniBand;
        match attributes.state {
            PortState::Active => {
                self.pass(link, format_args!("active, MTU {}", attributes.active_mtu));
                if infiniband {
                    let (manager_lid, lid) = (attributes.sm_lid, attributes.lid);
                    self.pass(
                        manager,
                        format_args!("at LID {manager_lid}; this port has LID {lid}"),
                    );
                }
                return true;
            }
            PortState::Init | PortState::Armed if infiniband => {
                self.pass(link, "up");
                let advice =
                    "Start `opensm` on one host of the fabric, or the switch's own manager";
                self.fail(manager, "none has configured this port", advice);
            }
            _ if spare => self.pass(link, "down; another port is active"),
            _ if infiniband => {
                self.fail(link, "down", "Check the cable, and that the switch's port is enabled")
            }
            _ => self.fail(
                link,
                "down",
                "Check the cable, and run `ip link set INTERFACE up` (`rdma link` names it)",
            ),
        }
        false
    }

    /// Whether the port has a GID to use.
    fn gid(&mut self, context: &dyn Context, port: u8, port_name: &str) -> bool {
        let name = format!("{port_name} GID");
        let chosen = context.port(port).and_then(|attributes| {
            let DeviceAttributes { vendor_id, vendor_part_id, .. } = *context.attributes();
            let params = self.options.load_params()?;
            let settings = params.settings_of(port_name, vendor_id, vendor_part_id);
            let index = self.options.gid_index_under(&settings);
            choose_gid(port_name, attributes.link_layer, &context.gids(port)?, index)
        });
        let entry = match chosen {
            Ok(entry) => entry,
            Err(error) => {
                self.fail_with(name, error);
                return false;
            }
        };
        let finding = format!("{} at index {}", entry.gid, entry.index);
        match entry.kind {
            GidKind::InfiniBand => self.pass(name, finding),
            _ if is_link_local(entry.gid) => self.fail(
                name,
                format_args!("{finding} is link-local, so it is not routable"),
                "Give the interface an address with `ip addr add ADDRESS/PREFIX dev INTERFACE` \
                 (`rdma link` names it), and leave the choice of GID index open",
            ),
            GidKind::RoceV1 => {
                self.pass(name, format_args!("{finding}, RoCE v1: no router passes it"))
            }
            GidKind::RoceV2 => self.pass(name, format_args!("{finding}, RoCE v2")),
        }
        true
    }

    fn rdma_cm(&mut self, needed: bool) {
        match ibverbs::cm::check_access() {
            Ok(()) => self.pass("rdma_cm", "available"),
            Err(error) if needed => self.fail_with("rdma_cm", error),
            Err(_) => self.pass("rdma_cm", "not available; only iWARP and `verbs::cm` need it"),
        }
    }
}

/// What a switch sees in the device's packets.
fn marking(device: &Device) -> String {
    let (key, settings) = (device.partition().key, device.settings());
    let (level, class) = (settings.service_level(), settings.traffic_class());
    let text = format!("P_Key {key:#06x}, service level {level} and traffic class {class}");
    match device.gid_kind() {
        GidKind::RoceV2 => format!("{text} (DSCP {}, ECN {})", class >> 2, class & 3),
        _ => text,
    }
}

fn folder_names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|it| it.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}
