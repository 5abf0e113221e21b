"""Original ids as they travel."""

from typing import Any

import numpy as np

from .formats import to_numpy


def id_texts(ids: Any) -> tuple[list[str], tuple[int, ...]]:
    """The ids as one flat list, and the shape that they were given in."""
    given = np.asarray(ids if isinstance(ids, list) else to_numpy(ids), dtype=object)
    return list(map(str, given.flat)), given.shape
