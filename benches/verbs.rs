//! One request and its completion through the safe layer, on a queue pair connected to itself.
//!
//! The device is `shm`, or the one that `BENCH_DEVICE` names.

use std::{env, time::Duration};

use criterion::Criterion;
use eagerlink::verbs::{Completion, CompletionQueue, Device, Inline, Rc, RemoteAccess, Request};

fn next(cq: &mut CompletionQueue) -> Completion {
    let completion = cq.wait(Duration::from_secs(10)).unwrap();
    completion.result().unwrap();
    completion
}

fn post_and_complete(criterion: &mut Criterion) {
    let device = Device::open(env::var("BENCH_DEVICE").as_deref().unwrap_or("shm")).unwrap();
    let cq = &mut device.completion_queue(128).unwrap();
    let qp = device.queue_pair::<Rc>().build(cq).unwrap();
    let address = qp.address();
    let mut qp = qp.connect(&address).unwrap();
    let memory = device.expose(8, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    let (remote, pool) = (memory.remote(), device.buffer_pool(1, 8).unwrap());

    let mut group = criterion.benchmark_group(format!("verbs on {}", device.name()));
    group.warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    group.bench_function("take and return a pooled buffer", |bencher| bencher.iter(|| pool.take()));
    group.bench_function("write 8 bytes", |bencher| {
        bencher.iter(|| {
            qp.post(Request::write(Inline(&[7; 8]), remote)).unwrap();
            next(cq).id()
        });
    });
    group.bench_function("read 8 bytes", |bencher| {
        bencher.iter(|| {
            qp.post(Request::read(pool.take().unwrap(), remote)).unwrap();
            next(cq).byte_len()
        });
    });
    group.bench_function("send and receive 8 bytes", |bencher| {
        bencher.iter(|| {
            qp.receive(0, pool.take().unwrap()).unwrap();
            qp.post(Request::send(Inline(&[7; 8]))).unwrap();
            next(cq).byte_len() + next(cq).byte_len()
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    post_and_complete(&mut criterion);
    criterion.final_summary();
}
