"""Heterogeneous batches: against their source, beside PyG's loader, and in its layers."""

import json
from itertools import islice

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import (
    CITES,
    EDGE_COUNTS,
    EXTENDS,
    FORMATS,
    PRINTS,
    SOURCE,
    TAGS,
    WRITES,
    WRITTEN,
    build,
    check_batch,
    contents,
    first_batch,
    hetero_server,  # noqa: F401
    hetero_store,  # noqa: F401
    shuffled,
)
from hopfeed import NeighborLoader
from support import Server, needs_pyg, needs_pyg_lib, python


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("seed_type", ["paper", "author"])
def test_an_epoch_gives_each_seed_once_with_the_graphs_own_rows(data, format, seed_type):
    loader = shuffled(data, (seed_type, data[seed_type].train_mask), format=format)
    batches = list(loader)
    seeds = np.concatenate([b[seed_type].n_id[: b[seed_type].batch_size] for b in batches])
    assert np.array_equal(np.sort(seeds), np.flatnonzero(SOURCE[seed_type]["train_mask"]))
    assert np.array_equal(seeds, np.concatenate([b[seed_type].input_id for b in batches]))
    for batch in batches:
        check_batch(batch)
        assert list(batch.batch_size_dict) == list(batch.input_id_dict) == [seed_type]
        assert isinstance(batch["tag"].x, np.ndarray if format == "numpy" else torch.Tensor)
        assert batch["venue"].num_nodes == len(batch["venue"].n_id)
    assert loader.stats.nodes == sum(batch.num_nodes for batch in batches)
    assert loader.stats.edges == sum(batch.num_edges for batch in batches)


@pytest.mark.parametrize("format", FORMATS)
def test_unreached_types_are_present_and_empty(data, format):
    lone, full = (first_batch(data, "paper", [each], format=format) for each in (0, -1))
    for key in SOURCE:
        assert sorted(lone[key].keys()) == sorted(full[key].keys())
    assert (lone["author"].x.shape, lone["author"].num_sampled_nodes) == ((0, 3), [0, 0])
    assert (lone[WRITES].edge_index.shape, lone[WRITES].edge_attr.shape) == ((2, 0), (0, 2))
    assert (lone[WRITES].num_sampled_edges, lone["venue"].num_nodes) == ([0], 0)


@pytest.mark.parametrize("replace", [False, True])
def test_each_edge_type_has_its_own_fan_out(data, replace):
    fanouts = {"writes": [2, 0], ("paper", "author"): [0, 1], "paper__cites__paper": [-1, 0]}
    fanouts |= {EXTENDS: [5, 5], PRINTS: [0, 0], TAGS: [9, 9]}
    [batch] = NeighborLoader(data, fanouts, "paper", batch_size=60, replace=replace)
    check_batch(batch)
    for key, fanout in [(WRITES, 2), (WRITTEN, 1)]:
        targets = batch[key[2]].n_id
        degrees = np.bincount(SOURCE[key]["edge_index"][1], minlength=60)[targets]
        expected = fanout * (degrees > 0) if replace else np.minimum(degrees, fanout)
        assert np.array_equal(np.bincount(batch[key].edge_index[1], None, len(targets)), expected)
    assert (batch[CITES].num_sampled_edges, batch[PRINTS].num_sampled_edges) == ([60, 0], [0, 0])


def test_equal_arguments_give_equal_batches(data):
    def batches(nodes, *arguments):
        return contents(shuffled(data, ("author", nodes), *arguments))

    mask = SOURCE["author"]["train_mask"]
    assert batches(data["author"].train_mask) == batches(mask)
    assert batches(data["author"].get_idx_split()["train"]) == batches(np.flatnonzero(mask))
    assert batches(None, dict.fromkeys(EDGE_COUNTS, (3, 2))) == contents(shuffled(data, "author"))
    ids = torch.tensor([6, 2, 2, 0])
    for batch in shuffled(data, ("tag", ids), batch_size=3):
        assert torch.equal(ids[batch["tag"].input_id], batch["tag"].n_id)


def test_columns_can_be_chosen_by_name_or_by_type(data):
    batch = first_batch(data, node_columns=["train_mask"], edge_columns=[], edge_ids=False)
    assert list(batch.train_mask_dict) == ["paper", "author"]
    assert not {"x", "y", "edge_attr", "e_id"} & set(batch.keys())
    chosen = {"node_columns": {"author": ["x"]}, "edge_columns": {"cites": ["edge_attr"]}}
    batch = first_batch(data, **chosen)
    assert (list(batch.x_dict), list(batch.edge_attr_dict)) == (["author"], [CITES])
    assert "y" not in batch


def test_a_state_resumes_and_is_refused_for_other_settings(data):
    loader, resumed = shuffled(data), shuffled(data, seed=None)
    list(islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    resumed.load_state_dict(state)
    assert contents(resumed) == contents(shuffled(data))[2:]
    with pytest.raises(hopfeed.ArgumentError, match="input_type='paper'"):
        shuffled(data, "author").load_state_dict(state)
    fanouts = dict.fromkeys(EDGE_COUNTS, (3, 2)) | {PRINTS: (3, 1)}
    with pytest.raises(hopfeed.ArgumentError, match="num_neighbors"):
        shuffled(data, "paper", fanouts).load_state_dict(state)
    del data[PRINTS]
    with pytest.raises(hopfeed.ArgumentError, match="num_neighbors"):
        shuffled(data).load_state_dict(state)


def test_other_data_is_never_mixed_into_a_job(store, tmp_path):
    changed = build(SOURCE | {"author": {"x": -SOURCE["author"]["x"]}}, tmp_path / "changed/g")
    grown = build(
        SOURCE | {("tag", "on", "paper"): {"edge_index": [[0], [1]]}}, tmp_path / "grown/g"
    )
    with Server(store) as first:
        loader = shuffled(first.connect(), node_columns=["x"], prefetch=0, timeout=2)
        state, expected = loader.state_dict(), contents(loader)
    loader.set_epoch(0)
    batches = iter(loader)
    with pytest.raises(hopfeed.UnavailableError):
        next(batches)
    with Server(changed, port=first.port) as second:
        with pytest.raises(hopfeed.GraphChangedError, match="author/x"):
            shuffled(second.connect()).load_state_dict(state)
        with pytest.raises(hopfeed.GraphChangedError, match="author/x"):
            next(batches)
    with Server(grown, port=first.port) as third:
        assert contents(batches) == expected
        with pytest.raises(hopfeed.ArgumentError, match="tag/on/paper"):
            shuffled(third.connect()).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ("input_nodes=None", ValueError, "input_nodes must name"),
        ("input_nodes=data['paper'].train_mask", ValueError, "input_nodes must name"),
        ("input_nodes='writes'", KeyError, "input_nodes names"),
        ("input_nodes=('paper', data['author'].train_mask)", ValueError, "one type"),
        ("input_nodes=('paper', data.get_idx_split()['train']['author'])", ValueError, "one type"),
        ("input_nodes=('tag', np.ones(60, bool))", ValueError, "'tag' has 7 nodes"),
        ("input_nodes=('tag', [7])", IndexError, "below 7"),
        ("num_neighbors={WRITES: [1]}", ValueError, "num_neighbors lacks.*cites"),
        ("num_neighbors=ones | {CITES: [1, 1]}", ValueError, r"num_neighbors.*\[1, 2\]"),
        ("num_neighbors=ones | {CITES: 1}", ValueError, "num_neighbors lists"),
        ("num_neighbors=ones | {'cites': [2]}", ValueError, "num_neighbors names.*twice"),
        ("num_neighbors=ones | {'paper': [1]}", ValueError, "num_neighbors.*no edge type"),
        ("num_neighbors={('paper', 'paper'): [1]}", ValueError, "num_neighbors.*in full"),
        ("node_columns=['edge_attr']", KeyError, "node_columns"),
        ("node_columns={'venue': ['x']}", KeyError, r"node_columns\['venue'\]"),
        ("node_columns={'paper': 'x'}", ValueError, "list of names"),
        ("edge_columns={'paper': []}", ValueError, "edge_columns.*no edge type"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_made(data, options, error, cause):
    names = globals() | {"data": data, "ones": {key: [1] for key in EDGE_COUNTS}}
    with pytest.raises(error, match=cause) as caught:
        shuffled(data, **eval(f"dict({options})", names))
    assert isinstance(caught.value, hopfeed.Error)


@pytest.mark.parametrize("keys", [["paper"], ["paper", "tag"], ["paper", CITES, EXTENDS]])
def test_a_store_may_have_no_edge_type_or_one_node_type(tmp_path, keys):
    source = {key: SOURCE[key] for key in keys}
    with hopfeed.serve(build(source, tmp_path / "g")) as data:
        assert [*data.node_types, *data.edge_types] == keys
        batch = first_batch(data, "paper" if "tag" in keys else None)
    check_batch(batch, source)
    assert (batch["paper"].batch_size, len(batch["paper"].num_sampled_nodes)) == (16, 3)


def test_without_torch_batches_are_numpy(server):
    code = """
import sys
sys.modules["torch"] = sys.modules["torch_geometric"] = None
import hopfeed
data = hopfeed.connect(sys.argv[1])
batch = next(iter(hopfeed.NeighborLoader(data, [2], "paper", batch_size=9)))
rows = data["author"].x[batch["author"].n_id]
print(type(batch).__name__, (batch.x_dict["author"] == rows).all())
"""
    assert python(code, server.uri) == "HeteroBatch True\n"


@needs_pyg
@pytest.mark.filterwarnings("ignore:There exist node types")
def test_batches_suit_pygs_own_tools(server):
    from torch_geometric.data import HeteroData
    from torch_geometric.nn import HeteroConv, SAGEConv
    from torch_geometric.sampler import NumNeighbors
    from torch_geometric.transforms import Constant, ToUndirected
    from torch_geometric.utils import trim_to_layer

    data = Constant(node_types="venue")(server.connect(format="pyg"))
    with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.transforms"):
        ToUndirected()(data)
    batch = first_batch(data, "paper", NumNeighbors({CITES: [0, 1]}, default=[3, 2]))
    assert type(batch) is HeteroData
    assert batch.validate()
    assert batch[CITES].num_sampled_edges[0] == 0 < batch[WRITES].num_sampled_edges[0]
    layers = [HeteroConv({key: SAGEConv((-1, -1), 4) for key in data.edge_types}) for _ in range(2)]

    def seed_rows(trims):
        x, edges = batch.x_dict, batch.edge_index_dict
        counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for depth, layer in enumerate(layers):
            x, edges, _ = trim_to_layer(depth * trims, *counts, x, edges)
            x = x | layer(x, edges)
        return x["paper"]

    whole, trimmed = seed_rows(trims=False), seed_rows(trims=True)
    assert len(trimmed) < len(whole)
    assert torch.allclose(trimmed[:16], whole[:16], atol=1e-6)


def canonical(batch, key):
    """Sorts each hop's nodes by number and edges by id: PyG's order follows the input's."""
    values = batch[key].to_dict()
    if isinstance(key, str):
        ids, counts = values["n_id"], values["num_sampled_nodes"]
        values["seeds"] = ids[: counts[0]].tolist()
    else:
        ids, counts = values["e_id"], values["num_sampled_edges"]
        rows = zip(key[::2], values["edge_index"], strict=True)
        values["edge_index"] = torch.stack([batch[end].n_id[row] for end, row in rows], dim=1)
    order = np.lexsort((ids.numpy(), np.repeat(range(len(counts)), counts)))
    return {
        name: (value.dtype, value.shape, (value if name == "input_id" else value[order]).tolist())
        if torch.is_tensor(value)
        else value
        for name, value in values.items()
    }


@needs_pyg_lib
@pytest.mark.parametrize("seeds", ["all", "mask", "list"])
@pytest.mark.parametrize(
    "fanouts",
    [[-1], [-1] * 3, {key: [-1, 0] if key == WRITES else [0, -1] for key in EDGE_COUNTS}],
    ids=["one hop", "three hops", "by type"],
)
def test_full_neighbourhoods_are_pygs(server, seeds, fanouts):
    from torch_geometric.data import HeteroData
    from torch_geometric.loader import NeighborLoader as PygLoader

    source = HeteroData()
    for key, arrays in SOURCE.items():
        source[key].update({name: torch.from_numpy(array) for name, array in arrays.items()})
    source["venue"].num_nodes = 5
    input_nodes = {
        "all": "tag",
        "mask": ("paper", source["paper"].train_mask),
        "list": ("author", torch.arange(59, 0, -3)),
    }[seeds]
    options = {"input_nodes": input_nodes, "batch_size": 4}
    loader = NeighborLoader(server.connect(format="pyg"), fanouts, **options)
    for ours, theirs in zip(loader, PygLoader(source, fanouts, **options), strict=True):
        assert (type(ours), ours.metadata()) == (type(theirs), theirs.metadata())
        for key in SOURCE:
            assert canonical(ours, key) == canonical(theirs, key), key
