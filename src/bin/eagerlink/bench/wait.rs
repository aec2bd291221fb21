//! Polling that neither reads the clock each time nor goes on for ever.

use std::time::Duration;

use eagerlink::{Error, ErrorKind, Result, verbs::Device};

use super::rank::yield_now;

/// What takes this long on the device's clock is lost.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Wait {
    device: Device,
    polls_left: u32,
    /// How far the caller had come at the last pause, and since when it has been there.
    stuck: Option<(u64, Duration)>,
}

impl Wait {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), polls_left: 1, stuck: None }
    }

    /// Counts a poll in vain, and says whether to [`Wait::pause`].
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0
    }

    /// Lets the other simulated ranks run. Fails if `progress` has long been the same.
    pub async fn pause(&mut self, progress: u64, what: &str) -> Result<()> {
        let now = self.device.now();
        self.stuck.take_if(|(before, _)| *before != progress);
        if now - self.stuck.get_or_insert((progress, now)).1 >= PATIENCE {
            let message = format!("{what} did not arrive in {PATIENCE:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.polls_left = 1 << 16;
        if self.device.is_simulated() {
            self.polls_left = 1;
            yield_now().await;
        }
        Ok(())
    }
}
