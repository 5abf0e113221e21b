"""Runs `hopfeed build`, on a spec file or on a graph that is in memory."""

import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, BuildError
from .._base.places import absolute, folder_beside, shown
from .._batches.quantizing import quantized_dtype
from .binary import find_binary, size_flag
from .in_memory import EdgeType, InMemoryGraph, as_array, describe, take_apart


def build(
    data: Any,
    path: str | os.PathLike[str],
    partitions: int = 1,
    *,
    overwrite: bool = False,
    memory: int | str | None = None,
    quantize: Mapping[str, Any] | None = None,
) -> None:
    """Builds a store from a `Data`, a `HeteroData`, a DGL graph, or the path of a spec file.

    A dict of arrays stands for a `Data`. Each attribute with a row for every node or every edge
    becomes a column. With as many nodes as edges, those with "edge" in their name belong to the
    edges, as in PyG. Such an attribute that is no array of numbers is an error. One of the graph
    as a whole is left out, with a warning.

    `path` and the spec may be ``s3://``, ``gs://`` or ``az://`` URLs.

    `memory` bounds the process that builds: a number of bytes, or a size such as "2GB".

    `quantize` asks for quantized copies of columns, as in ``{"x": "int8"}``. A key is a column's
    name or "TYPE/NAME", and a value is a dtype or a list of them. With "int8:only" or the like,
    the store keeps nothing else of the column.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; the order is build(data, path)")
    store = absolute(path)
    flags = build_flags(store, partitions, overwrite, quantize) + size_flag("memory", memory)
    with spec_file(data, store) as (spec, contents):
        done = subprocess.run(
            [find_binary(), "build", *flags, f"--spec={spec}"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"HOPFEED_LOG": "warn"},
        )
    check_outcome(done.returncode, done.stderr, contents)


def build_flags(store: Path | str, partitions: int, overwrite: bool, quantize: Any) -> list[str]:
    flags = [str(store), f"--partitions={whole_number('partitions', partitions, 1)}"]
    return flags + ["--overwrite"] * overwrite + list(_quantize_flags(quantize))


def _quantize_flags(given: Any) -> Iterator[str]:
    if given is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(
            "quantize is a dict by a column's name or by 'TYPE/NAME', such as {'x': 'int8'}, "
            f"and not {given!r}"
        )
    for name, copies in given.items():
        for copy in copies if isinstance(copies, list | tuple) else [copies]:
            if copy is not None:
                only = ":only" if isinstance(copy, str) and copy.endswith(":only") else ""
                dtype = quantized_dtype(f"quantize[{name!r}]", copy[: -len(only)] if only else copy)
                yield f"--quantize={name}={dtype}{only}"


@contextmanager
def spec_file(data: Any, store: Path | str) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the path of a spec, and what each file holds that was written for it."""
    if isinstance(data, str | os.PathLike):
        if Path(data).suffix != ".toml":
            raise ArgumentError(
                f"{shown(data)} is no .toml spec; for other files, run `hopfeed build`"
            )
        yield os.fspath(data), {}
        return

    graph = take_apart(data)
    for note in graph.notes:
        warnings.warn(note, stacklevel=4)
    with tempfile.TemporaryDirectory(prefix=".hopfeed-", dir=folder_beside(store)) as scratch:
        files = _SpecFiles(Path(scratch))
        yield str(files.write(graph)), files.contents


def check_outcome(status: int, stderr: str, contents: dict[str, str]) -> None:
    """`contents` says what each scratch file holds, because their names mean nothing to users."""
    said = re.sub(r'"[^"\n]*/(array\d+\.npy)"', lambda path: contents.get(path[1], path[0]), stderr)
    log, _, cause = f"\n{said}".partition("\nerror: ")
    for warning in re.findall(r"WARN (.*)", log):
        warnings.warn(warning, stacklevel=3)
    if status:
        cause = cause.strip().replace("--overwrite", "overwrite=True")
        cause = cause.replace("--quantize", "quantize")
        if contents:
            # A graph in memory has no table of ids, and no flags to pass.
            cause = re.sub(r"; other ids need .*", "; correct it, or set num_nodes", cause)
        raise BuildError(cause or f"the build ended with status {status}{log.rstrip()}")


class _SpecFiles:
    """A spec and its arrays. File names are numbers, so that any name is fine for a column."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.contents: dict[str, str] = {}

    def write(self, graph: InMemoryGraph) -> Path:
        lines = []
        for name, nodes in graph.nodes.items():
            lines += [f"[nodes.{_key(name)}]", f"count = {nodes.count}"]
            lines += self._columns(name, nodes.columns)
        for edge_type, edges in graph.edges.items():
            file = self._save(describe("edge_index", edge_type), edges.edge_index)
            lines += [f"[edges.{_key(*edge_type)}]", f'file = "{file}"', 'layout = "columns"']
            lines += self._columns(edge_type, edges.columns)
        spec = self._folder / "graph.toml"
        spec.write_text("\n".join(lines), encoding="ascii")
        return spec

    def _columns(self, owner: str | EdgeType, columns: dict[str, Any]) -> list[str]:
        lines = []
        for name, value in columns.items():
            key, what = _key(name), describe(name, owner)
            array = as_array(what, value)
            lines.append(f'columns.{key}.file = "{self._save(what, array)}"')
            if array.dtype.kind == "V":
                lines.append(f'columns.{key}.dtype = "bfloat16"')
        return lines

    def _save(self, what: str, array: NDArray[Any]) -> str:
        file = f"array{len(self.contents)}.npy"
        np.save(self._folder / file, array)
        self.contents[file] = what
        return file


def _key(*names: str) -> str:
    """A TOML key of names joined by slashes, with all that could be syntax escaped."""
    for name in names:
        if not isinstance(name, str) or "/" in name or not name.isprintable():
            raise ArgumentError(f"{name!r} is no name; use printable text without '/'")
    escaped = re.sub(r"[^\w/]", lambda c: f"\\U{ord(c[0]):08x}", "/".join(names), flags=re.ASCII)
    return f'"{escaped}"'
