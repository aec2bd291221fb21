//! Choosing how many iterations to run at one size, and running them.

use std::time::Duration;

use eagerlink::Result;

use super::{
    crew::Crew,
    flags::{Flags, MAX_ITERATIONS},
    laps::Laps,
    measurement::Measurement,
    round::{Pattern, Round},
};

/// Without `--iters` or `--duration`, each size is timed for about this long.
const MEASURE_FOR: Duration = Duration::from_millis(250);

/// A trial of this length gives the speed, and time for a ring to be granted.
const TRIAL: Duration = Duration::from_millis(20);

/// The laps that are held before the clock is stopped to sort them in.
const MOST_LAPS: u64 = 1 << 22;

pub fn measure(crew: &mut Crew, flags: &Flags, mut round: Round) -> Result<Measurement> {
    let corrupt = choose_counts(crew, flags, &mut round)?;
    let mut measurement =
        Measurement::new(round, Laps::new(crew.device(), flags.samples.is_some()));
    let (planned, rewarm) = (round.iterations, round.warmup.min(100));
    if flags.samples.is_some() && flags.duration.is_none() {
        measurement.laps.make_room(planned * round.qps)?;
    }
    loop {
        // A tick costs as much as a small message.
        let ticks = round.pattern.is_latency() || flags.samples.is_some();
        if ticks {
            round.iterations = round.iterations.min(MOST_LAPS);
            measurement.laps.make_room(round.iterations * round.qps)?;
        }
        let tallies = crew.run(round, ticks.then_some(&mut measurement.laps))?;
        crew.check_crowding(&tallies);
        measurement.add(round.iterations, tallies);

        let (done, elapsed) = (measurement.round.iterations, measurement.elapsed());
        round.warmup = rewarm;
        round.iterations = match flags.duration {
            None => planned - done,
            // The speed may change, so a round is at most a second, and twice all before it.
            Some(duration) => {
                let next = duration.saturating_sub(elapsed).min(Duration::from_secs(1));
                (done as f64 * next.div_duration_f64(elapsed).min(2.0)).ceil() as u64
            }
        };
        if round.iterations == 0 {
            measurement.tallies[0].corrupt = measurement.tallies[0].corrupt.saturating_add(corrupt);
            return Ok(measurement);
        }
    }
}

/// Fills in the counts that the user left open. Gives the corrupt messages of any trials.
fn choose_counts(crew: &mut Crew, flags: &Flags, round: &mut Round) -> Result<u64> {
    let mut corrupt = 0;
    let (warmup, iterations) = if round.pattern == Pattern::AllToAll {
        (1, 10)
    } else if crew.device().is_simulated() {
        // Not by time, so that a seed repeats a run.
        let iterations = (((2 << 20) / round.size.max(1)).min(1000) / round.qps).max(4);
        (iterations.div_ceil(4), iterations)
    } else if let (Some(warmup), Some(iterations)) = (flags.warmup, flags.iters) {
        (warmup, iterations)
    } else {
        loop {
            let mut trial = Measurement::new(*round, Laps::new(crew.device(), false));
            trial.add(round.iterations, crew.run(*round, None)?);
            corrupt = trial.corrupt().saturating_add(corrupt);
            let scaled =
                |scale: f64| ((round.iterations as f64 * scale) as u64).min(MAX_ITERATIONS);
            if trial.elapsed() >= TRIAL && round.iterations > 1 {
                let iterations = scaled(MEASURE_FOR.div_duration_f64(trial.elapsed())).max(10);
                break (iterations.div_ceil(10), iterations);
            }
            round.iterations = scaled(TRIAL.div_duration_f64(trial.elapsed()).clamp(2.0, 50.0));
        }
    };
    round.warmup = flags.warmup.unwrap_or(warmup);
    round.iterations = match flags.duration {
        // A short first round gives the speed.
        Some(_) => iterations.div_ceil(100),
        None => flags.iters.unwrap_or(iterations),
    };
    Ok(corrupt)
}
