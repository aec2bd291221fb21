use eagerlink::verbs::{Buffer, Inline, QueuePair, Rc, RemoteMemory, Request};

fn write_after_a_send(qp: &mut QueuePair<Rc>, mut buffer: Buffer) {
    let _ = qp.post(Request::send(buffer));
    buffer[0] = 1; //~ E0382 moved value
}

fn keep_a_view_over_a_receive(qp: &mut QueuePair<Rc>, buffer: Buffer) -> u8 {
    let view = &buffer[..];
    let _ = qp.receive(0, buffer); //~ E0505 cannot move out
    view[0]
}

fn free_inline_bytes_before_the_doorbell(qp: &mut QueuePair<Rc>, remote: RemoteMemory) {
    let mut batch = qp.batch();
    let bytes = vec![1, 2, 3];
    let _ = batch.post(Request::write(Inline(&bytes), remote)); //~ E0597 does not live long enough
    drop(bytes); //~ E0505 cannot move out
    let _ = batch.submit();
}

fn main() {}
