#!/usr/bin/env python3
"""usage: where.py NAME TRACE. Averages a probe's trace by function, in the order of first entry."""
import os
import subprocess
import sys
from collections import Counter, defaultdict


def functions(path: str, offsets: list[str]) -> dict[str, str]:
    """Offset to name. A library without a symbol table is named as a whole."""

    def output(*argv: str) -> str:
        return subprocess.run(argv, capture_output=True, text=True, check=False).stdout

    if ".symtab" not in output("readelf", "-SW", path):
        return dict.fromkeys(offsets, os.path.basename(path))
    names = output("addr2line", "-fC", "-e", path, *offsets).splitlines()[::2]
    return dict(zip(offsets, names))


def main(name: str, trace: str) -> None:
    calls: Counter[str] = Counter()
    steps: Counter[tuple[str, ...]] = Counter()
    label = ""
    with open(trace, encoding="utf-8") as file:
        for line in file:
            fields = line.rstrip("\n").split("\t")
            if len(fields) == 1:
                label = fields[0]
                calls[label] += 1
            else:
                steps[(label, *fields)] += 1
    offsets: defaultdict[str, set[str]] = defaultdict(set)
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for _, path, offset in steps:
        offsets[path].add(offset)
    names = {path: functions(path, sorted(found)) for path, found in offsets.items()}
    for (label, path, offset), times in steps.items():
        totals[label][names[path][offset]] += times / calls[label]
    for label, means in totals.items():
        print(f"{name} {label}: {sum(means.values()):.1f}")
        for function, mean in means.items():
            print(f"{mean:8.1f}  {function}")


main(*sys.argv[1:])
