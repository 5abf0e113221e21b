"""Chooses the replica for a job's tables, so that all its processes choose the same."""

import hashlib
from collections.abc import Callable, Container
from typing import Any

from .._base.errors import ArgumentError, DeadlineError, Error, LostTableError, UnavailableError
from .._transport.call import log
from .._transport.connection import Connection, PinnedConnection, answer_of

# Takes the table's name, a server's id and those within reach, and gives the id that counts.
Agree = Callable[[str, str, Container[str]], str]
# By server: the way to it, and its table of this job and name, if it has one.
Found = dict[str, tuple[PinnedConnection, str | None]]


def choose_home(
    connection: Connection,
    request: dict[str, Any],
    preferred: Container[str],
    agree: Agree | None,
    must_hear_all: bool,
) -> tuple[PinnedConnection, str]:
    """With its server's id. `request` opens the table. `preferred` have others of its job."""
    found, silent = _search(connection, request)
    if must_hear_all and silent and not any(table for _, table in found.values()):
        raise DeadlineError(
            f"{', '.join(silent)} is silent, and another rank may have the table "
            f"{request['name']!r} there; connect all ranks without it, or open the table after "
            "torch.distributed.init_process_group"
        )

    def merit(server: str) -> tuple[bool, bool, bytes]:
        lot = hashlib.sha256(f"{request['job']}/{server}".encode()).digest()
        return found[server][1] is not None, server in preferred, lot

    server = max(found, key=merit)
    if agree:
        server = agree(f"{request['graph']}/{request['name']}", server, found)
    if server not in found:
        raise LostTableError(
            f"another rank has the table {request['name']!r} on a server that this one does not "
            f"reach at {connection.uri}; connect all ranks to the same servers, by their own "
            "addresses and not through a balancer"
        )
    return found[server][0], server


def find_home(
    connection: Connection, request: dict[str, Any], table: str
) -> tuple[PinnedConnection, str]:
    """Of the table with this id."""
    for server, (replica, own) in _search(connection, request)[0].items():
        if own == table:
            return replica, server
    raise LostTableError(
        f"no server at {connection.uri} holds the table {request['name']!r} any more; load it "
        "from a checkpoint"
    )


def _search(connection: Connection, request: dict[str, Any]) -> tuple[Found, list[str]]:
    """With the URIs of the replicas that are silent."""
    search = request | {"only_find": True}
    found, silent = _ask_all(connection, search)
    if not found:
        # This waits for a replica, or says what is wrong.
        connection.action("open_table", search)
        found, silent = _ask_all(connection, search)
    if not found:
        raise UnavailableError(f"no server at {connection.uri} answers for long; try again")
    return found, silent


def _ask_all(connection: Connection, search: dict[str, Any]) -> tuple[Found, list[str]]:
    calls = [(each, each.start_action("open_table", search)) for each in connection.each_replica()]
    found: Found = {}
    silent = []
    for replica, call in calls:
        try:
            answer = answer_of(call)
        except ArgumentError:
            raise
        except Error as error:
            if isinstance(error, DeadlineError):
                silent.append(replica.uri)
            log.info("%s is passed over for the table %r: %s", replica.uri, search["name"], error)
        else:
            found.setdefault(answer["server"], (replica, answer.get("table")))
    return found, silent
