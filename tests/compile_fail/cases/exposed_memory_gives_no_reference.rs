use eagerlink::verbs::{ExposedMemory, QueuePair, Rc};

fn view(memory: &ExposedMemory) -> &[u8] {
    memory
}

fn receive_into(qp: &mut QueuePair<Rc>, memory: ExposedMemory) {
    let _ = qp.receive(0, memory);
}

fn write_while_shared(memory: &ExposedMemory) {
    let _ = memory.write(0, b"race");
}

fn main() {}
