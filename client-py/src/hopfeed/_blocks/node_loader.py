"""`BlockLoader`, and what it shares with `LinkBlockLoader`."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

from .._base.arguments import one_of, whole_number
from .._base.cuda import has_cuda
from .._base.errors import ArgumentError
from .._base.formats import Format
from .._batches.aggregate import X_AGG, block_key
from .._batches.batch import Attributes
from .._batches.maker import Chosen, ColumnChoice
from .._batches.quantizing import LEVELS, SCALE
from .._batches.seed_maker import SeedsByType
from .._draws.page_rank import PPR_WEIGHT
from .._loaders.argument_order import checks_order
from .._loaders.epoch import Epoch
from .._loaders.extras import Extras
from .._loaders.loader import Loader
from .._loaders.padding import EDGE_MASK, NODE_MASK
from .._tables.history import at_one_server
from .._transport.bottleneck import PREFETCH
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .block import Block, PairGraph
from .columns import by_own_names, for_all_rows, in_own_names, label_names, with_dgl_names
from .dgl_arguments import LayerFanouts, from_the_seeds, own_options
from .dgl_graphs import check_possible, to_dgl
from .dgl_view import DGLGraph, default_format
from .frames import ID
from .history_plan import BATCH_HISTORY, HistoryPlan, parse_history, tables_in
from .layers import Columns, Layers
from .out_edges import Reversal

BlockFormat = Format | Literal["dgl"]


class _EpochWithTables(Epoch):
    def __next__(self) -> Any:
        with at_one_server():
            return super().__next__()


class BlockMaking(Loader):
    """The part of a loader that takes DGL's arguments and makes blocks."""

    _layout = "BLOCKS"
    _fanout_argument = "fanouts"
    # With `edge_dir="out"`. Its view is then the loader's `data`.
    _reversal: Reversal | None = None

    def __iter__(self) -> Iterator[Any]:
        kind = _EpochWithTables if tables_in(self._history) else Epoch
        return kind(self, self._cursor, self._seeding, self._begin_epoch)

    def sample(
        self, nodes: Any = None, time: Any = None, *, ids: Any = None, new: Any = None
    ) -> Any:
        if new is not None:
            self._check_takes_new_rows()
        self._follow_view()
        with at_one_server() if tables_in(self._history) else nullcontext():
            return super().sample(nodes, time, ids=ids, new=new)

    def export_request(self, new: str, *, pin_version: bool = False) -> str:
        self._check_takes_new_rows()
        return super().export_request(new, pin_version=pin_version)

    def _check_takes_new_rows(self) -> None:
        if self._reversal:
            raise ArgumentError(
                "edge_dir='out' reads an index of the stored edges, which lacks new rows; append "
                "them first, or store a reverse relation and sample its in-edges"
            )

    def _take_direction(
        self, data: RemoteData, fanouts: Any, options: dict[str, Any]
    ) -> tuple[RemoteData, Any, dict[str, Any]]:
        """The view whose in-edges are sampled, and the arguments in its terms."""
        if one_of("edge_dir", options.pop("edge_dir", "in"), ("in", "out")) == "in":
            return data, fanouts, options
        self._reversal = reversal = Reversal(data)
        self._selection = dataclasses.replace(self._selection, settings={"edge_dir": "out"})
        return reversal.view, reversal.fanouts(fanouts), reversal.options(options)

    def _follow_view(self) -> None:
        if not self._reversal:
            return
        if self.data is not self._reversal.view:
            raise ArgumentError(
                "with edge_dir='out', loader.data cannot be replaced; make a new loader"
            )
        self._reversal.follow()

    def _planned_view(self) -> RemoteData:
        self._follow_view()
        return super()._planned_view()

    def _extras(self, chosen: Chosen) -> Extras:
        if not self._history:
            return super()._extras(chosen)
        if self._options.sampling.is_ranked:
            raise ArgumentError(
                "history corrects a mean over drawn edges, so it cannot be combined with "
                "method='ppr'; leave one out"
            )
        if self._options.shapes:
            raise ArgumentError("fixed_shapes does not pad the rows of history; leave one out")
        return HistoryPlan(self.data, self._options, self._history, chosen)

    def _take_options(
        self, data: RemoteData, seed_types: Sequence[GraphType], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Keeps what is about blocks, and returns the options for `Loader`."""
        options = own_options(given)
        if options["format"] is not None:
            one_of("format", options["format"], ("dgl", "pyg", "torch", "numpy"))
        self._is_dgl = options["format"] == "dgl"
        if self._is_dgl:
            check_possible(data)
            options["format"] = "torch"
        wants_gpu = options.pop("use_uva", False) and (options["format"] or data._format) != "numpy"
        if wants_gpu and options["device"] is None and has_cuda():
            options["device"] = "cuda"
        for argument, owners in (
            ("node_columns", [each for each in data._types if not each.is_edge_type]),
            ("edge_columns", [each for each in data._types if each.is_edge_type]),
            ("label_columns", seed_types),
        ):
            options[argument] = in_own_names(data, argument, options.get(argument), owners)
        options["transfer_dtype"] = by_own_names(data, options.get("transfer_dtype"))
        self._label_columns: ColumnChoice = options.pop("label_columns")
        self._take_history(data, options)
        # A plain graph's columns arrive side by side. An epoch may outlive one's place in the view.
        self._column_owners: dict[str, GraphType | None] = {}
        return options

    def _take_history(self, data: RemoteData, options: dict[str, Any]) -> None:
        history, staleness = options.pop("history", None), options.pop("staleness", None)
        self._history = [] if history is None else parse_history(data, history)
        if staleness is None:
            return
        if not tables_in(self._history):
            raise ArgumentError("staleness needs a History in history; pass one, or leave it out")
        # A batch is asked for `prefetch` batches ahead, and waits for the writes until then.
        prefetch = whole_number("prefetch", options.get("prefetch", PREFETCH), 0, 10)
        options["prefetch"] = min(prefetch, whole_number("staleness", staleness, 0))

    def _show_fanouts_as_given(self) -> None:
        fanouts = self._options.fanouts
        shown = LayerFanouts(fanouts.hops, fanouts.by_edge_type)
        self._options = dataclasses.replace(self._options, fanouts=shown)

    def _choose_columns(self, chosen: Chosen) -> tuple[Chosen, Collection[str]]:
        self._column_owners |= {name: value.owner for name, value in self.data._values.items()}
        owners = self._options.seeds.owners
        choice = self._edge_columns if owners[0].is_edge_type else self._node_columns
        labels = label_names(self.data, self._label_columns, owners)
        return for_all_rows(chosen, owners if choice is None else []), labels

    def _layers(self, attributes: Attributes) -> Layers:
        types, aggregates = self.data._graph.types, self._take_aggregates(attributes)
        history = attributes[None].pop(BATCH_HISTORY, None)
        levels = self._take_levels(attributes)
        if self.data._graph.is_plain:
            attributes = self._by_type(attributes[None])
        nodes, edges = {}, {}
        for key, columns in attributes.items():
            if isinstance(key, str):
                nodes[key] = with_dgl_names(self.data, types[key], columns)
            elif key is not None:
                owner = types.get(key)
                edges[key] = with_dgl_names(self.data, owner, columns) if owner else columns
        return Layers(nodes, edges, aggregates, levels, history)

    def _take_levels(self, attributes: Attributes) -> dict[str, Any]:
        """They are the same for all rows, so no frame can hold them."""
        levels: dict[str, Any] = {}
        for key, values in attributes.items() if not self._options.dequantize else ():
            names = [each for each in values if each.endswith(LEVELS) and each not in self.data]
            own = {name.removesuffix(LEVELS): values.pop(name) for name in names}
            owners = (each for each in self.data._types if key in (None, each.key))
            named = [with_dgl_names(self.data, owner, own) for owner in owners]
            # In a plain graph, DGL's `feat` may stand for both `x` and `edge_attr`.
            counts = Counter(name for each in named for name in each)
            own |= {name: v for each in named for name, v in each.items() if counts[name] == 1}
            for name, each in own.items():
                levels[name] = each if key is None else levels.get(name, {}) | {key: each}
        return levels

    def _take_aggregates(self, attributes: Attributes) -> dict[tuple[str, str], Any]:
        """They have a row for each node, so they must not be cut up with the edges' columns."""
        if not self._options.aggregate:
            return {}
        taken = {}
        for key, columns in attributes.items():
            for suffix in (each for each in ("", SCALE) if X_AGG + each in columns):
                if self.data._graph.has_one_type_of_each_kind:
                    taken[self.data.node_types[0], X_AGG + suffix] = columns.pop(X_AGG + suffix)
                elif isinstance(key, tuple):
                    taken[key[2], block_key(key) + suffix] = columns.pop(X_AGG + suffix)
        return taken

    def _by_type(self, values: Columns) -> Attributes:
        nodes, edges = self.data._types
        owners = self._column_owners | dict.fromkeys(("n_id", "num_sampled_nodes"), nodes)
        owners |= dict.fromkeys(("edge_index", "e_id", "num_sampled_edges"), edges)
        if self._options.shapes:
            owners |= {NODE_MASK: nodes, EDGE_MASK: edges}
        owners = {name + SCALE: owner for name, owner in owners.items()} | owners
        if self._options.sampling.disjoint:
            owners["batch"] = nodes
        if self._options.sampling.method == "labor":
            owners["labor_weight"] = edges
        if self._options.sampling.is_ranked:
            owners[PPR_WEIGHT] = edges
        return {
            each.key: {name: value for name, value in values.items() if owners.get(name) is each}
            for each in (nodes, edges)
        }

    def _blocks(self, layers: Layers) -> list[Block]:
        return layers.blocks(self._options.fanouts.hops - bool(self._options.aggregate))

    def _delivered(self, graphs: Sequence[Block | PairGraph]) -> list[Any]:
        return list(map(to_dgl, graphs) if self._is_dgl else graphs)


class BlockLoader(BlockMaking):
    """DGL's `DataLoader` with a `NeighborSampler`. It yields (input_nodes, output_nodes, blocks).

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, or a `DGLGraph` of that.
        fanouts: In-edges to draw for each node, input layer first; -1 for all. Each is a number,
            or a dict by edge type.
        input_nodes: The seeds: a mask or a list of node numbers; by default all nodes. With
            several node types, a dict of those by type. Or a `TaskTable`.
        input_time: A time for each seed, or a node column. By default the seeds' `time_attr`.
        label_columns: Sent for the seeds alone, in the last block's `dstdata`. By default `y`.
        format: ``"dgl"`` for DGL's own blocks, as a `DGLGraph` has by default. Any other gives
            light ones.
        history: For control variates, each layer's input as it was, input layer first: a stored
            column's name, a `History`, None, or a dict of those by node type. A block then has
            ``srcdata["history"]``, and in ``dstdata["history_mean"]`` its mean over all in-edges.
        staleness: Batch `i` sees all that this process wrote to those tables before it asked for
            batch ``i - staleness``. By default `prefetch`; 0 sees every write.
        options: Those of `Loader`, and of DGL's samplers and `DataLoader`. With
            ``edge_dir="out"``, the blocks are those of the graph with all its edges reversed.
    """

    @checks_order
    def __init__(
        self,
        data: RemoteData | DGLGraph | tuple[Any, Any],
        fanouts: Any,
        input_nodes: Any = None,
        *,
        input_time: Any = None,
        label_columns: ColumnChoice = None,
        format: BlockFormat | None = None,
        history: Sequence[Any] | None = None,
        staleness: int | None = None,
        **options: Any,
    ) -> None:
        data, format = checked_view(data), format or default_format(data)
        data, fanouts, options = self._take_direction(data, fanouts, options)
        seeds, options = self._take_nodes(data, input_nodes, options | {"input_time": input_time})
        input_time = options.pop("input_time")
        options |= {"label_columns": label_columns, "format": format}
        options |= {"history": history, "staleness": staleness}
        options = self._take_options(data, seeds.owners, options)
        self._outputs_by_type = isinstance(input_nodes, Mapping) or len(data.node_types) > 1
        # As in DGL, a plain graph's seeds come back under the name that they were given by.
        has_dgl_name = isinstance(input_nodes, Mapping) and "_N" in input_nodes
        self._output_names = {"node": "_N"} if has_dgl_name and data._graph.is_plain else {}
        super().__init__(data, from_the_seeds(data, fanouts), seeds, input_time, **options)
        self._show_fanouts_as_given()

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        blocks = self._blocks(self._layers(attributes))
        outputs = {}
        for key, own in seeds.items():
            frame = blocks[-1].dstnodes[key].data
            owner = self.data._graph.types[key]
            outputs[key] = frame[ID]
            frame.update(
                with_dgl_names(self.data, owner, own.columns | own.values) | {ID: frame[ID]}
            )
        by_name = {self._output_names.get(str(key), key): ids for key, ids in outputs.items()}
        output_nodes = by_name if self._outputs_by_type else outputs[self._options.seeds.owner.key]
        return blocks[0].srcdata[ID], output_nodes, self._delivered(blocks)
