use eagerlink::verbs::{Buffer, Device, ExposedMemory, QueuePair, RemoteMemory, Request, Uc, Ud};

fn read_on_ud(qp: &mut QueuePair<Ud>, buffer: Buffer, remote: RemoteMemory) {
    let _ = qp.post(Request::read(buffer, remote)); //~ E0308 mismatched types
}

fn atomic_on_uc(qp: &mut QueuePair<Uc>, buffer: Buffer, remote: RemoteMemory) {
    let _ = qp.post(Request::fetch_add(buffer, remote, 1)); //~ E0277 cannot do
}

fn retry_count_on_uc(device: &Device) {
    let _ = device.queue_pair::<Uc>().retry(device.retry()); //~ E0599 no method named `retry`
}

fn shared_receives_on_uc(device: &Device) {
    let _ = device.shared_receive_queue::<Uc>(8, 1); //~ E0277 SharesReceives
}

fn window_on_ud(qp: &mut QueuePair<Ud>, memory: &ExposedMemory) {
    let _ = qp.window(memory); //~ E0599 trait bounds were not satisfied
}

fn main() {}
