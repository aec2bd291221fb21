use eagerlink::verbs::{Batch, Device, Inline, QueuePair, RawSegments, Rc, RemoteMemory, Request};

fn leave_dead_bytes_in_a_callers_batch(batch: &mut Batch<'_, Rc>) {
    let bytes = vec![1, 2, 3];
    let _ = batch.post(Request::send(vec![Inline(&bytes)])); //~ E0597 does not live long enough
}

fn change_inline_bytes_before_a_batch_is_dropped(qp: &mut QueuePair<Rc>, bytes: &mut Vec<u8>) {
    let mut batch = qp.batch();
    let _ = batch.post(Request::send(Inline(bytes)));
    bytes.clear(); //~ E0502 also borrowed as immutable
}

fn post_on_one_promise_twice(qp: &mut QueuePair<Rc>, segments: RawSegments<'_>) {
    let _ = qp.receive(0, segments);
    let _ = qp.receive(1, segments); //~ E0382 moved value
}

fn read_into_borrowed_bytes(bytes: &[u8], remote: RemoteMemory) {
    let _ = Request::read([Inline(bytes)], remote); //~ E0277 cannot be left to write
}

fn keep_a_descriptor_past_its_device(device: Device) {
    let fd = device.event_fd();
    drop(device); //~ E0505 cannot move out
    drop(fd);
}

fn main() {}
