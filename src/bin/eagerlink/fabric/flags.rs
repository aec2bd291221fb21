//! The flags that the fabric commands share: where their facts come from.

use std::{
    env,
    io::{self, IsTerminal},
    path::PathBuf,
    time::Duration,
};

use eagerlink::{
    Result,
    fabric::{Baseline, Client, NodeNames, Port, Sweep, Tables, Thresholds, Topology},
    units::{Lid, parse_duration},
};

use crate::common::{progress, usage, warn};

const M_KEY_VARIABLE: &str = "EAGERLINK_M_KEY";

/// The live subnet, or a file in place of discovery.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct SubnetArgs {
    /// Read the nodes and links from ibnetdiscover's output, with or without -p, from
    /// iblinkinfo's, or from opensm-subnet.lst
    #[arg(long, value_name = "FILE")]
    pub topology: Option<PathBuf>,
    /// Call nodes by the names in this file of node GUIDs and names, as infiniband-diags does
    #[arg(long, value_name = "FILE")]
    node_name_map: Option<PathBuf>,
    /// The adapter to ask through, such as mlx5_0[:PORT] [default: the first active port]
    #[arg(long, value_name = "NAME", help_heading = "Queries")]
    device: Option<String>,
    /// How many queries may await a reply, 1 to 128 [default: 4, and 16 for counters]
    #[arg(long, value_name = "N", help_heading = "Queries")]
    window: Option<usize>,
    /// Send a query only when the one before is settled; the same as --window 1
    #[arg(long, conflicts_with = "window", help_heading = "Queries")]
    one_at_a_time: bool,
    /// How long one try waits [default: 200ms]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Queries")]
    timeout: Option<Duration>,
    /// How often an unanswered query is sent again [default: 11]
    #[arg(long, value_name = "N", help_heading = "Queries")]
    retries: Option<u8>,
    /// The subnet's management key, if it protects reads; other users can read a command line
    /// [default: EAGERLINK_M_KEY, or else 0]
    #[arg(long, value_name = "KEY", value_parser = parse_key, help_heading = "Queries")]
    m_key: Option<u64>,
}

impl SubnetArgs {
    /// Opens the port. Its progress bar goes away when the client is dropped, so drop it before
    /// printing.
    pub fn client(&self) -> Result<Client> {
        let mut builder = Client::builder();
        builder = self.device.iter().fold(builder, |builder, name| builder.device(name));
        let window = self.window.or(self.one_at_a_time.then_some(1));
        builder = window.into_iter().fold(builder, |builder, window| builder.window(window));
        builder = self.timeout.into_iter().fold(builder, |builder, time| builder.timeout(time));
        builder = self.retries.into_iter().fold(builder, |builder, count| builder.retries(count));
        builder = self.m_key()?.into_iter().fold(builder, |builder, key| builder.m_key(key));
        if io::stderr().is_terminal() {
            let (mut stage, mut bar) = ("", None);
            builder = builder.on_progress(move |now| {
                if std::mem::replace(&mut stage, now.stage) != now.stage {
                    bar = None;
                }
                let bar = bar.get_or_insert_with(|| progress(now.stage, Some(now.total)));
                if bar.length() != Some(now.total) {
                    bar.set_length(now.total);
                }
                bar.set_position(now.done);
            });
        }
        builder.open()
    }

    fn m_key(&self) -> Result<Option<u64>> {
        let variable = env::var_os(M_KEY_VARIABLE).filter(|key| !key.is_empty());
        let Some(key) = variable.filter(|_| self.m_key.is_none()) else { return Ok(self.m_key) };
        // The error leaves out the value, which may be nearly the secret.
        parse_key(key.to_string_lossy().trim()).map(Some).map_err(|_| {
            usage(format!(
                "{M_KEY_VARIABLE} must be a 64-bit number, in decimal or in hex after 0x"
            ))
        })
    }

    /// The topology, and the client if it was discovered.
    pub fn load(&self) -> Result<(Topology, Option<Client>)> {
        let names = self.names()?;
        let (mut topology, client) = match &self.topology {
            Some(path) => (Topology::read(path)?, None),
            None => {
                let mut client = self.client()?;
                (client.discover()?, Some(client))
            }
        };
        topology.rename(&names);
        Ok((topology, client))
    }

    /// The live subnet, held against the file if there is one.
    pub fn load_live(&self) -> Result<(Topology, Client)> {
        let names = self.names()?;
        let mut saved = self.topology.as_ref().map(Topology::read).transpose()?;
        saved.iter_mut().for_each(|saved| saved.rename(&names));
        let mut client = self.client()?;
        let mut topology = match &saved {
            Some(saved) => client.verify(saved)?,
            None => client.discover()?,
        };
        topology.rename(&names);
        Ok((topology, client))
    }

    pub fn names(&self) -> Result<NodeNames> {
        self.node_name_map.as_ref().map_or_else(|| Ok(NodeNames::default()), NodeNames::read)
    }
}

fn parse_key(text: &str) -> Result<u64, std::num::ParseIntError> {
    text.strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
}

/// Forwarding tables from files.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TableArgs {
    /// Read the forwarding tables from opensm.fdbs, opensm-lfts.dump, or the output of dump_fts or
    /// ibroute: one file or several, or a folder of them
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub tables: Vec<PathBuf>,
}

impl TableArgs {
    /// The tables in the files, or else the live ones: for `destinations`, or for every LID.
    pub fn load<'t>(
        &self,
        topology: &'t Topology,
        client: Option<&mut Client>,
        destinations: Option<&[Lid]>,
    ) -> Result<Tables<'t>> {
        match (client, destinations) {
            _ if !self.tables.is_empty() => Tables::read(topology, &self.tables),
            (Some(client), Some(destinations)) => client.tables_for(topology, destinations),
            (Some(client), None) => client.tables(topology),
            (None, _) => {
                Err(usage("give --tables with --topology, or neither for the live subnet"))
            }
        }
    }
}

/// What counts as an error.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct CounterArgs {
    /// A file of Name=value lines; reaching a value is an error, and 0 turns a check off
    /// [default: those of ibcheckerrors]
    #[arg(long, value_name = "FILE")]
    thresholds: Option<PathBuf>,
    /// Count only the increase since this file was saved with `errors --save-baseline`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
}

impl CounterArgs {
    /// For a run that reads no counters; `why` completes "because ...".
    pub fn warn_if_given(&self, why: &str) {
        if self.thresholds.is_some() || self.baseline.is_some() {
            warn(format_args!("--thresholds and --baseline have no effect, because {why}"));
        }
    }

    pub fn load(&self) -> Result<Criteria> {
        Ok(Criteria {
            thresholds: self
                .thresholds
                .as_ref()
                .map(Thresholds::read)
                .transpose()?
                .unwrap_or_default(),
            baseline: self.baseline.as_ref().map(Baseline::read).transpose()?,
        })
    }
}

pub struct Criteria {
    pub thresholds: Thresholds,
    pub baseline: Option<Baseline>,
}

impl Criteria {
    /// Reads `ports`, and counts from the baseline if there is one.
    pub fn sweep<'t>(
        &self,
        client: &mut Client,
        ports: impl IntoIterator<Item = Port<'t>>,
    ) -> Result<Sweep<'t>> {
        self.baseline.iter().try_fold(client.sweep(ports)?, Sweep::since)
    }
}
