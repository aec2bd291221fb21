use eagerlink::verbs::{Buffer, Device, Inline, QueuePair, Rc, Request};

fn lend_a_buffer(buffer: &Buffer) {
    let _ = Request::send(buffer); //~ E0277 cannot be sent
}

fn receive_into_borrowed_bytes(qp: &mut QueuePair<Rc>, bytes: &[u8]) {
    let _ = qp.receive(0, Inline(bytes)); //~ E0277 cannot be left to write
}

fn register_the_stack(device: &Device) {
    let mut bytes = [0; 64];
    let _ = device.memory().register(&mut bytes); //~ E0597 does not live long enough
}

fn main() {}
