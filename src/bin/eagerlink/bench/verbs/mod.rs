//! A rank on the safe verbs layer, which does the work of perftest's programs.
//!
//! Each round has queue pairs and memory of its own. The loops that are timed are in [`traffic`].

mod lane;
mod memory;
mod mode;
mod queue;
mod traffic;

use std::time::Duration;

use eagerlink::{
    Result,
    params::Params,
    verbs::{CompletionChannel, Device, RemoteMemory},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    flags::{Flags, Transport},
    host,
    laps::Laps,
    partner::nonsense,
    rank::{Rank, Running},
    round::{Pattern, Round, Tally},
    wait::Wait,
};
use crate::common::{Devices, dialogue::parse, usage};
use memory::Memory;
use queue::Unconnected;
use traffic::Traffic;

/// What a rank of this layer has in place of an address. Its queue pairs have their own.
pub const ADDRESS: &str = "verbs";

/// Where nothing is sent again, a message that takes this long is lost.
const LOST_AFTER: Duration = Duration::from_secs(10);

/// How often a sleeping rank looks whether it has waited too long.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Simulated time passes only in calls, and a look at memory is none.
const SIMULATED_POLL: Duration = Duration::from_nanos(100);

#[derive(Serialize, Deserialize)]
struct Keys {
    queue_pairs: Vec<Vec<u8>>,
    memory: [u8; RemoteMemory::ENCODED_LEN],
}

pub struct VerbsRank {
    device: Device,
    number: usize,
    /// With `--sleep-after`.
    sleeper: Option<(Duration, CompletionChannel)>,
    /// Between [`Rank::prepare`] and [`Rank::aim`].
    prepared: Option<(Memory, Vec<Unconnected>)>,
    traffic: Option<Traffic>,
    gate: (bool, String),
}

impl VerbsRank {
    pub fn open(flags: &Flags, params: Params) -> Result<Self> {
        let device = Devices { flags: &flags.device.port, params }.here()?;
        if flags.sleep_after.is_some() && device.is_simulated() {
            return Err(usage("simulated ranks share a thread, so leave out --sleep-after"));
        }
        let sleeper = |after| device.completion_channel().map(|channel| (after, channel));
        let sleeper = flags.sleep_after.map(sleeper).transpose()?;
        Ok(Self { device, number: 0, sleeper, prepared: None, traffic: None, gate: <_>::default() })
    }

    fn traffic(&mut self) -> &mut Traffic {
        self.traffic.as_mut().expect("a rank is aimed before it runs")
    }

    async fn measure(&mut self, round: Round, mut laps: Option<&mut Laps>) -> Result<Tally> {
        self.repeat(&round, round.warmup, &mut None).await?;
        let warm = self.traffic().counts();
        self.barrier(&round).await?;
        let start = self.device.now();
        laps.iter_mut().for_each(|laps| laps.start());
        self.repeat(&round, round.iterations, &mut laps).await?;
        let (mut end, counts) = (self.device.now(), self.traffic().counts());
        self.barrier(&round).await?;
        // A stream is over when the other end has it all, which only RC's completions say.
        if round.pattern == Pattern::Stream && round.transport != Transport::Rc {
            end = self.device.now();
        }
        Ok(Tally {
            elapsed: end - start,
            sent: [(self.traffic().path().into(), counts.sent - warm.sent)].into(),
            work_requests: counts.work_requests - warm.work_requests,
            doorbells: counts.doorbells - warm.doorbells,
            delivered: counts.delivered - warm.delivered,
            corrupt: self.corrupt(),
            gate: self.gate.clone(),
            inline: self.traffic().inline_limit(),
            ..Tally::default()
        })
    }

    /// The target of a stream of writes takes no part, unless it is to read them. It does so after
    /// each window.
    async fn repeat(
        &mut self,
        round: &Round,
        mut count: u64,
        laps: &mut Option<&mut Laps>,
    ) -> Result<()> {
        let (is_read, resume) = (self.traffic().reads_writes(), self.traffic().timed_loop());
        while count > 0 {
            let run = if is_read { count.min(round.window) } else { count };
            self.traffic().extend_by(run);
            self.drive(round, |traffic, wait| resume(traffic, wait, laps.as_deref_mut())).await?;
            if is_read {
                self.barrier(round).await?;
                self.traffic().read_writes()?;
                self.barrier(round).await?;
            }
            count -= run;
        }
        Ok(())
    }

    /// Waits until the other rank has come here too, and all that it sent before has arrived.
    async fn barrier(&mut self, round: &Round) -> Result<()> {
        self.traffic().enter_barrier();
        self.drive(round, Traffic::barrier).await
    }

    /// Calls a loop of [`Traffic`] until it has come to its end.
    async fn drive(
        &mut self,
        round: &Round,
        mut resume: impl FnMut(&mut Traffic, &mut Wait) -> Result<bool>,
    ) -> Result<()> {
        let traffic = self.traffic.as_mut().expect("a rank is aimed before it runs");
        let mut wait = Wait::new(&self.device);
        if traffic.is_bystander() {
            wait.patience = Duration::MAX;
        } else if round.transport != Transport::Rc {
            wait.patience = LOST_AFTER;
        }
        let what = match round.transport {
            Transport::Rc => "a completion",
            _ => "UC and UD do not resend what is lost, and a message",
        };
        if self.sleeper.is_some() {
            wait.polls = 1;
        }
        let mut is_armed = false;
        while !resume(traffic, &mut wait)? {
            let idle = wait.pause(traffic.progress(), what).await?;
            match &mut self.sleeper {
                // A completion from before the arming raises no event, so the loop looks once more.
                Some((after, channel)) if idle >= *after => {
                    match is_armed {
                        true => _ = channel.wait_event(LONGEST_SLEEP),
                        false => traffic.arm()?,
                    }
                    is_armed = !is_armed;
                }
                _ if self.device.is_simulated() && traffic.polls_memory() => {
                    self.device.sleep(SIMULATED_POLL)
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Rank for VerbsRank {
    fn address(&self) -> Value {
        ADDRESS.into()
    }

    fn join(&mut self, number: usize, roster: &[Value]) -> Result<()> {
        self.number = number;
        if roster == [ADDRESS; 2] { Ok(()) } else { Err(nonsense()) }
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn idle(&mut self) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, round: &Round) -> Result<Value> {
        self.traffic = None;
        host::check_memory(round.bytes(2))?;
        let channel = self.sleeper.as_ref().map(|(_, channel)| channel);
        let memory = Memory::new(&self.device, round, self.number, channel)?;
        let build = |_| {
            Unconnected::new(
                &self.device,
                round,
                memory.depths,
                [&memory.send_cq, &memory.receive_cq],
            )
        };
        let queues: Vec<_> = (0..round.qps).map(build).collect::<Result<_>>()?;
        let keys = Keys {
            queue_pairs: queues.iter().map(|queue| queue.address().to_bytes().into()).collect(),
            memory: memory.exposed.remote().to_bytes(),
        };
        self.prepared = Some((memory, queues));
        Ok(json!(keys))
    }

    fn aim(&mut self, keys: &Value) -> Result<bool> {
        let (keys, (memory, queues)) =
            (parse::<Keys>(keys)?, self.prepared.take().ok_or_else(nonsense)?);
        if keys.queue_pairs.len() != queues.len() {
            return Err(nonsense());
        }
        let size = memory.round.size;
        let connect = |(queue, peer): (Unconnected, Vec<u8>)| queue.connect(&peer, size);
        let queues: Vec<_> =
            queues.into_iter().zip(keys.queue_pairs).map(connect).collect::<Result<_>>()?;
        self.gate = match self.sleeper {
            Some(_) => (false, "with --sleep-after, only a completion wakes a rank".into()),
            None => queues[0].gate(),
        };
        self.traffic = Some(Traffic::new(memory, queues, RemoteMemory::from_bytes(&keys.memory))?);
        Ok(self.gate.0)
    }

    fn run<'a>(&'a mut self, round: Round, laps: Option<&'a mut Laps>) -> Running<'a> {
        self.traffic().allow_polling(round.polls);
        Box::pin(self.measure(round, laps))
    }

    fn corrupt(&self) -> u64 {
        self.traffic.as_ref().map_or(0, Traffic::corrupt)
    }
}
