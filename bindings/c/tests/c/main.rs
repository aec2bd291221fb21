//! The header, and C programs against the installed library.

#[path = "../../../../rigs/mlx5/harness.rs"]
mod mlx5_rig;
#[path = "../../../test_support.rs"]
mod support;

use std::{env, fs};

#[test]
fn the_committed_header_is_what_cbindgen_makes_of_the_source() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut header = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    builder.generate().unwrap().write(&mut header);
    if env::var_os("EAGERLINK_UPDATE_HEADER").is_some() {
        fs::write("include/eagerlink.h", &header).unwrap();
    }
    assert!(
        fs::read("include/eagerlink.h").unwrap() == header,
        "run EAGERLINK_UPDATE_HEADER=1 cargo test -p eagerlink-c"
    );
}

mod host_rig {
    use std::{fs, path::PathBuf, process::Command};

    use tempfile::TempDir;

    use crate::support::{command, release_folder, run, run_to_failure};

    const HELLO: &str = "received 5 bytes: hello\nthe window holds 42\n";

    struct Prefix(TempDir);

    impl Prefix {
        fn install() -> Self {
            let folder = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
            let from = release_folder("libeagerlink.so");
            run(command("./install.sh").arg("--from").arg(from).arg(folder.path()));
            Self(folder)
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        /// Compiles `source`, which flags may precede, with those that pkg-config gives for `options`.
        fn build(&self, source: &str, options: &str) -> Command {
            let line = format!(
                "eval cc -Wall -Wextra -Werror {source} -o '\"$0\"' \
                 \"$(pkg-config --cflags --libs {options} eagerlink)\""
            );
            let mut shell = command("sh");
            shell.env("PKG_CONFIG_PATH", self.path("lib/pkgconfig"));
            run(shell.args(["-c", &line]).arg(self.path("program")));
            let mut program = command(self.path("program"));
            program.env("LD_LIBRARY_PATH", self.path("lib"));
            program
        }
    }

    #[test]
    #[ignore = "needs a C compiler, pkg-config and a release build: run scripts/test"]
    fn the_example_runs_on_the_shared_library_and_on_the_static_one() {
        let prefix = Prefix::install();
        let mut shared = prefix.build("examples/hello.c", "");
        let versioned = fs::canonicalize(prefix.path("lib/libeagerlink.so")).unwrap();
        // Only linking needs the name without a version.
        fs::remove_file(prefix.path("lib/libeagerlink.so")).unwrap();
        assert_eq!(run(&mut shared), HELLO);
        fs::remove_file(versioned).unwrap();
        assert_eq!(run(&mut prefix.build("examples/hello.c", "--static")), HELLO);
    }

    #[test]
    #[ignore = "needs a C compiler, pkg-config and a release build: run scripts/test"]
    fn the_example_fits_the_16_kib_stack_of_a_user_level_thread() {
        assert_eq!(run(&mut Prefix::install().build("tests/c/small_stack.c", "")), HELLO);
    }

    #[test]
    #[ignore = "needs a C compiler, pkg-config and a release build: run scripts/test"]
    fn each_call_works_from_c_and_refuses_bad_arguments() {
        let prefix = Prefix::install();
        assert_eq!(run(&mut prefix.build("tests/c/calls.c", "")).trim(), env!("CARGO_PKG_VERSION"));
    }

    #[test]
    #[ignore = "needs the emulated ConnectX, pkg-config and a release build: run scripts/test"]
    fn each_call_works_on_a_connectx_in_every_mode() {
        let prefix = Prefix::install();
        let mut calls = prefix.build("tests/c/calls.c", "");
        calls.env("EAGERLINK_DEVICE", "mlx5_0");
        for mode in crate::mlx5_rig::modes() {
            assert_eq!(run(&mut mode.around(&calls)).trim(), env!("CARGO_PKG_VERSION"), "{mode:?}");
        }
    }

    #[test]
    #[ignore = "needs a C compiler, pkg-config and a release build: run scripts/test"]
    fn warnings_are_printed_once_and_statistics_show_what_is_in_force() {
        let prefix = Prefix::install();
        let mut calls = prefix.build("tests/c/calls.c", "");
        let output = run(calls.env("EAGERLINK_RETRY_COUNT", "3"));
        assert_eq!(output.matches("did you mean EAGERLINK_RETRY_CNT?").count(), 1, "{output}");

        let mut hello = prefix.build("examples/hello.c", "");
        hello.envs([("EAGERLINK_RETRY_CNT", "3"), ("EAGERLINK_USE_EAGER_RDMA", "0")]);
        let output = run(hello.env("EAGERLINK_STATS", "1"));
        for part in ["shm: retry_cnt 3, ", "off: turned off by EAGERLINK_USE_EAGER_RDMA"] {
            assert!(output.contains(part), "{output}");
        }
    }

    #[test]
    #[ignore = "needs a C and a C++ compiler and a release build: run scripts/test"]
    fn the_header_is_strict_c99_and_cpp11() {
        let prefix = Prefix::install();
        for language in ["-xc -std=c99", "-xc++ -std=c++11"] {
            run(&mut prefix.build(&format!("{language} -pedantic tests/c/header.c"), ""));
        }
    }

    #[test]
    #[ignore = "needs bash: run scripts/test"]
    fn installing_before_building_says_so_and_writes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut install = command("./install.sh");
        install.arg("--from").arg(folder.path()).arg(folder.path());
        assert!(run_to_failure(&mut install).contains("run cargo build --release --workspace"));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
