#!/usr/bin/env python3
"""usage: within.py FIGURES LIMITS. A limit's key is the figures that it adds up, joined by `+`."""

import json
import sys
from pathlib import Path


def main(figures_file: str, limits_file: str) -> None:
    figures, limits = (json.loads(Path(name).read_bytes()) for name in (figures_file, limits_file))
    excesses = []
    for case, its_limits in limits.items():
        path = "eager-rdma" if case.startswith("ring") else "send-recv"
        if figures[case]["path"] != path:
            excesses.append(f"{case}: the messages went by {figures[case]['path']}")
        for key, limit in its_limits.items():
            total = sum(figures[case][name] for name in key.split("+"))
            if total > limit:
                excesses.append(f"{case}: {key} is {total}, and the limit is {limit}")
    if excesses:
        sys.exit("\n".join(excesses))


main(*sys.argv[1:])
