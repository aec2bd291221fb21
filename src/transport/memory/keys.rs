//! How peers get to read registered memory: by one standing key, or by a key for each transfer.

use std::time::Duration;

use crate::{
    ErrorKind, Result,
    verbs::{Device, Rc, RemoteAccess, RemoteMemory, Request, raw::Access},
};

/// For a device to answer itself.
const PATIENCE: Duration = Duration::from_secs(15);

/// One device's way to give keys.
#[derive(Clone, Copy, Default)]
pub struct Keys {
    /// `None` until its memory windows have been tried.
    windows_hold: Option<bool>,
}

impl Keys {
    /// What to register memory for messages with. No peer can write it.
    pub fn access(&mut self, device: &Device) -> Access {
        if device.check_rc().is_err() {
            return Access::LOCAL_WRITE;
        }
        // On this host the user is the boundary, and a mapping covers a whole allocation anyway.
        if device.attributes().host_id.is_some() || device.settings().trusted_peers() {
            return Access::LOCAL_WRITE | Access::REMOTE_READ;
        }
        if self.windows_hold.is_none() {
            self.windows_hold = match windows_hold(device) {
                Err(error) if error.kind() == ErrorKind::Exhausted => None,
                verdict => Some(verdict.unwrap_or(false)),
            };
        }
        match self.windows_hold {
            Some(true) => Access::LOCAL_WRITE | Access::WINDOWS,
            _ => Access::LOCAL_WRITE,
        }
    }
}

/// Whether a window's key reaches its range, no further, and only until it is invalidated.
/// Soft-RoCE has windows, and lets a key reach the whole region.
fn windows_hold(device: &Device) -> Result<bool> {
    Ok(device.context().has_windows() && refuses(device, false)? && refuses(device, true)?)
}

/// Reads through a window, and then tries to read beyond it, or once it is invalidated.
fn refuses(device: &Device, invalidates: bool) -> Result<bool> {
    const LEN: usize = 64;
    let mut cq = device.completion_queue(16)?;
    let qp = device.queue_pair::<Rc>().send_depth(4).receive_depth(1).build(&cq)?;
    let (address, memory) = (qp.address(), device.expose(2 * LEN, RemoteAccess::NONE)?);
    let mut qp = qp.connect(&address)?;
    let mut window = qp.window(&memory)?;
    let mut target = qp.bind(0, &mut window, ..LEN, RemoteAccess::READ)?;
    cq.wait(PATIENCE)?.result()?;
    qp.post(Request::read(memory.slice(LEN..)?, target))?;
    cq.wait(PATIENCE)?.result()?;
    if invalidates {
        qp.invalidate(0, &mut window)?;
        cq.wait(PATIENCE)?.result()?;
    } else {
        target = RemoteMemory::new(target.address() + LEN as u64, target.len(), target.rkey());
    }
    qp.post(Request::read(memory.slice(LEN..)?, target))?;
    Ok(cq.wait(PATIENCE)?.result().is_err())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::params::Params;

    fn access(device: &str, is_trusted: bool) -> [bool; 2] {
        let params = Params::builder().set("trusted_peers", is_trusted).load().unwrap();
        let access =
            Keys::default().access(&Device::options().params(params).open(device).unwrap());
        [Access::REMOTE_READ, Access::WINDOWS].map(|right| access.contains(right))
    }

    #[test]
    fn only_trusted_peers_get_a_standing_key_on_an_adapter() {
        assert_eq!([false, true].map(|it| access("sim", it)), [[false, true], [true, false]]);
    }

    mod rxe {
        #[test]
        #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
        fn windows_that_reach_past_their_range_are_not_used() {
            let device = super::Device::open("rxe0").unwrap();
            assert_eq!([false, true].map(|it| super::refuses(&device, it).unwrap()), [false, true]);
            assert_eq!(super::access("rxe0", false), [false; 2]);
        }
    }
}
