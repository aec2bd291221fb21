use eagerlink::verbs::{CompletionQueue, QueuePair, Rc, Request};

fn poll_on_two_threads(cq: &mut CompletionQueue) {
    std::thread::scope(|scope| {
        scope.spawn(|| cq.poll());
        scope.spawn(|| cq.poll());
    });
}

fn post_past_a_batch(qp: &mut QueuePair<Rc>) {
    let batch = qp.batch();
    let _ = qp.post(Request::send(()));
    let _ = batch.submit();
}

fn main() {}
