"""Original ids as they travel."""

from typing import Any

import numpy as np

from .errors import ArgumentError
from .formats import to_numpy


def id_texts(ids: Any, may_be_unknown: bool = False) -> tuple[list[str], tuple[int, ...]]:
    """The ids as one flat list, and the shape that they were given in."""
    given = np.asarray(ids if isinstance(ids, list) else to_numpy(ids), dtype=object)
    # The text of such a value, as in "7.0", would pass for an id that no node has.
    for kind in set(map(type, given.flat)) if may_be_unknown else ():
        if issubclass(kind, float | np.floating | bytes | list) or hasattr(kind, "__dlpack__"):
            raise ArgumentError(
                f"with a default, ids are integers or text, and one is a {kind.__name__}; convert "
                "them, after dropping those that are missing"
            )
    return list(map(str, given.flat)), given.shape
