"""`LinkBlockLoader`."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._base.cuda import pinned
from .._base.errors import ArgumentError
from .._base.rows import take_rows
from .._batches.batch import Attributes
from .._batches.maker import Chosen, ColumnChoice
from .._batches.seed_maker import BatchSeeds, SeedsByType, SeedValues
from .._loaders.argument_order import checks_order
from .._loaders.link_loader import LinkNeighborLoader
from .._loaders.padding import LABEL_MASK
from .._seeds.links import type_and_links
from .._seeds.seeds import origin_of
from .._seeds.values import Listed
from .._view.data import RemoteData, checked_view
from .block import PairGraph
from .columns import label_names, with_dgl_names
from .dgl_arguments import from_the_seeds, take_exclusion, take_negative_sampler
from .dgl_view import DGLGraph, default_format
from .edge_ids import listed_edges
from .frames import ID, Frame
from .layers import Columns, Layers
from .node_loader import BlockFormat, BlockMaking

# Arguments that may name an edge column.
_FOR_EACH_LINK = {"edge_label", "edge_label_time", "input_weight"}


class LinkBlockLoader(BlockMaking, LinkNeighborLoader):
    """DGL's `DataLoader` with `as_edge_prediction_sampler`.

    It yields (input_nodes, pair_graph, blocks), and with negatives (input_nodes, pair_graph,
    negative_pair_graph, blocks).

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, or a `DGLGraph` of that.
        fanouts: As for `BlockLoader`, and likewise `format`, `history` and `staleness`.
        edge_label_index: Edge ids, pairs of node numbers, or a boolean edge column; by default
            all edges. With several edge types, ``{TYPE: links}`` or ``(TYPE, links)``.
        label_columns: Edge columns for the pair graph's `edata`. By default `y` and `label`.
        negative_sampler: DGL's `Uniform` or `GlobalUniform`, in place of `neg_sampling`.
        exclude: ``"self"`` or ``"reverse"``. DGL's ``"reverse_id"`` and ``"reverse_types"`` are
            the latter.
        reverse_eids: Not needed, since an edge's reverse is found by its ends.
        options: Those of `LinkNeighborLoader`, and of DGL's samplers and `DataLoader`.
    """

    # The negatives have a graph of their own.
    _labels_negatives = False

    @checks_order
    def __init__(
        self,
        data: RemoteData | DGLGraph | tuple[Any, Any],
        fanouts: Any,
        edge_label_index: Any = None,
        *,
        label_columns: ColumnChoice = None,
        negative_sampler: Any = None,
        exclude: str | None = None,
        reverse_eids: Any = None,
        reverse_etypes: Any = None,
        format: BlockFormat | None = None,
        **options: Any,
    ) -> None:
        data, format = checked_view(data), format or default_format(data)
        edges, links = type_and_links(data, _of_one_type(edge_label_index))
        self._listed_edges = listed = listed_edges(edges, links)
        if listed and listed.is_whole:
            links, self._listed_edges = None, None
        elif listed:
            origins, links = origin_of(links, listed.ids), listed.ends()
            for name in options.keys() & _FOR_EACH_LINK:
                options[name] = listed.deferred(data, name, options[name])
        self._negative_filter = take_negative_sampler(options, negative_sampler)
        take_exclusion(options, exclude, reverse_etypes)
        options |= {"label_columns": label_columns, "format": format}
        options = self._take_options(data, [edges], options)
        options |= {"edge_label_index": (edges.key, links)}
        super().__init__(data, num_neighbors=from_the_seeds(data, fanouts), **options)
        if self._options.shapes and self._negative_filter:
            raise ArgumentError(
                "this negative_sampler drops some of its negatives, which fixed_shapes does not "
                "pad; use Uniform or neg_sampling, or leave fixed_shapes out"
            )
        self._show_fanouts_as_given()
        if self._listed_edges:
            seeds = dataclasses.replace(self._options.seeds, origins=origins)
            self._options = dataclasses.replace(self._options, seeds=seeds)

    def _choose_columns(self, chosen: Chosen) -> tuple[Chosen, Collection[str]]:
        if self._label_columns and not self._options.seeds.has_columns and not self._listed_edges:
            raise ArgumentError(
                "label_columns are columns of edges, and pairs need not be edges; give edge ids "
                "or a mask as edge_label_index, or the labels as edge_label"
            )
        return super()._choose_columns(chosen)

    def _seed_values(self) -> SeedValues:
        """The server takes listed edges as pairs, so their ids and labels are joined here."""
        values, listed = super()._seed_values(), self._listed_edges
        if listed is None:
            return values
        edges = self._options.seeds.owner
        labels: SeedValues = {
            name: Listed(listed.rows(self.data, "label_columns", name, self._options.format))
            for name in label_names(self.data, self._label_columns, [edges])
        }
        return labels | values | {"edge_label_id": Listed(listed.ids)}

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        layers, links = self._layers(attributes), seeds[self._options.seeds.owner.key]
        blocks = self._blocks(layers)
        columns = links.columns | links.values
        ends = columns.pop("edge_label_index")
        if LABEL_MASK in links.values:
            columns[LABEL_MASK] = links.values[LABEL_MASK][: links.count]
        if "edge_label_id" in columns:
            columns[ID] = columns.pop("edge_label_id")
        columns = with_dgl_names(self.data, self._options.seeds.owner, columns)
        graphs = [self._pair_graph(layers, ends[:, : links.count], columns)]
        if self._negatives:
            graphs.append(self._negative_graph(layers, ends, links, columns))
        return blocks[0].srcdata[ID], *self._delivered(graphs), self._delivered(blocks)

    def _negative_graph(
        self, layers: Layers, ends: Any, links: BatchSeeds, positive: Columns
    ) -> PairGraph:
        """As in DGL, a link's negatives lie together: scripts reshape their scores by link."""
        count, owner = links.count, self._options.seeds.owner
        order = np.arange(ends.shape[1] - count)
        if self._negative_filter:
            types, pairs = owner.key[::2], links.arrays[owner.name, "input/pairs"][:, count:]
            sources, targets = (links.arrays[types[end], "n_id"][pairs[end]] for end in (0, 1))
            order = self._negative_filter.kept(sources, targets, has_loops=types[0] == types[1])
        order = order[np.argsort(order % count, kind="stable")]
        place = pinned if self._options.pins else lambda value: value
        inherited = positive.keys() & {"padding", "seed_time"}
        columns = {name: place(take_rows(positive[name], order % count)) for name in inherited}
        if LABEL_MASK in links.values:
            columns[LABEL_MASK] = place(take_rows(links.values[LABEL_MASK], order + count))
        return self._pair_graph(layers, place(take_rows(ends, order + count, 1)), columns)

    def _pair_graph(self, layers: Layers, ends: Any, columns: Columns) -> PairGraph:
        """As in DGL, it has every type, and edges of one."""
        own = tuple(self._options.seeds.owner.key)
        keys = sorted({own, *layers.edge_types})
        graph = PairGraph(
            layers.nodes(0),
            {key: ends if key == own else ends[:, :0] for key in keys},
            {key: Frame(ends.shape[1], columns) if key == own else Frame(0, {}) for key in keys},
        )
        graph.levels = layers.levels
        return graph


def _of_one_type(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if len(given) != 1:
        raise ArgumentError(
            f"edge_label_index names {len(given)} edge types, and a batch has links of one; make "
            "one loader for each type"
        )
    return next(iter(given.items()))
