//! The instructions that the safe layer adds to one post and its completion.
//!
//! This program and `raw.c` run the same loop on the stand-in library's do-nothing adapter, under
//! callgrind. Each runs at two lengths, so that setting up cancels out.

#[path = "../../tests/standin/mod.rs"]
mod standin;

use std::{
    env, fs,
    hint::black_box,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use eagerlink::verbs::{
    Buffer, CompletionQueue, Device, PostError, QueuePair, Rc, RemoteMemory, Request,
};

const LIMIT: i64 = 30;
const ROUNDS: i64 = 10_000;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [operation @ ("send" | "write" | "receive"), rounds] if *rounds != "--bench" => {
            run(operation, rounds.parse().unwrap()).unwrap();
        }
        // Only `cargo bench` passes this, and a debug build's count would mean nothing.
        [.., "--bench"] => return compare(),
        _ => {}
    }
    ExitCode::SUCCESS
}

fn run(operation: &str, rounds: u64) -> eagerlink::Result<()> {
    let device = Device::open("null0")?;
    let cq = &mut device.completion_queue(128)?;
    let qp = device.queue_pair::<Rc>().build(cq)?;
    let address = qp.address();
    let qp = &mut qp.connect(&address)?;
    let mut buffer = device.buffer(64)?;
    buffer.set_len(8)?;
    let remote = black_box(RemoteMemory::new(0x1000, 64, 1));
    match operation {
        "send" => cycle(qp, cq, buffer, rounds, |qp, buffer| qp.post(Request::send(buffer))),
        "write" => cycle(qp, cq, buffer, rounds, |qp, it| qp.post(Request::write(it, remote))),
        _ => cycle(qp, cq, buffer, rounds, |qp, buffer| qp.receive(0, buffer)),
    }
}

/// Like `raw.c`, it checks every outcome.
#[inline(never)]
fn cycle(
    qp: &mut QueuePair<Rc>,
    cq: &mut CompletionQueue,
    mut buffer: Buffer,
    rounds: u64,
    post: impl Fn(&mut QueuePair<Rc>, Buffer) -> Result<(), PostError>,
) -> eagerlink::Result<()> {
    for _ in 0..rounds {
        post(qp, buffer)?;
        let completion = cq.poll()?.unwrap();
        completion.result()?;
        buffer = completion.into_buffer().unwrap();
    }
    Ok(())
}

fn compare() -> ExitCode {
    let library = standin::library(standin::Release::Current);
    let (raw, safe) = (build_baseline(&library), env::current_exe().unwrap());
    println!("instructions for one post and its completion, the stand-in's own included");
    println!("{:<10}{:>6}{:>6}{:>7}", "operation", "raw", "safe", "added");
    let mut verdict = ExitCode::SUCCESS;
    for operation in ["send", "write", "receive"] {
        let [raw, safe] = [&raw, &safe].map(|program| {
            let total = |rounds| instructions(program, &library, operation, rounds);
            (total(2 * ROUNDS) - total(ROUNDS) + ROUNDS / 2) / ROUNDS
        });
        println!("{operation:<10}{raw:>6}{safe:>6}{:>7}", safe - raw);
        if safe - raw > LIMIT {
            eprintln!("{operation} adds more than {LIMIT} instructions");
            verdict = ExitCode::FAILURE;
        }
    }
    verdict
}

fn build_baseline(library: &Path) -> PathBuf {
    let program = library.with_file_name("verbs-overhead-raw");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/verbs_overhead/raw.c");
    let status =
        Command::new("cc").arg("-O2").arg(source).arg(library).arg("-o").arg(&program).status();
    assert!(status.expect("this benchmark needs a C compiler").success());
    program
}

fn instructions(program: &Path, library: &Path, operation: &str, rounds: i64) -> i64 {
    let profile = library.with_file_name("verbs-overhead.callgrind");
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .args([operation, &rounds.to_string()])
        .env("EAGERLINK_LIBIBVERBS", library)
        .status();
    assert!(status.expect("this benchmark needs valgrind").success());
    let profile = fs::read_to_string(profile).unwrap();
    profile.lines().find_map(|line| line.strip_prefix("summary: ")?.parse().ok()).unwrap()
}
