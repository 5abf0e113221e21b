"""Opens the view of a graph on a running server."""

from collections.abc import Sequence

from ._connection import Connection
from ._data import PlainView, RemoteData
from ._errors import ArgumentError
from ._formats import Format, choose_format
from ._graph import Graph
from ._hetero_data import HeteroView


def connect(
    uri: str | Sequence[str],
    graph: str | None = None,
    token: str | None = None,
    timeout: float = 60.0,
    *,
    format: Format | None = None,
    fetch_limit: int = 1 << 30,
) -> RemoteData:
    """Connects to a server and returns a view of one of its graphs.

    Args:
        uri: ``grpc://HOST:PORT``.
        graph: Its name, where the server holds several.
        token: Not supported yet.
        timeout: Seconds without progress after which a call fails.
        format: What columns and batches are made of. By default the first that is installed of
            ``"pyg"``, ``"torch"`` and ``"numpy"``.
        fetch_limit: The most bytes that one use of a lazy column may download.
    """
    uris = list(uri) if isinstance(uri, list | tuple) else [uri]
    if len(uris) != 1:
        raise ArgumentError(f"give one URI, not {len(uris)}: replicas are not supported yet")
    if token is not None:
        raise ArgumentError("token is not supported yet: the server has no access control")
    if not timeout > 0:
        raise ArgumentError(f"timeout is a positive number of seconds, not {timeout!r}")
    format = choose_format(format)
    served = Graph(Connection(str(uris[0]), timeout), graph, fetch_limit)
    return PlainView(served, format) if served.is_plain else HeteroView(served, format)
