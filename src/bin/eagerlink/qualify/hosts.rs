//! Runs a command that has two ends, on this host or with the `qualify` of another.
//!
//! Two hosts take the same steps in the same order, and each learns every result. A host never
//! tells the other what to run, and all their connections go to the one port that the user named.

use std::{cell::RefCell, time::Duration};

use eagerlink::{Result, params::Params};
use serde::{Serialize, de::DeserializeOwned};

use super::process::{Process, Ran};
use crate::common::{
    DeviceArgs, HostArgs,
    dialogue::{Dialogue, Listener},
    usage, warn,
};

const COMMAND: &str = "qualify";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The other host may be waiting for checks that hang. If it dies, the connection says so sooner.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Hosts {
    role: Role,
    flags: DeviceArgs,
    /// Each is shown once.
    warnings: RefCell<Vec<String>>,
}

enum Role {
    Alone,
    Listener(Dialogue, String),
    Caller(Dialogue, String),
}

impl Hosts {
    pub fn meet(hosts: &HostArgs, flags: DeviceArgs, params: &Params) -> Result<Self> {
        let role = match (&hosts.listen, &hosts.connect) {
            (Some(address), _) => {
                let mut listener = Listener::bind(address, COMMAND)?;
                let ((), line) = listener.accept(|version| match version == VERSION {
                    true => Ok(()),
                    false => Err(usage(format!("it is not version {VERSION} of eagerlink"))),
                })?;
                let host = address.trim().rsplit_once(':').map_or("", |(host, _)| host);
                Role::Listener(line.open()?, format!("{host}:{}", listener.port()))
            }
            (_, Some(address)) => {
                Role::Caller(Dialogue::connect(address, COMMAND, &VERSION)?, address.trim().into())
            }
            _ => Role::Alone,
        };
        Ok(Self { role, flags, warnings: params.warnings().to_vec().into() })
    }

    pub fn is_listener(&self) -> bool {
        matches!(self.role, Role::Listener(..))
    }

    /// Gives the other host `own` in return for its own, if there is another host.
    pub fn swap<T: Serialize + DeserializeOwned>(&self, own: &T) -> Option<Result<T>> {
        let (Role::Listener(other, _) | Role::Caller(other, _)) = &self.role else { return None };
        Some(other.say(own).and_then(|()| other.expect(PATIENCE)))
    }

    /// Both ends get `command`, and the one that leads gets `plan` too.
    pub fn run(&self, command: &str, plan: &str) -> Ran {
        let outcome = match &self.role {
            Role::Alone => Ok(self.lead(&format!("{command} {plan}"))),
            Role::Listener(caller, address) => {
                let follower =
                    Process::start(&format!("{command} --listen={address}"), &self.flags)
                        .and_then(|mut it| it.wait_for("listening on").map(|_| it));
                caller.say(&follower.as_ref().map(drop)).and_then(|()| caller.expect(PATIENCE))
            }
            Role::Caller(listener, address) => {
                listener.expect(PATIENCE).and_then(|ready: Ran<()>| {
                    let ran = ready
                        .and_then(|()| self.lead(&format!("{command} {plan} --connect={address}")));
                    listener.say(&ran).map(|()| ran)
                })
            }
        };
        outcome.map_err(|error| error.to_string())?
    }

    fn lead(&self, line: &str) -> Ran {
        let mut process = Process::start(line, &self.flags)?;
        let (ran, mut shown) = (process.finish(), self.warnings.borrow_mut());
        for warning in process.warnings {
            if !shown.contains(&warning) {
                warn(&warning);
                shown.push(warning);
            }
        }
        ran
    }
}
