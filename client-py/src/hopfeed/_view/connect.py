"""Opens the view of a graph: on a running server, or with the engine in this process."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import _core
from .._base.arguments import whole_number
from .._base.errors import ArgumentError, GraphChangedError, NotFoundError
from .._base.formats import Format, choose_format
from .._base.memory import parse_size
from .._base.places import absolute
from .._transport.access import Access, File
from .._transport.backends import Embedded, Servers
from .._transport.connection import Clients, Connection
from .._transport.description import Info, has_digests, saved_version, version_of
from .data import PlainView, RemoteData
from .graph import Graph
from .hetero_data import HeteroView

_FETCH_LIMIT = 1 << 30


def connect(
    uri: str | Sequence[str],
    graph: str | None = None,
    token: File | None = None,
    timeout: float = 60.0,
    *,
    tls_ca: File | None = None,
    client_cert: File | None = None,
    client_key: File | None = None,
    format: Format | None = None,
    fetch_limit: int = _FETCH_LIMIT,
    checkpoint: Mapping[str, Any] | None = None,
    version: int | None = None,
) -> RemoteData:
    """Connects to a server, or to its replicas, and returns a view of one of their graphs.

    Args:
        uri: ``grpc://HOST:PORT`` or ``grpc+tls://HOST:PORT``; or several, in a list or with commas
            between them. Each address of a host's name is a replica.
        graph: Its name, where the server holds several.
        token: A bearer token, or the `pathlib.Path` of a file that begins with one. By default,
            the file that ``HOPFEED_TOKEN_FILE`` names.
        timeout: Seconds without progress, from any replica, after which a call fails.
        tls_ca: A PEM file of the authorities to trust. By default ``HOPFEED_TLS_CA``, or else the
            system's.
        client_cert: A PEM file, for mutual TLS. By default ``HOPFEED_CLIENT_CERT``.
        client_key: That certificate's key. By default ``HOPFEED_CLIENT_KEY``.
        format: What columns and batches are made of. By default the first that is installed of
            ``"pyg"``, ``"torch"`` and ``"numpy"``.
        fetch_limit: The most bytes that one use of a lazy column may download.
        checkpoint: A loader's `state_dict()`. The view is of its version, and it is an error if
            the store has dropped that data. Replicas with different data are an error, unless this
            says which of them to use.
        version: The store's version, on which the view stays. By default the newest that any
            replica has, and it is an error if the store may have a later one.
    """
    text = ",".join(map(str, uri)) if isinstance(uri, list | tuple) else str(uri)
    uris, is_tls = _core.parse_uris(text)
    tls_files = {"tls_ca": tls_ca, "client_cert": client_cert, "client_key": client_key}
    access = Access(is_tls, token, tls_files)
    access.core.check(is_tls)
    servers = Servers(",".join(uris), access)
    options: dict[str, Any] = {"format": format, "fetch_limit": fetch_limit, "version": version}
    return open_view(servers, graph, timeout, checkpoint=checkpoint, **options)


def open(
    path: File,
    *,
    threads: int | None = None,
    memory: int | str | None = None,
    index_memory: int | str | None = None,
    table_memory: int | str | None = None,
    scratch: File | None = None,
    scratch_size: int | str | None = None,
    max_lease: float | str | None = None,
    cache_dir: File | None = None,
    graph: str | None = None,
    timeout: float = 60.0,
    format: Format | None = None,
    fetch_limit: int = _FETCH_LIMIT,
    checkpoint: Mapping[str, Any] | None = None,
    version: int | None = None,
) -> RemoteData:
    """Returns the view of a store, with the engine in this process. It needs no server.

    `path` is its folder, or an ``s3://``, ``gs://`` or ``az://`` URL, from which it is downloaded
    into `cache_dir`. By default the ranks that a launcher has started on this machine divide its
    cores and memory. The arguments are those of `serve` and `connect`.
    """
    if not isinstance(path, str | os.PathLike) or re.match(r"grpc[+\w]*://", os.fspath(path)):
        raise ArgumentError("path is the folder of a store; for a server, use hopfeed.connect")
    folder = absolute(os.path.expanduser(path))
    if isinstance(folder, Path) and not (folder / "manifest.json").exists():
        problem = "holds no store" if folder.exists() else "does not exist"
        raise NotFoundError(f"{str(folder)!r} {problem}; give the folder that hopfeed.build wrote")
    sizes = (
        _size("memory", memory, 1),
        _size("index_memory", index_memory, 1),
        _size("table_memory", table_memory, 0),
        _size("scratch_size", scratch_size, 0),
    )
    engine = Embedded(
        folder,
        None if threads is None else whole_number("threads", threads, 1),
        sizes,
        None if scratch is None else Path(scratch).absolute(),
        None if max_lease is None else f"{max_lease}{'' if isinstance(max_lease, str) else 's'}",
        None if cache_dir is None else absolute(os.path.expanduser(cache_dir)),
    )
    options: dict[str, Any] = {"format": format, "fetch_limit": fetch_limit, "version": version}
    return open_view(engine, graph, timeout, checkpoint=checkpoint, **options)


def _size(argument: str, given: int | str | None, least: int) -> int | None:
    if isinstance(given, str) and (given := parse_size(given)) is None:
        raise ArgumentError(f"{argument} is a number of bytes, or a size such as '2GB'")
    return None if given is None else whole_number(argument, given, least)


def open_view(
    backend: Servers | Embedded,
    /,
    graph: str | None = None,
    timeout: float = 60.0,
    *,
    format: Format | None = None,
    fetch_limit: int = _FETCH_LIMIT,
    checkpoint: Mapping[str, Any] | None = None,
    version: int | None = None,
) -> RemoteData:
    if not (isinstance(timeout, float | numbers.Real) and float(timeout) > 0):
        raise ArgumentError(f"timeout is a positive number of seconds, not {timeout!r}")
    if checkpoint is not None:
        _check_is_state(checkpoint)
    format = choose_format(format)
    number = 0 if version is None else whole_number("version", version, 1)
    connection = Connection(Clients(backend, float(timeout)))
    info = connection.describe(graph or "", number, checkpoint["digests"] if checkpoint else None)
    if checkpoint and not number:
        info = _as_saved(connection, info, checkpoint)
    served = Graph(connection, info, fetch_limit)
    return PlainView(served, format) if served.is_plain else HeteroView(served, format)


def _check_is_state(checkpoint: Any) -> None:
    def is_state(value: Any) -> bool:
        return isinstance(value, Mapping) and "digests" in value

    if is_state(checkpoint):
        return
    entries = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    inner = [f"its entry {key!r}" for key, value in entries if is_state(value)]
    raise ArgumentError(
        f"checkpoint takes what loader.state_dict() returns, and this {type(checkpoint).__name__} "
        f"is something else; pass {' or '.join(inner) or 'that state'}"
    )


def _as_saved(connection: Connection, newest: Info, checkpoint: Mapping[str, Any]) -> Info:
    """Another number may have the checkpoint's data, as in a copy of the store that was rebuilt."""
    version, saved = saved_version(checkpoint), checkpoint["digests"]
    if version >= version_of(newest):
        return newest
    try:
        info = connection.describe(newest["name"], version, saved)
    except GraphChangedError as error:
        if has_digests(newest, saved) or "version" not in checkpoint:
            # A state of release 0.1 names no version, and may fit a store that was migrated.
            return newest
        raise GraphChangedError(
            f"the checkpoint was saved at version {version}, which the store has dropped "
            f"({str(error).partition('; ')[0]}); leave out checkpoint, and start an epoch afresh "
            "with set_epoch"
        ) from None
    return info if has_digests(info, saved) else newest
