//! A rank in a process of its own, which does what rank 0 tells it.

use std::slice;

use eagerlink::Result;
use serde_json::{Value, json};

use super::{
    crew::{one_process_only, open_rank},
    crowding::Seat,
    endpoint,
    flags::{Flags, Layer, word},
    host,
    measurement::verdict,
    partner::{Partner, nonsense},
    rank::{Rank, take_turns},
    round::Round,
    verbs,
};
use crate::common::{Outcome, Output, dialogue::parse, printable};

pub fn follow_parent(flags: &Flags) -> Result<Outcome> {
    let mut parent = Partner::parent()?;
    // The rank outlives the report of an error, so the parent hears that before an endpoint closes.
    let mut rank = None;
    let open = flags.device.builder().load().and_then(|params| open_rank(flags, params));
    match open.and_then(|opened| follow(flags, rank.insert(opened), &mut parent)) {
        Ok(_) => Ok(Outcome::Fine),
        Err(error) => {
            parent.fail(&error);
            Ok(Outcome::Problem)
        }
    }
}

pub fn follow_host(flags: Flags, address: &str, out: &Output) -> Result<Outcome> {
    let params = flags.device.params()?;
    let open = |layer| {
        let mut flags = flags.clone();
        flags.layer = layer;
        open_rank(&flags.of_pair(), params.clone())
    };
    let mut rank = open(flags.layer)?;
    if rank.device().is_simulated() {
        return Err(one_process_only());
    }
    let (layer, mut leader) =
        Partner::listen(address, |address| match address == verbs::ADDRESS {
            true => Ok(Layer::Verbs),
            false => endpoint::decode(address).map(|_| Layer::Endpoint),
        })?;
    if layer != flags.layer {
        rank = open(layer).inspect_err(|error| leader.fail(error))?;
    }
    let (delivered, corrupt) =
        follow(&flags, &mut rank, &mut leader).inspect_err(|error| leader.fail(error))?;
    let device = rank.device().name();
    out.report(
        &json!({ "device": device, "delivered": delivered, "corrupt": corrupt }),
        format_args!("served a run on {}; the other end has the figures", printable(device)),
    )?;
    Ok(verdict(corrupt))
}

/// Returns the counts of delivered and of corrupt messages.
fn follow(flags: &Flags, rank: &mut Box<dyn Rank>, leader: &mut Partner) -> Result<(u64, u64)> {
    leader.say(json!({ "address": rank.address(), "verify": flags.verify }));
    let greeting = leader.greeting()?;
    let (own, roster): (usize, Vec<Value>) =
        (parse(&greeting["rank"])?, parse(&greeting["roster"])?);
    if own == 0 || roster.get(own) != Some(&rank.address()) {
        return Err(nonsense());
    }
    rank.join(own, &roster)?;
    flags.cpus.last().map_or(Ok(()), |&cpu| host::pin(cpu))?;
    let (device, transport) = (rank.device(), word(flags.transport));
    leader.say(json!({
        "device": device.name(), "mtu": device.mtu().bytes(), "transport": transport, "seat": Seat::fixed(),
    }));

    let (mut delivered, mut corrupt) = (0, 0);
    loop {
        let order = leader.hear(|| rank.idle())?;
        if order.is_null() {
            return Ok((delivered, corrupt));
        }
        let mut round = Some(parse(&order)?).filter(Round::is_valid).ok_or_else(nonsense)?;
        leader.say(rank.prepare(&round)?);
        let order = leader.hear(|| rank.idle())?;
        round.polls = rank.aim(&order["keys"])? && order["polls"] == true;
        leader.say(round.polls.into());
        for tally in take_turns(slice::from_mut(rank), round, None)? {
            (delivered, corrupt) = (delivered + tally.delivered, corrupt + tally.corrupt);
            leader.say(json!(tally));
        }
    }
}
