//! A sweep between two processes. The connecting end sends, and leads the dialogue.

use std::time::Duration;

use eagerlink::{
    Result,
    link::{LinkAddress, MAX_MTU},
    units::{Retry, RnrTimer},
    verbs::Device,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    row::{Latencies, Load, MAX_DEPTH, MAX_SENDERS, Run},
    trial::{Receiver, SEQUENCE_BYTES, Senders},
};
use crate::common::{
    End, Outcome, Output,
    dialogue::{Dialogue, Listener, PATIENCE, garbled, parse},
};

pub const COMMAND: &str = "lab retry";

/// How often each end looks at the dialogue during a trial.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the receiver says of itself. Its own flags win over the sender's.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub end: End,
    pub depth: Option<u32>,
    pub delays: Vec<Duration>,
}

pub fn agree(address: &str) -> Result<(Dialogue, Terms)> {
    let dialogue = Dialogue::connect(address, COMMAND, &())?;
    let terms: Terms = dialogue.expect(PATIENCE)?;
    let is_valid = terms.depth.is_none_or(|depth| (1..=MAX_DEPTH).contains(&depth))
        && terms.delays.iter().all(is_valid_delay);
    if is_valid { Ok((dialogue, terms)) } else { Err(garbled("receiver")) }
}

/// A longer one could overflow the clock.
fn is_valid_delay(delay: &Duration) -> bool {
    *delay <= Duration::from_nanos(u64::MAX)
}

pub fn trial(
    dialogue: &Dialogue,
    device: &Device,
    retry: Retry,
    load: Load,
    progress: &dyn Fn(u64),
) -> Result<(Run, Latencies)> {
    let to =
        LinkAddress::from_bytes(&dialogue.ask::<Vec<u8>>(&(load, retry.min_rnr_timer.get()))?)?;
    let mut senders = Senders::new(vec![device.clone()], retry, load, None)?;
    while let Some(sleep) = senders.step(&to, progress)? {
        senders.wait(None, sleep.min(POLL_INTERVAL))?;
        dialogue.hear_within(Duration::ZERO)?;
    }
    dialogue.say(&senders.acknowledged())?;
    let backlog = load.delay.saturating_mul(load.depth * load.senders);
    Ok(senders.finish(dialogue.expect(PATIENCE.saturating_add(backlog))?))
}

/// Receives for one sweep.
pub fn serve(terms: &Terms, device: &Device, address: &str, out: &Output) -> Result<Outcome> {
    let ((), line) = Listener::bind(address, COMMAND)?.accept(|_| Ok(()))?;
    let dialogue = line.open()?;
    dialogue.say(terms)?;
    let delivered = dialogue.share(receive_all(device, &dialogue))?;
    let text = format!("Received {delivered} packets. The connecting end has the results.");
    out.report(&json!({ "delivered": delivered }), text)?;
    Ok(Outcome::Fine)
}

fn receive_all(device: &Device, dialogue: &Dialogue) -> Result<u64> {
    let mut delivered = 0;
    while let Some((load, timer)) = dialogue.expect::<Option<(Load, u8)>>(PATIENCE)? {
        if !((1..=MAX_SENDERS).contains(&load.senders)
            && (SEQUENCE_BYTES..=MAX_MTU).contains(&load.size)
            && (1..=MAX_DEPTH).contains(&load.depth)
            && is_valid_delay(&load.delay))
        {
            return Err(garbled("load"));
        }
        let retry = device.retry().with_min_rnr_timer(RnrTimer::new(timer)?);
        let mut receiver = Receiver::new(device, retry, load)?;
        dialogue.say(&receiver.link.address().to_bytes().as_slice())?;
        let acknowledged = loop {
            let sleep = receiver.step()?.map_or(POLL_INTERVAL, |busy| busy.min(POLL_INTERVAL));
            receiver.link.wait(sleep)?;
            if let Some(said) = dialogue.hear_within(Duration::ZERO)? {
                break parse(&said)?;
            }
        };
        let tally = receiver.finish(acknowledged)?;
        delivered += tally.delivered;
        dialogue.say(&tally)?;
    }
    Ok(delivered)
}
