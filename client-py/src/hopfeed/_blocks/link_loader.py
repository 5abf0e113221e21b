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
from .._draws.sources import find_column
from .._loaders.argument_order import checks_order
from .._loaders.link_loader import LinkNeighborLoader
from .._loaders.padding import LABEL_MASK
from .._loaders.plan import Plan
from .._seeds.links import links_by_type, links_of_type
from .._seeds.seeds import origin_of
from .._seeds.task_table import task_as_links
from .._seeds.values import ListedByType
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .block import EdgeType, PairGraph
from .columns import label_names, with_dgl_names
from .dgl_arguments import from_the_seeds, take_exclusion, take_negative_sampler
from .dgl_view import DGLGraph, default_format
from .edge_ids import ListedEdges, deferred_for_all, listed_edges
from .frames import ID, Frame
from .layers import Columns, Layers
from .node_loader import BlockFormat, BlockMaking

# Arguments that may name an edge column.
_FOR_EACH_LINK = {"edge_label", "edge_label_time", "input_weight"}
_SWAP = np.array([1, 0])


class LinkBlockLoader(BlockMaking, LinkNeighborLoader):
    """DGL's `DataLoader` with `as_edge_prediction_sampler`.

    It yields (input_nodes, pair_graph, blocks), and with negatives (input_nodes, pair_graph,
    negative_pair_graph, blocks).

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, or a `DGLGraph` of that.
        fanouts: As for `BlockLoader`, and likewise `format`, `history` and `staleness`.
        edge_label_index: Edge ids, pairs of node numbers, or a boolean edge column; by default
            all edges. With several edge types, ``(TYPE, links)`` or a dict of links by type.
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
        edge_label_index, options = task_as_links(data, edge_label_index, options)
        links = links_by_type(data, edge_label_index)
        self._negative_filter = take_negative_sampler(options, negative_sampler)
        take_exclusion(options, exclude, reverse_etypes)
        options |= {"label_columns": label_columns, "format": format}
        data, fanouts, options = self._take_direction(data, fanouts, options)
        if self._reversal:
            links, self._has_reversed_links = self._reversal.links(links), True
        origins = self._take_edge_ids(data, links, options)
        options = self._take_options(data, list(links), options)
        options |= {"edge_label_index": {edges.key: each for edges, each in links.items()}}
        super().__init__(data, num_neighbors=from_the_seeds(data, fanouts), **options)
        if self._options.shapes and self._negative_filter:
            raise ArgumentError(
                "this negative_sampler drops some of its negatives, which fixed_shapes does not "
                "pad; use Uniform or neg_sampling, or leave fixed_shapes out"
            )
        self._show_fanouts_as_given()
        if self._listed_edges:
            seeds = self._options.seeds
            seeds = dataclasses.replace(seeds, origins=seeds.origins + origins)
            self._options = dataclasses.replace(self._options, seeds=seeds)

    def sample(
        self, nodes: Any = None, time: Any = None, *, ids: Any = None, new: Any = None
    ) -> Any:
        if self._reversal:
            nodes = self._reversal.sampled_links(nodes, may_be_typed=True)
            ids = self._reversal.sampled_links(ids, may_be_typed=False)
        return super().sample(nodes, time, ids=ids, new=new)

    def _ready_plan(self) -> Plan:
        # The links' mask is compared with the view before a plan is made.
        self._follow_view()
        return super()._ready_plan()

    def _take_edge_ids(
        self, data: RemoteData, links: dict[GraphType, Any], options: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Replaces the edge ids among `links` by their ends, and returns their `Seeds.origins`."""
        self._listed_edges: dict[GraphType, ListedEdges] = {}
        origins: tuple[Any, ...] = ()
        for edges, given in links.items():
            if listed := listed_edges(edges, given):
                origins += origin_of(given, listed.ids)
            elif len(links) > 1 and (stored := links_of_type(data, edges, given)).has_columns:
                listed = ListedEdges(edges, stored.edge_ids())
            if listed and listed.is_whole and len(links) == 1:
                links[edges] = None
            elif listed:
                links[edges], self._listed_edges[edges] = listed.ends(), listed
        if len(every := list(self._listed_edges.values())) == len(links):
            for name in options.keys() & _FOR_EACH_LINK:
                if len(every) == 1:
                    options[name] = every[0].deferred(data, name, options[name])
                elif isinstance(options[name], str):
                    options[name] = deferred_for_all(data, every, name, options[name])
        return origins

    def _choose_columns(self, chosen: Chosen) -> tuple[Chosen, Collection[str]]:
        if self._label_columns and not self._options.seeds.has_columns and not self._listed_edges:
            raise ArgumentError(
                "label_columns are columns of edges, and pairs need not be edges; give edge ids "
                "or a mask as edge_label_index, or the labels as edge_label"
            )
        return super()._choose_columns(chosen)

    def _seed_values(self) -> SeedValues:
        """The server takes listed edges as pairs, so their ids and labels are joined here."""
        values, listed, data = super()._seed_values(), self._listed_edges, self.data
        if not listed:
            return values
        labels: SeedValues = {}
        for name in label_names(data, self._label_columns, self._options.seeds.owners):
            own = {edges: each for edges, each in listed.items() if find_column(data, edges, name)}
            format = self._options.format
            labels[name] = ListedByType(
                {
                    edges: each.rows(data, "label_columns", name, format)
                    for edges, each in own.items()
                }
            )
        ids = ListedByType({edges: each.ids for edges, each in listed.items()})
        return labels | values | {"edge_label_id": ids}

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        layers = self._layers(attributes)
        blocks = self._blocks(layers)
        positives, negatives = {}, {}
        for owner in self._options.seeds.owners:
            key, links = tuple(owner.key), seeds[owner.key]
            columns = links.columns | links.values
            ends = columns.pop("edge_label_index")
            if LABEL_MASK in links.values:
                columns[LABEL_MASK] = links.values[LABEL_MASK][: links.count]
            if "edge_label_id" in columns:
                columns[ID] = columns.pop("edge_label_id")
            columns = with_dgl_names(self.data, owner, columns)
            positives[key] = (ends[:, : links.count], columns)
            if self._negatives:
                negatives[key] = self._negatives_of(owner, ends, links, columns)
        graphs = [self._pair_graph(layers, each) for each in (positives, negatives) if each]
        return blocks[0].srcdata[ID], *self._delivered(graphs), self._delivered(blocks)

    def _negatives_of(
        self, owner: GraphType, ends: Any, links: BatchSeeds, positive: Columns
    ) -> tuple[Any, Columns]:
        """As in DGL, a link's negatives lie together: scripts reshape their scores by link."""
        count = links.count
        order = np.arange(ends.shape[1] - count)
        if self._negative_filter:
            types, pairs = owner.key[::2], links.arrays[owner.name, "input/pairs"][:, count:]
            sources, targets = (links.arrays[types[end], "n_id"][pairs[end]] for end in (0, 1))
            order = self._negative_filter.kept(sources, targets, has_loops=types[0] == types[1])
        order = order[np.argsort(order % count, kind="stable")]
        place = self._placed
        inherited = positive.keys() & {"padding", "seed_time"}
        columns = {name: place(take_rows(positive[name], order % count)) for name in inherited}
        if LABEL_MASK in links.values:
            columns[LABEL_MASK] = place(take_rows(links.values[LABEL_MASK], order + count))
        return place(take_rows(ends, order + count, 1)), columns

    def _pair_graph(
        self, layers: Layers, links: Mapping[EdgeType, tuple[Any, Columns]]
    ) -> PairGraph:
        """As in DGL, it has every type, also those without links. `links` are ends and columns."""
        none: tuple[Any, Columns] = (next(iter(links.values()))[0][:, :0], {})
        every = dict.fromkeys(layers.edge_types, none) | dict(links)
        if self._reversal:
            # The model is to predict the links as they are stored.
            every = {
                key[::-1]: (self._placed(take_rows(ends, _SWAP)), columns)
                for key, (ends, columns) in every.items()
            }
        every = dict(sorted(every.items()))
        graph = PairGraph(
            layers.nodes(0),
            {key: ends for key, (ends, _) in every.items()},
            {key: Frame(ends.shape[1], columns) for key, (ends, columns) in every.items()},
        )
        graph.levels = layers.levels
        return graph

    def _placed(self, value: Any) -> Any:
        return pinned(value) if self._options.pins else value
