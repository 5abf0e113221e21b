"""Chooses the replica for a job's tables, so that all its processes choose the same."""

import hashlib
from typing import Any

from ._connection import Connection, PinnedConnection
from ._errors import Error


def choose_home(
    connection: Connection, request: dict[str, Any], preferred: set[str]
) -> PinnedConnection:
    """`request` opens the table. `preferred` are the servers that have others of its job."""
    replicas = connection.each_replica()
    if len(replicas) == 1:
        return replicas[0]
    search = request | {"only_find": True}
    calls = [(each, each.start_action("open_table", search)) for each in replicas]
    answers = []
    for replica, call in calls:
        try:
            answers.append((replica, call.result()))
        except Error:
            continue

    def merit(answered: tuple[PinnedConnection, dict[str, Any]]) -> tuple[bool, bool, bytes]:
        server = answered[1]["server"]
        lot = hashlib.sha256(f"{request['job']}/{server}".encode()).digest()
        return "table" in answered[1], server in preferred, lot

    if not answers:
        # This waits for a replica, or says what is wrong.
        connection.action("open_table", search)
        return choose_home(connection, request, preferred)
    return max(answers, key=merit)[0]
