"""The Rust API, one line an item, from rustdoc's JSON."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

Json = Any

FORMAT_VERSION = 57
STANDARD_CRATES = {"std", "core", "alloc"}
# Standard names that mean one thing without their module.
SHORT = set(
    """AsMut AsRef Box Clone Copy Debug Default Display Drop Duration Eq Fn FnMut FnOnce From Hash
    Into IntoIterator Iterator Option Ord PartialEq PartialOrd RefUnwindSafe Send Sized String Sync
    TryFrom Unpin UnwindSafe Vec""".split()
)
# Stable Rust cannot name these.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


def listing(crate: Json) -> list[str]:
    if crate.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"this rustdoc writes JSON format {crate.get('format_version')}, and only format "
            f"{FORMAT_VERSION}, of Rust 1.95, can be read: set RUSTUP_TOOLCHAIN=1.95"
        )
    return list(Surface(crate).lines())


def variant(value: Json) -> tuple[str, Json]:
    """The name and content of a serialised enum."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def enclosed(before: str, parts: Iterable[str], after: str = "", separator: str = ", ") -> str:
    text = separator.join(parts)
    return f"{before}{text}{after}" if text else ""


def attributes(item: Json) -> str:
    found = ["deprecated"] if item["deprecation"] else []
    for kind, content in map(variant, item["attrs"]):
        if kind == "non_exhaustive":
            found.append(kind)
        elif kind == "repr":
            found.append(enclosed("repr(", (str(part) for part in content.values() if part), ")"))
    return "".join(f"#[{name}] " for name in found)


class Surface:
    def __init__(self, crate: Json) -> None:
        self.index = {int(key): item for key, item in crate["index"].items()}
        self.origins = {int(key): entry["path"] for key, entry in crate["paths"].items()}
        self.exports = sorted(self.exported(crate["root"], ()))
        self.names: dict[int, str] = {}
        for module, name, key in self.exports:
            self.names.setdefault(key, "::".join((*module, name)))

    def exported(self, key: int, module: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, int]]:
        for child in self.index[key]["inner"]["module"]["items"]:
            name = self.index[child]["name"]
            if use := self.index[child]["inner"].get("use"):
                name, child = use["name"], use["id"]
                if use["is_glob"]:
                    yield from self.exported(child, module)
                    continue
            yield module, name, child
            if child in self.index and "module" in self.index[child]["inner"]:
                yield from self.exported(child, (*module, name))

    def lines(self) -> Iterator[str]:
        for module, name, key in self.exports:
            path = "::".join((*module, name))
            if key not in self.index:
                yield f"use {'::'.join(self.origins[key])} as {path}"
            elif path != self.names[key]:
                yield f"use {self.names[key]} as {path}"
            else:
                yield from self.item(self.index[key], path)

    def item(self, item: Json, path: str) -> Iterator[str]:
        kind, inner = variant(item["inner"])
        marks = attributes(item)
        generics = inner.get("generics") if isinstance(inner, dict) else None
        params, where = self.generics(generics) if generics else ("", "")
        match kind:
            case "module":
                yield f"mod {path}"
            case "struct" | "variant":
                shape, fields = self.fields(inner["kind"], path)
                value = f" = {inner['discriminant']['value']}" if inner.get("discriminant") else ""
                yield f"{marks}{kind} {path}{params}{shape}{value}{where}"
                yield from fields
                yield from self.impls(inner.get("impls", []), item["id"])
            case "enum":
                yield f"{marks}enum {path}{params}{where}"
                yield from self.members(inner["variants"], path)
                yield from self.impls(inner["impls"], item["id"])
            case "struct_field":
                yield f"{marks}field {path}: {self.type(inner)}"
            case "trait":
                unsafe = "unsafe " if inner["is_unsafe"] else ""
                dyn = " (dyn compatible)" if inner["is_dyn_compatible"] else ""
                yield f"{marks}{unsafe}trait {path}{params}{self.bounds(inner['bounds'], ': ')}{where}{dyn}"
                yield from sorted(self.members(inner["items"], path))
                yield from self.impls(inner["implementations"], item["id"])
            case "function":
                words = "".join(f"{w} " for w in ("const", "async", "unsafe") if inner["header"][f"is_{w}"])
                required = "" if inner["has_body"] else " (required)"
                yield f"{marks}{words}fn {path}{params}{self.signature(inner['sig'])}{where}{required}"
            case "constant":
                value = inner["const"]["value"] or inner["const"]["expr"]
                yield f"{marks}const {path}: {self.type(inner['type'])} = {value}"
            case "assoc_const":
                value = f" = {inner['value']}" if (inner["value"] or "")[:1].isdigit() else ""
                yield f"{marks}const {path}: {self.type(inner['type'])}{value}"
            case "static":
                yield f"{marks}static {path}: {self.type(inner['type'])}"
            case "type_alias" | "assoc_type":
                value = f" = {self.type(inner['type'])}" if inner["type"] else ""
                yield f"{marks}type {path}{params}{self.bounds(inner.get('bounds', []), ': ')}{value}{where}"
            case _:
                raise ValueError(f"cannot list {path}, which is a {kind}")

    def members(self, keys: Iterable[int], owner: str) -> Iterator[str]:
        for key in keys:
            yield from self.item(self.index[key], f"{owner}::{self.index[key]['name']}")

    def fields(self, shape: Json, owner: str) -> tuple[str, list[str]]:
        """How a struct or variant is written, with `..` for private fields, and its public fields."""
        kind, inner = variant(shape)
        if inner is None:
            return "", []
        if kind == "tuple":
            types = (".." if key is None else self.type(self.index[key]["inner"]["struct_field"]) for key in inner)
            return f"({', '.join(types)})", []
        return " { .. }" if inner["has_stripped_fields"] else " {}", sorted(self.members(inner["fields"], owner))

    def impls(self, keys: list[int], owner: int) -> Iterator[str]:
        """Traits that are implemented under the same conditions share a line."""
        traits = defaultdict(set)
        members = []
        for key in keys:
            impl = self.index[key]["inner"]["impl"]
            subject = impl["for"].get("resolved_path", {}).get("id")
            if impl["blanket_impl"] or (subject != owner and subject in self.names):
                continue
            params, where = self.generics(impl["generics"])
            target = self.type(impl["for"])
            if not impl["trait"]:
                context = f" in impl{params}{where}" if ":" in params + where else ""
                members += [line + context for line in self.members(impl["items"], target)]
                continue
            trait = self.path(impl["trait"])
            if trait.split("::")[-1] in UNSTABLE_TRAITS or impl["is_negative"]:
                continue
            traits[params, target, where].add(trait)
            types = [key for key in impl["items"] if "assoc_type" in self.index[key]["inner"]]
            members += self.members(types, f"<{target} as {trait}>")
        for (params, target, where), names in sorted(traits.items()):
            yield f"impl{params} {' + '.join(sorted(names))} for {target}{where}"
        yield from sorted(members, key=lambda line: ("fn " in line, line.split("fn ", 1)[-1]))

    def signature(self, signature: Json) -> str:
        inputs = []
        for name, kind in signature["inputs"]:
            text = self.type(kind)
            plain_self = name == "self" and text.endswith("Self")
            inputs.append(text.removesuffix("Self") + name if plain_self else f"{name}: {text}")
        return f"({', '.join(inputs)}){self.output(signature['output'])}"

    def output(self, kind: Json) -> str:
        return f" -> {self.type(kind)}" if kind else ""

    def generics(self, generics: Json) -> tuple[str, str]:
        """The parameter list and the `where` clause."""
        params = []
        for param in generics["params"]:
            kind, inner = variant(param["kind"])
            if kind == "lifetime":
                params.append(param["name"] + enclosed(": ", inner["outlives"], separator=" + "))
            elif kind == "const":
                params.append(f"const {param['name']}: {self.type(inner['type'])}")
            elif not inner["is_synthetic"]:
                default = f" = {self.type(inner['default'])}" if inner["default"] else ""
                params.append(param["name"] + self.bounds(inner["bounds"], ": ") + default)
        predicates = []
        for kind, inner in map(variant, generics["where_predicates"]):
            if kind == "lifetime_predicate":
                predicates.append(f"{inner['lifetime']}: {' + '.join(inner['outlives'])}")
            else:
                predicates.append(self.type(inner["type"]) + self.bounds(inner["bounds"], ": "))
        return enclosed("<", params, ">"), enclosed(" where ", sorted(predicates))

    def bounds(self, bounds: Json, before: str) -> str:
        parts = []
        for kind, inner in map(variant, bounds):
            if kind == "trait_bound":
                parts.append(("?" if inner["modifier"] == "maybe" else "") + self.path(inner["trait"]))
            elif kind == "use":
                parts.append(f"use<{', '.join(variant(argument)[1] for argument in inner)}>")
            else:
                parts.append(inner)
        return enclosed(before, parts, separator=" + ")

    def path(self, path: Json) -> str:
        """A name as users write it. One that they cannot write is marked private."""
        origin = self.origins.get(path["id"], ["eagerlink", path["path"].split("::")[-1]])
        if path["id"] in self.names:
            name = self.names[path["id"]]
        elif origin[0] == "eagerlink":
            name = f"{{private}}::{origin[-1]}"
        elif origin[0] in STANDARD_CRATES:
            # Deeper modules are private, and move between releases of Rust.
            module = origin[1 : 3 if origin[1] == "os" else 2]
            name = origin[-1] if origin[-1] in SHORT else "::".join(["std", *module, origin[-1]])
        else:
            name = "::" + "::".join(origin)
        return name + self.arguments(path["args"])

    def arguments(self, arguments: Json) -> str:
        if not arguments:
            return ""
        kind, inner = variant(arguments)
        if kind == "parenthesized":
            return f"({', '.join(map(self.type, inner['inputs']))}){self.output(inner['output'])}"
        parts = [self.term(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            kind, binding = variant(constraint["binding"])
            text = f" = {self.term(binding)}" if kind == "equality" else self.bounds(binding, ": ")
            parts.append(constraint["name"] + text)
        return enclosed("<", parts, ">")

    def term(self, term: Json) -> str:
        kind, inner = variant(term)
        return self.type(inner) if kind == "type" else str(inner if kind == "lifetime" else inner["expr"])

    def type(self, value: Json) -> str:
        kind, inner = variant(value)
        match kind:
            case "generic" | "primitive":
                return str(inner)
            case "resolved_path":
                return self.path(inner)
            case "tuple":
                return f"({', '.join(map(self.type, inner))})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref":
                lifetime = f"{inner['lifetime']} " if inner["lifetime"] else ""
                return f"&{lifetime}{'mut ' if inner['is_mutable'] else ''}{self.type(inner['type'])}"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "impl_trait":
                return self.bounds(inner, "impl ")
            case "dyn_trait":
                parts = [self.path(bound["trait"]) for bound in inner["traits"]]
                return "dyn " + " + ".join(filter(None, [*parts, inner["lifetime"]]))
            case "function_pointer":
                return f"fn{self.signature(inner['sig'])}"
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}{self.arguments(inner['args'])}"
        raise ValueError(f"cannot list a type of the kind {kind}")
