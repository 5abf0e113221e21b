"""The one description of a graph that its replicas agree on."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from .._base.errors import GraphChangedError

Info = dict[str, Any]

_UNITS = ("is_timestamp", "is_seconds")


@dataclass(frozen=True)
class _Description:
    uri: str
    info: Info
    # By type and by column.
    digests: dict[str, str]

    def fits(self, saved: Mapping[str, str]) -> bool:
        former = {each["name"]: each.get("former_digest") for each in _types(self.info)}
        return all(pin in (self.digests.get(name), former.get(name)) for name, pin in saved.items())

    @property
    def types(self) -> set[str]:
        return {each["name"] for each in _types(self.info)}

    @property
    def edge_types(self) -> list[str]:
        return [each["name"] for each in self.info.get("edge_types", ())]

    @property
    def declared(self) -> dict[str, Any]:
        """What the store says of its columns, which their digests do not cover."""
        declared = {}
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


def _digests(info: Info) -> dict[str, str]:
    digests = {}
    for each in _types(info):
        digests[each["name"]] = each["digest"]
        for column in each.get("columns", ()):
            digests[f"{each['name']}/{column['name']}"] = column["digest"]
    return digests


def agreed(answers: Mapping[str, Info], saved: Mapping[str, str]) -> Info:
    """The first of the answers, by URI, among those that have a checkpoint's digests."""
    found = [_Description(uri, info, _digests(info)) for uri, info in answers.items()]
    found = [each for each in found if each.fits(saved)] or found
    # A type that was added after the checkpoint would change its batches.
    found = [each for each in found if each.types <= saved.keys()] or found
    for first, second in combinations(found, 2):
        if names := first.differences(second):
            remedy = "" if saved else ", or pass a loader's state_dict as checkpoint"
            raise GraphChangedError(
                f"{first.uri} and {second.uri} hold different data, in {', '.join(names[:5])}; "
                f"connect to the replicas of one store{remedy}"
            )
    return found[0].info
