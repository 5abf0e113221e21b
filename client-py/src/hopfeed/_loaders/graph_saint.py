"""The three samplers of GraphSAINT (Zeng and others, 2020)."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._draws.selection import Selection
from .._seeds.schedule import parse_ranks
from .._seeds.server_lists import drawn_nodes
from .._transport import messages
from .._view.data import RemoteData, checked_view
from .._view.graph import Graph, GraphType
from .._view.stored_lists import bare_request
from .subgraph_loader import SubgraphLoader, without_refused

_NODE_NORM, _EDGE_NORM = "node_norm", "edge_norm"
_REFUSED = {
    "each step is drawn anew (ranks pass rank and world_size)": ("sampler", "batch_sampler")
}


class GraphSAINTSampler(SubgraphLoader):
    """An epoch is `num_steps` subgraphs, each among the distinct nodes that some draws lead to.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, with one node type and one edge type.
        batch_size: The draws of one subgraph.
        num_steps: The subgraphs of an epoch. Ranks share them, and each takes equally many.
        sample_coverage: Above 0, batches have `node_norm` and `edge_norm`. For those the server
            first draws subgraphs with this many times as many nodes as the graph has.
        options: Those of torch's `DataLoader` and of `Loader`.

    `save_dir` and `log` are accepted and not needed.
    """

    # For a checkpoint.
    _draws: ClassVar[str]
    # With the type that holds the out-edges, if the draws follow those.
    _graph: Graph | None = None

    def __init__(
        self,
        data: RemoteData,
        batch_size: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | None = None,
        log: bool = True,
        **options: Any,
    ) -> None:
        data = checked_view(data)
        size = whole_number("batch_size", batch_size, 1, 31)
        self.num_steps = whole_number("num_steps", num_steps, 1, 31)
        self.sample_coverage = whole_number("sample_coverage", sample_coverage, 0, 32)
        self.save_dir, self.log = save_dir, log
        options = without_refused(self, options, _REFUSED)
        nodes, edges = self._types(data)
        self.N, self.E = nodes.count, edges.count
        # A mask that holds out one direction alone has to be read at the out-edge itself.
        has_one_way_rules = options.get("mask_reverses") is not None or bool(
            options.get("reverse_edge_types")
        )
        drawn, walks = self._choose(data, edges, has_one_way_rules)
        fields: messages.SampleRequest = {"sort_nodes": True}
        if walks:
            fields["walks"] = walks
        if self.sample_coverage:
            fields["norms"] = {"coverage": self.sample_coverage, "batch_size": size}
        sizes = {"batch_size": size, **self._sizes()}
        settings = {"num_steps": self.num_steps, "sample_coverage": self.sample_coverage}
        selection = Selection(
            fields=fields,
            node_tensors=self._norm(data, _NODE_NORM),
            edge_tensors=self._norm(data, _EDGE_NORM),
            settings={"draws": self._draws, **sizes, **settings},
            size_arguments=", ".join(f"{name}={value}" for name, value in sizes.items()),
        )
        seeds = drawn_nodes(nodes, drawn, size * self._whole_steps(options))
        if not isinstance(options.get("shuffle"), str):
            # As in PyG it changes nothing, since the steps are alike.
            options.pop("shuffle", None)
        super().__init__(data, seeds, selection, batch_size=size, **options)

    def _types(self, data: RemoteData) -> list[GraphType]:
        if (len(data.node_types), len(data.edge_types)) != (1, 1):
            raise ArgumentError(
                f"{type(self).__name__} needs data with one node type and one edge type; hide the "
                "others with `del data[TYPE]`, or use ClusterLoader or RandomNodeLoader"
            )
        if not (data.num_nodes and data.num_edges):
            raise ArgumentError(f"data has no edges for {type(self).__name__} to draw by")
        return data._types

    def _whole_steps(self, options: Mapping[str, Any]) -> int:
        """No rank gets a smaller subgraph than the others, since the norms would not fit that."""
        ranks = parse_ranks(options.get("rank"), options.get("world_size"), pad=True).size
        steps, rest = divmod(self.num_steps, ranks)
        return ranks * max(steps + (rest > 0 and not options.get("drop_last")), 1)

    def _norm(self, data: RemoteData, name: str) -> dict[str, str]:
        if not self.sample_coverage:
            return {}
        if name in data:
            raise ArgumentError(
                f"sample_coverage adds {name!r}, and data has a column of that name; delete it"
            )
        return {name: f"sampled/{name}"}

    def _sizes(self) -> dict[str, int]:
        """The arguments that decide a subgraph's size, besides `batch_size`."""
        return {}

    @abstractmethod
    def _choose(
        self, data: RemoteData, edges: GraphType, has_one_way_rules: bool
    ) -> tuple[messages.Drawn, messages.Walks | None]:
        """How the roots are drawn, and the walks from them."""

    def _out_edges(self, data: RemoteData, edges: GraphType, has_one_way_rules: bool) -> str:
        """The name of the type whose in-edges they are."""
        view, found = data._with_out_edges([edges.key], has_one_way_rules)
        self._graph = view._graph
        return found[edges.key].name

    def _planned_view(self) -> RemoteData:
        """As in PyG, what the script assigns to `data` reaches the next epoch."""
        return self.data._on(self._graph) if self._graph else self.data

    @property
    def dataset(self) -> range:
        """As in PyG, one index for each step."""
        return range(self.num_steps)


class GraphSAINTNodeSampler(GraphSAINTSampler):
    """PyG's `GraphSAINTNodeSampler`. A subgraph is among the sources of `batch_size` random edges.

    The arguments are those of `GraphSAINTSampler`.
    """

    _draws = "nodes"

    def _choose(
        self, data: RemoteData, edges: GraphType, has_one_way_rules: bool
    ) -> tuple[messages.Drawn, None]:
        return {"sources_of": edges.name}, None


class GraphSAINTEdgeSampler(GraphSAINTSampler):
    """PyG's `GraphSAINTEdgeSampler`. A subgraph is among the ends of `batch_size` random edges.

    As in PyG, an edge weighs its source's in-degree plus its target's out-degree.
    """

    _draws = "edges"

    def _choose(
        self, data: RemoteData, edges: GraphType, has_one_way_rules: bool
    ) -> tuple[messages.Drawn, messages.Walks]:
        # A node by the product of its degrees, and then an edge on either side, has that weight.
        both = [edges.name, self._out_edges(data, edges, has_one_way_rules)]
        drawn: messages.Drawn = {"by_degrees": both}
        if self._can_draw(data, drawn):
            return drawn, {"edge_types": both, "any_type": True, "steps": 1}
        # All edges weigh 0, as from users to items, and PyG then draws them uniformly.
        return {"sources_of": edges.name}, {"edge_types": both[1:], "steps": 1}

    def _can_draw(self, data: RemoteData, drawn: messages.Drawn) -> bool:
        graph = self._graph or data._graph
        nodes = graph.types[data.node_types[0]]
        try:
            graph.connection.prepare(bare_request(nodes, drawn_nodes(nodes, drawn, 1).request()))
        except ArgumentError:
            return False
        return True


class GraphSAINTRandomWalkSampler(GraphSAINTSampler):
    """PyG's `GraphSAINTRandomWalkSampler`. A subgraph is among the nodes of `batch_size` walks.

    Args:
        walk_length: The steps along out-edges from each uniform root. A dead end stops a walk.

    The others are those of `GraphSAINTSampler`.
    """

    _draws = "walks"

    def __init__(
        self,
        data: RemoteData,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | None = None,
        log: bool = True,
        **options: Any,
    ) -> None:
        self.walk_length = whole_number("walk_length", walk_length, 0, 32)
        super().__init__(data, batch_size, num_steps, sample_coverage, save_dir, log, **options)

    def _sizes(self) -> dict[str, int]:
        return {"walk_length": self.walk_length}

    def _choose(
        self, data: RemoteData, edges: GraphType, has_one_way_rules: bool
    ) -> tuple[messages.Drawn, messages.Walks]:
        out = self._out_edges(data, edges, has_one_way_rules)
        return {}, {"edge_types": [out], "steps": self.walk_length}
