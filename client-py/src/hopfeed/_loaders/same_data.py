"""Holds the ranks of a process group to the same data, though each has connected by itself."""

import json
import weakref
from collections import defaultdict

from .._base.errors import GraphChangedError
from .._tables.job import first_ranks_value
from .._transport.description import DERIVED, changed_between
from .._view.graph import Graph

# By a graph's name, the views of it that loaders with ranks have used here.
_used: dict[str, list[weakref.ref[Graph]]] = defaultdict(list)


def check_same_data(graph: Graph) -> None:
    """A job may go on to other views of the same name, which all ranks then do in the same order.

    A new view of the same data is checked too, since another rank's may have come after an append.
    """
    used = _used[graph.name]
    if any(each() is graph for each in used):
        return
    own = json.dumps([graph.version, graph.digests])
    if (first := first_ranks_value(f"data/{len(used)}/{graph.name}", own)) is None:
        return
    version, digests = json.loads(first)
    if changed := changed_between(graph.digests, digests):
        if version != graph.version:
            raise GraphChangedError(
                f"another rank has version {version} of {graph.name!r}, and this one has version "
                f"{graph.version}; connect all ranks with the same version="
            )
        if all(DERIVED in graph.digests[name] + digests[name] for name in changed):
            raise GraphChangedError(
                f"another rank has transformed {changed[0]!r} otherwise; apply the same "
                "hopfeed.transforms in all ranks, and give RandomLinkSplit a seed"
            )
        raise GraphChangedError(
            f"another rank has other data than {graph.connection.uri} in {changed[:5]}; connect "
            "all ranks to the replicas of one store"
        )
    used.append(weakref.ref(graph))
