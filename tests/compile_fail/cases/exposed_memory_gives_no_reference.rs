use eagerlink::verbs::{ExposedMemory, QueuePair, Rc};

fn view(memory: &ExposedMemory) -> &[u8] {
    memory //~ E0308 mismatched types
}

fn receive_into(qp: &mut QueuePair<Rc>, memory: ExposedMemory) {
    let _ = qp.receive(0, memory); //~ E0277 cannot be left to write
}

fn view_a_slice(memory: &ExposedMemory) -> &[u8] {
    &memory.slice(..).unwrap() //~ E0308 mismatched types
}

fn main() {}
