#!/usr/bin/env python3
"""Print a fat-tree of two or three levels as a net file for ibsim.

Two levels: every leaf is cabled to every spine.
Three levels (--pods above 1): that shape repeats in each pod, and spine number j
of every pod is cabled to the j-th group of --cores core switches.

host0000 comes first, so programs run there unless SIM_HOST names another node.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

FIRST_CA_GUID = 0x0002C90300100000
FIRST_SWITCH_GUID = 0x0002C90300200000
# ibsim gives port n the node's GUID plus n.
GUID_STEP = 16


@dataclass(eq=False)
class Node:
    name: str
    guid: int
    is_switch: bool
    port_count: int
    # The far node and its port, for port 1 and up.
    links: list[tuple["Node", int]] = field(default_factory=list)


@dataclass
class Subnet:
    radix: int
    hosts: list[Node] = field(default_factory=list)
    switches: list[Node] = field(default_factory=list)

    def add_host(self, name: str, port_count: int) -> Node:
        guid = FIRST_CA_GUID + GUID_STEP * len(self.hosts)
        self.hosts.append(Node(name, guid, is_switch=False, port_count=port_count))
        return self.hosts[-1]

    def add_switch(self, name: str) -> Node:
        guid = FIRST_SWITCH_GUID + GUID_STEP * len(self.switches)
        self.switches.append(Node(name, guid, is_switch=True, port_count=self.radix))
        return self.switches[-1]


def cable(a: Node, b: Node) -> None:
    for node in (a, b):
        if len(node.links) == node.port_count:
            advice = "raise --radix" if node.is_switch else "name it only once"
            sys.exit(f"{node.name} has no free port: {advice}")
    a.links.append((b, len(b.links) + 1))
    b.links.append((a, len(a.links)))


def build(shape: argparse.Namespace) -> Subnet:
    subnet = Subnet(shape.radix)
    dual = {*shape.dual_down, *shape.dual_island, *shape.dual_same}
    host_count = shape.pods * shape.leaves * shape.hosts
    if any(not 0 <= number < host_count for number in dual):
        sys.exit(f"host numbers run from 0 to {host_count - 1}")

    def add_row(kind: str, row: int, length: int) -> list[Node]:
        numbers = range(row * length, (row + 1) * length)
        return [subnet.add_switch(f"{kind}{number:03}") for number in numbers]

    all_leaves: list[Node] = []
    spines_by_pod: list[list[Node]] = []
    for pod in range(shape.pods):
        leaves = add_row("leaf", pod, shape.leaves)
        spines = add_row("spine", pod, shape.spines)
        for leaf in leaves:
            for _ in range(shape.hosts):
                number = len(subnet.hosts)
                port_count = 2 if number in dual else 1
                cable(subnet.add_host(f"host{number:04}", port_count), leaf)
            for spine in spines:
                cable(leaf, spine)
        all_leaves += leaves
        spines_by_pod.append(spines)
    if shape.pods > 1:
        for group in range(shape.spines):
            for core in add_row("core", group, shape.cores):
                for spines in spines_by_pod:
                    cable(spines[group], core)

    for number in shape.dual_same:
        next_leaf = all_leaves[(number // shape.hosts + 1) % len(all_leaves)]
        cable(subnet.hosts[number], next_leaf)
    if shape.dual_island:
        island = subnet.add_switch("island")
        for number in shape.dual_island:
            cable(subnet.hosts[number], island)
        cable(subnet.add_host("islandhost", 1), island)
    return subnet


def record(node: Node, rate: str) -> Iterator[str]:
    kind, key = ("Switch", "switchguid") if node.is_switch else ("Ca", "caguid")
    yield "vendid=0x2c9"
    yield f"sysimgguid={node.guid:#x}"
    yield f"{key}={node.guid:#x}"
    yield f'{kind}\t{node.port_count} "{node.name}"'
    # ibsim takes the width and speed from a comment like those of ibnetdiscover.
    own_lid = "" if node.is_switch else "lid 0 lmc 0 "
    for port, (peer, peer_port) in enumerate(node.links, start=1):
        comment = f'{own_lid}"{peer.name}" lid 0 {rate}'
        yield f'[{port}]\t"{peer.name}"[{peer_port}]\t# {comment}'
    yield ""


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default, meaning in (
        ("--pods", 1, "more than 1 adds a level of cores"),
        ("--leaves", 4, "leaves in each pod"),
        ("--spines", 2, "spines in each pod"),
        ("--cores", 2, "cores above each spine"),
        ("--hosts", 4, "hosts on each leaf"),
        ("--radix", 8, "ports of each switch"),
    ):
        parser.add_argument(
            flag, type=positive, default=default, help=f"{meaning} ({default})"
        )
    parser.add_argument("--rate", default="4xEDR", help="of every link (4xEDR)")
    for flag, fate in (
        ("--dual-down", "is not cabled"),
        ("--dual-island", "goes to a switch in another subnet"),
        ("--dual-same", "goes to the next leaf"),
    ):
        parser.add_argument(
            flag,
            type=int,
            nargs="+",
            default=[],
            metavar="HOST",
            help=f"hosts whose second port {fate}",
        )
    return parser.parse_args()


def main() -> None:
    shape = parse_arguments()
    subnet = build(shape)
    print(f"# fat-tree.py {' '.join(sys.argv[1:])}\n")
    for node in subnet.hosts + subnet.switches:
        print("\n".join(record(node, shape.rate)))


if __name__ == "__main__":
    main()
