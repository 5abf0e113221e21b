"""A store or a spec lies in a folder, or at a URL, which pathlib would take for a relative path."""

import os
import tempfile
from pathlib import Path

from .. import _core


def absolute(place: str | os.PathLike[str]) -> Path | str:
    """A URL stays as it is, and only a URL is a `str`."""
    return os.fspath(place) if _core.is_url(place) else Path(place).absolute()


def shown(place: str | os.PathLike[str]) -> str:
    """For a message, without the credentials that a URL may hold."""
    return _core.redact_urls(repr(os.fspath(place)))


def folder_beside(store: Path | str) -> Path:
    """For large temporary files, since the system's folder for them is often small or in memory."""
    if isinstance(store, Path):
        store.parent.mkdir(parents=True, exist_ok=True)
        return store.parent
    cache = Path(_core.cache_folder() or tempfile.gettempdir()).absolute()
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache
