"""Arguments and results that are nested in tuples, lists, dicts and slices."""

from collections.abc import Callable
from typing import Any


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(change, each) for key, each in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(change, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, list):
        return [mapped(change, each) for each in tree]
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(mapped(change, each) for each in tree)
    return change(tree)


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]
