"""Stored frames in views and in batches, against the rows of RelBench's own frames."""

import copy
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from relational_support import (
    CUT,
    assert_same_frame,
    assert_same_stats,
    cells_of,
    reference,
    shop_store,  # noqa: F401
    torch_frame,
)
from shard_support import Group, copy_shards
from support import Server
from test_devices import no_waits, stand_in  # noqa: F401

LISTS = [("customer", "interests"), *(("product", each) for each in ("sizes", "tags", "colours"))]
BOUGHT = ("txn", "f2p_product_id", "product")


@pytest.fixture(scope="module")
def shop_server(shop_store):  # noqa: F811
    with Server(shop_store, "--chunk-bytes=2000") as server:
        yield server


@pytest.fixture
def data(shop_server):
    with shop_server.view(format="pyg") as data:
        yield data


@pytest.fixture(params=["connect", "open"])
def either(request, shop_server):
    with getattr(shop_server, request.param)(format="pyg") as data:
        yield data


def loader_of(data, fanouts=(4, 3, 2), **options):
    return hopfeed.NeighborLoader(data, list(fanouts), "customer", batch_size=50, seed=0, **options)


def frames_without(pairs=()):
    from relbench.modeling.graph import drop_tensor_frame_columns

    graph, stats = reference()
    return {
        name: drop_tensor_frame_columns(tf, stats[name], [c for t, c in pairs if t == name])
        for name, tf in graph.tf_dict.items()
    }


def check_frames(batches, removed=()):
    frames, count = frames_without(removed), 0
    for count, batch in enumerate(batches, 1):  # noqa: B007
        for name, (frame, _) in frames.items():
            assert_same_frame(batch[name].tf, frame[batch[name].n_id])
            assert not [each for each in batch[name].keys() if each.startswith(("tf.", "tf/"))]  # noqa: SIM118
    assert count


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "torch"},
        {"cache": 0.5},
        {"subgraph_type": "induced"},
        {"time_attr": "time", "input_time": torch.full((120,), int(CUT.timestamp()))},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_batches_have_their_nodes_rows(either, options):
    loader = loader_of(either, **options)
    check_frames(loader)
    time = {"time": int(CUT.timestamp())} if "time_attr" in options else {}
    check_frames([loader.sample([7, 7, 3], **time)])
    assert (loader.stats.hit_rate > 0) == ("cache" in options)


def test_a_type_without_rows_has_an_empty_frame(either):
    batch = next(iter(loader_of(either, [2])))
    assert len(batch["product"].tf) == batch["product"].num_nodes == 0
    check_frames([batch])


def test_link_batches_have_frames(data):
    links = (BOUGHT, reference()[0][BOUGHT].edge_index[:, :40])
    check_frames(
        hopfeed.LinkNeighborLoader(data, [2, 2], links, batch_size=30, neg_sampling="binary")
    )


def test_blocks_have_frames(data):
    seeds, frames = {"customer": torch.arange(9)}, reference()[0].tf_dict
    *_, blocks = next(iter(hopfeed.BlockLoader(data, [2, 2], seeds, batch_size=9)))
    for block in blocks:
        for nodes in (block.srcnodes, block.dstnodes):
            for name, frame in frames.items():
                assert_same_frame(nodes[name].data["tf"], frame[nodes[name].data["_ID"]])
    assert hopfeed.DGLGraph(data).nodes["txn"].data["tf"].num_cols == 3


def test_shards_give_the_same_frames(shop_store, tmp_path):  # noqa: F811
    group = Group(copy_shards([shop_store], tmp_path))
    with group, hopfeed.connect(group.wait_for("serving").uris) as data:
        check_frames(loader_of(data))
        check_frames(loader_of(data, cache=0.3))
        assert_same_frame(
            data["product"].tf[[39, 0, 20]], reference()[0]["product"].tf[[39, 0, 20]]
        )
        assert_same_stats(data.col_stats["product"], reference()[1]["product"])


def test_a_batch_owns_its_frame(data):
    first, second, *_ = loader_of(data, cache=1.0)
    first["txn"].tf.col_names_dict[torch_frame.numerical].append("mine")
    first["product"].tf.feat_dict[torch_frame.numerical].zero_()
    check_frames([second, pickle.loads(pickle.dumps(second)), second.clone().to("cpu")])


@pytest.mark.parametrize("dtype", ["int8", {"tf": "int8"}], ids=str)
def test_transfer_dtype_rounds_the_embeddings_alone(either, dtype):
    exact, rounded = loader_of(either), loader_of(either, transfer_dtype=dtype, cache=0.3)
    for whole, batch in zip(exact, rounded, strict=True):
        own, expected = (
            each["product"].tf.feat_dict[torch_frame.embedding] for each in (batch, whole)
        )
        assert 0 < (own.values - expected.values).abs().max() <= expected.values.abs().max() / 250
        for name in ("customer", "product"):
            batch[name].tf.feat_dict[torch_frame.embedding] = whole[name].tf.feat_dict[
                torch_frame.embedding
            ]
        check_frames([batch])


def test_the_advice_is_about_the_widest_embedding(data):
    setup = loader_of(data)._ready_plan().setup
    assert (setup.features, setup.features_key) == ("customer/tf.embedding.about", "tf")


def test_node_columns_and_del_leave_a_frame_out(data):
    batch = next(iter(loader_of(data, node_columns={"txn": ["tf"], "visit": ["time"]})))
    assert (list(batch.tf_dict), list(batch.time_dict)) == (["txn"], ["visit"])
    kept = data["txn"].tf
    del data["txn"].tf
    assert "txn" not in data.col_stats | data.tf_dict | next(iter(loader_of(data))).tf_dict
    data["txn"].tf = kept
    check_frames(loader_of(data))


@pytest.mark.parametrize(
    "removed",
    [
        [("product", "price"), ("product", "colours"), ("product", "blurb"), ("txn", "paid_at")],
        [("product", "blank"), ("product", "tags"), ("product", "vector"), ("customer", "region")],
        [("visit", "seconds"), *LISTS],
    ],
)
def test_removed_features_are_gone_as_in_relbench(data, removed):
    whole, loader = copy.copy(data), loader_of(data)
    loader.sample([1])
    assert data.remove_columns(removed) is data
    check_frames([*loader, loader.sample([1])], removed)
    for name, (frame, stats) in frames_without(removed).items():
        assert_same_frame(data[name].tf[:], frame)
        assert_same_stats(data.col_stats[name], stats)
    check_frames(loader_of(whole))


def test_a_misspelt_feature_is_an_error_and_removes_nothing(data):
    with pytest.raises(hopfeed.NotFoundError, match=r"no feature 'amont'; choose from.*'amount'"):
        data.remove_columns([("txn", "channel"), ("txn", "amont")])
    with pytest.raises(hopfeed.NotFoundError, match="no type with a stored frame 'txns'"):
        data.remove_columns([("txns", "amount")])
    with pytest.raises(hopfeed.ArgumentError, match="pairs"):
        data.remove_columns(("txn", "amount"))
    assert data["txn"].tf.num_cols == 3
    data["txn"].tf = data["txn"].tf.drop("amount").drop("amount", "channel")
    assert list(data.col_stats["txn"]) == ["paid_at"]


def test_the_lazy_frame_describes_itself_and_fetches_rows(either):
    theirs = reference()[0]["product"].tf
    for lazy in (either["product"].tf, pickle.loads(pickle.dumps(either))["product"].tf):
        assert (lazy.col_names_dict, lazy.stypes) == (theirs.col_names_dict, theirs.stypes)
        assert (lazy.num_rows, lazy.num_cols, len(lazy)) == (40, 10, 40)
    assert either["product"].keys() == ["tf"]
    assert either.num_node_features == reference()[0].num_node_features
    mask, none = torch.arange(40) % 3 == 0, torch.empty(0, dtype=torch.int64)
    for index in (5, -1, [3, 3, 0], slice(4, 30), slice(1, None, 7), mask, none):
        assert_same_frame(lazy[index], theirs[index])
    with pytest.raises(hopfeed.OutOfRangeError):
        lazy[[40]]
    with pytest.raises(hopfeed.ArgumentError, match="indexed by rows"):
        lazy[:, 0]
    with pytest.raises(AttributeError, match="index it first"):
        _ = lazy.feat_dict


def test_the_fetch_limit_covers_the_whole_frame(shop_server):
    # No one column is as large.
    with shop_server.view(format="pyg", fetch_limit=5000) as data:
        assert len(data["product"].tf[:10]) == 10
        with pytest.raises(hopfeed.LimitError, match="fetch_limit"):
            data["product"].tf[:]


def test_numpy_gets_an_array_for_each_feature(shop_server):
    with shop_server.view(format="numpy") as data:
        batch = next(iter(loader_of(data)))
        assert data.col_stats["txn"]["paid_at"]["YEAR_RANGE"] == [2023, 2023]
        assert data["txn"].tf.stypes == ["numerical", "categorical", "timestamp"]
        assert data["txn"].tf[:4]["paid_at"].shape == (4, 7)
    for name, frame in reference()[0].tf_dict.items():
        frame = frame[torch.from_numpy(batch[name].n_id)]
        # PyTorch Frame cannot find embedded text by name in the frame that it has made.
        frame = torch_frame.TensorFrame(frame.feat_dict, frame.col_names_dict)
        assert len(batch[name].tf) == frame.num_cols
        for feature, values in batch[name].tf.items():
            expected = frame.get_col_feat(feature)
            if (name, feature) in LISTS:
                assert list(map(sorted, values.to_pylist())) == list(
                    map(sorted, cells_of(expected))
                )
            else:
                expected = expected[:, 0] if torch.is_tensor(expected) else expected.values
                np.testing.assert_array_equal(values, expected.numpy(), strict=True)


def test_fixed_shapes_pad_a_frame_without_lists(data):
    with pytest.raises(hopfeed.ArgumentError, match=r"fixed_shapes cannot pad.*'interests'"):
        loader_of(data, fixed_shapes=True)
    frames = frames_without(LISTS)
    for batch in loader_of(data.remove_columns(LISTS), fixed_shapes=True):
        for name, (frame, _) in frames.items():
            nodes, mask = batch[name], batch[name].pad_node_mask
            assert len(nodes.tf) == len(mask)
            assert_same_frame(nodes.tf[mask], frame[nodes.n_id[mask]])
        padding = batch["txn"].tf[~batch["txn"].pad_node_mask].feat_dict
        assert [each.unique().tolist() for each in padding.values()] == [[0], [-1], [-1]]


def test_what_cannot_hold_a_frame_refuses_it(data):
    class Reader(torch.nn.Module):
        def forward(self, edge_index_dict, tf_dict=None):
            return {}

    with pytest.raises(hopfeed.ArgumentError, match="infer takes tensors"):
        hopfeed.infer(Reader(), data)
    with pytest.raises(hopfeed.ArgumentError, match="a FeatureStore holds tensors"):
        hopfeed.FeatureStore(data).get_all_tensor_attrs()
    with pytest.raises(hopfeed.ArgumentError, match="a frame holds its embeddings as floats"):
        loader_of(data, transfer_dtype="int8", dequantize=False)
    with pytest.raises(hopfeed.NotFoundError, match="'tf', which is no column"):
        loader_of(data, time_attr="tf")


def tensors_of(frame):
    for each in frame.feat_dict.values():
        yield from [each] if torch.is_tensor(each) else [each.values, each.offset]


@pytest.mark.parametrize("way", ["device", "cache", "to", "named"])
def test_frames_reach_a_device_without_a_wait(either, way, no_waits):  # noqa: F811
    removed = [("product", "price"), ("product", "tags"), ("visit", "seconds")]
    frames_without(removed)
    either.remove_columns(removed)
    if way in ("to", "named"):
        either.to("cuda", *["tf"] * (way == "named"))
    options = {"device": {"device": "cuda"}, "cache": {"device": "cuda", "cache": 0.5}}.get(way, {})
    batches = iter(loader_of(either, **options))
    first = next(batches)
    with no_waits():
        batches = [first, *batches]
    for batch in batches:
        assert all(each.is_cuda for tf in batch.tf_dict.values() for each in tensors_of(tf))
    check_frames([batch.cpu() for batch in batches], removed)


@pytest.mark.usefixtures("no_waits")
def test_pin_memory_pins_all_of_a_frame(data):
    batches = list(loader_of(data, pin_memory=True))
    frames = [tf for batch in batches for tf in batch.tf_dict.values()]
    assert all(each.is_pinned() for tf in frames for each in tensors_of(tf) if each.numel())
    check_frames(batches)
