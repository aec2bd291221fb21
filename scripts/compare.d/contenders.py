"""How to run and read each program that scripts/compare times."""

import functools
import json
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from measures import Measure
from programs import (
    ROOT,
    Command,
    Environment,
    Failure,
    client_output,
    compile_helper,
    eagerlink_program,
    find,
    has_open_mpi_4,
    linked_with,
    need,
    output_of,
    peer_program,
)

FEWEST_ITERATIONS = 20


@dataclass(frozen=True)
class Sample:
    """One short run."""

    nanoseconds: float
    # Just before and just after it.
    floors: tuple[float, float]


def gid_index(options: Namespace) -> int:
    """The GID that eagerlink uses, so that all take the same route."""
    if options.gid_index is None:
        listing = output_of(
            [eagerlink_program(options.eagerlink), "devices", "--json", "--device", options.device]
        )
        options.gid_index = json.loads(listing)["devices"][0]["gid_index"]
    return int(options.gid_index)


@functools.cache
def floor_program() -> Path:
    return compile_helper("floor")


def floor(*arguments: object) -> float:
    return float(output_of([floor_program(), *arguments]))


def warmup(iterations: int) -> int:
    return max(iterations // 10, FEWEST_ITERATIONS)


class Contender(ABC):
    """A program to time. The docstrings of its subclasses are their lines in --help."""

    path: str | None = None
    ops: Sequence[str] = ("tag", "put", "fetch-add")

    def __init__(self, name: str, options: Namespace) -> None:
        self.name, self.options = name, options
        self.on_shm = options.device == "shm"
        self.adapter, _, port = options.device.partition(":")
        self.port = port or "1"

    @abstractmethod
    def version(self) -> str:
        """What exactly is being run."""

    @abstractmethod
    def sample(self, measure: Measure, iterations: int) -> Sample:
        """The mean time for one iteration."""

    def can_run(self, measure: Measure) -> bool:
        return measure.pattern != "allreduce" and measure.op in self.ops

    def iterations_for(self, measure: Measure, seconds: float) -> int:
        """How many iterations take about that long, by a short trial."""
        fewest = max(FEWEST_ITERATIONS, 2 * measure.window)
        trial = max(min(5000 if self.on_shm else 200, (16 << 20) // measure.size), fewest)
        each = self.sample(measure, trial).nanoseconds * measure.legs
        return max(int(seconds * 1e9 / each), fewest)


class Tool(Contender):
    """A program that does not measure the floor itself."""

    @abstractmethod
    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        """The mean time for one iteration."""

    def sample(self, measure: Measure, iterations: int) -> Sample:
        before = floor("latency", *self.options.cpus)
        nanoseconds = self.nanoseconds(measure, iterations)
        return Sample(nanoseconds, (before, floor("latency", *self.options.cpus)))


class Patterns(Contender):
    """A program built on patterns.h."""

    @abstractmethod
    def command(self) -> Command:
        """What starts both ranks."""

    @abstractmethod
    def environment(self) -> Environment:
        """The variables that choose the device."""

    def sample(self, measure: Measure, iterations: int) -> Sample:
        words = {
            "posted": measure.posted,
            "any-source": measure.any_source,
            "touch": measure.touch,
            "registered": measure.registered,
        }
        counts = [measure.size, warmup(iterations), iterations]
        pattern = measure.pattern if measure.op == "tag" else measure.op
        command = [*self.command(), pattern, *counts, *self.options.cpus, "floor"]
        command += [f"window={measure.window}", *(word for word in words if words[word])]
        output = output_of(command, self.environment())
        self.path = find(r"^path (.*)", output) if "\npath " in output else None
        nanoseconds, before, after = map(float, find(r"^([\d.]+ [\d.]+ [\d.]+)$", output).split())
        return Sample(nanoseconds, (before, after))


class Eagerlink(Tool):
    """eagerlink bench: the safe Rust API"""

    flags: Sequence[str] = ()

    def version(self) -> str:
        return output_of([eagerlink_program(self.options.eagerlink), "--version"]).strip()

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        options = self.options
        test = {
            "latency": ["latency"],
            "stream": ["rate", f"--window={measure.window}"],
            "exchange": ["alltoall", "--ranks=2", "--sleep-after=10s"],
        }
        command = [
            eagerlink_program(options.eagerlink),
            "bench",
            *test[measure.pattern],
            "--json",
            *self.flags,
            f"--device={options.device}",
            f"--cpus={','.join(options.cpus)}",
            f"--op={measure.op}",
            f"--sizes={measure.size}",
            f"--iters={iterations}",
            f"--warmup={warmup(iterations)}",
            f"--calls={'posted' if measure.posted else 'blocking'}",
            f"--memory={'registered' if measure.registered else 'heap'}",
            *["--any-source"] * measure.any_source,
            *["--touch"] * measure.touch,
            *(f"--params={file}" for file in options.params),
        ]
        if options.gid_index is not None:
            command += ["--gid-index", options.gid_index]
        result = json.loads(output_of(command))["results"][0]
        self.path = result["path"]
        if measure.pattern == "latency":
            return float(result["mean_ns"])
        return (2e9 if measure.pattern == "exchange" else 1e9) / float(result["msgs_per_s"])


class SendChannel(Eagerlink):
    """eagerlink bench --no-eager"""

    flags = ("--no-eager",)


def eagerlink_environment(options: Namespace) -> Environment:
    files = {"EAGERLINK_PARAMS": ":".join(options.params)} if options.params else {}
    return {"EAGERLINK_DEVICE": options.device, **files}


class C(Patterns):
    """the same loops on eagerlink's C library"""

    @functools.cached_property
    def program(self) -> Path:
        library = linked_with(eagerlink_program(self.options.eagerlink).parent, "eagerlink")
        return compile_helper("c_bench", f"-I{ROOT}/bindings/c/include", *library)

    def version(self) -> str:
        return output_of([eagerlink_program(self.options.eagerlink), "--version"]).strip()

    def command(self) -> Command:
        return [self.program]

    def environment(self) -> Environment:
        index = self.options.gid_index
        gid = {} if index is None else {"BENCH_GID_INDEX": str(index)}
        return eagerlink_environment(self.options) | gid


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


def ucx_perftest(options: Namespace) -> Path:
    if options.ucx_perftest:
        return Path(need(options.ucx_perftest, "check --ucx-perftest"))
    return peer_program(options.prefix, "ucx_perftest")


def ucx_version(options: Namespace) -> str:
    info = ucx_perftest(options).with_name("ucx_info")
    return "UCX " + (find(r"(\d+\.\d+\.\d+)", output_of([info, "-v"])) if info.exists() else "?")


class Ucx(Tool):
    """ucx_perftest: tag_bw for a stream, ucp_put_lat, ucp_fadd, and otherwise tag_lat"""

    def version(self) -> str:
        return ucx_version(self.options)

    def can_run(self, measure: Measure) -> bool:
        return super().can_run(measure) and not measure.touch

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        program, (first, second) = ucx_perftest(self.options), self.options.cpus
        tag_test = "tag_bw" if measure.pattern == "stream" else "tag_lat"
        test = {"tag": tag_test, "put": "ucp_put_lat", "fetch-add": "ucp_fadd"}[measure.op]
        client = [program, "-c", first, "-f", "-v", "-t", test, "-s", measure.size]
        client += ["-n", iterations, "-w", warmup(iterations)]
        output = client_output([program, "-c", second], client, ucx_environment(self))
        # The last column, messages a second over the whole run, has the most digits.
        return 1e9 / float(find(r"^ *\d+,.*,([\d.]+)\s*$", output))


class Ucp(Patterns):
    """the same loops as c, on UCX's UCP API"""

    @functools.cached_property
    def program(self) -> Path:
        prefix = ucx_perftest(self.options).parent.parent
        libraries = linked_with(prefix / "lib", "ucp", "ucs")
        return compile_helper("ucp_bench", "-isystem", prefix / "include", *libraries)

    def version(self) -> str:
        return ucx_version(self.options)

    def command(self) -> Command:
        return [self.program]

    def environment(self) -> Environment:
        return ucx_environment(self)


class Mpi(Patterns):
    """mpi_bench.c under Open MPI."""

    ops = ("tag",)

    @abstractmethod
    def settings(self) -> dict[str, object]:
        """The MCA parameters that choose a transport."""

    def tool(self, name: str) -> Path:
        return peer_program(self.options.prefix, name)

    def can_run(self, measure: Measure) -> bool:
        return measure.op in self.ops

    @functools.cached_property
    def program(self) -> Path:
        return compile_helper("mpi_bench", compiler=self.tool("mpicc"), suffix=f"-{self.release}")

    @functools.cached_property
    def release(self) -> str:
        output = output_of([self.tool("mpirun"), "--version"])
        return find(r"(\d+\.\d+\.\d+)", output)

    def version(self) -> str:
        return f"Open MPI {self.release}"

    def command(self) -> Command:
        command: list[object] = [self.tool("mpirun"), "-np", 2]
        command += ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
        settings = {"mpi_yield_when_idle": 0, **self.settings()}
        # Open MPI 5 needs no such channel on one host, and refuses to put it on the loopback.
        if self.release.startswith("4."):
            settings["oob_tcp_if_include"] = "lo"
        for setting in settings.items():
            command += ["--mca", *setting]
        return [*command, self.program]


class MpiOb1(Mpi):
    """the same loops under Open MPI's ob1: its shared memory, or 4.1's openib on an adapter"""

    def settings(self) -> dict[str, object]:
        if self.on_shm:
            # Open MPI 5 calls it sm, and still takes this name.
            return {"pml": "ob1", "btl": "self,vader"}
        return {
            "pml": "ob1",
            "btl": "self,openib",
            "btl_openib_allow_ib": 1,
            "btl_openib_if_include": f"{self.adapter}:{self.port}",
        }

    def environment(self) -> Environment:
        return {}


class MpiUcx(Mpi):
    """the same MPI program over the UCX that Open MPI was built with"""

    def settings(self) -> dict[str, object]:
        return {"pml": "ucx", "btl": "self", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}

    def environment(self) -> Environment:
        return ucx_environment(self)


class MpiEagerlink(Mpi):
    """the same MPI program over eagerlink's libfabric provider"""

    def settings(self) -> dict[str, object]:
        return {"pml": "cm", "mtl": "ofi", "mtl_ofi_provider_include": "eagerlink", "btl": "self"}

    def environment(self) -> Environment:
        folder = eagerlink_program(self.options.eagerlink).parent
        provider = {"FI_PROVIDER_PATH": str(folder), "FI_PROVIDER": "eagerlink"}
        return eagerlink_environment(self.options) | provider


class Mpi4(Mpi):
    """mpi_bench.c under the system's Open MPI 4.1."""

    def tool(self, name: str) -> Path:
        if not has_open_mpi_4():
            raise Failure(f"{self.name} needs Open MPI 4.1 in PATH; install libopenmpi-dev")
        return Path(need(name, "install libopenmpi-dev"))


class MpiNative(Mpi4):
    """the same MPI program over eagerlink's component, under the system's Open MPI 4.1"""

    @functools.cached_property
    def folder(self) -> Path:
        libraries = eagerlink_program(self.options.eagerlink).parent
        output_of([ROOT / "bindings/openmpi/build", "--from", libraries])
        return libraries / "openmpi"

    def settings(self) -> dict[str, object]:
        path = f"SYSTEM_DEFAULT:{self.folder}"
        return {"pml": "eagerlink", "btl": "self", "mca_base_component_path": path}

    def environment(self) -> Environment:
        return eagerlink_environment(self.options)


class Mpi4Ob1(Mpi4, MpiOb1):
    """mpi-ob1 under the system's Open MPI 4.1"""


class Mpi4Ucx(Mpi4, MpiUcx):
    """mpi-ucx under the system's Open MPI 4.1, with the UCX of --prefix in place of its own"""

    def command(self) -> Command:
        *launcher, program = super().command()
        folder = ucx_perftest(self.options).parent.parent / "lib"
        libraries = (str(folder / f"lib{name}.so.0") for name in ("ucp", "uct", "ucs", "ucm"))
        return [*launcher, "-x", f"LD_PRELOAD={':'.join(libraries)}", program]


class Perftest(Tool):
    """These programs match no tags."""

    verb: str
    ops = ("tag",)

    def can_run(self, measure: Measure) -> bool:
        on_heap = measure.unit == "bandwidth" and not measure.registered
        is_other = on_heap or measure.touch or measure.pattern == "exchange"
        return super().can_run(measure) and not is_other

    def program(self, suffix: str) -> str:
        if self.on_shm:
            raise Failure(f"{self.name} needs an adapter; name one with --device")
        return need(f"ib_{self.verb}_{suffix}", "install perftest")

    def version(self) -> str:
        return f"perftest's {Path(self.program('lat')).name} and _bw"

    def nanoseconds(self, measure: Measure, iterations: int) -> float:
        is_latency = measure.pattern == "latency"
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
            if measure.unit == "bandwidth"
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
    "c": C,
    "send-recv": SendChannel,
    "ucx": Ucx,
    "ucp": Ucp,
    "mpi-ob1": MpiOb1,
    "mpi-ucx": MpiUcx,
    "mpi-eagerlink": MpiEagerlink,
    "mpi-native": MpiNative,
    "mpi4-ob1": Mpi4Ob1,
    "mpi4-ucx": Mpi4Ucx,
    "ib-write": IbWrite,
    "ib-send": IbSend,
}
