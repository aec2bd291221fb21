"""The C ABI: what the libraries export, and the header with the layout that a compiler gives it."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def listing(header: Path, library: Path, provider: Path) -> list[str]:
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)
    macros = re.findall(r"^#define \w+[ (].*\S", text, re.MULTILINE)
    code = " ".join(re.sub(r'^(#.*|extern "C" \{|\} *)$', "", text, flags=re.MULTILINE).split())
    structure = r"typedef struct (\w+) \{(.*?)\} \w+;"
    rest = [part.strip() for part in re.sub(structure, "", code).split(";") if part.strip()]
    functions = {re.findall(r"(\w+)\(", part)[0]: part for part in rest if "(" in part}
    if unmatched := set(functions) ^ set(symbols(library)):
        raise ValueError(f"only one of {header.name} and {library.name} has {', '.join(sorted(unmatched))}")
    return [
        *(f"soname {name}" for name in re.findall(r"soname: \[(.*)\]", output("readelf", "-d", library))),
        *sorted(macros),
        *sorted(part for part in rest if "(" not in part),
        *layouts(header, sorted(re.findall(structure, code))),
        *(functions[name] for name in sorted(functions)),
        *(f"provider exports {name}" for name in symbols(provider)),
    ]


def broken(old: list[str], new: list[str]) -> list[str]:
    """The lines of `old` that a program linked against its soname would miss in `new`."""

    def binary(line: str) -> str:
        """Without the names of parameters and fields, which no built program holds."""
        return re.sub(r"\w+$" if line.startswith("struct ") and " at " in line else r"\w+(?=[,)])", "", line)

    def soname(lines: list[str]) -> list[str]:
        return [line for line in lines if line.startswith("soname ")]

    if soname(old) != soname(new):
        return []
    kept = set(map(binary, new))
    source_only = ("# ", "#define EAGERLINK_INIT", "provider ")
    return [line for line in old if not line.startswith(source_only) and binary(line) not in kept]


def symbols(library: Path) -> list[str]:
    return sorted(output("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split())


def layouts(header: Path, structures: list[tuple[str, str]]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layout.c"), Path(folder, "layout")
        source.write_text(f"#include <stdio.h>\nint main(void) {{\n{''.join(printers(structures))}}}\n")
        output("cc", "-include", header, source, "-o", program)
        return output(program).splitlines()


def printers(structures: list[tuple[str, str]]) -> Iterator[str]:
    for name, body in structures:
        yield f'printf("struct {name}: size %zu, alignment %zu\\n", sizeof({name}), _Alignof({name}));\n'
        for field in filter(None, map(str.strip, body.split(";"))):
            member = re.findall(r"\w+", field.split("[")[0])[-1]
            yield f'printf("struct {name} at %zu: {field}\\n", offsetof({name}, {member}));\n'
