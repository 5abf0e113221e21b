"""`NeighborLoader`: which batch comes next, and the request for it."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ._arguments import check_others, whole_number
from ._batch import Attributes
from ._batch_maker import BatchMaker, ColumnChoice
from ._call import Call, check_not_forked
from ._data import RemoteData
from ._errors import ArgumentError, GraphChangedError
from ._fanouts import parse_fanouts
from ._formats import Format, choose_format
from ._permutation import DRAW_VERSION
from ._prefetch import Prefetcher
from ._reply import Reply
from ._seeds import epoch_order, parse_seeds
from ._stats import Stats

Received = tuple[Reply, Attributes]


class _Position:
    """The next batch that the trainer would receive."""

    def __init__(self, epoch: int, batch: int = 0) -> None:
        self.epoch, self.batch = epoch, batch
        # Whether an iteration has taken this position up.
        self.is_started = False


class NeighborLoader:
    """PyG's `NeighborLoader`, with the sampling and gathering done by a server.

    Args:
        data: From `hopfeed.connect` or `hopfeed.serve`.
        num_neighbors: In-edges to draw for each node, from the seeds outward; -1 for all. One
            list for all edge types, or a dict with a list for each.
        input_nodes: A mask or a list of node numbers; by default all nodes. With several node
            types, ``"paper"`` or ``("paper", mask_or_numbers)``.
        seed: Fixes every batch. By default it is drawn from `generator` or from torch's global
            generator (numpy's, for numpy batches) at the first iteration.
        device: Where batches are delivered; by default as set by `data.to`.
        prefetch: Batches to have ready or on their way, besides the trainer's own.
        timeout: Seconds without progress after which a batch fails; 0 for the connection's.
        node_columns: The node columns to deliver; by default all. A list of names, or a dict of
            such lists by type. Likewise `edge_columns`.
        edge_ids: Whether to deliver `e_id`.
        format: ``"pyg"``, ``"torch"`` or ``"numpy"``; by default the connection's.

    `batch_size`, `shuffle`, `drop_last`, `replace`, `transform` and `generator` are as in PyG.
    `num_workers`, `pin_memory` and their kin are accepted and not needed.
    """

    def __init__(
        self,
        data: RemoteData,
        num_neighbors: Any,
        input_nodes: Any = None,
        *,
        batch_size: int = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        replace: bool = False,
        transform: Callable[[Any], Any] | None = None,
        generator: Any = None,
        seed: int | None = None,
        device: Any = None,
        prefetch: int = 3,
        timeout: float = 0,
        node_columns: ColumnChoice = None,
        edge_columns: ColumnChoice = None,
        edge_ids: bool = True,
        format: Format | None = None,
        **others: Any,
    ) -> None:
        if not isinstance(data, RemoteData):
            raise ArgumentError(
                f"data is a {type(data).__name__}; write it to a store with hopfeed.build, and "
                "pass what hopfeed.serve or hopfeed.connect returns"
            )
        check_others(others)
        self.data, self.transform = data, transform
        self.stats = Stats()
        self._fanouts = parse_fanouts(data, num_neighbors)
        self._seeds = parse_seeds(data, input_nodes)
        self._batch_size = whole_number("batch_size", batch_size, 1, 63)
        self._shuffle, self._drop_last, self._replace = map(bool, (shuffle, drop_last, replace))
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._generator = generator
        self._prefetch = whole_number("prefetch", prefetch, 0, 10)
        self._format = choose_format(format or data._format)
        self._contents = (node_columns, edge_columns, bool(edge_ids), self._format, device)
        if not timeout >= 0:
            raise ArgumentError(f"timeout is a number of seconds, not {timeout!r}")
        self._timeout = timeout
        self._position = _Position(epoch=0)
        self._maker()

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def dataset(self) -> range:
        """As in PyG, one index for each seed."""
        return range(self._seeds.count)

    def __len__(self) -> int:
        full, rest = divmod(self._seeds.count, self._batch_size)
        return full + (rest > 0 and not self._drop_last)

    def __repr__(self) -> str:
        fanouts = self._fanouts.setting(self.data)
        return f"NeighborLoader(num_neighbors={fanouts}, batches={len(self)})"

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iteration is. A restored position in that epoch is kept."""
        epoch = whole_number("epoch", epoch, 0)
        if self._position.is_started or epoch != self._position.epoch:
            self._position = _Position(epoch)

    def __iter__(self) -> Iterator[Any]:
        maker = self._maker()
        if self._position.is_started:
            self._position = _Position(self._position.epoch + 1)
        position = self._position
        start = self._starter(maker, position.epoch)
        prefetcher = Prefetcher(start, range(position.batch, len(self)), self._prefetch)
        position.is_started = True
        return _Epoch(self, maker, prefetcher, position)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received, as plain values."""
        return {
            "seed": self._fixed_seed(),
            "epoch": self._position.epoch,
            "batch": self._position.batch,
            "settings": self._settings(),
            "digests": self._request_start(self._maker())["digests"],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from a saved position, with the same batches."""
        if missing := {"seed", "epoch", "batch", "settings", "digests"} - state.keys():
            raise ArgumentError(f"this is not a loader's state_dict: it lacks {sorted(missing)}")
        for name, own in self._settings().items():
            if (saved := state["settings"].get(name)) != own:
                raise ArgumentError(
                    f"the state was saved with {name}={saved!r} and this loader has {own!r}; make "
                    "them agree, or start an epoch afresh with set_epoch"
                )
        digests = self.data._graph.digests
        if changed := [name for name, pin in state["digests"].items() if digests.get(name) != pin]:
            raise GraphChangedError(
                f"the state was saved for other data in {changed}; serve the earlier store, or "
                "start an epoch afresh with set_epoch"
            )
        seed, epoch, batch = (
            whole_number(key, state[key], 0) for key in ("seed", "epoch", "batch")
        )
        self._seed, self._position = seed, _Position(epoch, batch)

    def _settings(self) -> dict[str, Any]:
        return {
            "num_neighbors": self._fanouts.setting(self.data),
            "input_type": None if self.data._graph.is_plain else self._seeds.node_type,
            "input_nodes": self._seeds.fingerprint,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "replace": self._replace,
            "draw_version": DRAW_VERSION,
        }

    def _fixed_seed(self) -> int:
        if self._seed is None and self._format == "numpy" and self._generator is None:
            self._seed = int(np.random.randint(1 << 63, dtype=np.uint64))
        elif self._seed is None:
            import torch

            drawn = torch.empty((), dtype=torch.int64, device="cpu")
            self._seed = int(drawn.random_(generator=self._generator))
        return self._seed

    def _maker(self) -> BatchMaker:
        return BatchMaker(self.data, self._seeds.node_type, *self._contents)

    def _request_start(self, maker: BatchMaker) -> dict[str, Any]:
        split = [self._seeds.split] if self._seeds.split else []
        return self.data._graph.request(self.data._types, maker.paths() + split)

    def _starter(self, maker: BatchMaker, epoch: int) -> Callable[[int], Call[Received]]:
        """Returns the function that asks for one batch of the epoch."""
        seeds, size, seed = self._seeds, self._batch_size, self._fixed_seed()
        order = epoch_order(seeds.count, self._shuffle, seed, epoch)
        stored = {"split": seeds.split} if seeds.split else {"all": True}
        of_type = {"node_type": seeds.node_type}
        request = self._request_start(maker)
        sample = {
            **maker.request(),
            **self._fanouts.request(self.data),
            "seeds": {**of_type, **stored, "batch_size": size, "shuffle": self._shuffle},
            "replace": self._replace,
            "seed": seed,
            "epoch": epoch,
            "draw_version": DRAW_VERSION,
        }

        connection = self.data._graph.connection
        # The trainer holds its last batch while it is handed the next.
        connection.batch_pool.keep_at_least(self._prefetch + 2)

        def start(index: int) -> Call[Received]:
            places = range(index * size, min((index + 1) * size, seeds.count))
            own: dict[str, Any] = {"batch_index": index}
            needs_positions = seeds.ids is not None or seeds.input_id_is_position
            positions = order(places) if needs_positions else None
            if seeds.ids is not None:
                own["seeds"] = {**of_type, "ids": seeds.ids[positions].tolist()}
            input_id = positions if seeds.input_id_is_position else None
            return connection.stream(
                request | {"sample": sample | own},
                connection.batch_pool,
                lambda reply: (reply, maker.convert(reply, input_id)),
                self._timeout,
            )

        return start


class _Epoch(Iterator[Any]):
    def __init__(
        self,
        loader: NeighborLoader,
        maker: BatchMaker,
        prefetcher: Prefetcher[Received],
        position: _Position,
    ) -> None:
        self._loader, self._maker = loader, maker
        self._prefetcher, self._position = prefetcher, position

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        check_not_forked()
        loader, asked = self._loader, time.perf_counter()
        if self._prefetcher.is_finished:
            if loader._position is self._position:
                loader._position = _Position(self._position.epoch + 1)
            raise StopIteration

        def finish(received: Received) -> Any:
            waited = time.perf_counter() - asked
            batch = self._maker.finish(*received)
            batch = loader.transform(batch) if loader.transform else batch
            loader.stats._add(received[0], waited)
            return batch

        batch = self._prefetcher.take(finish)
        self._position.batch = self._prefetcher.next_index
        return batch
