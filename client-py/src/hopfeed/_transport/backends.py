"""Where the engine is: in servers, or in this process. Both pickle, and start a client anywhere."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from .. import _core
from .._base.memory import ranks_on_this_machine
from .access import Access
from .call import result_of

# A server that gives no sign of life for this long is frozen, however slow its batches are.
_FROZEN_SECONDS = 5.0


def patience(timeout: float) -> float:
    """How long one replica is waited for. Most of the timeout is left for the others."""
    return min(_FROZEN_SECONDS, timeout / 4)


@dataclass(frozen=True)
class Servers:
    uri: str
    access: Access
    # A server of `hopfeed.serve` never comes back.
    may_restart: bool = True

    def start(self, timeout: float) -> _core.Client:
        access = self.access.core
        return _core.Client.remote(self.uri, access, timeout, patience(timeout), self.may_restart)


@dataclass(frozen=True)
class Embedded:
    # A folder, or the URL of a store in object storage.
    folder: Path | str
    threads: int | None
    # Of `memory`, `index_memory`, `table_memory` and `scratch_size`.
    sizes: tuple[int | None, ...]
    scratch: Path | None
    max_lease: str | None
    cache_dir: Path | str | None
    # It tells the pickles of one engine from those of another on the same folder.
    identity: bytes = field(default_factory=lambda: os.urandom(16))

    @property
    def uri(self) -> str:
        return str(self.folder)

    def start(self, timeout: float) -> _core.Client:
        options = (ranks_on_this_machine(), self.threads, self.sizes, self.scratch, self.max_lease)
        return result_of(_core.Client.open((self.folder, self.cache_dir), timeout, *options))
