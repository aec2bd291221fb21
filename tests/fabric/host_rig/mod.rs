//! The commands on ibsim under OpenSM, with infiniband-diags as the judge.

mod agreement;
mod faults;
mod limits;
mod output;
mod standin;

use std::{ops::Deref, path::Path, process::Command};

use crate::common::{EAGERLINK, Ended, Folder};

const TREE_16: &str = "--dual-down 5 --dual-island 10";
const TREE_648: &str = "--leaves 36 --spines 18 --hosts 18 --radix 36";

fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name))
}

fn fat_tree(flags: &str) -> String {
    Ended::of(script("fat-tree.py").args(flags.split_whitespace())).text(0)
}

/// A running simulator in a folder of its own.
struct Rig(Folder);

impl Rig {
    fn start(net: &str) -> Self {
        let rig = Self(Folder::with(&[("net", net)]));
        Ended::of(rig.ibsim().args(["start", "net"])).text(0);
        rig
    }

    fn routed(net: &str, engine: &str) -> Self {
        let rig = Self::start(net);
        rig.route(engine, "");
        rig
    }

    fn ibsim(&self) -> Command {
        let mut command = script("ibsim.sh");
        command.current_dir(&self.0).env_remove("SIM_HOST").env("SIM_LIFETIME", "900");
        command
    }

    /// Runs OpenSM, which leaves its dumps in `dumps/`.
    fn route(&self, engine: &str, flags: &str) {
        Ended::of(self.ibsim().args(["route", engine, "dumps"]).args(flags.split_whitespace()))
            .text(0);
        let configured = format!("{engine} tables configured on all switches");
        assert!(
            self.read("dumps/opensm.log").contains(&configured),
            "OpenSM fell back from {engine}"
        );
    }

    fn console(&self, line: &str) {
        Ended::of(self.ibsim().args(["console", line])).text(0);
    }

    fn set_counter(&self, node: &str, port: u8, counter: &str, value: u32) {
        self.console(&format!("PerformanceSet \"{node}\"[{port}] PortCounters.{counter}={value}"));
    }

    /// The output of a program on the first host.
    fn tool(&self, line: &str) -> String {
        Ended::of(self.ibsim().arg("run").args(line.split(' '))).text(0)
    }

    fn fabric_command(&self, line: &str) -> Command {
        let mut command = self.ibsim();
        command.args(["run", EAGERLINK, "fabric"]).args(line.split(' '));
        command
    }

    fn fabric(&self, line: &str) -> Ended {
        Ended::of(&mut self.fabric_command(line))
    }
}

impl Deref for Rig {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.0
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // A test that has failed must not panic again, and the simulator ends by itself in time.
        let _ = self.ibsim().arg("stop").output();
    }
}
