//! Runs Rust tests on the emulated ConnectX. Include it with `#[path = "…"] mod mlx5_rig;`.
//!
//! `run --help` has the options, `adapter/models.c` the adapters, and `mlx5rig.h` the controls.
#![allow(dead_code, unsafe_code)]

use std::{
    env,
    ffi::{CStr, OsStr, c_void},
    fs::File,
    os::fd::AsRawFd,
    path::Path,
    process::{Command, Stdio},
    ptr,
    sync::{
        OnceLock,
        atomic::{AtomicI64, Ordering::SeqCst},
    },
    thread,
};

const ROOT: &str = "MLX5_RIG_ROOT";

/// Whether this process is on the rig.
pub fn is_on() -> bool {
    env::var_os(ROOT).is_some()
}

/// A command that runs `program` on a rig of its own, with these options of `run`.
pub fn command(options: &str, program: impl AsRef<OsStr>) -> Command {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let script = folders.map(|folder| folder.join("rigs/mlx5/run")).find(|it| it.exists());
    let mut command = Command::new(script.expect("the rig is in the repository"));
    command.args(options.split_whitespace()).arg("--").arg(program);
    command
}

/// The in-order query says yes, says no, and is refused; and requests run late.
pub const ADAPTERS: [&str; 4] = ["", "--out-of-order", "--no-devx", "--lag 100"];

/// One of [`ADAPTERS`], with one value of `direct_verbs`.
#[derive(Debug)]
pub struct Mode {
    options: &'static str,
    direct_verbs: &'static str,
    pub has_ring: bool,
}

pub fn modes() -> impl Iterator<Item = Mode> {
    ADAPTERS.into_iter().zip([true, false, false, true]).flat_map(|(options, has_ring)| {
        ["auto", "off"].map(|direct_verbs| Mode { options, direct_verbs, has_ring })
    })
}

impl Mode {
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = command(self.options, program);
        command.env("EAGERLINK_DIRECT_VERBS", self.direct_verbs);
        command
    }

    /// `inner`, with its arguments, variables and folder.
    pub fn around(&self, inner: &Command) -> Command {
        let mut command = self.command(inner.get_program());
        command.args(inner.get_args()).stdin(Stdio::null());
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(inner.get_current_dir().unwrap_or(Path::new(".")));
        command
    }
}

/// Runs `test` in a process of its own with every model of adapter, and checks that it broke no rule
/// and destroyed all that it made. Call it as the whole body of a `#[test]`.
pub fn run(test: impl FnOnce()) {
    run_with(&["--devices all"], &[], test);
}

/// As [`run`], once for each set of options, and with these variables.
pub fn run_with(options: &[&str], variables: &[(&str, &str)], test: impl FnOnce()) {
    let with_variables = |options: &&str| {
        let mut command = command(options, env::current_exe().unwrap());
        command.envs(variables.iter().copied());
        command
    };
    run_by(options.iter().map(with_variables), test);
}

/// As [`run`], once for each of the [`modes`].
pub fn run_in_every_mode(test: impl FnOnce()) {
    run_by(modes().map(|mode| mode.command(env::current_exe().unwrap())), test);
}

fn run_by(commands: impl Iterator<Item = Command>, test: impl FnOnce()) {
    if is_on() {
        let controls = controls();
        test();
        return assert_eq!(controls.live_objects.load(SeqCst), 0, "objects are left");
    }
    for mut command in commands {
        command.args(["--exact", thread::current().name().unwrap()]);
        let output = command.args(["--include-ignored", "--nocapture"]).output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let has_passed = output.status.success() && out.contains(" 1 passed");
        assert!(has_passed, "{command:?}: {}\n{out}{err}", output.status);
    }
}

/// `struct mlx5rig_controls`.
#[repr(C)]
pub struct Controls {
    pub work_requests: AtomicI64,
    pub doorbells: AtomicI64,
    pub address_handles: AtomicI64,
    pub strict_regions: AtomicI64,
    pub bound_windows: AtomicI64,
    pub live_objects: AtomicI64,
    pub lose_rc: AtomicI64,
    pub misplace_writes: AtomicI64,
    pub fail_destroy_qp: AtomicI64,
    pub was_reset: AtomicI64,
    pub enforce_memlock: AtomicI64,
    pub max_qp: AtomicI64,
    pub pinned: AtomicI64,
    pub vectors: AtomicI64,
    pub required_marks: AtomicI64,
    pub moved_lid: AtomicI64,
    pub swap_pkeys: AtomicI64,
    pub removed: AtomicI64,
}

pub fn controls() -> &'static Controls {
    static CONTROLS: OnceLock<&Controls> = OnceLock::new();
    CONTROLS.get_or_init(|| {
        let path = Path::new(&env::var_os(ROOT).expect("not on the rig")).join("controls");
        let file = File::options().read(true).write(true).open(path).unwrap();
        let len = size_of::<Controls>();
        assert_eq!(file.metadata().unwrap().len(), len as u64, "mlx5rig.h has other controls");
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the file holds that many atomics, and the mapping is never undone.
        unsafe {
            let start =
                libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
            assert_ne!(start, libc::MAP_FAILED);
            &*start.cast()
        }
    })
}

/// `struct mlx5rig_counts`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    pub instructions: u64,
    pub to_doorbell: u64,
    pub fences: u64,
}

/// `struct mlx5rig_region`.
#[repr(C)]
pub struct Region {
    pub start: *const u8,
    pub len: usize,
    pub store: u8,
    pub load: u8,
}

type Callback = unsafe extern "C" fn(*mut c_void);

unsafe extern "C" fn call<F: FnMut()>(closure: *mut c_void) {
    // SAFETY: each caller passes its own `F`.
    unsafe { (*closure.cast::<F>())() }
}

/// # Safety
/// `T` is the type of the shim's function of that name.
unsafe fn find<T>(name: &CStr) -> T {
    // SAFETY: the caller's contract.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        assert!(!address.is_null(), "not on the rig");
        std::mem::transmute_copy(&address)
    }
}

/// The instructions that this thread takes for `work`.
pub fn count<F: FnMut()>(mut work: F) -> Counts {
    type Count = unsafe extern "C" fn(Callback, *mut c_void, *mut c_void, usize) -> Counts;
    // SAFETY: that is its type, and it only calls back.
    unsafe {
        find::<Count>(c"mlx5rig_count")(call::<F>, (&raw mut work).cast(), ptr::null_mut(), 0)
    }
}

/// A closure that does `work`, and of which a [`count`] sees only the call.
pub fn uncounted<F: FnMut()>(mut work: F) -> impl FnMut() {
    // SAFETY: that is its type.
    let run = unsafe { find::<unsafe extern "C" fn(Callback, *mut c_void)>(c"mlx5rig_uncounted") };
    // SAFETY: it only calls back.
    move || unsafe { run(call::<F>, (&raw mut work).cast()) }
}

/// What `mlx5rig_order` sees `work` do, with each run of one letter cut down to one.
pub fn order<F: FnMut()>(regions: &[Region], mut work: F) -> String {
    type Order = unsafe extern "C" fn(Callback, *mut c_void, *const Region, usize, *mut u8, usize);
    let mut letters = vec![0; 4096];
    let (closure, to, room) = ((&raw mut work).cast(), letters.as_mut_ptr(), letters.len());
    // SAFETY: that is its type, and it writes no more than `room` letters.
    unsafe {
        find::<Order>(c"mlx5rig_order")(
            call::<F>,
            closure,
            regions.as_ptr(),
            regions.len(),
            to,
            room,
        )
    };
    letters.dedup();
    letters.into_iter().take_while(|&letter| letter != 0).map(char::from).collect()
}

/// The address and value of each word that this thread has stored to a doorbell page since the last
/// call.
pub fn take_doorbell_stores() -> Vec<(usize, u64)> {
    let mut stores = [[0u64; 2]; 64];
    // SAFETY: that is its type, and the array has `MLX5RIG_STORES` entries.
    let count = unsafe {
        find::<unsafe extern "C" fn(*mut [u64; 2]) -> usize>(c"mlx5rig_take_stores")(
            stores.as_mut_ptr(),
        )
    };
    stores[..count].iter().map(|&[address, value]| (address as usize, value)).collect()
}
