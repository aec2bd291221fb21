//! Polling that neither reads the clock each time nor goes on for ever.

use std::time::Duration;

use eagerlink::{Error, ErrorKind, Result, verbs::Device};

use super::rank::yield_now;

pub struct Wait {
    /// What takes this long on the device's clock is lost.
    pub patience: Duration,
    /// The polls from one pause to the next.
    pub polls: u32,
    polls_left: u32,
    device: Device,
    /// How far the caller had come at the last pause, and since when it has been there.
    stuck: Option<(u64, Duration)>,
}

impl Wait {
    pub fn new(device: &Device) -> Self {
        Self {
            patience: Duration::from_secs(120),
            polls: if device.is_simulated() { 1 } else { 1 << 16 },
            polls_left: 1,
            device: device.clone(),
            stuck: None,
        }
    }

    /// Counts a poll in vain, and says whether to [`Wait::pause`].
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0
    }

    /// Lets the other simulated ranks run. Gives the time for which `progress` has been the same.
    pub async fn pause(&mut self, progress: u64, what: &str) -> Result<Duration> {
        let now = self.device.now();
        self.stuck.take_if(|(before, _)| *before != progress);
        let idle = now - self.stuck.get_or_insert((progress, now)).1;
        if idle >= self.patience {
            let message = format!("{what} did not arrive in {:?}", self.patience);
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.polls_left = self.polls;
        if self.device.is_simulated() {
            yield_now().await;
        }
        Ok(idle)
    }
}
