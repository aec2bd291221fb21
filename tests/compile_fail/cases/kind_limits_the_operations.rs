use eagerlink::verbs::{Buffer, Device, QueuePair, RemoteMemory, Request, Uc, Ud};

fn read_on_ud(qp: &mut QueuePair<Ud>, buffer: Buffer, remote: RemoteMemory) {
    let _ = qp.post(Request::read(buffer, remote));
}

fn atomic_on_uc(qp: &mut QueuePair<Uc>, buffer: Buffer, remote: RemoteMemory) {
    let _ = qp.post(Request::fetch_add(buffer, remote, 1));
}

fn retry_count_on_uc(device: &Device) {
    let _ = device.queue_pair::<Uc>().retry(device.retry());
}

fn shared_receives_on_uc(device: &Device) {
    let _ = device.shared_receive_queue::<Uc>(8, 1);
}

fn main() {}
