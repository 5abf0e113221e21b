"""Finds a store's text, and prepares the columns of its embeddings in a work folder."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, Error, GraphChangedError, NotFoundError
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


def _digests(store: str) -> dict[str, str]:
    with open_store(store, threads=1, format="numpy") as data:
        return data._graph.digests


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
        self._unfinished = self.path / "unfinished.json"

    def mark_unfinished(self) -> None:
        """The store is what a build has left for its text to be embedded."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._unfinished.write_text(json.dumps(_digests(self.store)))

    @property
    def is_unfinished(self) -> bool:
        """Whether the store is still just that, so that the next build may replace it."""
        try:
            return bool(json.loads(self._unfinished.read_text()) == _digests(self.store))
        except (Error, OSError, ValueError):
            return False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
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
            yield
        finally:
            os.close(folder)
            # Only if it is empty.
            with contextlib.suppress(OSError):
                self.path.rmdir()

    @contextlib.contextmanager
    def embedded(
        self, embedders: Embedders, overwrite: bool, progress: bool
    ) -> Iterator[Path | None]:
        """Gives the spec that adds the embeddings, or None if there are none to add.

        The parts are deleted when the block ends without an error.
        """
        with open_store(self.store, threads=1, format="numpy") as data, self._locked():
            types, digests = data._graph.types.values(), data._graph.digests
            texts = [each for owner in types for each in features_of(owner, TEXT)]
            chosen = _choose(texts, embedders, overwrite)
            files: dict[str, dict[str, Any]] = {}
            for column, embedder in chosen.items():
                folder = self.path / _hashed(column.path) / _hashed(digests[column.path])
                with _bar(column, progress) as advance:
                    parts = TextParts(column, embedder, folder).complete(advance)
                listed = {"file": [str(each.relative_to(self.path)) for each in parts]}
                name = embedding_column(column.features[0]["name"])
                files.setdefault(column.owner.name, {})[name] = listed
            now = _digests(self.store) if chosen else {}
            if changed := [
                each.path for each in chosen if now.get(each.path) != digests[each.path]
            ]:
                raise GraphChangedError(f"the text in {changed} changed meanwhile; embed it again")
            spec = self.path / "columns.toml"
            tables = (f"nodes.{spec_key(k)}.columns = {spec_value(v)}" for k, v in files.items())
            spec.write_text("\n".join(tables), encoding="ascii")
            try:
                yield spec if chosen else None
            finally:
                spec.unlink()
            for column in chosen:
                shutil.rmtree(self.path / _hashed(column.path))
            self._unfinished.unlink(missing_ok=True)


def _choose(texts: list[Feature], embedders: Embedders, overwrite: bool) -> dict[Column, Embedder]:
    chosen, known = {}, []
    for name, column in ((each.name, each.column) for each in texts if each.column):
        known += (keys := [f"{column.owner.name}/{name}", name])
        is_done = any(each.name == name for each in features_of(column.owner, EMBEDDING))
        embedder = next((embedders[key] for key in (*keys, None) if key in embedders), None)
        if embedder and (overwrite or not is_done):
            chosen[column] = embedder
    if unknown := [key for key in embedders if key is not None and key not in known]:
        raise NotFoundError(
            f"text_embedder names {unknown[0]!r}, which is no column of text; choose from "
            f"{known[::2]}"
        )
    return chosen


@contextlib.contextmanager
def _bar(column: Column, is_shown: bool) -> Iterator[Any]:
    if not is_shown:
        yield lambda rows: None
        return
    from tqdm import tqdm

    with tqdm(None, column.path, column.num_rows, unit="row") as bar:
        yield bar.update
