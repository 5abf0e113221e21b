"""NeighborLoader's contract: contents, order, epochs, resuming and arguments."""

import json
import pickle
from itertools import islice

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed import NeighborLoader
from support import Server, check_batch, contents, needs_pyg, python, random_graph


def shuffled(data, input_nodes=None, **options):
    options = {"batch_size": 32, "shuffle": True, "seed": 1} | options
    return NeighborLoader(data, [3, 2], input_nodes, **options)


def seeds_of(batches):
    return np.concatenate([batch.n_id[: batch.batch_size] for batch in batches])


@pytest.mark.parametrize("format", ["numpy", "torch", pytest.param("pyg", marks=needs_pyg)])
@pytest.mark.parametrize("replace", [False, True])
def test_an_epoch_gives_each_seed_once_with_the_graphs_own_rows(data, graph, format, replace):
    loader = shuffled(data, data.train_mask, format=format, replace=replace)
    batches = list(loader)
    assert len(batches) == len(loader) == -(-graph["train_mask"].sum() // 32)
    assert len(loader.dataset) == graph["train_mask"].sum()
    assert np.array_equal(np.sort(seeds_of(batches)), np.flatnonzero(graph["train_mask"]))
    degree = np.bincount(graph["edge_index"][1], minlength=500)
    for batch in batches:
        check_batch(graph, batch)
        assert isinstance(batch.x, np.ndarray if format == "numpy" else torch.Tensor)
        assert batch.num_nodes == len(batch.n_id)
        for name in ("n_id", "e_id", "edge_index", "input_id"):
            assert np.asarray(batch[name]).dtype == np.int64
        own = degree[np.asarray(batch.n_id[: batch.batch_size])]
        drawn = np.bincount(batch.edge_index[1], minlength=len(own))[: len(own)]
        assert np.array_equal(drawn, 3 * (own > 0) if replace else np.minimum(own, 3))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stored_split_gives_the_batches_of_the_equal_tensor(data, graph, shuffle):
    def batches(input_nodes):
        return contents(shuffled(data, input_nodes, shuffle=shuffle))

    mask, ids = graph["train_mask"], np.flatnonzero(graph["train_mask"])
    assert batches(data.train_mask) == batches(torch.from_numpy(mask))
    assert batches(data.get_idx_split()["train"]) == batches(ids) == batches(ids.tolist())
    assert batches(("node", data.train_mask)) == batches(mask)
    assert batches(None) == batches("node") == batches(np.ones(500, bool))


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 1000, 40_000])
def test_python_and_rust_shuffle_alike(tmp_path, count):
    hopfeed.build({"edge_index": np.zeros((2, 0), int), "num_nodes": count}, tmp_path / "g")
    with hopfeed.serve(tmp_path / "g", format="numpy") as data:
        for seed in (0, 2**64 - 1):
            options = {"batch_size": 7_000, "seed": seed}
            on_server = seeds_of(shuffled(data, None, **options))
            assert np.array_equal(on_server, seeds_of(shuffled(data, range(count), **options)))
            assert np.array_equal(np.sort(on_server), np.arange(count))


def test_input_id_holds_numbers_for_a_mask_and_positions_for_a_list(data):
    for batch in shuffled(data, data.train_mask):
        assert torch.equal(batch.input_id, batch.n_id[: batch.batch_size])
    ids = torch.tensor([9, 4, 4, 300, 7])
    for batch in shuffled(data, ids, batch_size=2):
        assert torch.equal(ids[batch.input_id], batch.n_id[: batch.batch_size])


def test_batches_are_the_same_in_any_layout_and_after_a_restart(data, graph, tmp_path):
    expected = contents(shuffled(data))
    for partitions, threads, prefetch in [(1, 1, 0), (4, 2, 1), (4, 2, 8)]:
        hopfeed.build(graph, tmp_path / "g", partitions, overwrite=True)
        with hopfeed.serve(tmp_path / "g", threads=threads) as other:
            assert contents(shuffled(other, prefetch=prefetch)) == expected


def test_each_iteration_is_the_next_epoch_unless_told(data):
    loader = shuffled(data)
    first, second = contents(loader), contents(loader)
    assert first != second
    loader.set_epoch(0)
    assert contents(islice(loader, 2)) == first[:2]
    assert contents(loader) == second
    loader.set_epoch(1)
    assert contents(loader) == second


def test_the_default_seed_follows_the_global_generator(data):
    def batches(seed, seed_with, **options):
        loader = shuffled(data, seed=None, **options)
        seed_with(seed)
        return contents(loader)

    assert batches(5, torch.manual_seed) == batches(5, torch.manual_seed)
    assert batches(5, torch.manual_seed) != batches(6, torch.manual_seed)
    assert batches(5, np.random.seed, format="numpy") == batches(5, np.random.seed, format="numpy")
    own = torch.Generator()
    assert batches(5, own.manual_seed, generator=own) == batches(5, own.manual_seed, generator=own)


@pytest.mark.parametrize("received", [0, 1, 3, 4])
@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_a_state_resumes_after_the_last_batch_received(data, received, calls_set_epoch):
    plain = shuffled(data, batch_size=128, seed=77)
    _, interrupted_epoch, next_epoch = (contents(plain) for _ in range(3))

    loader = shuffled(data, batch_size=128, seed=77)
    list(loader)
    list(islice(iter(loader), received))
    resumed = shuffled(data, batch_size=128, seed=None)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    if calls_set_epoch:
        resumed.set_epoch(1)
    assert contents(resumed) == interrupted_epoch[received:]
    assert contents(resumed) == next_epoch


def test_a_state_saved_between_epochs_resumes_with_the_next(data):
    loader, resumed = shuffled(data), shuffled(data)
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert contents(resumed) == contents(loader)


def test_a_state_is_refused_for_other_settings_or_data_but_not_for_a_new_column(
    data, graph, tmp_path
):
    state = shuffled(data).state_dict()
    with pytest.raises(hopfeed.ArgumentError, match="batch_size=32"):
        shuffled(data, batch_size=31).load_state_dict(state)
    with pytest.raises(hopfeed.ArgumentError, match="input_nodes"):
        shuffled(data, [1, 2]).load_state_dict(state)
    hopfeed.build(graph | {"z": graph["y"]}, tmp_path / "more")
    hopfeed.build(graph | {"y": graph["y"] + 1}, tmp_path / "other")
    with hopfeed.serve(tmp_path / "more") as more, hopfeed.serve(tmp_path / "other") as other:
        shuffled(more).load_state_dict(state)
        with pytest.raises(hopfeed.GraphChangedError, match="node/y"):
            shuffled(other).load_state_dict(state)


def test_a_rebuilt_store_is_never_mixed_into_a_running_job(store, tmp_path):
    hopfeed.build(random_graph(seed=1), tmp_path / "small")
    with Server(store) as first:
        loader = shuffled(first.connect(), prefetch=0, timeout=2)
        batches = iter(loader)
        next(batches)
    with pytest.raises(hopfeed.UnavailableError):
        next(batches)
    with Server(tmp_path / "small", port=first.port), pytest.raises(hopfeed.GraphChangedError):
        next(batches)
    with Server(store, port=first.port) as again:
        assert contents(batches) == contents(shuffled(again.connect()))[1:]


def test_empty_epochs_and_batches_without_edges(data):
    for nothing in ([], np.zeros(500, bool), torch.empty(0, dtype=torch.long)):
        assert list(shuffled(data, nothing)) == []
    assert len(list(shuffled(data, range(70), drop_last=True))) == 2
    for fanout in ([], [0, 0]):
        [batch] = NeighborLoader(data, fanout, [3])
        assert (batch.edge_index.shape, batch.edge_attr.shape) == ((2, 0), (0, 2))
        assert batch.num_sampled_nodes == [1] + [0] * len(fanout)


def test_columns_can_be_chosen(data):
    batch = next(iter(shuffled(data, node_columns=["y"], edge_columns=[], edge_ids=False)))
    tensors = {name for name in batch.keys() if torch.is_tensor(batch[name])}  # noqa: SIM118
    assert tensors == {"y", "n_id", "edge_index", "input_id"}


def test_device_transform_and_stats(data):
    loader = shuffled(data, device="meta", transform=lambda batch: (batch.x, batch.edge_index))
    batches = list(loader)
    assert all(x.is_meta and edge_index.is_meta for x, edge_index in batches)
    stats = loader.stats
    assert (stats.batches, stats.nodes) == (16, sum(len(x) for x, _ in batches))
    assert stats.bytes == stats.nodes * (4 + 24 + 8 + 2) + stats.edges * (12 + 16)
    stages = ("sampling", "gathering", "network", "waiting")
    assert all(getattr(stats, f"{stage}_seconds") > 0 and stage in str(stats) for stage in stages)


def test_a_failing_transform_skips_no_batch(data):
    failures = [ZeroDivisionError]

    def transform(batch):
        if failures:
            raise failures.pop()
        return batch

    batches = iter(shuffled(data, transform=transform))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert contents(batches) == contents(shuffled(data))


def test_a_loader_can_be_sent_to_a_spawned_process(data, tmp_path):
    loader = shuffled(data, data.train_mask, format="numpy")
    list(loader)
    (tmp_path / "loader").write_bytes(pickle.dumps(loader))
    code = (
        "import pickle, sys; print([b.n_id.tolist() for b in pickle.load(open(sys.argv[1], 'rb'))])"
    )
    assert json.loads(python(code, tmp_path / "loader")) == [b.n_id.tolist() for b in loader]


def test_without_torch_batches_are_numpy(server):
    code = """
import sys
sys.modules["torch"] = sys.modules["torch_geometric"] = None
import hopfeed
data = hopfeed.connect(sys.argv[1])
batch = next(iter(hopfeed.NeighborLoader(data, [2], data.train_mask, batch_size=4, shuffle=True)))
print(type(batch.x).__name__, (batch.x == data.x[batch.n_id]).all())
"""
    assert python(code, server.uri) == "ndarray True\n"


def test_arguments_of_an_in_process_loader_are_accepted(data):
    options = {"num_workers": 4, "pin_memory": True, "persistent_workers": True, "is_sorted": True}
    defaults = {"disjoint": False, "subgraph_type": "directional", "sampler": None}
    assert contents(shuffled(data, **options, **defaults)) == contents(shuffled(data))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"input_nodes": [3, 500]}, IndexError, r"\[500\].*below 500"),
        ({"input_nodes": [-1]}, IndexError, r"\[-1\]"),
        ({"input_nodes": range(500, 10_500)}, IndexError, r"10000 in all, starting \[500,"),
        ({"input_nodes": [0.0, 1.0]}, ValueError, "float64"),
        ({"input_nodes": [[0], [1]]}, ValueError, "flat"),
        ({"input_nodes": [True, False]}, ValueError, "one boolean a node"),
        ({"input_nodes": np.arange(500) % 2}, ValueError, r"\.bool\(\)"),
        ({"input_nodes": "train"}, KeyError, "data.train_mask"),
        ({"node_columns": ["z"]}, KeyError, r"\['z'\].*\['x',"),
        ({"edge_columns": ["x"]}, KeyError, "edge_attr"),
        ({"node_columns": "x"}, ValueError, "list"),
        ({"num_neighbors": [-2]}, ValueError, "num_neighbors"),
        ({"num_neighbors": [1.5]}, ValueError, "num_neighbors"),
        ({"num_neighbors": 10}, ValueError, "each hop"),
        ({"num_neighbors": {("a", "b", "c"): [1]}}, ValueError, "edge type"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"seed": -1}, ValueError, "seed"),
        ({"device": "abacus"}, ValueError, "abacus"),
        ({"device": "meta", "format": "numpy"}, ValueError, "numpy"),
        ({"aggregate": "max"}, ValueError, "aggregate is one of"),
        ({"aggregate": "sum", "directed": False}, ValueError, "aggregate.*directed=False"),
        ({"aggregate": "sum", "num_neighbors": []}, ValueError, "aggregate.*fan-out"),
        *(
            ({"cache": size}, ValueError, "cache is an int of bytes")
            for size in (1.5, 2e9, -1, True, "lots", "0.2", float("nan"))
        ),
        ({"cache": 1}, ValueError, "less than a row"),
        ({"cache": 0.5, "node_columns": ["y"]}, ValueError, "sent none"),
        ({"transfer_dtype": "int2"}, ValueError, "transfer_dtype is one of"),
        ({"transfer_dtype": {"x": "float32"}}, ValueError, r"transfer_dtype\['x'\] is one of"),
        ({"transfer_dtype": {"y": "int8"}}, ValueError, "'y'.*floats"),
        ({"transfer_dtype": {"x_agg": "int8"}}, KeyError, "travels as x does"),
        ({"transfer_dtype": "int8", "node_columns": [], "edge_columns": []}, ValueError, "none;"),
        ({"neighbor_sampler": object()}, ValueError, "neighbor_sampler"),
        ({"collate_fn": list}, ValueError, "collate_fn"),
        ({"custom_cls": dict}, ValueError, "custom_cls"),
        ({"transform_sampler_output": id}, ValueError, "transform_sampler_output"),
        ({"suffle": True}, ValueError, "suffle"),
        ({"data": {}}, ValueError, "hopfeed.build"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_made(data, options, error, cause):
    with pytest.raises(error, match=cause) as caught:
        NeighborLoader(**{"data": data, "num_neighbors": [2]} | options)
    assert isinstance(caught.value, hopfeed.Error)
    assert len(str(caught.value)) < 1000
