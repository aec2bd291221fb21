"""The rows of scripts/compare: the work of each, and the ratio that is required of it."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass, field, replace
from typing import Literal

K, M = 1 << 10, 1 << 20
SUFFIXES = {"": 1, "K": K, "M": M, "G": 1 << 30}


@dataclass(frozen=True)
class Measure:
    name: str
    summary: str
    pattern: Literal["latency", "stream", "exchange", "allreduce"]
    sizes: tuple[int, ...]
    # By size: the most for a time, and the least for a rate.
    required: dict[int, float] = field(default_factory=dict)
    unit: Literal["time", "rate", "bandwidth"] = "time"
    posted: bool = True
    any_source: bool = False
    touch: bool = False
    registered: bool = False
    window: int = 1
    op: Literal["tag", "put", "fetch-add"] = "tag"
    # As `required`, for the native Open MPI component. Under MPI, that one is for the provider.
    required_native: dict[int, float] = field(default_factory=dict)
    size: int = 0

    @property
    def is_for_mpi(self) -> bool:
        return self.name.startswith("mpi-")

    @property
    def legs(self) -> int:
        """How many of the reported times make one iteration."""
        return 2 if self.pattern == "latency" and self.op != "fetch-add" else 1

    def figure(self, nanoseconds: float) -> float:
        """The figure that this measure quotes, from the time for one iteration."""
        if self.unit == "time":
            return nanoseconds
        return 1e9 / nanoseconds * (self.size if self.unit == "bandwidth" else 1)

    def show(self, figure: float) -> str:
        if self.unit == "time":
            return f"{figure:,.0f} ns"
        if self.unit == "bandwidth":
            return f"{figure / 1e9:.2f} GB/s" if figure >= 1e9 else f"{figure / 1e6:.1f} MB/s"
        return f"{figure / 1e6:.2f} M/s" if figure >= 1e6 else f"{figure / 1e3:.1f} k/s"

    def meets(self, ratio: float, required: float) -> bool:
        return ratio <= required if self.unit == "time" else ratio >= required

    def __str__(self) -> str:
        suffix = next(suffix for suffix in ("G", "M", "K", "") if self.size % SUFFIXES[suffix] == 0)
        return f"{self.name}:{self.size // SUFFIXES[suffix]}{suffix}"


# fmt: off
MEASURES = {measure.name: measure for measure in [
    Measure("latency", "a ping-pong; the receive is posted first, for any peer",
            "latency", (8, 4 * K), {8: 0.9, 4 * K: 1.0}, any_source=True),
    Measure("latency-blocking", "a ping-pong of blocking calls that name the peer",
            "latency", (8, 4 * K), {8: 0.9, 4 * K: 1.0}, posted=False),
    Measure("latency-any", "a ping-pong of blocking calls, for any peer",
            "latency", (8,), {8: 0.9}, posted=False, any_source=True),
    Measure("exchange", "both ends post, send and wait at once",
            "exchange", (8,), {8: 1.1}),
    Measure("rate", "64 posted receives and 64 started sends, then a reply",
            "stream", (8,), {8: 1.3}, "rate", window=64),
    Measure("rate-blocking", "a stream of blocking calls",
            "stream", (8,), {8: 1.5}, "rate", posted=False),
    Measure("put", "a ping-pong of started puts, each seen by polling the window",
            "latency", (8,), {8: 1.0}, op="put"),
    Measure("put-blocking", "the same with blocking puts",
            "latency", (8,), {8: 1.0}, op="put", posted=False),
    Measure("fetch-add", "one started fetch-and-add after another",
            "latency", (8,), {8: 1.0}, op="fetch-add"),
    Measure("fetch-add-blocking", "the same with blocking calls",
            "latency", (8,), {8: 1.0}, op="fetch-add", posted=False),
    Measure("bandwidth", "a posted stream on one buffer of heap memory",
            "stream", (M,), unit="bandwidth"),
    Measure("registered", "the same on a registered buffer",
            "stream", (M,), unit="bandwidth", registered=True),
    Measure("mpi-latency", "a ping-pong of MPI_Send and MPI_Recv",
            "latency", (8,), {8: 1.1}, posted=False, required_native={8: 0.9}),
    Measure("mpi-rate", "64 MPI_Irecv and 64 MPI_Isend, then a reply",
            "stream", (8,), {8: 2.0}, window=64, required_native={8: 0.9}),
    Measure("mpi-swap", "MPI_Irecv and MPI_Isend at both ends",
            "exchange", (8,), {8: 1.4}, required_native={8: 0.9}),
    Measure("mpi-allreduce", "MPI_Allreduce, a sum of 64-bit words",
            "allreduce", (8,), {8: 1.3}, required_native={8: 0.9}),
    Measure("mpi-pingpong", "as mpi-latency, and payloads are written and read",
            "latency", (M,), {M: 1.05}, posted=False, touch=True, required_native={M: 1.0}),
    Measure("mpi-stream", "as mpi-rate with a window of 16, written and read",
            "stream", (64 * K, M), {64 * K: 1.05, M: 1.05}, touch=True, window=16,
            required_native={64 * K: 1.0, M: 1.0}),
    Measure("mpi-exchange", "as mpi-swap, written and read",
            "exchange", (M,), {M: 1.05}, touch=True, required_native={M: 1.0}),
]}
# fmt: on

GROUPS = {
    "small": "latency latency-blocking latency-any exchange rate rate-blocking",
    "one-sided": "put put-blocking fetch-add fetch-add-blocking",
    "mpi-small": "mpi-latency mpi-rate mpi-swap mpi-allreduce",
    "mpi-long": "mpi-pingpong mpi-stream mpi-exchange",
    "mpi": "mpi-small mpi-long",
    "sweep": "latency:" + ",".join(str(1 << power) for power in range(23)),
}


def parse_size(text: str) -> int:
    parts = re.fullmatch(r"([1-9]\d*)([KMG]?)", text.upper())
    if not parts:
        raise ArgumentTypeError(f"{text!r} is not a size such as 8, 4K or 1M")
    return int(parts[1]) * SUFFIXES[parts[2]]


def parse_measures(text: str) -> list[Measure]:
    """A group, or a measure with its sizes."""
    if text in GROUPS:
        return [measure for member in GROUPS[text].split() for measure in parse_measures(member)]
    name, _, listed = text.partition(":")
    if name not in MEASURES:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join([*MEASURES, *GROUPS])}")
    sizes = map(parse_size, listed.split(",")) if listed else MEASURES[name].sizes
    if listed and MEASURES[name].op != "tag":
        raise ArgumentTypeError(f"{name} is of 8 bytes, and takes no sizes")
    return [replace(MEASURES[name], size=size) for size in sizes]
