"""The package's exceptions, and how a failed Flight call becomes one."""

import re

import pyarrow.flight as flight


class Error(Exception):
    """The base of every exception that hopfeed raises."""


class ArgumentError(Error, ValueError):
    """An argument or a request is invalid, or cannot be honoured."""


class NotFoundError(Error, KeyError):
    """There is no such graph, type, column or original id."""

    # KeyError would print the whole message in quotes.
    __str__ = Exception.__str__


class NotCollectedError(NotFoundError, AttributeError):
    """No type has what a ``*_dict`` asks for: a `KeyError` as in PyG, that `hasattr` survives."""


class OutOfRangeError(Error, IndexError):
    """A seed or a row is not in the graph, or a value does not fit its transfer dtype."""


class LimitError(Error):
    """A batch or a fetch is larger than a stated limit."""


class GraphChangedError(Error):
    """The server holds other data than a connection or a checkpoint was made for."""


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached, or went away."""


class DeadlineError(Error, TimeoutError):
    """The server made no progress for as long as the connection's timeout."""


class ServerError(Error):
    """The server failed to start, has a damaged store, or sent a broken reply."""


class DroppedError(LimitError):
    """The server no longer holds a column that the client supplied."""


class BuildError(Error):
    """A store could not be built."""


class ForkError(Error, RuntimeError):
    """hopfeed was used in a forked child, where gRPC would hang."""


_BY_CODE: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": ArgumentError,
    "NOT_FOUND": NotFoundError,
    "OUT_OF_RANGE": OutOfRangeError,
    "FAILED_PRECONDITION": GraphChangedError,
    "ABORTED": DroppedError,
    "RESOURCE_EXHAUSTED": LimitError,
}
# pyarrow wraps the server's "[CODE] text" in words of its own, which differ between versions.
_STATUS = re.compile(r"\[([A-Z_]+)\] (.*?)(?:\. (?:gRPC client debug|Client) context.*)?$", re.S)


def from_flight(error: Exception, uri: str) -> Error:
    if status := _STATUS.search(str(error)):
        return _BY_CODE.get(status[1], ServerError)(status[2])
    cause = str(error).split(". gRPC client debug context")[0]
    if isinstance(error, flight.FlightUnavailableError):
        return UnavailableError(
            f"no server answers at {uri}; start one with `hopfeed serve`, or check the address "
            f"({cause})"
        )
    return ServerError(f"the call to {uri} failed; check that it is a hopfeed server ({cause})")


def first_few(values: list[int], count: int) -> str:
    return str(values) if count == len(values) else f"{count} in all, starting {values}"
