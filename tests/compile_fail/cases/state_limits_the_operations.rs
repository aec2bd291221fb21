use eagerlink::verbs::{Init, QpAddress, QueuePair, Rc, Request, Rtr};

fn send_in_init(qp: &mut QueuePair<Rc, Init>) {
    let _ = qp.post(Request::send(()));
}

fn send_in_rtr(qp: &mut QueuePair<Rc, Rtr>) {
    let _ = qp.batch();
}

fn connect_twice(qp: QueuePair<Rc>, peer: &QpAddress) {
    let _ = qp.connect(peer);
}

fn main() {}
