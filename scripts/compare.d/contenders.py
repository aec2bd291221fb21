"""How to build, run and read each program that scripts/compare times."""

import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
WORK = TARGET / "compare"
UCX_PACKAGE = "ucx=1.22"
TIME_LIMIT = 120
FEWEST_ITERATIONS = 20

Command = Sequence[object]
Environment = dict[str, str]


class Failure(Exception):
    """Something that the user can act on."""


@dataclass(frozen=True)
class Measure:
    kind: str
    size: int

    @property
    def is_bandwidth(self) -> bool:
        return self.kind in ("bandwidth", "registered")

    def figure(self, nanoseconds: float) -> float:
        """The figure that this measure quotes, from the time for one message."""
        if self.kind == "latency":
            return nanoseconds
        return 1e9 / nanoseconds * (self.size if self.is_bandwidth else 1)

    def show(self, figure: float) -> str:
        if self.kind == "latency":
            return f"{figure:,.0f} ns"
        if self.is_bandwidth:
            return f"{figure / 1e9:.2f} GB/s" if figure >= 1e9 else f"{figure / 1e6:.1f} MB/s"
        return f"{figure / 1e6:.2f} M/s" if figure >= 1e6 else f"{figure / 1e3:.1f} k/s"

    def __str__(self) -> str:
        for suffix, unit in (("MiB", 1 << 20), ("KiB", 1 << 10)):
            if self.size % unit == 0:
                return f"{self.kind} {self.size // unit} {suffix}"
        return f"{self.kind} {self.size} B"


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


def compile_helper(compiler: str, name: str) -> Path:
    source, program = HERE / f"{name}.c", WORK / name
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        WORK.mkdir(parents=True, exist_ok=True)
        output_of([compiler, "-O2", "-Wall", "-pthread", "-o", program, source])
    return program


def cargo_build(*arguments: str) -> Path:
    cargo = need("cargo", "install Rust, or name a built program with --eagerlink")
    subprocess.run([cargo, "build", "--release", *arguments], cwd=ROOT, check=True)
    return TARGET / "release"


@functools.cache
def eagerlink_program(named: str | None) -> str | Path:
    return named or cargo_build("--bin", "eagerlink") / "eagerlink"


def gid_index(options: Namespace) -> int:
    """The GID that eagerlink uses, so that all take the same route."""
    if options.gid_index is None:
        listing = output_of(
            [eagerlink_program(options.eagerlink), "devices", "--json", "--device", options.device]
        )
        options.gid_index = json.loads(listing)["devices"][0]["gid_index"]
    return int(options.gid_index)


def is_listening(port: int) -> bool:
    # Connecting to find out would use up the server's only accept.
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    text = "".join(table.read_text() for table in tables if table.exists())
    return re.search(rf":{port:04X} 0+:0000 0A ", text) is not None


def client_output(server: Command, client: Command, environment: Environment | None = None) -> str:
    """Runs two commands, each of which takes its TCP port with -p."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(word) for word in [*server, "-p", port]]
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
            output = output_of([*client, "-p", port, "127.0.0.1"], environment)
            process.wait(TIME_LIMIT)
            return output
        finally:
            process.kill()
            process.wait()


class Floor:
    def __init__(self, options: Namespace) -> None:
        self.cpus = options.cpus
        self.program = compile_helper(need("cc", "install a C compiler"), "floor")

    def latency(self) -> float:
        return float(output_of([self.program, "latency", *self.cpus]))

    def bandwidth(self, size: int) -> float:
        return float(output_of([self.program, "bandwidth", self.cpus[0], size]))


class Contender(ABC):
    """A program to time. The docstrings of its subclasses are their lines in --help."""

    path: str | None = None

    def __init__(self, name: str, options: Namespace) -> None:
        self.name, self.options = name, options
        self.on_shm = options.device == "shm"
        self.adapter, _, port = options.device.partition(":")
        self.port = port or "1"

    @abstractmethod
    def version(self) -> str:
        """What exactly is being run."""

    @abstractmethod
    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        """The mean time for one message."""

    def can_run(self, measure: Measure) -> bool:
        return True

    def warmup(self, iterations: int) -> int:
        return max(iterations // 10, FEWEST_ITERATIONS)

    def iterations_for(self, measure: Measure, seconds: float) -> int:
        """How many iterations take about that long, by a short trial."""
        trial = max(
            min(5000 if self.on_shm else 200, (16 << 20) // measure.size), FEWEST_ITERATIONS
        )
        each = self.nanoseconds(measure, trial) * (2 if measure.kind == "latency" else 1)
        return max(int(seconds * 1e9 / each), FEWEST_ITERATIONS)


class Eagerlink(Contender):
    """eagerlink bench, with its default settings"""

    flags: Sequence[str] = ()

    def version(self) -> str:
        return output_of([eagerlink_program(self.options.eagerlink), "--version"]).strip()

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        options = self.options
        command = [
            eagerlink_program(options.eagerlink),
            "bench",
            "bandwidth" if measure.is_bandwidth else measure.kind,
            "--json",
            *self.flags,
            "--device",
            options.device,
            "--cpus",
            ",".join(options.cpus),
            "--sizes",
            measure.size,
            "--iters",
            iterations,
            "--warmup",
            self.warmup(iterations),
            "--memory",
            "registered" if measure.kind == "registered" else "heap",
            *(f"--params={file}" for file in options.params),
        ]
        if options.gid_index is not None:
            command += ["--gid-index", options.gid_index]
        result = json.loads(output_of(command))["results"][0]
        self.path = result["path"]
        return float(result["mean_ns"] if measure.kind == "latency" else 1e9 / result["msgs_per_s"])


class SendChannel(Eagerlink):
    """eagerlink bench --no-eager"""

    flags = ("--no-eager",)


def ucx_environment(contender: Contender) -> Environment:
    if contender.on_shm:
        return {"UCX_TLS": "sm,self"}
    environment = {
        "UCX_TLS": "rc",
        "UCX_NET_DEVICES": f"{contender.adapter}:{contender.port}",
        "UCX_IB_GID_INDEX": str(gid_index(contender.options)),
    }
    if contender.adapter.startswith("rxe"):
        environment |= {"UCX_TLS": "rc_verbs,ud_verbs:aux", "UCX_UD_VERBS_ETH_DGID_CHECK": "n"}
    return environment


class Ucx(Contender):
    """ucx_perftest, tag_lat and tag_bw"""

    @functools.cached_property
    def program(self) -> Path:
        if self.options.ucx_perftest:
            return Path(need(self.options.ucx_perftest, "check --ucx-perftest"))
        program = WORK / "ucx/bin/ucx_perftest"
        if not program.exists():
            installer = shutil.which("mamba") or shutil.which("conda")
            installer = (
                shutil.which("micromamba")
                or installer
                or need(
                    "micromamba", "install it to get UCX from conda-forge, or give --ucx-perftest"
                )
            )
            subprocess.run(
                [
                    installer,
                    "create",
                    "-y",
                    "-p",
                    WORK / "ucx",
                    "--override-channels",
                    "-c",
                    "conda-forge",
                    UCX_PACKAGE,
                ],
                stdout=sys.stderr,
                check=True,
            )
        return program

    def version(self) -> str:
        info = self.program.with_name("ucx_info")
        if not info.exists():
            return str(self.program)
        return "UCX " + find(r"(\d+\.\d+\.\d+)", output_of([info, "-v"]))

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        first, second = self.options.cpus
        test = "tag_lat" if measure.kind == "latency" else "tag_bw"
        client = [
            self.program,
            "-c",
            first,
            "-f",
            "-v",
            "-t",
            test,
            "-s",
            measure.size,
            "-n",
            iterations,
            "-w",
            self.warmup(iterations),
        ]
        output = client_output([self.program, "-c", second], client, ucx_environment(self))
        # The last column, messages a second over the whole run, has the most digits.
        return 1e9 / float(find(r"^ *\d+,.*,([\d.]+)\s*$", output))


class Mpi(Contender):
    """mpi_bench.c under Open MPI."""

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """The MCA parameters that choose a transport."""

    def environment(self) -> Environment:
        return {}

    def version(self) -> str:
        mpirun = need("mpirun", "install Open MPI (Debian: openmpi-bin libopenmpi-dev)")
        return "Open MPI " + find(r"(\d+\.\d+\.\d+)", output_of([mpirun, "--version"]))

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        mpicc = need("mpicc", "install Open MPI's headers (Debian: libopenmpi-dev)")
        command = [
            "mpirun",
            "-np",
            2,
            "--bind-to",
            "none",
            "--oversubscribe",
            "--allow-run-as-root",
        ]
        for setting in {
            "oob_tcp_if_include": "lo",
            "mpi_yield_when_idle": 0,
            **self.settings(),
        }.items():
            command += ["--mca", *setting]
        command += [
            compile_helper(mpicc, "mpi_bench"),
            "latency" if measure.kind == "latency" else "stream",
            measure.size,
            self.warmup(iterations),
            iterations,
            *self.options.cpus,
        ]
        return float(find(r"^([\d.]+)$", output_of(command, self.environment())))


class MpiOb1(Mpi):
    """Open MPI's ob1, over vader on shm and over openib on an adapter"""

    def settings(self) -> dict[str, object]:
        if self.on_shm:
            return {"pml": "ob1", "btl": "self,vader"}
        return {
            "pml": "ob1",
            "btl": "self,openib",
            "btl_openib_allow_ib": 1,
            "btl_openib_if_include": f"{self.adapter}:{self.port}",
        }


class MpiUcx(Mpi):
    """the same MPI program over the UCX that Open MPI was built with"""

    def settings(self) -> dict[str, object]:
        return {"pml": "ucx", "btl": "self", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}

    def environment(self) -> Environment:
        return ucx_environment(self)


class MpiEagerlink(Mpi):
    """the same MPI program over eagerlink's libfabric provider"""

    @functools.cached_property
    def directory(self) -> Path:
        if self.options.eagerlink:
            return Path(self.options.eagerlink).resolve().parent
        return cargo_build("--package", "eagerlink-ofi")

    def settings(self) -> dict[str, object]:
        return {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "eagerlink", "btl": "self"}

    def environment(self) -> Environment:
        return {"FI_PROVIDER_PATH": str(self.directory), "EAGERLINK_DEVICE": self.options.device}


class Perftest(Contender):
    """These programs match no tags."""

    verb: str

    def can_run(self, measure: Measure) -> bool:
        return measure.kind != "bandwidth"

    def program(self, suffix: str) -> str:
        if self.on_shm:
            raise Failure(f"{self.name} needs an adapter; name one with --device")
        return need(f"ib_{self.verb}_{suffix}", "install perftest")

    def version(self) -> str:
        return f"perftest's {Path(self.program('lat')).name} and _bw"

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        is_latency = measure.kind == "latency"
        command = [
            self.program("lat" if is_latency else "bw"),
            "-F",
            "-d",
            self.adapter,
            "-i",
            self.port,
            "-x",
            gid_index(self.options),
            "-s",
            measure.size,
            "-n",
            iterations,
        ]
        client, server = (["taskset", "-c", cpu, *command] for cpu in self.options.cpus)
        row = find(
            rf"^ *({measure.size}\s+{iterations}\s.*)", client_output(server, client)
        ).split()
        # The columns are t_avg in microseconds, and the average bandwidth in MiB a second or,
        # where that has too few digits, the rate in millions.
        if is_latency:
            return float(row[5]) * 1e3
        return (
            1e9 * measure.size / (float(row[3]) * 2**20)
            if measure.is_bandwidth
            else 1e3 / float(row[4])
        )


class IbWrite(Perftest):
    """ib_write_lat and ib_write_bw: bare RDMA writes, on an adapter"""

    verb = "write"


class IbSend(Perftest):
    """ib_send_lat and ib_send_bw: bare sends, on an adapter"""

    verb = "send"


CONTENDERS: dict[str, type[Contender]] = {
    "eagerlink": Eagerlink,
    "send-recv": SendChannel,
    "ucx": Ucx,
    "mpi-ob1": MpiOb1,
    "mpi-ucx": MpiUcx,
    "mpi-eagerlink": MpiEagerlink,
    "ib-write": IbWrite,
    "ib-send": IbSend,
}
