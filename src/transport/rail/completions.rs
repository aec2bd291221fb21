//! A completion queue with its channel, read through verbs or directly.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::receives::RecvForm;
use crate::{
    Result,
    verbs::{
        Device,
        raw::{
            Channel, CompletionQueue, Poller, QpCapacity, QpKind, QpSpec, QueuePair,
            SharedRecvQueue, Wc, mlx5,
        },
    },
};

/// A packet in a receive buffer.
pub type Arrival = mlx5::Arrival;

pub struct Completions {
    form: Form,
    queues: Queues,
    channel: Arc<dyn Channel>,
}

enum Form {
    Verbs(Poller),
    Direct(mlx5::CompletionQueue),
}

/// Lets any thread make queue pairs that report to one [`Completions`], and take its form.
#[derive(Clone)]
pub struct Queues {
    cq: Arc<dyn CompletionQueue>,
    pub(super) direct: Option<Arc<mlx5::Direct>>,
}

impl Queues {
    pub(super) fn create(
        &self,
        device: &Device,
        kind: QpKind,
        capacity: QpCapacity,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
    ) -> Result<Box<dyn QueuePair>> {
        let domain = self.direct.as_ref().map_or(device.domain(), |direct| direct.domain());
        let spec = QpSpec { kind, send_cq: &self.cq, recv_cq: &self.cq, srq, capacity };
        domain.clone().create_qp(&spec)
    }
}

impl Completions {
    pub fn new(device: &Device, entries: usize, is_direct: bool) -> Result<Self> {
        let context = device.context();
        let channel = context.clone().create_channel()?;
        let cq = context.clone().create_cq(entries as u32, Some(&channel))?;
        let (form, direct) = if is_direct {
            let (direct, poller) =
                mlx5::CompletionQueue::take_over(&**context, device.domain(), &cq)?;
            (Form::Direct(poller), Some(direct))
        } else {
            (Form::Verbs(cq.poller()), None)
        };
        Ok(Self { form, queues: Queues { cq, direct }, channel })
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    pub fn channel(&self) -> &Arc<dyn Channel> {
        &self.channel
    }

    /// The way to post receives to its one UD queue pair.
    pub(super) fn datagram_receives(&mut self, qp: &dyn QueuePair) -> Result<RecvForm> {
        match &mut self.form {
            Form::Verbs(_) => Ok(RecvForm::Verbs(qp.recv_poster())),
            Form::Direct(cq) => cq.recv_queue(qp).map(RecvForm::Direct),
        }
    }

    /// Call when that queue pair has been reset.
    pub(super) fn forget_datagrams(&mut self) {
        if let Form::Direct(cq) = &mut self.form {
            cq.forget_datagrams();
        }
    }

    /// The way to post to its one shared receive queue.
    pub(super) fn shared_receives(&mut self, srq: &Arc<dyn SharedRecvQueue>) -> Result<RecvForm> {
        match &mut self.form {
            Form::Verbs(_) => Ok(RecvForm::Verbs(srq.poster())),
            Form::Direct(cq) => cq.shared_queue(srq).map(RecvForm::Direct),
        }
    }

    /// The number of completions, or a negative one if the queue failed.
    #[inline(always)]
    pub fn poll(&mut self, into: &mut [Wc]) -> i32 {
        match &mut self.form {
            // SAFETY: `self` keeps the queue alive, and is its only poller.
            Form::Verbs(poller) => unsafe { poller.poll(into) },
            Form::Direct(cq) => cq.poll(into),
        }
    }

    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        matches!(self.form, Form::Direct(_))
    }

    /// Whether [`Completions::peek_arrival`] is worth a call.
    #[inline(always)]
    pub fn may_have_arrival(&self) -> bool {
        matches!(&self.form, Form::Direct(cq) if cq.may_have_arrival())
    }

    /// The next completion with its bytes, if it is of a shared receive and can be had for less than
    /// a poll. It stays in the queue.
    ///
    /// # Safety
    /// The bytes are not used once it has left.
    #[inline(always)]
    pub unsafe fn peek_arrival<'a>(&self) -> Option<(Arrival, &'a [u8])> {
        let Form::Direct(cq) = &self.form else { return None };
        // SAFETY: the caller's contract.
        unsafe { cq.peek_arrival() }
    }

    /// Takes it out of the queue, and may leave the bytes out of its buffer.
    ///
    /// # Safety
    /// [`Completions::peek_arrival`] has just given it.
    #[inline(always)]
    pub unsafe fn pass_arrival(&mut self) {
        // SAFETY: only a direct queue gives one.
        unsafe {
            let Form::Direct(cq) = &mut self.form else { std::hint::unreachable_unchecked() };
            cq.pass_arrival(false);
        }
    }

    /// Takes what [`Completions::peek_arrival`] would give, with the bytes in its buffer.
    #[inline(always)]
    pub fn take_arrival(&mut self) -> Option<Arrival> {
        let Form::Direct(cq) = &mut self.form else { return None };
        cq.take_arrival()
    }

    /// Asks the channel to report the next completion.
    pub fn arm(&mut self) -> Result<()> {
        let events = std::iter::from_fn(|| self.channel.next_event()).count();
        let Form::Direct(cq) = &mut self.form else { return self.queues.cq.arm(false) };
        cq.count_events(events);
        cq.arm();
        Ok(())
    }
}
