"""The package's exceptions. The core raises them too."""


class Error(Exception):
    """The base of every exception that hopfeed raises."""

    # The column at fault, where the engine names one.
    _subject = ""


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
    """The server lacks the version or the data that a view or a checkpoint was made for."""


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached, or went away."""


class AccessError(Error, PermissionError):
    """The server wants a token, a client certificate or TLS, or refuses what it was given."""


class DeadlineError(Error, TimeoutError):
    """The server made no progress for as long as the connection's timeout."""


class ServerError(Error):
    """The server failed to start, has a damaged store, or sent a broken reply."""


class LostTableError(Error):
    """The server no longer holds a table, such as a `History`."""


class BuildError(Error):
    """A store could not be built or changed."""


class ForkError(Error, RuntimeError):
    """A forked child used an iterator or a `History` that its parent had begun."""


def first_few(values: list[int], count: int) -> str:
    return str(values) if count == len(values) else f"{count} in all, starting {values}"
