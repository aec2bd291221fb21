"""The commands with their arguments, flags, defaults and choices, from their help."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# The start of a flag's or an argument's entry. Its description may be on the next line.
ENTRY = re.compile(r"^ {2,6}((?:-\w, )?--?[\w-]+\S*(?: [<\[]\S+)*|[<\[][A-Z]\S*)", re.MULTILINE)
FACT = re.compile(r"\[(?:default|possible values|env|alias|aliases): [^\]]*\]")


def listing(program: Path) -> list[str]:
    return list(lines(program, []))


def lines(program: Path, command: list[str]) -> Iterator[str]:
    text = subprocess.check_output([program, *command, "-h"], text=True)
    name = " ".join([program.name, *command])
    usage = re.findall(r"^Usage: (.*)", text, re.MULTILINE)
    if not usage:
        raise ValueError(f"the help of `{name}` has no usage line")
    yield usage[0]
    pieces = ENTRY.split(text)[1:]
    for entry, description in sorted(zip(pieces[::2], pieces[1::2])):
        if entry != "-h, --help":
            yield " ".join([f"{name}:", entry, *FACT.findall(" ".join(description.split()))])
    section = "".join(re.findall(r"^Commands:\n((?:.+\n)+)", text, re.MULTILINE))
    for child in sorted(re.findall(r"^  (\S+)", section, re.MULTILINE)):
        if child != "help":
            yield from lines(program, [*command, child])
