//! A rank in a process of its own, which does what rank 0 tells it.

use std::slice;

use eagerlink::{Endpoint, Result};
use serde_json::json;

use super::{
    crew::{is_simulated, one_process_only},
    flags::Flags,
    host,
    partner::{self, Partner, nonsense, number},
    rank::{Rank, take_turns},
    round::Round,
    verdict,
};
use crate::common::{Outcome, Output, printable};

pub fn follow_parent(flags: &Flags) -> Result<Outcome> {
    let mut parent = Partner::parent()?;
    let open = flags.device.builder().load().and_then(|params| flags.open(params));
    let mut rank = None;
    match open.and_then(|endpoint| follow(flags, endpoint, &mut parent, &mut rank)) {
        Ok(_) => Ok(Outcome::Fine),
        Err(error) => {
            parent.fail(&error);
            Ok(Outcome::Problem)
        }
    }
}

pub fn follow_host(flags: &Flags, address: &str, out: &Output) -> Result<Outcome> {
    let endpoint = flags.open(flags.device.params()?)?;
    if is_simulated(&endpoint) {
        return Err(one_process_only());
    }
    let (mut leader, mut rank) = (Partner::listen(address)?, None);
    let (delivered, corrupt) =
        follow(flags, endpoint, &mut leader, &mut rank).inspect_err(|error| leader.fail(error))?;
    let device = rank.as_ref().map_or("", |rank| rank.device.name());
    out.report(
        &json!({ "device": device, "delivered": delivered, "corrupt": corrupt }),
        format_args!("received {delivered} timed messages on {}", printable(device)),
    )?;
    Ok(verdict(corrupt))
}

/// Returns the counts of delivered and of corrupt messages. The rank is left in `place`, so that
/// the leader hears of an error before it sees the endpoint close.
fn follow(
    flags: &Flags,
    endpoint: Endpoint,
    leader: &mut Partner,
    place: &mut Option<Rank>,
) -> Result<(u64, u64)> {
    leader.say(json!({ "address": partner::encode(&endpoint.address()), "verify": flags.verify }));
    let greeting = leader.greeting()?;
    let roster = greeting["roster"].as_array().ok_or_else(nonsense)?;
    let roster: Vec<_> = roster.iter().map(partner::decode).collect::<Result<_>>()?;
    let own = number(&greeting["rank"])? as usize;
    if own == 0 || roster.get(own) != Some(&endpoint.address()) {
        return Err(nonsense());
    }
    let rank = place.insert(Rank::new(endpoint, own, &roster)?);
    flags.cpus.last().map_or(Ok(()), |&cpu| host::pin(cpu))?;
    leader.say(rank.device.name().into());

    let (mut delivered, mut corrupt) = (0, 0);
    loop {
        let order = leader.hear(|| rank.idle())?;
        if order.is_null() {
            return Ok((delivered, corrupt));
        }
        let round = Round::from_json(&order)?;
        rank.prepare(&round)?;
        leader.say("ready".into());
        for tally in take_turns(slice::from_mut(rank), round, None)? {
            (delivered, corrupt) = (delivered + tally.delivered, corrupt + tally.corrupt);
            leader.say(tally.to_json());
        }
    }
}
