"""The order of `shuffle="cluster"`, which is worked out a batch at a time.

An epoch lists the communities in a random order, each with its seeds in a random order. That list
is cut into windows, and each window is shuffled.
"""

import numpy as np
from numpy.typing import NDArray

from .._core import mixed
from .._draws.uploads import fingerprint
from .order import in_list_order, shuffled

# They keep the keys of the three shuffles apart.
_OF_COMMUNITIES, _OF_MEMBERS, _OF_WINDOWS = range(3)


class Communities:
    """The positions in a list of seeds, grouped by a label for each."""

    def __init__(self, labels: NDArray[np.integer]) -> None:
        if len(labels) and int(labels.max()) - int(labels.min()) < 1 << 16:
            # numpy sorts 16 bits in linear time.
            labels = (labels.astype(np.int64) - labels.min().astype(np.int64)).astype(np.uint16)
        members = np.argsort(labels, kind="stable")
        in_order = labels[members]
        self.members = members.astype(np.min_scalar_type(len(labels)))
        self.starts = np.flatnonzero(np.append(True, in_order[1:] != in_order[:-1]))
        self.sizes = np.diff(self.starts, append=len(labels))
        self.fingerprint = ",".join(map(fingerprint, (self.members, self.starts)))


class ClusterOrder:
    """The positions at the places of one epoch."""

    def __init__(self, communities: Communities, window: int, seed: int, epoch: int) -> None:
        self._members, self._seed, self._epoch = communities.members, seed, epoch
        self._window = min(window, max(len(self._members), 1))
        count = len(communities.sizes)
        turns = shuffled(range(count), count, mixed(seed, _OF_COMMUNITIES), epoch)
        self._starts, self._sizes = communities.starts[turns], communities.sizes[turns]
        # Where each turn begins in the epoch's list.
        self._firsts = np.cumsum(self._sizes) - self._sizes

    def __call__(self, places: range | NDArray[np.int64]) -> NDArray[np.int64]:
        places = in_list_order(places) if isinstance(places, range) else places
        positions, windows = np.empty(len(places), np.int64), places // self._window
        for window in np.unique(windows).tolist():
            is_inside = windows == window
            positions[is_inside] = self._in_window(window, places[is_inside])
        return positions

    def _in_window(self, window: int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        start = window * self._window
        size = min(self._window, len(self._members) - start)
        listed = start + self._shuffled(places - start, size, _OF_WINDOWS, window)
        turns = self._turns_at(listed)
        within = listed - self._firsts[turns]
        # The window's own shuffle serves the communities that lie wholly inside it.
        for turn in set(self._turns_at(np.array([start, start + size - 1])).tolist()):
            is_own, members = turns == turn, int(self._sizes[turn])
            within[is_own] = self._shuffled(within[is_own], members, _OF_MEMBERS, turn)
        return np.asarray(self._members[self._starts[turns] + within], np.int64)

    def _turns_at(self, listed: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.searchsorted(self._firsts, listed, side="right") - 1

    def _shuffled(self, places: NDArray[np.int64], length: int, *key: int) -> NDArray[np.int64]:
        return shuffled(places, length, mixed(self._seed, *key), self._epoch)
