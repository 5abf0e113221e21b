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


class PassingError(UnavailableError):
    """One try failed, and another may not."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        # One of the server's five reasons, or else "gone", "frozen" or "outdated".
        self.cause = cause


class AccessError(Error, PermissionError):
    """The server wants a token, a client certificate or TLS, or refuses what it was given."""


class DeadlineError(Error, TimeoutError):
    """The server made no progress for as long as the connection's timeout."""


class ServerError(Error):
    """The server failed to start, has a damaged store, or sent a broken reply."""


class DroppedError(LimitError):
    """The server no longer holds a column that the client supplied."""


class LostTableError(Error):
    """The server no longer holds a table, such as a `History`."""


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
    "UNAUTHENTICATED": AccessError,
}
# pyarrow wraps the server's "[CODE] text" in words of its own, which differ between versions.
_STATUS = re.compile(r"\[([A-Z_]+)\] (.*?)(?:\. (?:gRPC client debug|Client) context.*)?$", re.S)
_TIMED_OUT = re.compile(r"timed? ?out|watchdog", re.I)
# gRPC reports some broken connections as UNKNOWN or INTERNAL.
_BROKEN = re.compile(r"Stream removed|RST_STREAM|Socket closed|Connection reset|GOAWAY", re.I)
_LOST = (
    OSError,
    flight.FlightUnavailableError,
    flight.FlightCancelledError,
    flight.FlightTimedOutError,
)
_ACCESS_REMEDY = "see token, tls_ca and client_cert in hopfeed.connect; a pickle holds no token"
_TLS_REMEDY = (
    "check that the server has TLS, that its certificate names this host and is signed by tls_ca, "
    "and that it trusts client_cert"
)
_LOST_TABLE_REMEDY = (
    "open it again and load it from a checkpoint; if a balancer of TCP connections is in between, "
    "connect to the replicas' own addresses"
)


def from_flight(error: Exception, uri: str) -> Error:
    """Also takes the errors of the direct reader."""
    if status := _STATUS.search(str(error)):
        code, text = status.groups()
        if code == "UNAVAILABLE":
            return PassingError(text.partition(":")[0], text)
        if code == "NOT_FOUND" and text.startswith("lost table:"):
            return LostTableError(f"{text} (at {uri}; {_LOST_TABLE_REMEDY})")
        kind = _BY_CODE.get(code, ServerError)
        return kind(f"{text} ({_ACCESS_REMEDY})" if kind is AccessError else text)
    text = re.split(r"\. (?:gRPC client debug|Client) context", str(error))[0]
    if isinstance(error, flight.FlightUnauthenticatedError | flight.FlightUnauthorizedError):
        return AccessError(f"{uri} refuses the call: {text} ({_ACCESS_REMEDY})")
    if not (isinstance(error, _LOST) or _BROKEN.search(text)):
        return ServerError(f"the call to {uri} failed; check that it is a hopfeed server ({text})")
    if isinstance(error, TimeoutError) or _TIMED_OUT.search(text):
        return PassingError("frozen", text)
    if uri.startswith("grpc+tls") and "refused" not in text:
        text += f"; {_TLS_REMEDY}"
    return PassingError("gone", text)


def first_few(values: list[int], count: int) -> str:
    return str(values) if count == len(values) else f"{count} in all, starting {values}"
