//! What one device shows by itself.

use eagerlink::{
    ErrorKind, Result,
    params::{InOrderAnswer, Params, Source},
    verbs::Device,
};
use serde::{Deserialize, Serialize};

use super::{
    check::{Check, Progress},
    process::Process,
};
use crate::common::{DeviceArgs, End, PortArgs, device_options, section::placement};

#[derive(Default, Serialize, Deserialize)]
pub struct Side {
    pub checks: Vec<Check>,
    /// `None` if the device does not open.
    pub end: Option<End>,
    /// Its `in_order_placement`.
    pub placement: String,
    /// Whether there is any use in sending through it.
    pub is_usable: bool,
    /// It says yes, each connection would ask again, and no file has decided on its ring.
    pub lacks_only_permission: bool,
    /// The ring is on, or the device says yes and no `never` contradicts it.
    pub claims_order: bool,
    pub failed_self_test: bool,
    /// Of the `writes` that it took while a reader looked on.
    pub torn: u64,
    pub writes: u64,
}

impl Side {
    pub fn unusable(checks: Vec<Check>) -> Self {
        Self { checks, ..Self::default() }
    }

    pub fn examine(flags: &DeviceArgs, params: &Params, progress: Progress<'_>) -> Self {
        progress("doctor");
        let port = PortArgs { peer_device: None, ..flags.port.clone() };
        let flags = DeviceArgs { port, ..flags.clone() };
        let mut side = Self::default();
        if !side.consult_doctor(&flags) {
            return side;
        }
        let name = flags.port.device.as_deref().expect("it has been chosen");
        let opened = device_options(params, flags.port.gid_index).open(name);
        if let Err(error) = opened.and_then(|device| side.ask(&device)) {
            side.checks.push(Check::fail("device", error));
        }
        side
    }

    /// Returns whether the port moved bytes. What is fine is left out, since it is mostly addresses.
    fn consult_doctor(&mut self, flags: &DeviceArgs) -> bool {
        #[derive(Deserialize)]
        struct Finding {
            name: String,
            ok: bool,
            finding: String,
            advice: String,
        }
        let findings = Process::run("doctor", flags).and_then(|report| {
            Vec::<Finding>::deserialize(&report["checks"]).map_err(|why| why.to_string())
        });
        let findings = findings.unwrap_or_else(|why| {
            self.checks.push(Check::fail("doctor", why));
            Vec::new()
        });
        for Finding { name, finding, advice, .. } in findings.iter().filter(|it| !it.ok) {
            self.checks.push(Check::fail("doctor", format_args!("{name}: {finding}. {advice}")));
        }
        if self.checks.is_empty() {
            self.checks.push(Check::new("doctor", true, format_args!("{} checks", findings.len())));
        }
        findings.iter().any(|it| it.ok && it.name.ends_with(" transfer"))
    }

    fn ask(&mut self, device: &Device) -> Result<()> {
        self.end = Some(End::of(device));
        let (answer, has_ring) = (device.in_order_answer()?, device.eager_gate()?.is_open());
        self.placement = placement(device)?;
        let is_believed = answer == InOrderAnswer::Yes && self.placement != "never";
        self.claims_order = has_ring || is_believed;
        let permission = device.settings().get("use_eager_rdma").expect("it is a key");
        self.lacks_only_permission =
            is_believed && self.placement == "query" && *permission.source() == Source::BuiltIn;
        let answer = match answer {
            InOrderAnswer::Yes => "the device says yes",
            InOrderAnswer::No => "the device says no",
            InOrderAnswer::Refused => "the kernel refuses it",
            _ => "the device cannot be asked",
        };
        let ring = if has_ring { "on" } else { "off (`eagerlink devices` says why)" };
        let detail = format_args!("{answer}, and the eager ring is {ring}");
        self.checks.push(Check::new("in-order query", true, detail));

        let direct = device.direct_verbs();
        self.failed_self_test = direct.as_ref().is_err_and(|error| error.kind() == ErrorKind::Io);
        let detail = direct.map_or_else(
            |error| format!("off: {error}"),
            |()| "on: every kind of request passed the self-test".into(),
        );
        self.checks.push(Check::new("direct verbs", !self.failed_self_test, detail));

        self.is_usable = !device.capabilities().iwarp;
        let why = "an iWARP device has no UD, so it serves the verbs layer and no endpoint";
        self.checks.extend((!self.is_usable).then(|| Check::fail("datagrams", why)));
        Ok(())
    }
}
