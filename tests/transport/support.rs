//! Endpoints, payloads and deadlines for the tests.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use eagerlink::{
    Address, Completion, Config, Endpoint, Envelope, Error, ErrorKind, Match, PeerId, Request,
    Transport, params::Params, sim::Fabric,
};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    set_parent_process_death_signal, setrlimit, waitpid,
};

/// Far longer than anything takes, also in the VM.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// For what takes milliseconds unless it is stuck.
pub const STUCK: Duration = Duration::from_secs(20);
pub const MOMENT: Duration = Duration::from_millis(10);

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub fn params(file: &str, settings: Settings) -> Params {
    let base = Params::builder().ignore_environment().text("test.ini", file).set("linger", "50ms");
    let direct_verbs = env::var("EAGERLINK_DIRECT_VERBS").unwrap_or("auto".into());
    let base = base.set("direct_verbs", direct_verbs);
    settings.iter().fold(base, |builder, (key, value)| builder.set(*key, *value)).load().unwrap()
}

pub fn config(device: &str, settings: Settings) -> Config {
    Config::default().device(device).params(params("", settings))
}

pub fn open(device: &str, settings: Settings) -> Endpoint {
    Endpoint::open(config(device, settings)).unwrap()
}

/// A number from the environment, for longer runs than CI's.
pub fn scale(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// Two endpoints that know each other, driven by one thread.
pub struct Pair {
    pub a: Endpoint,
    pub b: Endpoint,
    pub to_b: PeerId,
    pub to_a: PeerId,
}

impl Pair {
    pub fn of(mut a: Endpoint, mut b: Endpoint) -> Self {
        let (to_b, to_a) = (a.add_peer(&b.address()).unwrap(), b.add_peer(&a.address()).unwrap());
        Self { a, b, to_b, to_a }
    }

    pub fn on(device: &str, settings: Settings) -> Self {
        Self::of(open(device, settings), open(device, settings))
    }

    /// Runs `test` over each kind of link: of `shm` and `sim`, or of the emulated ConnectX.
    pub fn each(settings: Settings, test: impl Fn(Self)) {
        if crate::mlx5_rig::is_on() {
            return [Transport::Rc, Transport::Ud].into_iter().for_each(|transport| {
                let open = |name| Endpoint::open(config(name, settings).transport(transport));
                test(Self::of(open("mlx5_0").unwrap(), open("mlx5_1").unwrap()));
            });
        }
        for (device, transport) in [
            ("shm", Transport::Rc),
            ("shm", Transport::Ud),
            ("", Transport::Rc),
            ("srq=no", Transport::Rc),
            ("", Transport::Ud),
        ] {
            println!("on {device:?} over {transport:?}");
            let fabric = Fabric::new(device.trim_start_matches("shm")).unwrap();
            let name = if device == "shm" { device.into() } else { fabric.device_name() };
            let open = || Endpoint::open(config(&name, settings).transport(transport)).unwrap();
            test(Self::of(open(), open()));
        }
    }

    /// Drives both ends until `ready` gives something.
    pub fn until<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        eventually(|| {
            self.a.progress();
            self.b.progress();
            ready(self)
        })
    }

    pub fn finish_on_a(&mut self, request: Request) -> Completion {
        self.until(|pair| pair.a.test(request).unwrap())
    }

    pub fn finish_on_b(&mut self, request: Request) -> Completion {
        self.until(|pair| pair.b.test(request).unwrap())
    }

    /// Sends from `a`, and waits until a probe at `b` sees the message.
    pub fn deliver(&mut self, tag: u64, bytes: &[u8]) -> Request {
        let send = self.a.start_send(Envelope::new(self.to_b, tag), bytes.to_vec());
        self.until(|pair| pair.b.probe(Match::any().tag(tag)).unwrap());
        send
    }

    /// Moves one message from `a` to `b`, and checks it.
    pub fn transfer(&mut self, seed: u64, len: usize) {
        let recv = self.b.start_recv(Match::peer(self.to_a).tag(seed), vec![0; len]);
        let send = self.a.start_send(Envelope::new(self.to_b, seed), pattern(seed, len));
        self.finish_on_a(send).result.unwrap();
        let received = self.finish_on_b(recv);
        assert_eq!(received.result.unwrap().len, len);
        assert!(received.buffer.unwrap()[..] == pattern(seed, len), "message {seed} is corrupt");
    }

    /// Sends from `a` until it has a ring at `b`.
    pub fn warm(mut self) -> Self {
        eventually(|| {
            self.transfer(0, 8);
            self.a.peer_info(self.to_b).unwrap().sending_by_ring.then_some(())
        });
        // On `shm` the ring has been mapped by the time that this arrives.
        self.transfer(0, 8);
        self
    }

    pub fn reversed(self) -> Self {
        Self { a: self.b, b: self.a, to_b: self.to_a, to_a: self.to_b }
    }
}

pub fn eventually<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    for round in 1u64.. {
        if let Some(found) = ready() {
            return found;
        }
        if round % 32 == 0 {
            assert!(start.elapsed() < PATIENCE, "the condition never held");
            thread::yield_now();
        }
    }
    unreachable!()
}

/// Repeats `attempt` until it has succeeded `count` times. It is told how often it has.
#[track_caller]
pub fn succeeds(count: u64, what: &str, mut attempt: impl FnMut(u64) -> bool) {
    let (mut done, mut failures, mut since) = (0, 0, Instant::now());
    while done < count {
        if attempt(done) {
            (done, failures, since) = (done + 1, 0, Instant::now());
        } else {
            failures += 1;
            assert!(failures < 20_000 || since.elapsed() < STUCK / 4, "{what}: {done} of {count}");
        }
    }
}

#[track_caller]
pub fn assert_exhausted(error: Error, naming: &str) {
    assert!(
        error.kind() == ErrorKind::Exhausted && error.to_string().contains(naming),
        "{error:?}"
    );
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }
}

/// Bytes that differ from seed to seed. The period is odd, so a misplaced piece shows.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut random = Random(seed);
    let period: Vec<u8> = (0..len.min(251)).map(|_| random.next() as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

const ROLE: &str = "TRANSPORT_TEST_ROLE";

/// What this process was told by [`this_test_again`], if it was started so.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test in a new process.
pub fn this_test_again(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    command.args(["--exact", &name, "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

fn hex(address: Address) -> String {
    address.to_bytes().map(|byte| format!("{byte:02x}")).concat()
}

fn unhex(text: &str) -> Address {
    let byte = |at| u8::from_str_radix(&text[2 * at..][..2], 16).unwrap();
    Address::from_bytes(&(0..Address::ENCODED_LEN).map(byte).collect::<Vec<_>>()).unwrap()
}

/// A process that runs the current test in the role of a peer. Dropping it kills it.
pub struct Process(Child);

impl Process {
    /// Its role is `own`, and it must [`announce`] itself.
    pub fn start(own: Address) -> (Self, Address) {
        let mut child = this_test_again(&hex(own)).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| line.strip_prefix("address ").map(unhex)).unwrap();
        (Self(child), address)
    }

    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.0), Signal::STOP).unwrap();
        self.await_stop();
    }

    /// Waits for it to [`stop_self`].
    pub fn await_stop(&self) {
        let status = waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED);
        assert!(status.unwrap().unwrap().1.stopped(), "the peer's process has ended");
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }

    pub fn succeeds(&mut self) -> bool {
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn stop_self() {
    kill_process(getpid(), Signal::STOP).unwrap();
    // The signal may take a moment to reach this thread.
    thread::sleep(MOMENT);
}

/// The address that this process was given, if it is a [`Process`].
pub fn starter() -> Option<Address> {
    let address = role().filter(|role| role != "alone").map(|role| unhex(&role))?;
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    Some(address)
}

pub fn set_limit(resource: Resource, soft: u64) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: Some(soft.min(maximum.unwrap_or(soft))), maximum })
        .unwrap();
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// A figure of `/proc/self/status`, such as `VmSize`, in bytes.
pub fn status_bytes(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

pub fn announce(address: Address) {
    println!("\naddress {}", hex(address));
}

/// Runs `test` in a process of its own, for what is counted or limited by process.
pub fn alone(test: impl FnOnce()) {
    if role().is_some() {
        return test();
    }
    let output = this_test_again("alone").output().unwrap();
    let out = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && out.contains(" 1 passed"),
        "{out}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    print!("{out}");
}

/// Makes `process_vm_readv` fail for this process and its children, as container runtimes do.
#[allow(unsafe_code)]
pub fn forbid_process_vm_readv() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is a local, and the read has no vectors.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        assert_eq!(
            libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0),
            -1
        );
    }
}
