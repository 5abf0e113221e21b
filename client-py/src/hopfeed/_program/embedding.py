"""Finds a store's text, and prepares the columns of its embeddings in a work folder."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, NotFoundError
from .._base.places import absolute, folder_beside
from .._view.connect import open as open_store
from .._view.frame import EMBEDDING, TEXT, Feature, embedding_column, features_of
from .._view.graph import Column
from .spec_text import spec_key, spec_value
from .text_parts import Embedder, TextParts

_BATCH_SIZE = 256

# By a column's name or by "TYPE/NAME". Under None is the one for all.
Embedders = dict[str | None, Embedder]


def parse_embedders(given: Any, batch_size: int | None) -> Embedders:
    embedders: Embedders = {}
    for key, each in given.items() if isinstance(given, Mapping) else [(None, given)]:
        # A `TextEmbedderConfig` is not callable.
        function = each if callable(each) else getattr(each, "text_embedder", None)
        if not callable(function):
            raise ArgumentError(
                "text_embedder is a function of a list of strings, a TextEmbedderConfig, or a dict "
                f"of those by column, not {each!r}"
            )
        sizes = (batch_size, None if callable(each) else each.batch_size, _BATCH_SIZE)
        size = whole_number("batch_size", next(n for n in sizes if n is not None), 1, 32)
        embedders["/".join(key) if isinstance(key, tuple) else key] = Embedder(function, size)
    return embedders


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class WorkFolder:
    """That of one store. It has a folder for each column, and in that one for each text."""

    def __init__(
        self, place: str | os.PathLike[str], work_dir: str | os.PathLike[str] | None = None
    ) -> None:
        store = absolute(os.path.expanduser(place))
        store = store.resolve() if isinstance(store, Path) else store
        self.store = str(store)
        if work_dir is None and isinstance(store, Path):
            self.path = store.with_name(f".{store.name}.embedding")
        else:
            parent = Path(work_dir or folder_beside(store)).expanduser().absolute()
            self.path = parent / f"embedding-{_hashed(self.store)}"
        # For a store that waits for its embeddings.
        self.draft = self.path / "store"
        self._spec = self.path / "columns.toml"
        self._used: list[Path] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The parts that were used are deleted when the block ends without an error."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise ArgumentError(
                f"{str(self.path)!r} cannot be written: {error.strerror}; pass another work_dir"
            ) from None
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ArgumentError(
                    f"another process is embedding the text of {self.store!r}; wait for it"
                ) from None
            except OSError:
                # Some network file systems have no locks.
                pass
            try:
                yield
            finally:
                self._spec.unlink(missing_ok=True)
            for parts in self._used:
                shutil.rmtree(parts)
        finally:
            os.close(folder)
            # Only if it is empty.
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def embed(
        self,
        store: Path | str,
        embedders: Embedders,
        quantized: Iterable[str],
        overwrite: bool = False,
        progress: bool = False,
    ) -> list[str]:
        """Returns the flags with which `hopfeed add` adds the embeddings, if there are any."""
        with open_store(store, threads=1, format="numpy") as data:
            types, digests = data._graph.types.values(), data._graph.digests
            texts = [each for owner in types for each in features_of(owner, TEXT)]
            chosen = _choose(texts, embedders, overwrite)
            names = {each: embedding_column(each.features[0]["name"]) for each in chosen}
            _check_quantized(quantized, [*digests, *(f"{c.owner.name}/{names[c]}" for c in names)])
            files: dict[str, dict[str, Any]] = {}
            for column, embedder in chosen.items():
                self._used.append(self.path / _hashed(column.path))
                folder = self._used[-1] / _hashed(digests[column.path])
                with _bar(column, progress) as advance:
                    parts = TextParts(column, embedder, folder).complete(advance)
                listed = {"file": [str(each.relative_to(self.path)) for each in parts]}
                files.setdefault(column.owner.name, {})[names[column]] = listed
        if not chosen:
            return []
        tables = (f"nodes.{spec_key(k)}.columns = {spec_value(v)}" for k, v in files.items())
        self._spec.write_text("\n".join(tables), encoding="ascii")
        return [f"--spec={self._spec}", *(f"--made-from={digests[each.path]}" for each in chosen)]


def _check_quantized(names: Iterable[str], paths: list[str]) -> None:
    """So that a mistake shows before the work."""
    known = {*paths, *(path.rpartition("/")[2] for path in paths)}
    if unknown := [name for name in names if name not in known]:
        embeddings = [path for path in paths if f"/{embedding_column('')}" in path]
        raise NotFoundError(
            f"quantize names {unknown[0]!r}, which is no column; the embeddings are {embeddings}"
        )


def embedders_of(texts: list[tuple[str, str]], embedders: Embedders) -> list[Embedder | None]:
    """For each of a store's columns of text, which are given by type and name."""
    paths = [f"{owner}/{name}" for owner, name in texts]
    known = {None, *paths, *(name for _, name in texts)}
    if unknown := [key for key in embedders if key not in known]:
        raise NotFoundError(
            f"text_embedder names {unknown[0]!r}, which is no column of text; choose from {paths}"
        )
    return [
        embedders.get(path) or embedders.get(name) or embedders.get(None)
        for path, (_, name) in zip(paths, texts, strict=True)
    ]


def _choose(texts: list[Feature], embedders: Embedders, overwrite: bool) -> dict[Column, Embedder]:
    chosen, names = {}, {each.column: each.name for each in texts if each.column}
    found = embedders_of([(column.owner.name, name) for column, name in names.items()], embedders)
    for (column, name), embedder in zip(names.items(), found, strict=True):
        is_done = any(each.name == name for each in features_of(column.owner, EMBEDDING))
        if embedder and (overwrite or not is_done):
            chosen[column] = embedder
    return chosen


@contextlib.contextmanager
def _bar(column: Column, is_shown: bool) -> Iterator[Any]:
    if not is_shown:
        yield lambda rows: None
        return
    from tqdm import tqdm

    with tqdm(None, column.path, column.num_rows, unit="row") as bar:
        yield bar.update
