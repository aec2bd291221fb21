//! A sweep between two processes. The connecting end sends, and leads the dialogue.

use std::time::Duration;

use eagerlink::{
    Result,
    link::{LinkAddress, MAX_MTU},
    units::{Retry, RnrTimer},
    verbs::Device,
};
use serde_json::{Value, json};

use super::{
    Args, COMMAND,
    trial::{Load, Receiver, Row, SEQUENCE_BYTES, Sender, Tally},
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

/// Proposes the load to the receiver, takes over its own flags, and also returns its description.
pub fn agree(address: &str, load: &mut Load) -> Result<(Dialogue, Value)> {
    let proposal = json!({ "size": load.size, "depth": load.depth, "delay_ns": nanos(load.delay) });
    let dialogue = Dialogue::connect(address, COMMAND, &proposal)?;
    let answer = dialogue.hear(PATIENCE)?;
    load.depth = number::<u16>(&answer, "depth")?.into();
    load.delay = Duration::from_nanos(number(&answer, "delay_ns")?);
    Ok((dialogue, answer["end"].clone()))
}

pub fn trial(
    dialogue: &Dialogue,
    device: &Device,
    retry: Retry,
    load: Load,
    progress: &dyn Fn(u64),
) -> Result<Row> {
    let mut sender = Sender::new(device, retry, load)?;
    let answer = dialogue.ask(&json!({ "min_rnr_timer": retry.min_rnr_timer.get() }))?;
    let to = LinkAddress::from_bytes(&bytes(&answer, "address")?)?;
    while let Some(sleep) = sender.step(&to, progress)? {
        sender.link.wait(sleep.min(GLANCE))?;
        dialogue.hear_within(Duration::ZERO)?;
    }
    dialogue.say(&json!({ "acknowledged": sender.link.counters().completed }))?;
    let answer = dialogue.hear(PATIENCE + load.delay * load.depth)?;
    Ok(sender.row(Tally {
        delivered: number(&answer, "delivered")?,
        corrupt: number(&answer, "corrupt")?,
        elapsed: Duration::from_nanos(number(&answer, "elapsed_ns")?),
    }))
}

/// Receives for one sweep.
pub fn serve(args: &Args, device: &Device, address: &str, out: &Output) -> Result<Outcome> {
    let (load, line) = Listener::bind(address, COMMAND)?.accept(|it| proposed_load(args, it))?;
    let dialogue = line.open()?;
    let delivered = dialogue.share(receive_all(load, device, &dialogue))?;
    let text = format!("Received {delivered} packets. The connecting end has the results.");
    out.report(&json!({ "delivered": delivered }), text)?;
    Ok(Outcome::Fine)
}

fn proposed_load(args: &Args, proposal: &Value) -> Result<Load> {
    let load = Load {
        size: number(proposal, "size")?,
        depth: args.receiver_depth.unwrap_or(number(proposal, "depth")?),
        delay: args.receiver_delay.unwrap_or(Duration::from_nanos(number(proposal, "delay_ns")?)),
        messages: args.messages,
        window: args.window,
        patience: args.patience,
    };
    if !(SEQUENCE_BYTES..=MAX_MTU).contains(&load.size) {
        return Err(garbled("size"));
    }
    Ok(load)
}

fn receive_all(load: Load, device: &Device, dialogue: &Dialogue) -> Result<u64> {
    let end = record::describe(device);
    dialogue.say(&json!({ "depth": load.depth, "delay_ns": nanos(load.delay), "end": end }))?;
    let mut delivered = 0;
    loop {
        let setting = dialogue.hear(PATIENCE)?;
        if setting.is_null() {
            return Ok(delivered);
        }
        let timer = RnrTimer::new(number(&setting, "min_rnr_timer")?)?;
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
        }))?;
    }
}
