//! The two LIDs of a trace, and its tables.
//!
//! `--tables` takes any number of files, so in `trace --tables FILE 1 12` it gets the LIDs too.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, Error, FromArgMatches, error::ErrorKind, value_parser};
use eagerlink::units::Lid;

use super::flags::TableArgs;

const IDS: [&str; 2] = ["from", "to"];

#[derive(Debug)]
pub struct Ends {
    pub from: Lid,
    pub to: Lid,
    pub tables: TableArgs,
}

impl clap::Args for Ends {
    fn augment_args(command: Command) -> Command {
        let lid = |id, name, help| {
            Arg::new(id).value_name(name).help(help).value_parser(value_parser!(Lid))
        };
        TableArgs::augment_args(command)
            .arg(lid(IDS[0], "FROM_LID", "The LID of the sender"))
            .arg(lid(IDS[1], "TO_LID", "The LID that it sends to"))
            .override_usage("eagerlink fabric trace [OPTIONS] <FROM_LID> <TO_LID>")
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Ends {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        // Each with its place on the command line.
        let given = |id| Some((matches.index_of(id)?, *matches.get_one::<Lid>(id)?));
        let mut lids: Vec<_> = IDS.into_iter().filter_map(given).collect();
        let mut tables = TableArgs::from_arg_matches(matches)?;
        let places: Vec<_> = matches.indices_of("tables").into_iter().flatten().collect();
        let as_lid = |file: &PathBuf| file.to_str()?.parse::<Lid>().ok();
        for at in (1..places.len()).rev() {
            if let Some(lid) = as_lid(&tables.tables[at]).filter(|_| lids.len() < IDS.len()) {
                lids.push((places[at], lid));
                tables.tables.remove(at);
            }
        }
        lids.sort_by_key(|&(place, _)| place);
        match lids[..] {
            [(_, from), (_, to)] => Ok(Self { from, to, tables }),
            _ => Err(Error::raw(
                ErrorKind::MissingRequiredArgument,
                "trace needs <FROM_LID> and <TO_LID>, as in `eagerlink fabric trace 1 12`\n",
            )),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|ends| *self = ends)
    }
}
