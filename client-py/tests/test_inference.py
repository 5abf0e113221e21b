"""The arguments, results and tables of `hopfeed.infer`."""

import resource
import runpy
import sys
from contextlib import ExitStack

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch
from hetero_support import hetero_store  # noqa: F401
from inference_support import (  # noqa: F401
    GRAPH,
    NODES,
    SMALL_BATCHES,
    as_trained,
    assert_same,
    awkward_data,
    awkward_server,
    awkward_store,
    whole,
)
from support import ROOT, Server, cli, with_engine

pyg = pytest.importorskip("torch_geometric.nn", reason="PyG is not installed")

X, EDGES = GRAPH["x"], GRAPH["edge_index"]
FAMILIES = [pyg.GraphSAGE, pyg.GCN, pyg.GAT]


def small(make=pyg.GraphSAGE, **options):
    return as_trained(lambda: make(6, 8, 2, 3, **options))


def test_the_model_is_given_back_as_it_was(data):
    model = small(pyg.GCN, norm="batch_norm", dropout=0.5)
    model.convs[1].eval()

    def state():
        return [{name: id(each) for name, each in vars(m).items()} for m in model.modules()]

    before, weights = state(), {name: each.clone() for name, each in model.state_dict().items()}
    with torch.inference_mode():
        found = hopfeed.infer(torch.nn.DataParallel(model), data, device="cpu")
    assert state() == before
    assert all(torch.equal(each, weights[name]) for name, each in model.state_dict().items())
    assert not found.values.requires_grad
    assert_same(found.values, whole(model, X, EDGES))


@pytest.mark.parametrize("make", FAMILIES)
def test_some_nodes_and_a_final_function(make, data):
    model = small(make)
    expected = whole(model, X, EDGES)
    masked = GRAPH["test_mask"].nonzero().view(-1).tolist()
    for given, n_id in [(data.test_mask, masked), ([9, 299, 7], [9, 299, 7]), ([], [])]:
        found = hopfeed.infer(model, data, input_nodes=given, batch_size=50)
        assert found.n_id.tolist() == found.ids.tolist() == n_id
        torch.testing.assert_close(found.values, expected[n_id])
    found = hopfeed.infer(model, data, transform=lambda out: out.argmax(-1))
    assert torch.equal(found.values, expected.argmax(-1))


@pytest.mark.parametrize("make", FAMILIES)
def test_a_mask_takes_edges_out_of_sums_and_degrees(make, data):
    model, is_kept = small(make), GRAPH["is_kept"]
    for given, kept in [("is_kept", is_kept), (~is_kept, ~is_kept)]:
        found = hopfeed.infer(model, data, edge_mask=given, mask_reverses=False, **SMALL_BATCHES)
        assert_same(found.values, whole(model, X, EDGES[:, kept]))


@pytest.mark.parametrize("make", [pyg.GraphSAGE, pyg.GAT])
def test_x_is_what_the_view_says(make, data):
    model, assigned = small(make), X.flip(0)
    columns = [(data[name], GRAPH[name].float()) for name in ("half_x", "double_x")]
    for given, x in [*columns, (assigned, assigned)]:
        data.x = given
        assert_same(hopfeed.infer(model, data, **SMALL_BATCHES).values, whole(model, x, EDGES))


@pytest.mark.parametrize("merging", [["--multigraph"], ["--coalesce", "--self-loops=remove"]])
def test_weights_follow_their_edges_in_an_undirected_store(merging, tmp_path):
    for name in ("edge_index", "x", "weight"):
        np.save(tmp_path / name, GRAPH[name])
    flags = ["--edges=edge_index.npy", "--node-column=x=x.npy", "--edge-column=w=weight.npy"]
    assert cli("build", "store", *flags, "--undirected", *merging, cwd=tmp_path).returncode == 0
    model = small(pyg.GCN, add_self_loops=False)
    with with_engine(tmp_path / "store") as data:
        expected = whole(model, X, data.edge_index[:], data.w[:])
        data.assigned = data.w[:]
        for column in ("w", "assigned"):
            found = hopfeed.infer(model, data, inputs={"edge_weight": column}, **SMALL_BATCHES)
            assert_same(found.values, expected)


def test_all_tables_are_on_one_of_several_replicas(awkward, awkward_server):  # noqa: F811
    model = as_trained(lambda: pyg.GCN(6, 8, 4, jk="cat"))
    with Server(awkward) as other, hopfeed.connect([awkward_server.uri, other.uri]) as data:
        found = hopfeed.infer(
            model, data, edge_mask=GRAPH["is_kept"], mask_reverses=False, batch_size=50
        )
    assert_same(found.values, whole(model, X, EDGES[:, GRAPH["is_kept"]]))


def test_nan_goes_where_it_would_on_the_whole_graph(data):
    model, x = small(pyg.GCN), X.clone()
    x[11] = torch.nan
    data.x = x
    expected = whole(model, x, EDGES)
    assert 0 < expected.isnan().any(1).sum() < NODES
    torch.testing.assert_close(hopfeed.infer(model, data).values, expected, equal_nan=True)


def test_an_optional_column_that_matters_has_to_be_decided(data):
    model, weight = small(pyg.GCN), GRAPH["weight"].flip(0)
    data.edge_weight = weight
    with pytest.raises(hopfeed.ArgumentError, match=r"inputs={'edge_weight': None}"):
        hopfeed.infer(model, data)
    for given, used in [(None, None), (data.edge_weight, weight)]:
        found = hopfeed.infer(model, data, inputs={"edge_weight": given}, **SMALL_BATCHES)
        assert_same(found.values, whole(model, X, EDGES, used))
    assert_same(hopfeed.infer(small(), data).values, whole(small(), X, EDGES))


@pytest.mark.parametrize("in_scratch", [False, True])
def test_narrow_tables_round_and_a_float64_model_does_not(in_scratch, data, tmp_path):
    model, scratch = small(pyg.GCN), tmp_path if in_scratch else None
    expected = whole(model, X, EDGES)
    for dtype, tolerance in [("float16", 2e-3), (torch.bfloat16, 2e-2)]:
        found = hopfeed.infer(model, data, table_dtype=dtype, scratch=scratch).values
        assert_same(found, expected, tolerance)
        assert not torch.allclose(found, expected, atol=1e-6)
    found = hopfeed.infer(model.double(), data, scratch=scratch).values
    assert_same(found, whole(model, X.double(), EDGES), 1e-13)


def test_batches_are_bounded_in_edges_and_compute_only_their_targets(data):
    conv, seen = as_trained(lambda: pyg.SAGEConv(6, 3, aggr="max")), []
    conv.register_propagate_forward_hook(
        lambda conv, given, out: seen.append((len(out), given[0].size(1)))
    )
    hopfeed.infer(conv, data, batch_size=40, batch_edges=100)
    degrees = torch.bincount(EDGES[1])
    batches = seen[-int(np.searchsorted(np.cumsum([n for n, _ in seen[::-1]]), NODES)) - 1 :]
    assert np.sum(batches, axis=0).tolist() == [NODES, EDGES.size(1)]
    assert [each for each in batches if each[0] > 40 or each[1] > 100] == [(1, degrees[7])]


@pytest.mark.parametrize(
    ("ids", "kind"),
    [
        ([5, -(2**63), 2**53 + 1], pa.int64()),
        ([5, 0, 2**64 - 1], pa.uint64()),
        (["007", "ü", "7"], pa.string()),
    ],
)
def test_original_ids_are_exact_in_memory_and_in_parquet(ids, kind, tmp_path):
    column = pa.array(ids, kind)
    parquet.write_table(pa.table({"id": column, "a": [1.0, 2.0, 4.0]}), tmp_path / "n.parquet")
    parquet.write_table(pa.table({"s": column[:2], "t": column[1:]}), tmp_path / "e.parquet")
    flags = ["--edges=e.parquet", "--nodes=n.parquet", "--node-column=x=a"]
    assert cli("build", "store", *flags, cwd=tmp_path).returncode == 0
    steps, path = [lambda x: x.view(-1, 1).float(), pyg.SimpleConv()], tmp_path / "out.parquet"
    with with_engine(tmp_path / "store") as data:
        assert hopfeed.infer(steps, data).ids.tolist() == ids
        assert hopfeed.infer(steps, data, path=path, batch_size=2) is None
    table = parquet.read_table(path)
    assert table.schema.types == [kind, pa.int64(), pa.list_(pa.float32(), 1)]
    assert table.to_pydict() == {"id": ids, "n_id": [0, 1, 2], "value": [[0], [1], [2]]}


def test_each_type_goes_to_its_own_file(store, tmp_path):
    with with_engine(store) as data:
        del data["venue"]
        model = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 4, 2), data.metadata())
        expected = whole(
            model, *({k: v[:] for k, v in d.items()} for d in (data.x_dict, data.edge_index_dict))
        )
        with pytest.raises(hopfeed.ArgumentError, match="a file for each"):
            hopfeed.infer(model, data, path=tmp_path / "all")
        hopfeed.infer(model, data, path={key: tmp_path / key for key in ("paper", "tag")})
    assert sorted(each.name for each in tmp_path.iterdir()) == ["paper", "tag"]
    for path in tmp_path.iterdir():
        found = torch.tensor(parquet.read_table(path)["value"].to_pylist())
        assert_same(found, expected[path.name])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"table_dtype": "int8"}, "table_dtype"),
        ({"input_nodes": [3, 4, 3]}, "twice"),
        ({"input_nodes": [NODES]}, "out of range"),
        ({"inputs": {"weights": "weight"}}, "parameters are"),
        ({"inputs": {"edge_weight": "absent"}}, "no column"),
        ({"inputs": {"x": "traits"}}, "fails on a small random graph"),
        ({"path": "absent/out.parquet"}, "cannot be written"),
        ({"path": "."}, "folder"),
        ({"scratch": "absent"}, "scratch is a folder"),
        ({"device": "nowhere"}, "device"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, data):
    with pytest.raises(hopfeed.Error, match=cause):
        hopfeed.infer(small(), data, **arguments)


def deep_model():
    return as_trained(lambda: pyg.GraphSAGE(6, 400, 6))


def table_bytes(count):
    return count * NODES * (400 * 4 + 8)


def test_tables_go_as_soon_as_they_are_read_and_spill_to_scratch(awkward, tmp_path):
    model, room = deep_model(), table_bytes(2.5)
    expected = whole(model, X, EDGES)
    for flags in [{"table_memory": int(room), "scratch_size": 0}, {"table_memory": 0}]:
        with with_engine(awkward, scratch=tmp_path, **flags) as data:
            assert_same(hopfeed.infer(model, data).values, expected)


def test_scratch_files_need_no_room_on_the_server_and_have_no_name(awkward, tmp_path):
    model = deep_model()
    with with_engine(awkward, table_memory=0, scratch_size=0) as data:
        with pytest.raises(hopfeed.LimitError):
            hopfeed.infer(model, data)
        assert_same(hopfeed.infer(model, data, scratch=tmp_path).values, whole(model, X, EDGES))
    assert not list(tmp_path.iterdir())


def test_a_scratch_file_that_cannot_grow_is_an_error_with_a_remedy(data, tmp_path):
    model, limits = deep_model(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (table_bytes(1) // 2, limits[1]))
    try:
        with pytest.raises(hopfeed.LimitError, match="too large; name another folder as scratch"):
            hopfeed.infer(model, data, scratch=tmp_path, batch_size=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def after_first_rows(monkeypatch, happen):
    """Calls `happen` once the result's first rows have been written."""
    add = hopfeed._inference.results.ParquetSink.add
    monkeypatch.setattr(
        hopfeed._inference.results.ParquetSink, "add", lambda *args: (add(*args), happen())
    )


def test_a_failure_leaves_no_table_and_the_old_file(awkward, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model, path = deep_model(), tmp_path / "out.parquet"
    path.write_text("old")
    with with_engine(awkward, table_memory=int(table_bytes(2.5)), scratch_size=0) as data:
        with pytest.raises(hopfeed.LimitError):
            hopfeed.infer(as_trained(lambda: pyg.GraphSAGE(6, 400, 5, jk="cat")), data, path=path)
        hopfeed.infer(model, data)
        after_first_rows(monkeypatch, interrupt)
        with pytest.raises(KeyboardInterrupt) as kept_with_its_frames:
            hopfeed.infer(model, data, path=path, batch_size=100)
        # This needs the room that any table left behind would have.
        hopfeed.infer(model, data)
    assert kept_with_its_frames.traceback
    assert model.training
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_lost_table_is_an_error(awkward, tmp_path, monkeypatch):
    with ExitStack() as stack:
        first = stack.enter_context(Server(awkward))

        def restart():
            first.kill()
            stack.enter_context(Server(awkward, port=first.port))

        after_first_rows(monkeypatch, restart)
        with first.connect() as data, pytest.raises(hopfeed.LostTableError):
            hopfeed.infer(small(), data, path=tmp_path / "out", batch_size=100, prefetch=0)
    assert not list(tmp_path.iterdir())


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--epochs=1", f"--out={tmp_path / 'out'}"])
    runpy.run_path(str(ROOT / "client-py/examples/infer_sage.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert float(printed.out.split("neighbours:")[1].split()[0]) > 0.9
    assert "100%" in printed.err
    assert parquet.read_table(tmp_path / "out").schema.field("value").type == pa.int64()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("make", FAMILIES)
def test_on_a_gpu(make, data):
    model = small(make, norm="batch_norm")
    found = hopfeed.infer(model, data, device="cuda", **SMALL_BATCHES)
    assert_same(found.values, whole(model, X, EDGES))
