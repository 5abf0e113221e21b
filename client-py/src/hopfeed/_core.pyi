"""The client's core, which `client-py/core` builds. It works without the GIL."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from ._transport import messages

_T = TypeVar("_T")
_Bytes: TypeAlias = NDArray[np.uint8]
# A tensor's type and name.
_Key: TypeAlias = tuple[str, str]
# The argument or the variable that names a file, and the file.
_NamedFile: TypeAlias = tuple[str, Path] | None

DRAW_VERSION: int
IDS: list[str]

def count_tasks() -> int: ...
def is_url(path: str | os.PathLike[str]) -> bool: ...
def redact_urls(text: str) -> str: ...
def cache_folder() -> Path | None: ...
def take_log() -> list[tuple[int, str]]: ...
def parse_uris(uris: str) -> tuple[list[str], bool]: ...
def mixed(*words: int) -> int: ...
def shuffle(places: NDArray[np.int64], length: int, seed: int, epoch: int) -> None: ...
def draw_weighted(places: NDArray[np.int64], sums: _Bytes, seed: int, epoch: int) -> None: ...

@final
class Access:
    def __new__(
        cls,
        token: str | None,
        token_file: _NamedFile,
        tls_files: Sequence[_NamedFile],
        tls_setting: str | None,
    ) -> Access: ...
    def check(self, is_tls: bool) -> None: ...

@final
class Request:
    def __new__(cls, fields: messages.Request) -> Request: ...
    def of_batch(self, index: int, seeds: messages.Seeds) -> Request: ...
    def with_new_rows(self, tables: Sequence[tuple[str, _Bytes]]) -> Request: ...
    def to_json(self) -> bytes: ...

@final
class Upload:
    def __new__(cls, name: str, fields: Mapping[str, Any], values: _Bytes) -> Upload: ...

@final
class Latch:
    def open(self) -> None: ...

@final
class Retries:
    def take(self) -> tuple[int, int]: ...

@final
class CallOptions:
    def __new__(
        cls,
        *,
        timeout: float = 0.0,
        is_patient: bool = False,
        fails_fast: bool = False,
        uploads: Sequence[Upload] = ...,
        retries: Retries | None = None,
    ) -> CallOptions: ...

@final
class Call(Generic[_T]):
    def wait(self, seconds: float) -> bool: ...
    def result(self) -> _T: ...
    def cancel(self) -> None: ...

@final
class BufferPool:
    def keep_at_least(self, most_idle: int) -> None: ...
    def clear(self) -> None: ...

@final
class NodeSet:
    def __new__(cls, num_nodes: int, nodes: NDArray[np.int64]) -> NodeSet: ...
    def bits(self) -> bytes: ...

@final
class Exported:
    @staticmethod
    def zeroed(len: int) -> Exported: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Field:
    """A tensor as it travels. `wide_dtype` and `row_shape` are from before it was quantized."""

    @property
    def key(self) -> _Key: ...
    @property
    def dtype(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def wide_dtype(self) -> str: ...
    @property
    def row_shape(self) -> list[int]: ...
    @property
    def scales(self) -> _Key | None: ...
    @property
    def levels(self) -> _Key | None: ...

@final
class RowCache:
    def __new__(
        cls,
        field: Field,
        levels: list[float],
        nodes: NodeSet | None,
        count: int,
        rows: Sequence[Exported] | None,
    ) -> RowCache: ...

@final
class Route:
    def __new__(
        cls,
        pool: BufferPool | None = None,
        dequantize: bool = False,
        staged: Sequence[_Key] = ...,
        caches: Sequence[RowCache] = ...,
        quantized: Sequence[_Key] = ...,
    ) -> Route: ...

@final
class Reply:
    @property
    def arrays(self) -> dict[_Key, NDArray[Any]]: ...
    @property
    def lent(self) -> list[_Key]: ...
    @property
    def num_nodes(self) -> int: ...
    @property
    def num_edges(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def is_relayed(self) -> bool: ...
    @property
    def cached_bytes(self) -> tuple[int, int]: ...
    @property
    def seconds(self) -> float: ...
    @property
    def server_seconds(self) -> tuple[float, float, float]: ...
    def fields(self) -> list[Field]: ...
    def counts_by_hop(self, owner: str) -> list[int]: ...

@final
class Client:
    @staticmethod
    def remote(
        uris: str, access: Access, timeout: float, patience: float, expects_restart: bool
    ) -> Client: ...
    @staticmethod
    def open(
        store_and_cache: tuple[Path | str, Path | str | None],
        timeout: float,
        processes: int,
        threads: int | None,
        sizes: Sequence[int | None],
        scratch: Path | None,
        max_lease: str | None,
    ) -> Call[Client]: ...
    @property
    def name(self) -> str: ...
    def close(self) -> None: ...
    def each_replica(self) -> Call[list[Client]]: ...
    def get(
        self,
        request: Request,
        route: Route,
        options: CallOptions,
        *,
        after: Sequence[Latch] = ...,
        lent: dict[_Key, _Bytes] = ...,
        on_demand: bool = False,
    ) -> Call[Reply]: ...
    def act(self, name: str, fields: Mapping[str, Any], options: CallOptions) -> Call[bytes]: ...
    def upload(self, column: Upload, options: CallOptions) -> Call[bytes]: ...
    def write(
        self, fields: Mapping[str, Any], ids: _Bytes, rows: _Bytes, dtype: str, width: int
    ) -> Call[bytes]: ...
