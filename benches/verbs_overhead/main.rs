//! The instructions that the safe layer adds to one post and its completion.
//!
//! This program and `raw.c` run the same loop over libmlx5, on the emulated ConnectX, which counts
//! their instructions. Each runs at two lengths, so that entering the loop cancels out.

#[path = "../../rigs/mlx5/harness.rs"]
mod mlx5_rig;

use std::{
    env,
    hint::black_box,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use eagerlink::verbs::{
    Buffer, CompletionQueue, Device, Inline, PostError, QueuePair, Rc, RemoteAccess, Request,
};

const LIMIT: i64 = 30;
/// The queues' depth.
const ROUNDS: u64 = 64;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [operation @ ("send" | "write" | "receive"), rounds] if *rounds != "--bench" => {
            println!("{}", run(operation, rounds.parse().unwrap()).unwrap());
        }
        // Only `cargo bench` passes this, and a debug build's count would mean nothing.
        [.., "--bench"] => return compare(),
        _ => {}
    }
    ExitCode::SUCCESS
}

fn run(operation: &str, rounds: u64) -> eagerlink::Result<u64> {
    let device = Device::open("mlx5_0")?;
    let (cq, far_cq) = (&mut device.completion_queue(128)?, &mut device.completion_queue(128)?);
    let (qp, far) =
        (device.queue_pair::<Rc>().build(cq)?, device.queue_pair::<Rc>().build(far_cq)?);
    let (address, far_address) = (qp.address(), far.address());
    let (qp, far) = (&mut qp.connect(&far_address)?, &mut far.connect(&address)?);
    let mut buffer = device.buffer(64)?;
    buffer.set_len(8)?;
    let target = device.expose(64, RemoteAccess::WRITE)?;
    let remote = black_box(target.remote());
    let other_end = mlx5_rig::uncounted(|| {
        while far_cq.poll().unwrap().is_some() {}
        match operation {
            "send" => far.receive(0, device.buffer(64).unwrap()).unwrap(),
            "receive" => far.post(Request::send(Inline(&[0; 8]))).unwrap(),
            _ => {}
        }
    });
    let end = End { qp, cq, rounds };
    Ok(match operation {
        "send" => end.count(buffer, other_end, |qp, it| qp.post(Request::send(it)), || ()),
        "write" => {
            end.count(buffer, other_end, |qp, it| qp.post(Request::write(it, remote)), || ())
        }
        _ => end.count(buffer, || (), |qp, buffer| qp.receive(0, buffer), other_end),
    })
}

struct End<'a> {
    qp: &'a mut QueuePair<Rc>,
    cq: &'a mut CompletionQueue,
    rounds: u64,
}

impl End<'_> {
    /// Like `raw.c`, it checks every outcome.
    #[inline(never)]
    fn count(
        self,
        buffer: Buffer,
        mut before: impl FnMut(),
        post: impl Fn(&mut QueuePair<Rc>, Buffer) -> Result<(), PostError>,
        mut after: impl FnMut(),
    ) -> u64 {
        let mut first = Some(buffer);
        let cycle = || {
            let (qp, cq, mut buffer) = (&mut *self.qp, &mut *self.cq, first.take().unwrap());
            for _ in 0..self.rounds {
                before();
                post(qp, buffer).unwrap();
                after();
                let completion = cq.poll().unwrap().unwrap();
                completion.result().unwrap();
                buffer = completion.into_buffer().unwrap();
            }
            first = Some(buffer);
        };
        mlx5_rig::count(cycle).instructions
    }
}

fn compare() -> ExitCode {
    let (raw, safe) = (build_baseline(), env::current_exe().unwrap());
    println!("instructions for one post and its completion, libmlx5's included (emulated adapter)");
    println!("{:<10}{:>6}{:>6}{:>7}", "operation", "raw", "safe", "added");
    let mut verdict = ExitCode::SUCCESS;
    for operation in ["send", "write", "receive"] {
        let [raw, safe] = [&raw, &safe].map(|program| {
            let total = |rounds| instructions(program, operation, rounds);
            ((total(2 * ROUNDS) - total(ROUNDS) + ROUNDS / 2) / ROUNDS) as i64
        });
        println!("{operation:<10}{raw:>6}{safe:>6}{:>7}", safe - raw);
        if safe - raw > LIMIT {
            eprintln!("{operation} adds more than {LIMIT} instructions");
            verdict = ExitCode::FAILURE;
        }
    }
    verdict
}

fn build_baseline() -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-overhead-raw");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/verbs_overhead/raw.c");
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]).arg(source);
    let status = compile.args(["-libverbs", "-o"]).arg(&program).status();
    assert!(status.expect("this benchmark needs a C compiler").success());
    program
}

fn instructions(program: &Path, operation: &str, rounds: u64) -> u64 {
    let output =
        mlx5_rig::command("", program).args([operation, &rounds.to_string()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
}
