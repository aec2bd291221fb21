//! A UD queue pair with its receives. Peers know it by its number, so one that fails is restarted.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{
    Completions, Queue, Receives, RecvBuffer, SendBuffers, SendQueue,
    port::{DATAGRAM_DEPTH, initialise},
};
use crate::{
    Result,
    verbs::{
        Device,
        raw::{Access, GRH_BYTES, QpCapacity, QpKind, QpState, QueuePair, Transition, Wc, status},
    },
};

/// How many receives a queue pair starts with, how many it may have, and their length.
#[derive(Clone, Copy)]
pub struct Pool {
    pub first: usize,
    pub most: usize,
    pub room: usize,
}

pub struct Datagrams {
    pub queue: SendQueue,
    receives: Arc<Receives>,
    has_failed: bool,
}

impl Datagrams {
    /// Ready to send and to receive.
    pub fn open(device: &Device, completions: &mut Completions, pool: Pool) -> Result<Self> {
        let capacity = QpCapacity {
            send_depth: DATAGRAM_DEPTH,
            recv_depth: pool.most as u32,
            send_sge: 1,
            recv_sge: 2,
            inline: 0,
        };
        let qp = completions.queues().create(device, QpKind::Ud, capacity, None)?;
        initialise(device, &*qp, Access::LOCAL_READ)?;
        let form = completions.datagram_receives(&*qp)?;
        let mut receives =
            Receives::new(device.domain(), form, Queue::DatagramReceive, pool.most, pool.room);
        let mtu = device.port_attributes().active_mtu.bytes();
        if pool.room < GRH_BYTES + mtu as usize {
            receives = receives.with_overflow(mtu)?;
        }
        receives.add(pool.first)?;
        start(device, &*qp)?;
        let first_id = Queue::DatagramSend.first_send_id(0);
        let queue = SendQueue::new(qp, completions.queues(), first_id, capacity, None)?;
        Ok(Self { queue, receives: Arc::new(receives), has_failed: false })
    }

    pub fn receives(&self) -> &Arc<Receives> {
        &self.receives
    }

    /// Shows `read` the datagram of a receive's completion, if it has one, and then posts its buffer
    /// again.
    ///
    /// # Safety
    /// The completion is of one of its receives, and is used only once.
    pub unsafe fn read<T>(&mut self, completion: &Wc, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let buffer = RecvBuffer(completion.wr_id);
        // SAFETY: the caller's contract.
        if self.has_failed || !unsafe { self.receives.is_current(buffer) } {
            return None;
        }
        let is_whole = completion.status == status::SUCCESS;
        // Most devices fail the queue pair with its receive.
        self.has_failed = completion.status == status::FLUSHED
            || !is_whole && !self.queue.qp().state().is_ok_and(|it| it != QpState::Error);
        if self.has_failed {
            return None;
        }
        // SAFETY: the completion gave the buffer back, and it is posted after its last use.
        unsafe {
            let bytes = self.receives.bytes(buffer).get(GRH_BYTES..completion.byte_len as usize);
            let outcome = is_whole.then(|| read(bytes.unwrap_or(&[])));
            self.has_failed = self.receives.post(&[buffer]).is_err();
            outcome
        }
    }

    /// Whether it must be restarted before anything more is sent.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn fail(&mut self) {
        self.has_failed = true;
    }

    /// Takes it through RESET, which keeps its number. What was under way is lost, as on the fabric.
    pub fn restart(
        &mut self,
        device: &Device,
        completions: &mut Completions,
        buffers: &mut SendBuffers,
    ) -> Result<()> {
        self.has_failed = true;
        let reset = || {
            self.queue.qp().modify(&Transition::Reset)?;
            completions.forget_datagrams();
            self.queue.restart(completions.queues(), buffers)?;
            initialise(device, self.queue.qp(), Access::LOCAL_READ)
        };
        // SAFETY: it is reset, and no buffer is used outside `read`.
        unsafe { self.receives.post_all(reset) }?;
        start(device, self.queue.qp())?;
        self.has_failed = false;
        tracing::debug!(device = device.name(), "restarted a UD queue pair that had failed");
        Ok(())
    }
}

fn start(device: &Device, qp: &dyn QueuePair) -> Result<()> {
    qp.modify(&Transition::Rtr(None))?;
    qp.modify(&Transition::Rts { psn: 0, retry: device.retry(), max_rd_atomic: 0 })
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::{
        sim::Fabric,
        transport::rail::{Destination, Size},
    };

    /// Sends to itself, and is failed after each few with their completions unpolled.
    fn survives_failures(device: Device, is_direct: bool) {
        let mut completions = Completions::new(&device, 256, is_direct).unwrap();
        let pool = Pool { first: 16, most: 32, room: GRH_BYTES + 64 };
        let mut datagrams = Datagrams::open(&device, &mut completions, pool).unwrap();
        let sizes = [Size { room: 64, chunk: 16, limit: 16 }];
        let mut buffers = SendBuffers::new(device.domain(), &sizes).unwrap();
        let handle = device.domain().clone().create_ah(&device.path_to(&device.address())).unwrap();
        let to = Destination { handle, qpn: datagrams.queue.number() };
        let (start, mut restarts) = (Instant::now(), 0);
        for number in 1..200u8 {
            to.handle.prepare(to.qpn).unwrap();
            assert!(datagrams.queue.send_datagram(&mut buffers, &to, 0, &[&[number; 40]]));
            let fails = number % 23 == 0;
            if fails {
                datagrams.queue.qp().modify(&Transition::Error).unwrap();
            }
            let mut is_over = false;
            while !is_over {
                assert!(start.elapsed() < Duration::from_secs(60), "stuck at {number}");
                let mut batch = [Wc::default(); 4];
                let count = usize::try_from(completions.poll(&mut batch)).unwrap();
                for completion in &batch[..count] {
                    if Queue::of(completion.wr_id) == Queue::DatagramSend {
                        datagrams.queue.complete_datagram(completion, &mut buffers);
                        continue;
                    }
                    // SAFETY: it is of a receive.
                    if let Some(bytes) = unsafe { datagrams.read(completion, <[u8]>::to_vec) } {
                        assert_eq!(bytes, [number; 40]);
                        is_over |= !fails;
                    }
                    if datagrams.has_failed() {
                        datagrams.restart(&device, &mut completions, &mut buffers).unwrap();
                        (is_over, restarts) = (true, restarts + 1);
                    }
                }
            }
        }
        assert_eq!(restarts, 199 / 23);
    }

    #[test]
    fn a_failed_queue_pair_goes_on_under_its_old_number() {
        let fabric = Fabric::new("").unwrap();
        for name in [&fabric.device_name(), "shm"] {
            survives_failures(Device::open(name).unwrap(), false);
        }
    }

    mod rxe {
        #[test]
        #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
        fn a_failed_queue_pair_goes_on_under_its_old_number() {
            super::survives_failures(super::Device::open("rxe0").unwrap(), false);
        }
    }

    #[cfg(target_arch = "x86_64")]
    mod host_rig {
        #[test]
        #[ignore = "needs the emulated ConnectX: run scripts/test"]
        fn a_failed_queue_pair_goes_on_under_its_old_number() {
            crate::mlx5_rig::run(|| {
                for is_direct in [false, true] {
                    super::survives_failures(super::Device::open("mlx5_0").unwrap(), is_direct);
                }
            });
        }
    }
}
