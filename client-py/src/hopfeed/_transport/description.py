"""The one description of a graph that its replicas agree on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from .._base.errors import GraphChangedError
from .call import log

Info = dict[str, Any]

# The digest of a type or a column that a transform has made starts with this.
DERIVED = "derived-"
_UNITS = ("is_timestamp", "is_seconds")


@dataclass(frozen=True)
class _Description:
    uri: str
    info: Info

    @cached_property
    def digests(self) -> dict[str, str]:
        return digests_of(self.info)

    @property
    def version(self) -> int:
        return version_of(self.info)

    @property
    def freshness(self) -> tuple[int, int, bool]:
        """Of one version's replicas, one that knows of a later version knows best."""
        return self.version, int(self.info.get("later_version", 0)), "behind" not in self.info

    @property
    def types(self) -> set[str]:
        return {each["name"] for each in _types(self.info)}

    @property
    def edge_types(self) -> list[str]:
        return [each["name"] for each in self.info.get("edge_types", ())]

    @property
    def declared(self) -> dict[str, Any]:
        """What the store says of its columns, which their digests do not cover."""
        declared = {"whether it is heterogeneous": self.info.get("heterogeneous", False)}
        for each in _types(self.info):
            declared[f"the time of {each['name']}"] = each.get("time_column")
            for column in each.get("columns", ()):
                path = f"{each['name']}/{column['name']}"
                declared[f"the unit of {path}"] = [column.get(each) for each in _UNITS]
                declared[f"the classes of {path}"] = column.get("class_names")
                declared[f"the features of {path}"] = column.get("features")
        return declared

    def differences(self, other: "_Description") -> list[str]:
        """There are none if one has only added columns to the other, as a rolling update does."""
        own, others = self.digests, other.digests
        if changed := changed_between(own | self.declared, others | other.declared):
            return changed
        if self.types != other.types:
            return sorted(self.types ^ other.types)
        if not (own.keys() <= others.keys() or others.keys() <= own.keys()):
            return sorted(own.keys() ^ others.keys())
        return [] if self.edge_types == other.edge_types else ["the order of their edge types"]


def changed_between(own: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    """The names that both have, with different values."""
    return [name for name, value in own.items() if others.get(name, value) != value]


def _types(info: Info) -> list[Info]:
    return [*info["node_types"], *info.get("edge_types", ())]


def version_of(info: Info) -> int:
    """0 from a server that knows no versions."""
    return int(info.get("version", 0))


def saved_version(state: Mapping[str, Any]) -> int:
    """A state that names none is from before its store had a second version."""
    return int(state.get("version") or 1)


def digests_of(info: Info) -> dict[str, str]:
    """By type and by column."""
    digests = {}
    for each in _types(info):
        digests[each["name"]] = each["digest"]
        for column in each.get("columns", ()):
            digests[f"{each['name']}/{column['name']}"] = column["digest"]
    return digests


def has_digests(info: Info, saved: Mapping[str, str]) -> bool:
    digests = digests_of(info)
    former = {each["name"]: each.get("former_digest") for each in _types(info)}
    return all(pin in (digests.get(name), former.get(name)) for name, pin in saved.items())


def agreed(
    answers: Mapping[str, Info],
    saved: Mapping[str, str],
    described_by: Callable[[str, int], Info | None] = lambda uri, version: None,
) -> Info:
    """The first of the newest answers, by URI, among those that have a checkpoint's digests.

    `described_by` gives what a replica says of an earlier version, if it has that.
    """
    found = [_Description(uri, info) for uri, info in answers.items()]
    found = [each for each in found if has_digests(each.info, saved)] or found
    # A type that was added after the checkpoint would change its batches.
    found = [each for each in found if each.types <= saved.keys()] or found
    newest = max(found, key=lambda each: each.freshness)
    older = [each for each in found if 0 < each.version < newest.version]
    pairs = list(combinations((each for each in found if each not in older), 2))
    # A replica of another store is not behind, whatever its number.
    for each in older:
        if each.differences(newest) and (then := described_by(newest.uri, each.version)):
            pairs.append((_Description(newest.uri, then), each))
    for first, second in pairs:
        if names := first.differences(second):
            remedy = "" if saved else ", or pass a loader's state_dict as checkpoint"
            raise GraphChangedError(
                f"{first.uri} and {second.uri} hold different data, in {', '.join(names[:5])}; "
                f"connect to the replicas of one store{remedy}"
            )
    for each in older:
        log.info("%s is at version %d, and not yet at %d", each.uri, each.version, newest.version)
    return newest.info
