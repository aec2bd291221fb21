"""Installing, building and running the programs of scripts/compare."""

import functools
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
PEER_PACKAGES = ["ucx=1.22", "openmpi=5.0"]
TIME_LIMIT = 120

Command = Sequence[object]
Environment = dict[str, str]


class Failure(Exception):
    """Something that the user can act on."""


def need(program: str, remedy: str) -> str:
    path = shutil.which(program)
    if not path:
        raise Failure(f"{program} is missing; {remedy}")
    return path


def output_of(command: Command, environment: Environment | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    if done.returncode:
        raise Failure(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise Failure(f"no figure in this output:\n{text}")
    return found[1]


def compile_helper(name: str, *flags: object, compiler: str | Path = "cc", suffix: str = "") -> Path:
    """Builds NAME.c afresh, since the library that it links to may have changed."""
    program = TARGET / "compare" / (name + suffix)
    program.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-O3", "-Wall", "-Wextra", "-Werror", "-o", program, HERE / f"{name}.c"]
    # conda-forge's mpicc would look for conda's own compiler.
    output_of([*command, *flags], {"OMPI_CC": need("cc", "install a C compiler")})
    return program


def linked_with(folder: Path, *libraries: str) -> list[str]:
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *(f"-l{library}" for library in libraries)]


@functools.cache
def eagerlink_program(named: str | None) -> Path:
    """The command. The C library and the provider lie beside it."""
    if named:
        return Path(need(named, "check --eagerlink")).resolve()
    cargo = need("cargo", "install Rust, or name a built program with --eagerlink")
    build = [cargo, "build", "--release", "--workspace", "--lib", "--bins"]
    subprocess.run(build, cwd=ROOT, check=True)
    return TARGET / "release/eagerlink"


@functools.cache
def has_open_mpi_4() -> bool:
    """Whether the system's own Open MPI is the one that the native component is for."""
    return bool(shutil.which("mpirun") and shutil.which("mpicc")) and " 4.1." in output_of(
        ["mpirun", "--version"]
    )


def peer_program(prefix: Path, name: str) -> Path:
    """A program of UCX or Open MPI. If `prefix` does not exist, both are installed there."""
    if not prefix.exists():
        installers = filter(None, map(shutil.which, ("micromamba", "mamba", "conda")))
        installer = next(installers, None) or need(
            "micromamba", "install it to get UCX and Open MPI from conda-forge, or give --prefix"
        )
        create = [installer, "create", "-y", "-p", str(prefix), "--override-channels"]
        subprocess.run([*create, "-c", "conda-forge", *PEER_PACKAGES], stdout=sys.stderr, check=True)
    return Path(need(str(prefix / "bin" / name), "give a --prefix that has it, or a new one"))


def is_listening(port: int) -> bool:
    # Connecting to find out would use up the server's only accept.
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    text = "".join(table.read_text() for table in tables if table.exists())
    return re.search(rf":{port:04X} 0+:0000 0A ", text) is not None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def client_output(server: Command, client: Command, environment: Environment | None = None) -> str:
    """Runs two commands, each of which takes its TCP port with -p."""
    port = free_port()
    return served_output([*server, "-p", port], [*client, "-p", port, "127.0.0.1"], port, environment)


def served_output(
    server: Command, client: Command, port: int, environment: Environment | None = None
) -> str:
    """The client's output. It is started once the server listens on `port`."""
    command = [str(word) for word in server]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + TIME_LIMIT
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Failure(f"`{' '.join(command)}` did not start:\n{log.read()}")
                time.sleep(0.005)
            output = output_of(client, environment)
            process.wait(TIME_LIMIT)
            return output
        finally:
            process.kill()
            process.wait()
