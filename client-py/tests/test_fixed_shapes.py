"""Padded batches, against the same loader's batches without padding."""

import json
import pickle

import hopfeed
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hetero_support import CITES, WRITES, WRITTEN
from hopfeed._batches.shapes import FixedShapes, Reach, Sizes
from support import needs_pyg
from transfer_support import GRAPH, LOADERS, bits, loader

TIMED = {"time_attr": "y", "edge_label_time": torch.arange(40) % 5 + 1}
OF_SEEDS = {"input_id", "seed_time", "padding", "edge_label_id"}
OF_TRIPLETS = {"src_index", "dst_pos_index", "dst_neg_index"}
OF_EDGES = {"e_id", "edge_attr", "labor_weight", "w"}
OF_LINKS = {"edge_label", "edge_label_time"}


def both(data, kind="nodes", **options):
    plain = list(loader(data, kind, **options))
    padded = list(loader(data, kind, fixed_shapes=True, **options))
    return plain, padded


def shapes(value):
    """Of what `bits` makes, all but the values and the count of real seeds."""
    if isinstance(value, dict):
        return {key: shapes(each) for key, each in value.items() if key != "batch_size"}
    if isinstance(value, list):
        return list(map(shapes, value))
    return value[:2] if isinstance(value, tuple) else value


def stores(batch):
    return batch._stores if isinstance(batch, hopfeed.HeteroBatch) else {None: batch}


def real_ends(ends, mask, sources, targets):
    """As rows among the real nodes. Only real edges may touch those."""
    rows = []
    for end, is_real in zip(np.asarray(ends), map(np.asarray, (sources, targets)), strict=True):
        assert np.array_equal(is_real[end], mask)
        rows.append((np.cumsum(is_real) - 1)[end[np.asarray(mask)]])
    return np.stack(rows)


def check_padded(batch, plain):
    """Without the rows that its masks rule out, it is the plain batch."""
    own = stores(batch)
    for key, expected in stores(plain).items():
        store, is_typed_edges = own[key], isinstance(key, tuple)
        ends = [own[end] for end in key[::2]] if is_typed_edges else [store, store]
        sources, targets = (each.pad_node_mask for each in ends)
        assert {name for name in vars(store) if "pad_" not in name} == vars(expected).keys()
        for name, value in vars(expected).items():
            found = store[name]
            if name in ("edge_index", "edge_label_index"):
                mask = store.pad_edge_mask if name == "edge_index" else store.pad_label_mask
                assert np.array_equal(real_ends(found, mask, sources, targets), value)
            elif name == "batch_size":
                assert found == value == int(store.pad_input_mask.sum())
            elif name == "num_nodes":
                assert found == len(store.n_id)
            elif name.startswith("num_sampled_"):
                mask = store[f"pad_{name[12:16]}_mask"]
                hops = np.split(np.asarray(mask), np.cumsum(found)[:-1])
                assert ([each.sum() for each in hops], sum(found)) == (value, len(mask))
            elif name == "graph_label":
                assert bits(found) == bits(value)
            else:
                if name in OF_SEEDS | OF_TRIPLETS:
                    mask = next(s.pad_input_mask for s in (store, *own.values()) if "input_id" in s)
                elif name in OF_LINKS:
                    mask = store.pad_label_mask
                else:
                    mask = store.pad_edge_mask if name in OF_EDGES else targets
                real, rest = (
                    found[:, m] if name == "an_index" else found[m] for m in (mask, ~mask)
                )
                assert bits(real) == bits(value), name
                if name in OF_TRIPLETS:
                    assert not (sources if name == "src_index" else targets)[rest].any()
                elif name == "batch":
                    seeds = [s.pad_input_mask for s in own.values() if "input_id" in s]
                    assert all(not each[rest].any() for each in seeds)
                elif name not in OF_LINKS:
                    assert (rest == {"y": -100, "padding": True}.get(name, 0)).all(), name


CASES = [
    ("nodes", {}),
    ("nodes", {"method": "labor", "transfer_dtype": "int8", "cache": 0.2}),
    ("nodes", {"aggregate": "mean", "edge_ids": False}),
    ("nodes", {"subgraph_type": "induced"}),
    ("nodes", {"subgraph_type": "bidirectional"}),
    ("nodes", {"time_attr": "y", "input_time": torch.full((40,), 4)}),
    ("nodes", {"rank": 1, "world_size": 2, "batch_size": 13}),
    (
        "nodes",
        {"rank": 1, "world_size": 2, "batch_size": 13, "pad": False, "input_nodes": range(27)},
    ),
    ("nodes", {"batch_sampler": [[3, 1, 4], [2], [5, 9]], "batch_size": 1, "shuffle": False}),
    ("disjoint", {"batch_size": 2}),
    ("links", {"neg_sampling": None, "edge_label": torch.arange(40.0)}),
    ("links", {"edge_label": torch.arange(40) % 3}),
    ("links", {"neg_sampling": ("binary", 2.5), **TIMED}),
    ("links", {"neg_sampling": ("binary", 0.3)}),
    ("links", {"neg_sampling": ("triplet", 3), **TIMED}),
    ("links", {"neg_sampling": "triplet"}),
    ("typed nodes", {}),
    ("typed nodes", {"aggregate": "sum"}),
    ("typed nodes", {"input_nodes": {"paper": range(30), "author": range(9)}}),
]


@pytest.mark.parametrize("format", ["torch", "numpy"])
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_padding_leaves_the_real_rows_and_gives_one_shape(connect, format, kind, options):
    data = connect(LOADERS[kind][0], format)
    if "typed" not in kind:
        data.held, data.w = GRAPH["x"] + 1, GRAPH["edge_attr"][:, 0].numpy()
        data.an_index, data.graph_label = GRAPH["x"][:, :2].T, torch.ones(3)
    plain, padded = both(data, kind, **options)
    assert len(padded) > 1
    for batch, expected in zip(padded, plain, strict=True):
        check_padded(batch, expected)
        assert shapes(bits(batch)) == shapes(bits(padded[0]))


def test_typed_links(connect):
    def make(**options):
        options |= {"edge_label_index": WRITES, "neg_sampling": "binary", "seed": 1}
        return hopfeed.LinkNeighborLoader(connect("typed"), [2, 2], batch_size=64, **options)

    # Half of this graph is in a batch's first hop, so the short last batch has more in the others.
    grown = make(fixed_shapes=True)
    list(grown)
    grown.set_epoch(0)
    padded = list(grown)
    for batch, expected in zip(padded, make(), strict=True):
        check_padded(batch, expected)
        assert shapes(bits(batch)) == shapes(bits(padded[0]))


def check_frame(frame, mask, expected):
    for name, value in expected.items():
        assert bits(frame[name][mask]) == bits(value), name


def check_graph(graph, plain):
    is_block = graph.is_block
    for key in plain.canonical_etypes:
        own, expected = graph[key], plain[key]
        views = ("srcnodes", "dstnodes") if is_block else ("nodes", "nodes")
        frames = [
            [getattr(each, view)[end].data for view, end in zip(views, key[::2], strict=True)]
            for each in (own, expected)
        ]
        masks = [frame["pad_node_mask"] for frame in frames[0]]
        for frame, mask, rows in zip(frames[0], masks, frames[1], strict=True):
            check_frame(frame, mask, rows)
        if own.num_edges():
            mask = own.edata["pad_edge_mask" if is_block else "pad_label_mask"]
            assert np.array_equal(real_ends(own.edge_index, mask, *masks), expected.edge_index)
            check_frame(own.edata, mask, expected.edata)
            assert not is_block or (own.edge_index[1].diff() >= 0).all()
        else:
            assert not expected.num_edges()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("blocks", {}),
        ("blocks", {"aggregate": "mean", "method": "neighbor"}),
        ("typed blocks", {"input_nodes": {"tag": range(7), "paper": range(40)}}),
        ("typed link blocks", {"neg_sampling": ("triplet", 2), "rank": 0, "world_size": 1}),
    ],
    ids=str,
)
def test_blocks(connect, kind, options):
    plain, padded = both(connect(LOADERS[kind][0]), kind, **options)
    for batch, expected in zip(padded, plain, strict=True):
        assert shapes(bits(batch)) == shapes(bits(padded[0]))
        graphs = [[*each[1:-1], *each[-1]] for each in (batch, expected)]
        for graph, plain_graph in zip(*graphs, strict=True):
            if isinstance(graph, hopfeed.Block | hopfeed.PairGraph):
                check_graph(graph, plain_graph)


def gradients(loss, parameters):
    return torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)


def masked_loss(out, y, mask):
    losses = F.cross_entropy(out[: len(mask)], y[: len(mask)], reduction="none")
    return (losses * mask).sum() / mask.sum()


@needs_pyg
@pytest.mark.parametrize("name", ["trimmed", "aggregated", "GCN", "GAT", "GIN", "typed"])
def test_logits_and_gradients_are_those_without_padding(connect, name):
    import torch_geometric.nn as pyg
    from hopfeed.nn import GraphSAGE

    torch.manual_seed(0)
    data, kind, options = connect(format="pyg"), "nodes", {}
    learnt = torch.randn(500, 37, dtype=torch.float64, requires_grad=True)
    model = getattr(pyg, name, GraphSAGE)(37, 8, 2, 5)
    if name == "typed":
        data, kind = connect("typed", "pyg"), "typed nodes"
        convs = {CITES: pyg.SAGEConv(20, 5), WRITES: pyg.SAGEConv((15, 20), 5, "sum")}
        model = pyg.HeteroConv(convs | {WRITTEN: pyg.SAGEConv((20, 15), 5)})
    elif name == "aggregated":
        options = {"aggregate": "mean"}
    else:
        data.x = learnt
    parameters = [learnt, *model.double().parameters()]

    def logits(batch):
        if name == "typed":
            rows = {key: x.double() for key, x in batch.x_dict.items()}
            return model(rows, batch.edge_index_dict)["paper"], batch["paper"]
        given = {"x_agg": batch.x_agg} if name == "aggregated" else {}
        if name in ("trimmed", "aggregated"):
            given["num_sampled_nodes_per_hop"] = batch.num_sampled_nodes
            given["num_sampled_edges_per_hop"] = batch.num_sampled_edges
        return model(batch.x.double(), batch.edge_index, **given), batch

    for plain, padded in zip(*both(data, kind, **options), strict=True):
        (expected, seeds), (found, own) = logits(plain), logits(padded)
        torch.testing.assert_close(found[own.pad_node_mask[: len(found)]], expected)
        loss = F.cross_entropy(expected[: seeds.batch_size], seeds.y[: seeds.batch_size])
        masked = masked_loss(found, own.y, own.pad_input_mask)
        torch.testing.assert_close(masked, loss)
        torch.testing.assert_close(gradients(masked, parameters), gradients(loss, parameters))
        if name == "aggregated":
            assert padded.x_agg.hopfeed_aggregate == padded.edge_index.hopfeed_aggregate == "mean"


@needs_pyg
def test_a_model_and_its_loss_are_compiled_once(connect):
    from torch_geometric.nn import GraphSAGE

    model, graphs = GraphSAGE(37, 8, 2, 5), []

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def loss(x, edge_index, nodes, edges, y, mask):
        out = model(x, edge_index, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=edges)
        return masked_loss(out, y, mask)

    compiled = torch.compile(loss, backend=count, dynamic=False, fullgraph=True)
    batches = loader(connect(format="pyg"), input_nodes=None, batch_size=48, fixed_shapes=True)
    names = ("x", "edge_index", "num_sampled_nodes", "num_sampled_edges", "y", "pad_input_mask")
    for batch in (*batches, *batches):
        given = [batch[name] for name in names]
        torch.testing.assert_close(compiled(*given), loss(*given))
    assert (len(graphs), batch.batch_size) == (1, 500 % 48)


def test_automatic_sizes_are_tight_and_seldom_grow():
    """On made-up counts, with as many seeds and nodes as a batch of ogbn-products."""
    rng, edges = np.random.default_rng(0), ("node", "to", "node")
    reach, fixed, seen = (
        Reach({"node": 1}, {edges: [15, 10, 5]}, False),
        FixedShapes(None, 1024),
        [],
    )
    for _ in range(1000):
        # Each seed's share varies by half of its mean.
        scale = rng.gamma(4, 1 / 4, 1024).mean()
        counts = [int(scale * each) for each in (13_000, 95_000, 322_000)]
        sizes = fixed.fit(Sizes(1024, {"node": [1024, *counts], edges: counts}), reach)
        seen += [sizes] * (sizes not in seen)
    assert len(seen) == 1
    assert sum(sizes.rows["node"]) < 1.2 * 431_000


def test_sizes_grow_stay_within_the_fan_outs_and_are_in_a_checkpoint(connect):
    def make():
        lists = [[0], list(range(1, 31)), [31], list(range(32, 40))]
        options = {"batch_sampler": lists, "batch_size": 1, "shuffle": False}
        return loader(connect(), fixed_shapes=True, **options)

    unbroken, resumed = make(), make()
    assert unbroken.fixed_shapes is None
    epoch = iter(unbroken)
    assert next(epoch).num_sampled_nodes == [1 + 1, 3 + 1, 6 + 1]
    assert next(epoch).num_sampled_nodes[0] == 32 + 1
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    copy = pickle.loads(pickle.dumps(resumed))
    assert bits(resumed) == bits(list(epoch)) == bits(copy)
    assert resumed.fixed_shapes == unbroken.fixed_shapes


@pytest.mark.parametrize("kind", ["nodes", "links", "typed nodes", "typed blocks"])
def test_one_loaders_sizes_can_be_given_to_another(connect, kind):
    first = loader(data := connect(LOADERS[kind][0]), kind, fixed_shapes=True)
    expected = bits(first)
    assert bits(loader(data, kind, fixed_shapes=first.fixed_shapes)) == expected


def test_a_batch_that_exceeds_given_sizes_is_an_error(connect):
    plain = next(iter(loader(connect())))
    nodes, edges = [count + 1 for count in plain.num_sampled_nodes], plain.num_sampled_edges
    exact = {"nodes": nodes, "edges": edges}
    check_padded(next(iter(loader(connect(), fixed_shapes=exact))), plain)
    for smaller, message in [
        ({"nodes": [*nodes[:2], nodes[2] - 1]}, f"needs {nodes[2]} nodes .* index 2"),
        ({"edges": [edges[0] - 1, edges[1]]}, f"needs {edges[0]} edges .* index 0"),
        ({"seeds": 23}, "has 24 seeds"),
    ]:
        with pytest.raises(hopfeed.LimitError, match=message):
            next(iter(loader(connect(), fixed_shapes=exact | smaller)))


def test_sample_has_sizes_of_its_own(connect):
    padded, plain = loader(connect(), fixed_shapes=True), loader(connect())
    many, few = padded.sample(range(100)), padded.sample([7])
    check_padded(many, plain.sample(range(100)))
    check_padded(few, plain.sample([7]))
    assert shapes(bits(few)) == shapes(bits(many))
    assert bits(padded) == bits(loader(connect(), fixed_shapes=True))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (1000, "is True, or a dict"),
        ({"nodes": [9, 9, 9]}, "is True, or a dict"),
        ({"nodes": 9, "edges": [9, 9]}, "a list of 3"),
        ({"nodes": [9, 9, 9], "edges": [9, 9, 9]}, "a list of 2"),
        ({"nodes": [9, 0, 9], "edges": [9, 9]}, "whole number from 1"),
        ({"nodes": {"paper": [9, 9, 9]}, "edges": [9, 9]}, "lacks the types"),
        ({"nodes": {"papers": [9, 9, 9]}, "edges": [9, 9]}, "no node type 'papers'"),
    ],
    ids=str,
)
def test_bad_sizes_are_refused(connect, given, message):
    with pytest.raises(hopfeed.ArgumentError, match=message):
        loader(connect("typed"), "typed nodes", fixed_shapes=given)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("words", ["a"] * 500, "'words' is a list"),
        ("pad_node_mask", torch.ones(500), "has a column of that name"),
    ],
    ids=["list", "name"],
)
def test_values_that_cannot_be_padded_are_refused(connect, name, value, message):
    data = connect()
    data[name] = value
    with pytest.raises(hopfeed.ArgumentError, match=message):
        loader(data, fixed_shapes=True)
    assert "x" in next(iter(loader(data, fixed_shapes=True, node_columns=["x"])))


def test_batch_counts_through_the_padded_seeds_of_each_type(connect):
    data, seeds = connect("typed"), {"author": range(5), "paper": range(5)}
    options = {"batch_size": 6, "disjoint": True, "shuffle": True, "seed": 0, "fixed_shapes": True}
    for batch in hopfeed.NeighborLoader(data, [2], seeds, **options):
        keys = [key for key in data.node_types if key in seeds]
        is_real = torch.cat([batch[key].pad_input_mask for key in keys])
        for place, key in enumerate(keys):
            store, count = batch[key], batch[key].batch_size
            assert store.batch[:count].tolist() == [7 * place + each for each in range(count)]
            assert torch.equal(is_real[store.batch], store.pad_node_mask)
            assert store.batch.max() == len(is_real) - 1


def test_given_sizes_need_a_row_for_each_seed(connect):
    sizes = {"nodes": [6, 11], "edges": [10], "seeds": 64}
    with pytest.raises(hopfeed.ArgumentError, match="raise the first size"):
        hopfeed.NeighborLoader(connect(), [2], batch_size=5, fixed_shapes=sizes)
