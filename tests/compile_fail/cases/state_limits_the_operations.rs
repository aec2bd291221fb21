use eagerlink::verbs::{Init, QpAddress, QueuePair, Rc, Request, Rtr};

fn send_in_init(qp: &mut QueuePair<Rc, Init>) {
    let _ = qp.post(Request::send(())); //~ E0599 no method named `post`
}

fn send_in_rtr(qp: &mut QueuePair<Rc, Rtr>) {
    let _ = qp.batch(); //~ E0599 no method named `batch`
}

fn connect_twice(qp: QueuePair<Rc>, peer: &QpAddress) {
    let _ = qp.connect(peer); //~ E0599 no method named `connect`
}

fn main() {}
