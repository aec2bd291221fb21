//! Bad usage, and partners that die or talk nonsense.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use eagerlink::{ErrorKind, exchange};

use crate::{CALLS, Run, assert_mentions, eventually};

const ENDLESS: &str = "latency --device shm --sizes 8 --warmup 0 --iters 1000000000000";

#[test]
fn bad_usage_is_refused_with_its_cause() {
    for (line, status, cause) in [
        ("latency --sizes 8,4Q", 2, "4Q"),
        ("latency --iters 0", 2, "--iters"),
        ("latency --sizes 1M..8", 2, "smaller size first"),
        ("latency --duration 0", 2, "--duration"),
        ("latency --duration 1s --iters 5", 2, "cannot be used with"),
        ("latency --plot p.png", 2, "ends in .svg"),
        ("latency --op write", 2, "give --layer verbs, or --op put"),
        ("latency --layer verbs --op get", 2, "--op read"),
        ("alltoall --layer verbs", 2, "tagged messages"),
        ("rate --qps 2", 2, "--qps needs --layer verbs"),
        ("rate --transport uc", 2, "uc needs --layer verbs"),
        ("latency --layer verbs --qps 2", 2, "rate and bandwidth"),
        ("latency --bidirectional", 2, "rate and bandwidth"),
        ("rate --bidirectional --calls blocking", 2, "--calls posted"),
        ("rate --op put --any-source", 2, "--any-source"),
        ("rate --op fetch-add --sizes 4", 2, "8 bytes"),
        ("rate --layer verbs --calls blocking", 2, "--sleep-after 0"),
        ("rate --layer verbs --memory heap", 2, "--memory"),
        ("rate --layer verbs --op read --inline 8", 2, "sends and writes"),
        ("rate --layer verbs --op read --transport uc", 2, "--transport rc"),
        ("rate --layer verbs --op write --transport ud", 2, "--transport rc"),
        ("rate --layer verbs --device sim --transport ud --sizes 8,8K", 2, "MTU"),
        ("rate --layer verbs --device sim --window 2 --signal-every 3", 2, "--window 2"),
        ("rate --layer verbs --device sim --window 65536", 2, "lower --window"),
        ("rate --layer verbs --device sim --inline 1M", 2, "lower --inline to 512"),
        ("latency --baseline missing.json", 2, "missing.json"),
        ("alltoall --ranks 1", 2, "--ranks"),
        ("rate --csv --json", 2, "not both"),
        ("bandwidth --device shm --sizes 8,900000G", 2, "memory"),
        ("latency --device shm --cpus 1000", 2, "CPU 1000"),
        ("latency --device shm --plot missing/p.svg", 2, "missing/p.svg"),
        ("latency --device shm --peer-device sim", 2, "one process"),
        ("latency --device sim --listen 127.0.0.1:0", 2, "one process"),
        ("latency --device shm --connect 18515", 2, "ADDR:PORT"),
        ("latency --device absent0", 1, "absent0"),
        ("latency --device shm --peer-device absent0", 1, "absent0"),
    ] {
        let run = Run::start(line).exits(status);
        assert_mentions(run.read("err"), &[cause]);
        assert_eq!(run.read("out"), "", "{line}");
    }
}

/// The fields of `/proc/PID/stat` after the name: the state, the parent and so on.
fn status_of(process: &str) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

/// The run's child, once that has spent 50 ms in the timed loop.
fn busy_child(run: &Run) -> String {
    let is_it = |process: &String| {
        status_of(process).is_some_and(|fields| {
            let ticks = |index: usize| fields[index].parse::<u64>().unwrap();
            fields[1] == run.child.id().to_string() && ticks(11) + ticks(12) > 5
        })
    };
    eventually(|| {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).find(is_it)
    })
}

#[test]
fn a_killed_child_is_an_error() {
    for calls in CALLS {
        let run = Run::start(&format!("{ENDLESS} {calls}"));
        let kill = format!("kill -9 {}", busy_child(&run));
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_mentions(run.exits(1).read("err"), &["error: "]);
    }
}

#[test]
fn the_child_ends_when_its_parent_is_killed() {
    for calls in CALLS {
        let run = Run::start(&format!("{ENDLESS} {calls}"));
        let child = busy_child(&run);
        drop(run);
        eventually(|| status_of(&child).is_none_or(|fields| fields[0] == "Z").then_some(()));
    }
}

#[test]
fn a_listener_tells_strangers_nothing_and_waits_for_its_client() {
    let listener = Run::start("latency --device shm --listen 127.0.0.1:0");
    let address = listener.address();
    let stranger = |words: &[u8]| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(words).unwrap();
        stream
    };
    drop(stranger(b""));
    let strangers = [stranger(b""), stranger(b"GET / HTTP/1.1\r\n\r\n")];
    let no_address = br#"{"eagerlink": "bench", "version": 2, "first": [1, 2]}"#;
    let refusal = exchange::connect(&address, no_address, Duration::from_secs(60)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Rejected);

    Run::start(&format!("latency --device shm --sizes 8 --iters 10 --connect {address}")).exits(0);
    assert_mentions(
        listener.exits(0).read("err"),
        &["ignored 127.0.0.1:", "not an eagerlink address"],
    );
    assert!(strangers.into_iter().all(|mut stream| !matches!(stream.read(&mut [0]), Ok(1))));
}

#[test]
fn an_output_is_never_an_input_or_the_other_output() {
    for flags in [
        "--params test.ini --samples test.ini",
        "--params test.ini --samples ./test.ini",
        "--baseline test.ini --samples test.ini",
        "--samples new --plot ./new",
    ] {
        let run = Run::start_with("# mine", &format!("latency --device sim {flags}")).exits(2);
        assert_mentions(run.read("err"), &["same file"]);
        assert_eq!(run.read("test.ini"), "# mine");
        assert!(!run.path("new").exists());
    }
}

#[test]
fn a_cap_on_address_space_is_an_error_that_names_it() {
    for flags in ["bandwidth --sizes 1G --iters 1", "latency --iters 100000000 --samples /dev/null"]
    {
        let line = format!("ulimit -v 600000; exec \"$0\" bench {flags} --device shm");
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", &line, env!("CARGO_BIN_EXE_eagerlink")]).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        assert_mentions(String::from_utf8_lossy(&output.stderr).into_owned(), &["ulimit -v"]);
    }
}
