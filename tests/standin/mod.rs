//! A stand-in for libibverbs, written in C and built on first use, for what Soft-RoCE cannot show.
//!
//! Include it with `#[path = "../standin/mod.rs"] mod standin;`. Its adapters reach each other
//! within one process, from any thread, over RC, UC and UD.
//!
//! | Adapter | What is special |
//! |---|---|
//! | `mlx5_0`, `mlx5_1` | InfiniBand; in order, but says so only in RTS; 828 bytes inline, 188 on UD |
//! | `unordered0` | The same part, which answers no |
//! | `vf0` | The same part, which needs a global route header |
//! | `tenant0` | The same part, a limited member at P_Key index 0 and a full one at 1 |
//! | `mlx4_0` | Cannot be asked; port 1 is down and port 2 active; refuses any inline size |
//! | `qib0` | Accepts any inline size and grants 0 |
//! | `roce0` | Ethernet, with GIDs only at 6 to 9; 101 bytes inline; no shared receive queues |
//! | `linklocal0` | Ethernet, with link-local GIDs alone |
//! | `down0`, `nosm0`, `denied0` | No link; no subnet manager; no permission to open it |
//! | `null0` | Completes each request at once and moves no data; for one thread |
//!
//! `STANDIN_DEVICES=a,b` lists only those. Where hardware would hang or corrupt data, it prints
//! why and counts a misuse. The ops table holds `standin_post_send`, `standin_post_recv`,
//! `standin_post_srq_recv` and `standin_poll_cq`, or `standin_null_*`, for a profiler to leave out.
#![allow(dead_code, unsafe_code)]

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::{self, Command},
    sync::{Mutex, atomic::AtomicI64},
    thread,
};

const VARIABLE: &str = "EAGERLINK_LIBIBVERBS";
const IN_CHILD: &str = "STANDIN_CHILD";

/// Which release of libibverbs to imitate.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Release {
    Current,
    /// Without the in-order query, the GID table query or optional access flags.
    Old,
}

/// The library's path, for `EAGERLINK_LIBIBVERBS`. It is built if its sources have changed.
pub fn library(release: Release) -> PathBuf {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = BUILDING.lock();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/standin");
    let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    (release, files.iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>())
        .hash(&mut hasher);
    let name = format!("libibverbs-standin-{:x}.so", hasher.finish());
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !library.exists() {
        let unfinished = library.with_extension(process::id().to_string());
        let status = Command::new("cc")
            .args(["-std=gnu11", "-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread"])
            .args(matches!(release, Release::Old).then_some("-DSTANDIN_OLD"))
            .arg(format!("-Wl,--version-script={}", folder.join("exports.map").display()))
            .args(files.iter().filter(|file| file.extension().is_some_and(|it| it == "c")))
            .arg("-o")
            .arg(&unfinished)
            .status()
            .expect("the stand-in needs a C compiler");
        assert!(status.success(), "cannot build the stand-in, which needs libibverbs-dev");
        fs::rename(unfinished, &library).unwrap();
    }
    library
}

/// Runs `test` in a process of its own that has the stand-in as its libibverbs, and checks that it
/// misused nothing and destroyed all that it made. Call it as the whole body of a `#[test]`.
pub fn run(test: impl FnOnce()) {
    run_with(Release::Current, &[], test);
}

/// As [`run`], with more environment variables.
pub fn run_with(release: Release, variables: &[(&str, &str)], test: impl FnOnce()) {
    use std::sync::atomic::Ordering::Relaxed;
    if env::var_os(IN_CHILD).is_some() {
        test();
        assert_eq!(counter(Counter::Misuses).load(Relaxed), 0, "misuses of libibverbs");
        return assert_eq!(counter(Counter::LiveObjects).load(Relaxed), 0, "objects left");
    }
    let thread = thread::current();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread.name().unwrap(), "--include-ignored", "--nocapture"])
        .env(VARIABLE, library(release))
        .env(IN_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && out.contains(" 1 passed"), "{}\n{out}{err}", output.status);
}

/// What the stand-in counts, and the faults that it can be given.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// Requests posted to send queues.
    WorkRequests,
    /// Calls of `post_send`.
    Doorbells,
    LiveObjects,
    Misuses,
    /// This many of the next RC requests end in `RETRY_EXC_ERR`, undelivered.
    LoseRc,
    /// This many of the next datagrams vanish.
    LoseUd,
    /// While it is not 0, destroying a queue pair fails.
    FailDestroyQp,
    /// While not 0, destroying a queue pair or a region releases it and returns `EIO`.
    WasReset,
    /// While it is not 0, registration keeps to `RLIMIT_MEMLOCK`.
    EnforceMemlock,
    /// While it is not 0, no more queue pairs than this less one can exist.
    MaxQp,
}

/// One of the counters of the stand-in that this process uses.
pub fn counter(which: Counter) -> &'static AtomicI64 {
    let name = match which {
        Counter::WorkRequests => "standin_work_requests",
        Counter::Doorbells => "standin_doorbells",
        Counter::LiveObjects => "standin_live_objects",
        Counter::Misuses => "standin_misuses",
        Counter::LoseRc => "standin_lose_rc",
        Counter::LoseUd => "standin_lose_ud",
        Counter::FailDestroyQp => "standin_fail_destroy_qp",
        Counter::WasReset => "standin_was_reset",
        Counter::EnforceMemlock => "standin_enforce_memlock",
        Counter::MaxQp => "standin_max_qp",
    };
    let path = env::var_os(VARIABLE).expect("this process does not use the stand-in");
    // SAFETY: the library has no initialisers and is never unloaded, and each of these symbols is
    // an `atomic_long`.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(path).unwrap()));
        &**library.get::<*const AtomicI64>(name.as_bytes()).unwrap()
    }
}
