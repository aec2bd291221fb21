use eagerlink::verbs::{CompletionQueue, Device, QueuePair, Rc, Request};

fn poll_on_two_threads(cq: &mut CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| cq.poll());
        scope.spawn(|| cq.poll()); //~ E0499 more than once
    });
}

fn post_past_a_batch(qp: &mut QueuePair<Rc>) {
    let batch = qp.batch();
    let _ = qp.post(Request::send(())); //~ E0499 more than once
    let _ = batch.submit();
}

struct TiedToItsThread(std::rc::Rc<()>, [u8; 8]);

impl AsMut<[u8]> for TiedToItsThread {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.1
    }
}

fn have_an_owner_dropped_on_the_polling_thread(device: &Device, owner: TiedToItsThread) {
    let _ = device.memory().register(owner); //~ E0277 cannot be sent between threads
}

fn main() {}
