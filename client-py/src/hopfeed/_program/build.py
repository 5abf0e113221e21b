"""Runs `hopfeed build`, on a spec file or on a graph that is in memory."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, BuildError
from .._base.places import absolute, folder_beside, shown
from .._base.rows import is_tensor_frame
from .._batches.quantizing import quantized_dtype
from .._view.frame import TF, embedding_column
from .binary import find_binary, size_flag
from .embedding import WorkFolder, parse_embedders
from .in_memory import EdgeType, InMemoryGraph, Nodes, as_array, describe, take_apart
from .spec_text import spec_key


def build(
    data: Any,
    path: str | os.PathLike[str],
    partitions: int = 1,
    *,
    overwrite: bool = False,
    memory: int | str | None = None,
    quantize: Mapping[str, Any] | None = None,
    text_embedder: Any = None,
    col_to_stype_dict: Mapping[str, Mapping[str, Any]] | None = None,
    fit_until: Any = None,
    upto: Any = None,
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

    `text_embedder` is as for `embed`, and `path` changes only once all text is embedded. If that is
    cut short, the same call builds the store again and keeps the finished embeddings.

    `data` may also be RelBench's `Database`, or one of its data sets or their folders, whose tables
    are not loaded. `col_to_stype_dict` is then as for `make_pkey_fkey_graph`, and by default what
    RelBench proposes. Statistics and vocabularies come from the rows up to the time `fit_until`.
    Rows after `upto` are left out: by default after a data set's test timestamp, with False none.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; the order is build(data, path)")
    store = absolute(path)
    of_database = {"col_to_stype_dict": col_to_stype_dict, "fit_until": fit_until, "upto": upto}
    bound = size_flag("memory", memory)
    if text_embedder is None:
        flags = build_flags(store, partitions, overwrite, quantize)
        with spec_file(data, store, of_database) as (spec, contents):
            run(["build", *flags, *bound, f"--spec={spec}"], contents)
        return
    # The store is finished in the work folder, so that an old one stays if the function fails.
    embedders, work = parse_embedders(text_embedder, None), WorkFolder(store)
    quantize, of_embeddings = _embeddings_apart(quantize)
    publish = ["publish", str(store), *bound, *["--overwrite"] * bool(overwrite)]
    run(publish)
    with work.locked(), ExitStack() as cleanup:
        flags = build_flags(draft := work.draft, partitions, True, quantize)
        with spec_file(data, store, of_database) as (spec, contents):
            run(["build", *flags, *bound, f"--spec={spec}"], contents)
        # A build that fails tidies up by itself, and may keep the copies of its input there.
        cleanup.callback(shutil.rmtree, draft, ignore_errors=True)
        if added := [*work.embed(draft, embedders, of_embeddings), *_quantize_flags(of_embeddings)]:
            run(["add", str(draft), *added, *bound])
        run([*publish, f"--finished={draft}"])


def embed(
    store: str | os.PathLike[str],
    text_embedder: Any,
    batch_size: int | None = None,
    *,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    quantize: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> None:
    """Adds the embeddings of a store's text to its frames. A run that was cut short is resumed.

    Later rows need their embeddings too, so pass the same `text_embedder` to `append`.

    Args:
        text_embedder: A function from a list of strings to an array or a tensor with a row for
            each, or PyTorch Frame's `TextEmbedderConfig`. A dict of those, by a column's name or by
            "TYPE/NAME", embeds just the columns that it names.
        batch_size: Texts in one call. By default that of the config, or else 256.
        work_dir: Where finished parts wait until all are done. By default beside the store.
        overwrite: Whether text that already has embeddings gets new ones.
        memory: As for `build`, and so is `quantize`. A column is named "tf.embedding.NAME".
        progress: Whether to show a bar for each column.
    """
    if not isinstance(store, str | os.PathLike):
        raise ArgumentError(f"store is a {type(store).__name__}; pass the path of a store")
    work = WorkFolder(store, work_dir)
    embedders, copies = parse_embedders(text_embedder, batch_size), list(_quantize_flags(quantize))
    flags = [*size_flag("memory", memory), *["--overwrite"] * bool(overwrite)]
    with work.locked():
        if added := work.embed(work.store, embedders, quantize or (), overwrite, progress) + copies:
            run(["add", work.store, *added, *flags])


def run(arguments: list[str], contents: dict[str, str] | None = None) -> str:
    """Returns what the program has printed."""
    done = subprocess.run(
        [find_binary(), *arguments],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"HOPFEED_LOG": "warn"},
    )
    check_outcome(done.returncode, done.stderr, contents or {}, stacklevel=4)
    return done.stdout


def _embeddings_apart(quantize: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The copies of other columns, and those of embeddings, which may not exist until `embed`."""
    # So that a mistake shows before the work.
    list(_quantize_flags(quantize))
    groups: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for name, copies in (quantize or {}).items():
        groups[name.rpartition("/")[2].startswith(embedding_column(""))][name] = copies
    return groups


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
def spec_file(
    data: Any, store: Path | str, of_database: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the path of a spec, and what each file holds that was written for it."""
    given = {name: each for name, each in (of_database or {}).items() if each is not None}
    if _is_database(data):
        from .relbench_spec import write_database

        with scratch_folder(store) as scratch:
            spec, contents = write_database(data, Path(scratch), **given)
            yield str(spec), contents
        return
    if given:
        raise ArgumentError(
            f"{next(iter(given))} is for a database of RelBench's; a spec has its own `stypes` and "
            "`fit_until`, and a graph's frames are stored as they are"
        )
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
    with scratch_folder(store) as scratch:
        files = _SpecFiles(Path(scratch))
        yield str(files.write(graph)), files.contents


def scratch_folder(store: Path | str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".hopfeed-", dir=folder_beside(store))


def _is_database(data: Any) -> bool:
    """RelBench's `Database`, a data set that it has loaded, or the folder of either."""
    if isinstance(data, str | os.PathLike):
        return os.path.isdir(data)
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    return not kinds.isdisjoint({("relbench", "Database"), ("relbench", "RelBenchDataset")})


def check_outcome(status: int, stderr: str, contents: dict[str, str], stacklevel: int = 3) -> None:
    """`contents` says what each scratch file holds, because their names mean nothing to users."""
    said = re.sub(r'"[^"\n]*/(\w+\.\w+)"', lambda path: contents.get(path[1], path[0]), stderr)
    log, _, cause = f"\n{said}".partition("\nerror: ")
    for warning in re.findall(r"WARN (.*)", log):
        warnings.warn(warning, stacklevel=stacklevel)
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
        lines = ["heterogeneous = true"] if graph.is_heterogeneous else []
        for name, nodes in graph.nodes.items():
            lines += [f"[nodes.{spec_key(name)}]", *self._nodes(name, nodes)]
        for edge_type, edges in graph.edges.items():
            file = self._save(describe("edge_index", edge_type), edges.edge_index)
            lines += [f"[edges.{spec_key(*edge_type)}]", f'file = "{file}"', 'layout = "columns"']
            lines += self._columns(edge_type, edges.columns)
        spec = self._folder / "graph.toml"
        spec.write_text("\n".join(lines), encoding="ascii")
        return spec

    def _nodes(self, name: str, nodes: Nodes) -> list[str]:
        columns, lines = dict(nodes.columns), [f"count = {nodes.count}"]
        if is_tensor_frame(columns.get(TF)):
            from .tensor_frames import frame_table

            what, file = describe(TF, name), f"frame{len(self.contents)}.arrow"
            table = frame_table(what, columns.pop(TF))
            columns |= table.embeddings
            if table.stypes:
                lines, self.contents[file] = table.write(self._folder / file), what
        return lines + self._columns(name, columns)

    def _columns(self, owner: str | EdgeType, columns: dict[str, Any]) -> list[str]:
        lines = []
        for name, value in columns.items():
            key, what = spec_key(name), describe(name, owner)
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
