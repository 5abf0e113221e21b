"""`hopfeed.infer` gives what the whole-graph forward pass gives, or refuses the model."""

import hopfeed
import pytest
import torch
import torch.nn.functional as F
from hetero_support import CITES, SOURCE, WRITES, hetero_store  # noqa: F401
from inference_support import (  # noqa: F401
    GRAPH,
    NODES,
    SMALL_BATCHES,
    as_trained,
    assert_same,
    awkward_data,
    awkward_server,
    awkward_store,
    recorded_requests,
    whole,
)
from support import Server, with_engine

pyg = pytest.importorskip("torch_geometric.nn", reason="PyG is not installed")
utils = pytest.importorskip("torch_geometric.utils")
gcn_norm = pyg.conv.gcn_conv.gcn_norm

X, EDGES = GRAPH["x"], GRAPH["edge_index"]


class Net(torch.nn.Module):
    """A script's own model, whose `forward` is `body(self, x, edge_index)`."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, edge_index):
        return self.body(self, x, edge_index)


def between_convs(function):
    def body(net, x, edge_index):
        return net.last(net.middle(net.first(x, edge_index)), edge_index)

    return Net(body, first=pyg.SAGEConv(6, 8), middle=function, last=pyg.SAGEConv(8, 3))


def residual(net, x, edge_index):
    edge_index, _ = utils.dropout_edge(edge_index, training=net.training)
    x = net.stem(x)
    total = torch.zeros(x.size(0), 8)
    for conv in net.convs:
        x = x + F.dropout(conv(x, edge_index).relu_(), 0.5, net.training)
        total += x
    total[:, 0] = 1
    gate, value = total.view(len(x), 2, -1).unbind(1)
    return net.head(gate.sigmoid() * value).squeeze()


def own_gcn_norm(net, x, edge_index):
    edge_index, weight = gcn_norm(edge_index, num_nodes=x.size(0))
    return net.last(net.first(x, edge_index, weight).relu(), edge_index, weight)


def gcnii(net, x, edge_index):
    x = start = net.stem(x)
    for conv in net.convs:
        x = conv(x, start, edge_index).relu()
    return x


def whole_numbers_across_layers(net, x, edge_index):
    hidden = net.first(x, edge_index)
    best, is_large = hidden.argmax(1) + 2**40, hidden[:, 0] > 0
    return net.last(hidden, edge_index) * is_large[:, None] + (best - 2**40)[:, None]


class Messages(pyg.MessagePassing):
    def __init__(self, change):
        super().__init__(aggr="add")
        self.change = change

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return self.change(x_j)


class OwnDegrees(Messages):
    def forward(self, x, edge_index):
        return super().forward(x / (1 + utils.degree(edge_index[1], len(x)))[:, None], edge_index)


def stacked(make, count):
    return torch.nn.ModuleList(make() for _ in range(count))


def sequential(*layers):
    return pyg.Sequential("x, edge_index", [(each, "x, edge_index -> x") for each in layers])


SUMMED = {
    "sage": lambda: pyg.GraphSAGE(6, 16, 3, 4, dropout=0.5, norm="batch_norm"),
    "sage, sum": lambda: pyg.GraphSAGE(6, 8, 2, aggr="sum", project=True, normalize=True),
    "sage, jk lstm": lambda: pyg.GraphSAGE(6, 8, 2, 3, jk="lstm", act_first=True),
    "hopfeed's sage": lambda: hopfeed.nn.GraphSAGE(6, 8, 2, 3, jk="max"),
    "gcn": lambda: pyg.GCN(6, 16, 3, 4, jk="cat", norm="layer", norm_kwargs={"mode": "node"}),
    "gcn, improved": lambda: pyg.GCN(6, 4, 2, improved=True),
    "gcn, no loops": lambda: pyg.GCN(6, 8, 2, 3, add_self_loops=False),
    "gin": lambda: pyg.GIN(6, 8, 2, 3, norm="batch_norm", train_eps=True),
    "appnp": lambda: Net(
        lambda net, x, edges: net.hops(net.mlp(x), edges),
        mlp=pyg.MLP([6, 8, 3]),
        hops=pyg.APPNP(K=4, alpha=0.1, dropout=0.5),
    ),
    "sgc": lambda: pyg.SGConv(6, 3, K=3),
    "tag, arma": lambda: sequential(pyg.TAGConv(6, 5, K=2), pyg.ARMAConv(5, 3, 2, 2)),
    "gated, mixhop": lambda: sequential(pyg.GatedGraphConv(8, 2), pyg.MixHopConv(8, 2)),
    "gcnii": lambda: Net(
        gcnii, stem=torch.nn.Linear(6, 8), convs=stacked(lambda: pyg.GCN2Conv(8, 0.1), 2)
    ),
    "residual": lambda: Net(
        residual,
        stem=torch.nn.Linear(6, 8),
        convs=stacked(lambda: pyg.GraphConv(8, 8, aggr="mean"), 2),
        head=torch.nn.Linear(4, 1),
    ),
    "own gcn_norm": lambda: Net(
        own_gcn_norm, first=pyg.GCNConv(6, 8, normalize=False), last=pyg.GraphConv(8, 3)
    ),
    "whole numbers": lambda: Net(
        whole_numbers_across_layers, first=pyg.SAGEConv(6, 32), last=pyg.SAGEConv(32, 3)
    ),
    "no hop": lambda: pyg.MLP([6, 8, 3]),
}
GENERAL = {
    "gat": lambda: pyg.GAT(6, 8, 3, 3, heads=2, dropout=0.5),
    "gatv2": lambda: pyg.GAT(6, 8, 2, 3, heads=2, v2=True, jk="cat"),
    "sage, max and std": lambda: pyg.GraphSAGE(6, 8, 2, 3, aggr=["max", "std"]),
    "transformer, cluster": lambda: sequential(
        pyg.TransformerConv(6, 4, heads=2, beta=True), pyg.ClusterGCNConv(8, 3)
    ),
    "needs an edge": lambda: Messages(lambda rows: rows.view(len(rows), -1).tanh()),
    "sum, then attention": lambda: sequential(pyg.GCNConv(6, 8), pyg.GATConv(8, 3)),
    "a clamp that no row reaches": lambda: Messages(lambda rows: rows.clamp(max=100)),
}


@pytest.mark.parametrize("name", SUMMED)
def test_sums_are_taken_on_the_server_and_equal_the_whole_graph(name, data, monkeypatch, tmp_path):
    model = as_trained(SUMMED[name])
    with recorded_requests(monkeypatch) as asked:
        found = hopfeed.infer(model, data, **SMALL_BATCHES)
    expected = whole(model, X) if name == "no hop" else whole(model, X, EDGES)
    assert_same(found.values, expected)
    assert asked
    assert not any(request["fanout"] for request in asked)
    twin = hopfeed.infer(model, data, reduce_on_server=False, **SMALL_BATCHES)
    assert_same(twin.values, expected)
    assert_same(hopfeed.infer(model, data, scratch=tmp_path, **SMALL_BATCHES).values, expected)


@pytest.mark.parametrize("name", GENERAL)
def test_other_layers_get_their_edges_and_equal_the_whole_graph(name, data, monkeypatch, tmp_path):
    model = as_trained(GENERAL[name])
    with recorded_requests(monkeypatch) as asked:
        found = hopfeed.infer(model, data, **SMALL_BATCHES)
    assert_same(found.values, whole(model, X, EDGES))
    assert asked[-1]["fanout"]
    assert_same(hopfeed.infer(model, data, scratch=tmp_path, **SMALL_BATCHES).values, found.values)


@pytest.mark.parametrize("name", ["gat", "needs an edge"])
def test_a_batch_may_have_no_edges(name, data):
    model, isolated = as_trained(GENERAL[name]), [NODES - 2, NODES - 3]
    found = hopfeed.infer(model, data, input_nodes=isolated)
    assert_same(found.values, whole(model, X, EDGES)[isolated])


WITH_EDGE_COLUMNS = {
    "gcn": (lambda: pyg.GCN(6, 8, 2, 3), "edge_weight", "weight"),
    "gcn, improved": (lambda: pyg.GCN(6, 8, 2, 3, improved=True), "edge_weight", "weight"),
    "tag": (lambda: pyg.TAGConv(6, 3, K=2), "edge_weight", "weight"),
    "graph conv": (lambda: pyg.GraphConv(6, 3, aggr="mean"), "edge_weight", "weight"),
    "gat": (lambda: pyg.GAT(6, 8, 2, 3, edge_dim=3), "edge_attr", "traits"),
    "learnt weights": (lambda: pyg.PDNConv(6, 3, 3, 4), "edge_attr", "traits"),
    "rgcn": (lambda: pyg.RGCNConv(6, 3, 3), "edge_type", "relation"),
}


@pytest.mark.parametrize("name", WITH_EDGE_COLUMNS)
def test_edge_columns_reach_the_layers(name, data):
    make, parameter, column = WITH_EDGE_COLUMNS[name]
    model = as_trained(make)
    found = hopfeed.infer(model, data, inputs={parameter: column}, **SMALL_BATCHES)
    assert_same(found.values, whole(model, X, EDGES, **{parameter: GRAPH[column]}))


@pytest.mark.parametrize("make", [pyg.GCNConv, pyg.SGConv])
def test_a_cached_graph_is_neither_used_nor_lost(make, data):
    model = as_trained(lambda: make(6, 3, cached=True))
    stale = whole(model, X, EDGES[:, :100])
    found = hopfeed.infer(model, data)
    assert torch.equal(whole(model, X, EDGES), stale)
    assert_same(found.values, whole(as_trained(lambda: make(6, 3)), X, EDGES))


def test_the_server_sums_the_narrower_side_of_a_linear_map(data, monkeypatch):
    widths, table = [], hopfeed._inference.tables.Table
    monkeypatch.setattr(
        hopfeed._inference.tables, "Table", lambda *args: widths.append(args[3]) or table(*args)
    )
    for make, expected in [(pyg.GCN, [6, 3]), (pyg.GraphSAGE, [3, 3])]:
        widths.clear()
        hopfeed.infer(make(6, 64, 2, 3), data)
        assert widths == expected


def through_a_view(x):
    x[:, :2].mul_(2)
    return x


REFUSED = {
    "GraphNorm": lambda: between_convs(pyg.GraphNorm(8)),
    "LayerNorm": lambda: pyg.GraphSAGE(6, 8, 2, norm="layer"),
    "`batch_norm`": lambda: between_convs(torch.nn.BatchNorm1d(8, track_running_stats=False)),
    "`mean`": lambda: between_convs(lambda x: x - x.mean(0)),
    "`softmax`": lambda: between_convs(lambda x: x.softmax(0)),
    "`roll`": lambda: between_convs(lambda x: x.roll(1, 0)),
    "`div`": lambda: between_convs(lambda x: x / len(x)),
    "`dropout`.*random": lambda: between_convs(F.dropout),
    "graph's size": lambda: between_convs(lambda x: x * len(x) ** -0.5),
    "`__bool__`.*list of steps": lambda: between_convs(lambda x: x if x.max() < 1e9 else -x),
    "through a view": lambda: between_convs(through_a_view),
    "ChebConv": lambda: pyg.ChebConv(6, 3, K=2),
    "OwnDegrees": lambda: OwnDegrees(torch.clone),
    "SAGEConv": lambda: pyg.SAGEConv(6, 3, flow="target_to_source"),
    "GINConv": lambda: pyg.GINConv(pyg.MLP([6, 4, 4], norm="instance")),
    "edge_index outside": lambda: Net(
        lambda net, x, edges: net.conv(x, edges.flip(0)), conv=pyg.SAGEConv(6, 3)
    ),
    "pick one with transform": lambda: Net(lambda net, x, edges: (x, x)),
    "lazy": lambda: pyg.SAGEConv(-1, 3),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_batches_cannot_give_is_refused_by_name_before_any_work(cause, data, monkeypatch):
    model = as_trained(REFUSED[cause])
    with recorded_requests(monkeypatch) as asked, pytest.raises(hopfeed.ArgumentError, match=cause):
        hopfeed.infer(model, data)
    assert not asked


def test_what_does_not_reach_the_result_is_no_obstacle(data):
    conv = as_trained(lambda: pyg.GATConv(6, 3))

    def body(net, x, edge_index):
        out, attention = net.conv(x, edge_index, return_attention_weights=True)
        return out, out.mean(0), attention

    found = hopfeed.infer(Net(body, conv=conv), data, transform=lambda out: out[0])
    assert_same(found.values, whole(conv, X, EDGES))


def test_a_list_of_steps_may_hold_what_cannot_be_recorded(data):
    first, last = as_trained(lambda: pyg.GCNConv(6, 8)), as_trained(lambda: pyg.GCNConv(8, 3))

    def in_numpy(x):
        return torch.from_numpy(x.numpy().clip(0, 1))

    def by_hand(x, edge_index):
        return x.index_add(0, edge_index[1], x[edge_index[0]].tanh())

    steps = [first, torch.nn.Dropout(), in_numpy, by_hand, torch.relu, last]
    found = hopfeed.infer(steps, data, inputs={"edge_weight": "weight"}, **SMALL_BATCHES)
    hidden = by_hand(in_numpy(whole(first, X, EDGES, GRAPH["weight"])), EDGES).relu()
    assert_same(found.values, whole(last, hidden, EDGES, GRAPH["weight"]))
    with pytest.raises(hopfeed.ArgumentError, match=r"step 1 \(<lambda>\) mixes"):
        hopfeed.infer([first, lambda x: x - float(x.mean())], data)


class WithEmbeddings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.of_node, self.of_kind = torch.nn.Embedding(NODES, 6), torch.nn.Embedding(4, 6)
        self.gnn = pyg.GraphSAGE(6, 8, 2, 3)

    def encode(self, n_id, kind, edge_index):
        return self.gnn(self.of_node(n_id) + self.of_kind(kind), edge_index)

    def forward(self, data):
        return self.encode(data.n_id, data.kind, data.edge_index)


def test_a_method_node_numbers_and_a_whole_batch_as_the_argument(data):
    model = as_trained(WithEmbeddings)
    expected = model.encode(torch.arange(NODES), GRAPH["kind"], EDGES).detach()
    assert_same(hopfeed.infer(model.encode, data, **SMALL_BATCHES).values, expected)
    assert_same(hopfeed.infer(model, data, **SMALL_BATCHES).values, expected)


@pytest.mark.parametrize("make", [pyg.GraphSAGE, pyg.GCN, pyg.GAT, pyg.GIN])
def test_cora_equals_the_whole_graph(make, cora):
    model = as_trained(lambda: make(1433, 16, 2, 7))
    with with_engine(cora) as data:
        found = hopfeed.infer(model, data, batch_size=1000)
        assert_same(found.values, whole(model, data.x[:], data.edge_index[:]))


class ByType(torch.nn.Module):
    def __init__(self, make_conv):
        super().__init__()
        self.convs = stacked(make_conv, 2)

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            updated = conv(x_dict, edge_index_dict)
            x_dict = {key: x.relu() for key, x in updated.items() if x is not None}
        return x_dict


def mixed_convs(types):
    convs = {key: pyg.SAGEConv((-1, -1), 5) for key in types[1]}
    convs[WRITES] = pyg.GATConv((-1, -1), 5, add_self_loops=False)
    return pyg.HeteroConv(convs | {CITES: pyg.GCNConv(-1, 5)}, aggr="mean")


HETERO = {
    "to_hetero": lambda types: pyg.to_hetero(pyg.GraphSAGE((-1, -1), 8, 2, 3), types, "mean"),
    "to_hetero, gat": lambda types: pyg.to_hetero(
        pyg.GAT((-1, -1), 8, 2, 3, add_self_loops=False), types
    ),
    "HeteroConv": lambda types: ByType(lambda: mixed_convs(types)),
    "HGT": lambda types: ByType(lambda: pyg.HGTConv(-1, 8, types, heads=2)),
}


@pytest.fixture(scope="module")
def hetero(store):
    with Server(store) as server, server.view(format="pyg") as data:
        del data["venue"]
        yield data


def hetero_inputs(data):
    return [
        {key: torch.from_numpy(SOURCE[key][name]) for key in keys}
        for name, keys in [("x", data.node_types), ("edge_index", data.edge_types)]
    ]


@pytest.mark.parametrize("name", HETERO)
def test_heterogeneous_models_equal_the_whole_graph(name, hetero, tmp_path):
    torch.manual_seed(0)
    model = HETERO[name](hetero.metadata())
    expected = whole(model, *hetero_inputs(hetero))
    for scratch in (None, tmp_path):
        found = hopfeed.infer(model, hetero, batch_size=25, batch_edges=60, scratch=scratch)
        assert list(found) == list(expected)
        for key, result in found.items():
            assert_same(result.values, expected[key])
    mask = SOURCE["author"]["train_mask"]
    some = hopfeed.infer(model, hetero, input_nodes=("author", hetero["author"].train_mask))
    assert list(some) == ["author"]
    assert_same(some["author"].values, expected["author"][mask])


@pytest.mark.filterwarnings("ignore:There exist node types")
def test_edge_attributes_and_a_mask_on_some_edge_types(hetero):
    torch.manual_seed(0)
    convs = {
        WRITES: pyg.TransformerConv((3, 4), 5, edge_dim=2),
        CITES: pyg.GATConv(4, 5, edge_dim=2),
    }

    class Papers(pyg.HeteroConv):
        def forward(self, x_dict, edge_index_dict, edge_attr_dict):
            return super().forward(x_dict, edge_index_dict, edge_attr_dict)["paper"]

    model, (xs, edges) = Papers(convs), hetero_inputs(hetero)
    attributes = {key: torch.from_numpy(SOURCE[key]["edge_attr"]) for key in convs}
    is_kept = attributes[CITES][:, 0] > 0
    edges[CITES], attributes[CITES] = edges[CITES][:, is_kept], attributes[CITES][is_kept]
    found = hopfeed.infer(
        model, hetero, edge_mask={CITES: is_kept}, mask_reverses=False, batch_size=7
    )
    assert_same(found.values, whole(model, xs, edges, attributes))


def test_attention_over_all_of_a_type_is_refused(hetero):
    model = pyg.HANConv({"paper": 4, "author": 3, "tag": 2}, 4, hetero.metadata())
    with pytest.raises(hopfeed.ArgumentError, match="HANConv needs more"):
        hopfeed.infer(model, hetero)
