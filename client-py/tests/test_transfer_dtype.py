import hopfeed
import numpy as np
import pytest
import torch
from support import python, with_engine
from transfer_support import FLOATS, GRAPH, LOADERS, QUANTIZED, aggregated, bits, loader, quantized


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_every_float_column_arrives_rounded_and_in_its_stored_dtype(connect, dtype):
    options = {"transfer_dtype": dict.fromkeys(FLOATS, dtype)}
    both = zip(
        loader(connect(), **options), loader(connect(format="numpy"), **options), strict=True
    )
    for batch, arrays in both:
        for name in FLOATS:
            ids = batch.e_id if name == "edge_attr" else batch.n_id
            assert bits(batch[name]) == bits(quantized(GRAPH[name], dtype)[ids]), name
            assert bits(arrays[name]) == bits(
                batch[name].float() if name == "brain" else batch[name]
            )


def test_one_dtype_quantizes_the_features_and_their_aggregates(connect):
    exact, lossy = (
        loader(connect(), aggregate="mean", transfer_dtype=each) for each in (None, torch.int8)
    )
    ordinary = loader(connect(), transfer_dtype="int8")
    for whole, batch, summed in zip(exact, lossy, ordinary, strict=True):
        rounded = {name: quantized(whole[name], "int8") for name in ("x", "edge_attr")}
        rounded["x_agg"] = quantized(aggregated(summed, len(batch.x), "mean"), "int8")
        assert bits(batch) == bits(vars(whole) | rounded)
    saved = exact.stats.nodes * 2 * (37 * 3 - 4) + exact.stats.edges * (8 * 3 - 4)
    assert lossy.stats.bytes == exact.stats.bytes - saved


@pytest.mark.parametrize("kind", LOADERS)
def test_numpy_and_torch_give_the_same_bits_in_every_loader(connect, kind):
    def batches(format, **options):
        data = connect(LOADERS[kind][0], format)
        return bits(loader(data, kind, node_columns=["x"], aggregate="sum", **options))

    assert batches("numpy", transfer_dtype="int8") == batches("torch", transfer_dtype="int8")
    assert batches("torch") != batches("torch", transfer_dtype="int8")


def test_a_column_with_two_names_has_one_dtype(connect):
    data = connect()
    data.again = data.x
    with pytest.raises(hopfeed.ArgumentError, match="'x' and 'again' different dtypes"):
        loader(data, transfer_dtype={"x": "float16", "again": "int8"})
    for given in ({"x": "int8", "again": "int8"}, "int8"):
        batch = next(iter(loader(data, transfer_dtype=given)))
        assert bits(batch.again) == bits(batch.x) == bits(quantized(GRAPH["x"][batch.n_id], "int8"))


def test_blocks_take_dgl_s_name(connect):
    _, _, [block, _] = next(iter(loader(connect(), "blocks", transfer_dtype={"feat": "int8"})))
    assert torch.equal(block.srcdata["x"], quantized(GRAPH["x"][block.srcdata["_ID"]], "int8"))


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("int8", np.nan)])
def test_a_value_that_does_not_fit_is_an_error(tmp_path, dtype, value):
    x = np.ones((3, 8), np.float32)
    x[2, 1] = value
    hopfeed.build({"edge_index": np.array([[0], [1]]), "x": x}, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        batches = iter(hopfeed.NeighborLoader(data, [1], batch_size=2, transfer_dtype=dtype))
        assert next(batches).x.sum() == 16
        with pytest.raises(hopfeed.OutOfRangeError, match=f'"x" at node 2 .*{dtype}'):
            next(batches)


def test_it_is_a_setting(connect):
    state = loader(connect(), transfer_dtype=torch.float16).state_dict()
    loader(connect(), transfer_dtype="float16").load_state_dict(state)
    with pytest.raises(hopfeed.ArgumentError, match="transfer_dtype='float16'"):
        loader(connect()).load_state_dict(state)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_value_of_a_short_float_arrives_exactly(tmp_path, dtype):
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(getattr(torch, dtype))
    # Rows of 31 values fit no vector register evenly.
    finite = patterns[patterns.isfinite()].float()
    x = torch.cat([finite, finite[: -len(finite) % 31]]).reshape(-1, 31)
    hopfeed.build({"edge_index": np.array([[0], [1]]), "x": x, "wide": x.double()}, tmp_path / "g")
    with with_engine(tmp_path / "g", format="torch") as data:
        options = {"batch_size": len(x), "transfer_dtype": {"x": dtype, "wide": dtype}}
        [batch] = hopfeed.NeighborLoader(data, [0], **options)
    assert bits([batch.x, batch.wide]) == bits([x, x.double()])


def test_numpy_batches_need_no_torch(transfer_server):
    code = """if True:
        import sys, warnings, hopfeed
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".* erases")
        data = hopfeed.connect(sys.argv[1], graph="plain", format="numpy")
        for dtype in ("float16", "bfloat16", "int8", "int4"):
            batch, _ = hopfeed.NeighborLoader(data, [2], [1, 2], transfer_dtype=dtype)
            print(batch.x.dtype, end=" ")
        print("torch" in sys.modules)
    """
    assert python(code, transfer_server.uri) == "float32 float32 float32 float32 False\n"
