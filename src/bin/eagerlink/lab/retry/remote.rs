//! A sweep between two processes. The connecting end sends, and leads the dialogue.

use std::{ops::RangeInclusive, time::Duration};

use eagerlink::{
    Result,
    link::{LinkAddress, MAX_MTU},
    units::{Retry, RnrTimer},
    verbs::Device,
};
use serde_json::{Value, json};

use super::{
    Args, COMMAND, MAX_DEPTH, MAX_SENDERS,
    row::{Latencies, Load, Run, Tally},
    trial::{Receiver, SEQUENCE_BYTES, Senders},
};
use crate::{
    common::{
        Outcome, Output,
        dialogue::{Dialogue, Listener, PATIENCE, bytes, garbled, number},
    },
    lab::record,
};

/// How often each end looks at the dialogue during a trial.
const GLANCE: Duration = Duration::from_millis(20);

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// What the receiver says of itself. Its own flags win over the sender's.
pub struct Terms {
    pub end: Value,
    pub depth: Option<u32>,
    pub delays: Vec<Duration>,
}

pub fn agree(address: &str) -> Result<(Dialogue, Terms)> {
    let dialogue = Dialogue::connect(address, COMMAND, &json!({}))?;
    let answer = dialogue.hear(PATIENCE)?;
    let delays: Vec<u64> =
        serde_json::from_value(answer["delays_ns"].clone()).map_err(|_| garbled("delays_ns"))?;
    let depth = (!answer["depth"].is_null()).then(|| within(&answer, "depth", 1..=MAX_DEPTH));
    let terms = Terms {
        end: answer["end"].clone(),
        depth: depth.transpose()?,
        delays: delays.into_iter().map(Duration::from_nanos).collect(),
    };
    Ok((dialogue, terms))
}

pub fn trial(
    dialogue: &Dialogue,
    device: &Device,
    retry: Retry,
    load: Load,
    progress: &dyn Fn(u64),
) -> Result<(Run, Latencies)> {
    let answer = dialogue.ask(&json!({
        "min_rnr_timer": retry.min_rnr_timer.get(),
        "senders": load.senders,
        "size": load.size,
        "depth": load.depth,
        "delay_ns": nanos(load.delay),
    }))?;
    let to = LinkAddress::from_bytes(&bytes(&answer, "address")?)?;
    let mut senders = Senders::new(vec![device.clone()], retry, load, None)?;
    while let Some(sleep) = senders.step(&to, progress)? {
        senders.wait(None, sleep.min(GLANCE))?;
        dialogue.hear_within(Duration::ZERO)?;
    }
    dialogue.say(&json!({ "acknowledged": senders.acknowledged() }))?;
    let backlog = load.delay.saturating_mul(load.depth * load.senders);
    let answer = dialogue.hear(PATIENCE.saturating_add(backlog))?;
    Ok(senders.finish(Tally {
        delivered: number(&answer, "delivered")?,
        corrupt: number(&answer, "corrupt")?,
        elapsed: Duration::from_nanos(number(&answer, "elapsed_ns")?),
        overflows: answer["overflows"].as_u64(),
    }))
}

/// Receives for one sweep.
pub fn serve(args: &Args, device: &Device, address: &str, out: &Output) -> Result<Outcome> {
    let ((), line) = Listener::bind(address, COMMAND)?.accept(|_| Ok(()))?;
    let dialogue = line.open()?;
    let delivered = dialogue.share(receive_all(args, device, &dialogue))?;
    let text = format!("Received {delivered} packets. The connecting end has the results.");
    out.report(&json!({ "delivered": delivered }), text)?;
    Ok(Outcome::Fine)
}

fn within<T: TryFrom<u64> + PartialOrd>(
    said: &Value,
    key: &str,
    range: RangeInclusive<T>,
) -> Result<T> {
    Some(number(said, key)?).filter(|it| range.contains(it)).ok_or_else(|| garbled(key))
}

fn receive_all(args: &Args, device: &Device, dialogue: &Dialogue) -> Result<u64> {
    dialogue.say(&json!({
        "end": record::describe(device),
        "depth": args.receiver_depth,
        "delays_ns": args.receiver_delay.iter().copied().map(nanos).collect::<Vec<_>>(),
    }))?;
    let mut delivered = 0;
    loop {
        let asked = dialogue.hear(PATIENCE)?;
        if asked.is_null() {
            return Ok(delivered);
        }
        let load = Load {
            senders: within(&asked, "senders", 1..=MAX_SENDERS)?,
            size: within(&asked, "size", SEQUENCE_BYTES..=MAX_MTU)?,
            depth: within(&asked, "depth", 1..=MAX_DEPTH)?,
            delay: Duration::from_nanos(number(&asked, "delay_ns")?),
            messages: args.messages,
            window: 1,
            patience: args.patience,
        };
        let timer = RnrTimer::new(number(&asked, "min_rnr_timer")?)?;
        let mut receiver = Receiver::new(device, device.retry().with_min_rnr_timer(timer), load)?;
        dialogue.say(&json!({ "address": receiver.link.address().to_bytes() }))?;
        let end = loop {
            let sleep = receiver.step()?.map_or(GLANCE, |busy| busy.min(GLANCE));
            receiver.link.wait(sleep)?;
            if let Some(end) = dialogue.hear_within(Duration::ZERO)? {
                break end;
            }
        };
        let tally = receiver.finish(number(&end, "acknowledged")?)?;
        delivered += tally.delivered;
        dialogue.say(&json!({
            "delivered": tally.delivered,
            "corrupt": tally.corrupt,
            "elapsed_ns": nanos(tally.elapsed),
            "overflows": tally.overflows,
        }))?;
    }
}
