use eagerlink::verbs::{Buffer, Device, QueuePair, Rc, RemoteAccess, SharedBuffer};
use std::sync::Arc;

fn write(shared: &mut SharedBuffer) {
    shared[0] = 1; //~ E0594 cannot assign
}

fn receive_into(qp: &mut QueuePair<Rc>, shared: SharedBuffer, buffer: Buffer) {
    let _ = qp.receive(0, (buffer, shared)); //~ E0277 cannot be left to write
}

fn expose_what_others_read(device: &Device, bytes: Arc<[u8]>) {
    let _ = device.memory().expose_owned(bytes, RemoteAccess::WRITE); //~ E0277 AsMut
}

fn main() {}
