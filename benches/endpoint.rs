//! What the endpoint's calls cost the processor. Both ends share one thread, so no cache line moves.

use criterion::{BenchmarkId, Criterion, Throughput};
use eagerlink::{Buffer, Config, Endpoint, Match, PeerId, Result, params::Params};

fn pair(use_ring: bool) -> Result<(Endpoint, PeerId, Endpoint, PeerId)> {
    let params = if use_ring { Params::builder() } else { Params::builder().disable_eager_rdma() };
    let config = Config::default().device("shm").params(params.load()?);
    let (mut a, mut b) = (Endpoint::open(config.clone())?, Endpoint::open(config)?);
    let (to_b, to_a) = (a.add_peer(&b.address())?, b.add_peer(&a.address())?);
    Ok((a, to_b, b, to_a))
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    for (path, use_ring) in [("eager-rdma", true), ("send-recv", false)] {
        let (mut a, to_b, mut b, to_a) = pair(use_ring)?;
        let mut group = criterion.benchmark_group(path);
        for size in [8, 256, 4096] {
            let (message, mut buffer) = (vec![1; size], vec![0; size]);
            group.throughput(Throughput::Bytes(size as u64));
            group.bench_function(BenchmarkId::new("send+recv", size), |bencher| {
                bencher.iter(|| {
                    a.send(to_b, 7, &message).unwrap();
                    b.recv(Match::peer(to_a).tag(7), &mut buffer).unwrap()
                });
            });
            let mut spare = Some(Buffer::from(buffer));
            group.bench_function(BenchmarkId::new("start_recv+send+wait", size), |bencher| {
                bencher.iter(|| {
                    let request = b.start_recv(Match::any().tag(7), spare.take().unwrap());
                    a.send(to_b, 7, &message).unwrap();
                    spare = b.wait(request, None).unwrap().buffer;
                });
            });
        }
        group.finish();
    }
    criterion.final_summary();
    Ok(())
}
