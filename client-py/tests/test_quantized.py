"""Quantized copies in a store, rows that are delivered quantized, and the warning about erasure."""

import warnings

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed.nn import Dequantize
from support import Server, cli, needs_pyg, random_graph, with_engine
from transfer_support import (
    FLOATS,
    GRAPH,
    LOADERS,
    QUANTIZED,
    aggregated,
    bits,
    loader,
    quantized,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* erases")
SAVINGS = [{}, {"aggregate": "mean"}, {"cache": 0.3}, {"aggregate": "sum", "cache": 0.3}]
WIDE = ["x", "double", "cube", "edge_attr"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A store with every copy, and for each dtype one that has nothing else."""
    folder = tmp_path_factory.mktemp("copies")
    wanted = {"all": dict.fromkeys(WIDE, QUANTIZED)}
    wanted |= {dtype: dict.fromkeys(WIDE, f"{dtype}:only") for dtype in QUANTIZED}
    with warnings.catch_warnings(action="ignore"):
        for name, quantize in wanted.items():
            hopfeed.build(GRAPH, folder / name, partitions=3, quantize=quantize)
    with Server(*(folder / name for name in wanted), "--chunk-bytes=3000") as server:
        yield lambda name: server.view(graph=name, format="torch")


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("options", SAVINGS)
def test_a_batch_is_the_same_with_a_copy_without_one_and_with_nothing_else(
    connect, copies, dtype, options
):
    asked = options | {"transfer_dtype": dict.fromkeys(WIDE, dtype)}
    expected = bits(loader(connect(), **asked))
    assert bits(loader(copies("all"), **asked)) == expected
    assert bits(loader(copies(dtype), **options)) == expected


def test_copies_change_nothing_that_does_not_ask_for_them(connect, copies):
    plain, copied = loader(connect(), aggregate="mean"), loader(copies("all"), aggregate="mean")
    copied.load_state_dict(plain.state_dict())
    assert bits(copied) == bits(plain)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_a_column_that_is_only_quantized_is_read_dequantized(connect, copies, dtype):
    data = copies(dtype)
    for name in WIDE:
        assert bits(data[name][:]) == bits(quantized(GRAPH[name], dtype)), name
    _, seeds, [block] = next(iter(hopfeed.BlockLoader(data, [1], batch_size=50, history=["x"])))
    sources, targets = GRAPH["edge_index"]
    means = [data.x[sources[targets == seed]].mean(0).nan_to_num() for seed in seeds]
    errors = (block.dstdata["history_mean"] - torch.stack(means)).abs()
    assert (errors.amax(1) <= torch.stack(means).abs().amax(1) / 200 + 1e-7).all()
    with pytest.raises(hopfeed.GraphChangedError, match="x"):
        loader(data).load_state_dict(loader(connect()).state_dict())


def test_a_column_that_is_only_int8_can_travel_in_int4_but_not_in_more(copies):
    stored = quantized(GRAPH["x"], "int8")
    for dtype, expected in (("int4", quantized(stored, "int4")), ("float16", stored)):
        batch = next(iter(loader(copies("int8"), transfer_dtype={"x": dtype})))
        assert bits(batch.x) == bits(expected[batch.n_id])


@pytest.mark.parametrize(("reduction", "year"), [("mean", 0), ("sum", 0), ("mean", 2000)])
def test_an_int4_aggregate_is_of_the_quantized_rows_and_finer_than_one(tmp_path, reduction, year):
    graph = random_graph(nodes=3000, edges=20_000, width=21)
    graph["x"][:, 3] += year
    hopfeed.build(graph, tmp_path / "g")
    steps = torch.from_numpy(np.ptp(graph["x"], axis=0) / 15)
    with with_engine(tmp_path / "g", format="torch") as data:
        options = {"batch_size": 3000, "transfer_dtype": "int4", "seed": 0}
        [ordinary] = hopfeed.NeighborLoader(data, [6], **options)
        [batch] = hopfeed.NeighborLoader(data, [6], aggregate=reduction, **options)
    counts = ordinary.edge_index[1].bincount(minlength=3000)[:, None]
    errors = (batch.x_agg - aggregated(ordinary, 3000, reduction)).abs()
    assert (errors <= 0.501 * steps * (counts if reduction == "sum" else counts > 0)).all()
    if reduction == "mean":
        # Rounding to the column's own levels would be a quarter of a step off, on average.
        assert errors[counts[:, 0] == 6].mean() < steps.mean() / 10


def test_int4_keeps_small_rows_beside_large_ones(connect):
    [batch] = hopfeed.NeighborLoader(connect(), [0], batch_size=500, transfer_dtype="int4")
    errors, sizes = ((batch.x - GRAPH["x"]).norm(dim=1), GRAPH["x"].norm(dim=1))
    assert (errors <= sizes / 3).all()


def test_int4_names_the_first_value_that_it_cannot_take(tmp_path):
    graph = random_graph(edges=2000, width=4) | {"edge_attr": np.ones((2000, 4), np.float32)}
    graph["x"][[7, 300], 1], graph["edge_attr"][1234, 0] = np.nan, np.inf
    hopfeed.build({name: graph[name] for name in ("x", "edge_index", "edge_attr")}, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        for name, row in (("x", "node 7 "), ("edge_attr", "edge 1234 ")):
            with pytest.raises(hopfeed.OutOfRangeError, match=f'"{name}" at {row}.*int4'):
                hopfeed.NeighborLoader(data, [1], transfer_dtype={name: "int4"})


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_float64_that_float32_cannot_tell_apart_counts_as_erased(tmp_path, dtype):
    graph = random_graph(width=6)
    x = 1.7e9 + graph["x"].astype(np.float64)
    hopfeed.build({"x": x, "edge_index": graph["edge_index"]}, tmp_path / "g")
    with with_engine(tmp_path / "g") as data, pytest.warns(UserWarning, match="erases 6 of the 6"):
        hopfeed.NeighborLoader(data, [0], transfer_dtype=dtype)
    refused = cli("add", tmp_path / "g", f"--quantize=x={dtype}:only")
    assert "cannot be undone" in refused.stderr


def test_the_loader_says_when_int8_erases_tabular_features_and_int4_keeps_them(tmp_path):
    graph = random_graph(width=6)
    graph["x"][:, 2] = 5e4 + 1e4 * graph["x"][:, 2]
    hopfeed.build({name: graph[name] for name in ("x", "edge_index")}, tmp_path / "g")
    with with_engine(tmp_path / "g", format="numpy") as data:
        with pytest.warns(UserWarning, match='int8 erases 5 of the 6 features of "x".*use int4'):
            lossy = hopfeed.NeighborLoader(data, [0], batch_size=500, transfer_dtype="int8")
        with warnings.catch_warnings(action="error"):
            [erased] = lossy
            [kept] = hopfeed.NeighborLoader(data, [0], batch_size=500, transfer_dtype="int4")
    assert not erased.x[:, 0].any()
    assert (abs(kept.x - graph["x"]) <= np.ptp(graph["x"], axis=0) / 29.9).all()


@pytest.mark.parametrize("dtype", QUANTIZED)
@pytest.mark.parametrize("options", [*SAVINGS, {"whole": True}, {"fixed_shapes": True}])
def test_the_layer_makes_of_undequantized_rows_what_the_loader_would(connect, dtype, options):
    data = connect().to("cpu", "x", "cube") if "whole" in options else connect()
    options = {name: each for name, each in options.items() if name != "whole"}
    options |= {"transfer_dtype": dict.fromkeys(FLOATS, dtype)}
    both = zip(loader(data, dequantize=False, **options), loader(data, **options), strict=True)
    for raw, batch in both:
        assert str(raw.x.dtype) == f"torch.{dtype.replace('int4', 'uint8')}"
        assert ("x_scale" in raw, "x_levels" in raw) == ("int" in dtype, dtype == "int4")
        for name in FLOATS + ["x_agg"] * ("aggregate" in options):
            found = Dequantize(batch[name].dtype).of(raw, name)
            # Adding zero makes the padding's -0 a 0.
            assert bits(found + 0) == bits(batch[name] + 0), name


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("kind", ["blocks", "typed blocks"])
def test_blocks_have_the_scales_in_their_frames_and_the_levels_beside_them(connect, dtype, kind):
    data, options = connect(LOADERS[kind][0]), {"transfer_dtype": dtype, "aggregate": "mean"}
    [raw], [block] = (
        next(iter(loader(data, kind, dequantize=each, **options)))[2] for each in (False, True)
    )
    raw, checked = raw.to("cpu"), 0
    for key in block.srctypes:
        frame, expected = raw.srcnodes[key].data, block.srcnodes[key].data
        for name in (name for name in expected if name == "x" or name.startswith("x_agg")):
            own, *edge_type = name.split("/")
            levels = raw.levels.get(own)
            if isinstance(levels, dict):
                levels = levels[tuple(edge_type) or key]
            found = Dequantize(expected[name].dtype)(
                frame[name], frame.get(f"{name}_scale"), levels
            )
            assert bits(found) == bits(expected[name])
            checked += 1
    assert checked >= 2


def test_pair_graphs_and_dgls_names_have_scales_and_levels_too(connect):
    options = {"transfer_dtype": "int4", "batch_size": 20, "seed": 0}
    (_, raw, [raw_block]), (_, pairs, [block]) = (
        next(iter(hopfeed.LinkBlockLoader(connect(), [2], dequantize=each, **options)))
        for each in (False, True)
    )
    raw, raw_block = (each[each.canonical_etypes[0]].to("cpu") for each in (raw, raw_block))
    for graph, frame, expected in (
        (raw, raw.ndata, pairs.ndata),
        (raw_block, raw_block.srcdata, block.srcdata),
    ):
        # `feat` could be `edge_attr` too.
        assert graph.levels.keys() == {"x", "edge_attr"}
        found = Dequantize()(frame["feat"], frame["feat_scale"], graph.levels["x"])
        assert bits(found) == bits(expected["x"])


@needs_pyg
def test_quantized_rows_cannot_pass_for_floats(connect):
    from hopfeed.nn import SAGEConv

    options = {"dequantize": False, "aggregate": "sum"}
    raw = next(iter(loader(connect(), transfer_dtype="int4", **options)))
    layer, conv = Dequantize(), SAGEConv(37, 2, aggr="mean")
    for wrong, cause in (
        (lambda: layer(raw.x), "need their scale and levels"),
        (lambda: layer(raw.x, raw.x_levels), "need their scale and levels"),
        (lambda: layer(raw.x_agg.clone(), levels=raw.x_agg_levels), "need their scale and levels"),
        (lambda: layer(raw.x, raw.x_scale, raw.x_levels[:, :9]), "levels of 9 features"),
        (lambda: layer(raw.x_agg[:5], raw.x_agg_scale, raw.x_agg_levels), "slice a scale"),
        (lambda: layer(raw.x.view(torch.int8)), "need their scale"),
        (lambda: conv(layer.of(raw), x_agg=raw.x_agg), "still quantized"),
        (lambda: conv(layer.of(raw), x_agg=layer.of(raw, "x_agg")), "x_agg is a sum"),
    ):
        with pytest.raises(hopfeed.ArgumentError, match=cause):
            wrong()


def test_dequantize_false_needs_quantized_rows_and_free_names(connect):
    data = connect()
    with pytest.raises(hopfeed.ArgumentError, match="pass transfer_dtype"):
        loader(data, dequantize=False)
    data.x_scale = torch.ones(500)
    with pytest.raises(hopfeed.ArgumentError, match="adds 'x_scale'"):
        loader(data, dequantize=False, transfer_dtype="int8")
