"""`RandomLinkSplit`: its parts, its lazy labels, and that it leaks nothing."""

import json
import pickle
from collections import Counter

import hopfeed
import numpy as np
import pytest
import torch
from block_support import contents as block_contents
from hopfeed import ArgumentError, GraphChangedError, LinkNeighborLoader
from hopfeed.transforms import AddSelfLoops, RandomLinkSplit, ToUndirected
from sampling_support import EDGE, FOLLOWS, RATED, RATES, SELLS, SOLD, as_pairs, epoch, once
from support import build_types, needs_pyg, with_engine
from transform_support import SOURCES, attributes, check_batches, in_memory
from version_support import FIRST, MORE


def links(store):
    """The positives and the negatives."""
    ends, labels = store.edge_label_index[:], store.edge_label[:]
    return as_pairs(ends[:, labels > 0]), as_pairs(ends[:, labels == 0])


def flipped(pairs):
    return [pair[::-1] for pair in pairs]


def loader_of(view, key=EDGE, **options):
    given = {"edge_label_index": (key, view[key].edge_label_index)}
    given |= {"edge_label": view[key].edge_label, "batch_size": 32, "seed": 0}
    return LinkNeighborLoader(view, [3, 2], **given | options)


@pytest.mark.parametrize("disjoint", [0, 15])
@pytest.mark.parametrize(
    ("graph", "key"), [("simple", EDGE), ("symmetric", EDGE), ("mirrored", RATES)]
)
def test_the_parts_divide_the_links_and_show_no_later_one(served, graph, key, disjoint):
    data = served(graph)
    views = RandomLinkSplit(10, 20, disjoint_train_ratio=disjoint, edge_types=key, seed=1)(data)
    edges = as_pairs(data[key].edge_index)
    (train, val, test), negatives = zip(*(links(view[key]) for view in views), strict=True)
    shown = [as_pairs(view[key].edge_index) for view in views]
    if graph == "symmetric":
        halves = [each[: len(each) // 2] for each in shown]
        assert shown == [half + flipped(half) for half in halves]
        shown, wanted = halves, [pair for pair in edges if pair[0] <= pair[1]]
    else:
        wanted = edges
    assert sorted(shown[2] + test) == sorted(wanted)
    assert shown[2] == shown[1] + val
    assert shown[1] == train + shown[0] if disjoint else shown[1] == shown[0] == train
    assert [len(val), len(test)] == [10, 20]
    assert list(map(len, negatives)) == [disjoint or len(wanted) - 30, 10, 20]
    every = [pair for part in negatives for pair in part]
    assert len(set(every) - set(edges)) == len(every)
    assert key == RATES or all(source != target for source, target in every)
    assert as_pairs(data[key].edge_index) == edges
    assert "edge_label_index" not in data


@pytest.mark.parametrize("is_assigned", [False, True])
@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_columns_and_labels_follow_their_edges(served, format, is_assigned):
    data, source = served("mirrored", format), SOURCES["mirrored"][RATES]
    for name in ("edge_label", "edge_attr") if is_assigned else ():
        data[RATES][name] = source[name] if format == "numpy" else torch.tensor(source[name])
    del data[RATED].edge_label
    ids = {pair: id for id, pair in enumerate(as_pairs(source["edge_index"]))}
    views = RandomLinkSplit(edge_types=RATES, add_negative_train_samples=False, seed=0)(data)
    for view, shift in zip(views, (0, 1, 1), strict=True):
        store, reverse = view[RATES], view[RATED]
        rows = source["edge_attr"][[ids[pair] for pair in as_pairs(store.edge_index)]]
        assert store.edge_attr.tolist() == reverse.edge_attr.tolist() == rows.tolist()
        assert as_pairs(reverse.edge_index) == flipped(as_pairs(store.edge_index))
        assert store.edge_label.tolist() == [
            source["edge_label"][ids[pair]] + shift if pair in ids else 0
            for pair in as_pairs(store.edge_label_index)
        ]
        assert sorted(reverse.keys()) == ["edge_attr", "edge_index", "edge_weight"]


@needs_pyg
@pytest.mark.parametrize(
    ("graph", "arguments"),
    [
        ("simple", {}),
        ("multi", {"num_val": 0.0, "num_test": 7, "neg_sampling_ratio": 0.3}),
        ("simple", {"split_labels": True, "add_negative_train_samples": False, "key": "y"}),
        ("symmetric", {"is_undirected": True, "disjoint_train_ratio": 0.3}),
        ("symmetric", {"is_undirected": False, "num_val": 0.33}),
        ("market", {"edge_types": RATES, "rev_edge_types": RATED, "is_undirected": True}),
        ("market", {"edge_types": RATES, "rev_edge_types": RATED, "split_labels": True}),
        (
            "market",
            {"edge_types": [FOLLOWS], "rev_edge_types": [FOLLOWS], "is_undirected": True},
        ),
        (
            "market",
            {"edge_types": [RATES, SELLS], "rev_edge_types": [RATED, None], "key": "edge_weight"}
            | {"neg_sampling_ratio": 0.0},
        ),
    ],
)
def test_names_shapes_and_dtypes_are_pygs(served, graph, arguments):
    from torch_geometric import transforms

    def shapes(parts):
        return [
            {
                s._key: {name: (each.dtype, each.shape) for name, each in s.items()}
                for s in data.stores
            }
            for data in parts
        ]

    found = []
    for module, data in (
        (hopfeed.transforms, served(graph, "pyg")),
        (transforms, in_memory(graph)),
    ):
        steps = [module.ToUndirected()] * (graph == "market")
        torch.manual_seed(0)
        found.append(transforms.Compose([*steps, module.RandomLinkSplit(**arguments)])(data))
    ours, theirs = map(shapes, found)
    assert ours == theirs


def test_each_link_and_each_negative_is_equally_likely(served):
    data, held_out, negatives = served("dense", "numpy"), Counter(), Counter()
    data.id = np.arange(40)
    for seed in range(80):
        split = RandomLinkSplit(
            0, 20, add_negative_train_samples=False, neg_sampling_ratio=0.1, seed=seed
        )
        train, _, test = split(data)
        held_out.update(set(range(40)) - set(train.id.tolist()))
        negatives.update(links(test)[1])
    # Each count is binomial, with the mean 40 and the deviation 4.5.
    assert (len(held_out), len(negatives)) == (40, 4)
    assert all(22 < count < 58 for count in [*held_out.values(), *negatives.values()])


def test_too_few_negatives_are_shared_out_as_in_pyg(served):
    with pytest.warns(UserWarning, match="leaves 4 pairs of nodes without an edge"):
        views = RandomLinkSplit(10, 10, seed=0)(served("dense"))
    negatives = [links(view)[1] for view in views]
    assert list(map(len, negatives)) == [2, 1, 1]
    assert {pair for part in negatives for pair in part} == {(1, 3), (2, 0), (2, 1), (3, 2)}


def test_reverse_types_are_found_by_their_edges(served):
    data = served("mirrored")
    for view in RandomLinkSplit(edge_types=[RATED, SELLS], seed=0)(data):
        for key, reverse in ((RATED, RATES), (SELLS, SOLD)):
            assert view[key].num_edges < data[key].num_edges
            assert as_pairs(view[reverse].edge_index) == flipped(as_pairs(view[key].edge_index))
        assert view[SOLD].keys() == ["edge_index"]
        assert attributes(view)[FOLLOWS] == attributes(data)[FOLLOWS]
    train, _, _ = RandomLinkSplit(edge_types=[SELLS], rev_edge_types=[None], seed=0)(data)
    assert train[SOLD].num_edges == 40
    train, _, _ = RandomLinkSplit(edge_types=SELLS, seed=0)(ToUndirected()(data))
    assert torch.equal(train["rev_sold_by"].edge_index, train[SELLS].edge_index)
    assert torch.equal(train["rev_sells"].edge_index, train[SOLD].edge_index)


def test_the_seed_fixes_the_split_and_comes_from_torch(served):
    def drawn(**arguments):
        return attributes(RandomLinkSplit(**arguments)(served("simple"))[2])

    assert drawn(seed=5) == drawn(seed=5) != drawn(seed=6)
    torch.manual_seed(0)
    first, second = drawn(), drawn()
    torch.manual_seed(0)
    assert drawn() == first != second


def split_in_a_rank(rank, uri, folder):
    data = hopfeed.connect(uri, "simple", format="torch")
    torch.manual_seed(rank)
    early = RandomLinkSplit()(data)[0]
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    train = RandomLinkSplit()(data)[0]
    found = [train.edge_index.tolist()]
    found.append([batch.input_id.tolist() for batch in loader_of(train, rank=rank, world_size=2)])
    try:
        list(loader_of(early, rank=rank, world_size=2))
    except GraphChangedError as error:
        found.append(str(error))
    (folder / str(rank)).write_text(json.dumps(found))
    torch.distributed.barrier()


@once
def test_ranks_agree_on_a_split_or_are_told(transform_server, tmp_path):
    torch.multiprocessing.spawn(split_in_a_rank, (transform_server.uri, tmp_path), nprocs=2)
    first, second = (json.loads((tmp_path / str(rank)).read_text()) for rank in range(2))
    assert first[0] == second[0]
    assert sorted(id for batch in first[1] + second[1] for id in batch) == list(range(280))
    [error] = first[2:] + second[2:]
    assert "give RandomLinkSplit a seed" in error


def test_launched_ranks_without_a_group_agree(served, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    found = []
    for rank in range(2):
        monkeypatch.setattr("hopfeed._tables.job._seeds_asked", iter(range(9)))
        torch.manual_seed(rank)
        found.append([attributes(RandomLinkSplit()(served("simple"))[0]) for _ in range(2)])
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]


OPTIONS = {
    "plain": {},
    "shuffled": {"shuffle": True, "exclude": "reverse"},
    "negatives": {"neg_sampling": "binary", "strict_negatives": True, "shuffle": True},
    "triplets": {"neg_sampling": "triplet", "edge_label": None},
    "a rank": {"shuffle": True, "rank": 1, "world_size": 3, "disjoint": True},
    "a sampler": {"sampler": [5, 0, 3, 3]},
    "bidirectional": {"subgraph_type": "bidirectional", "reverse_edge_types": None},
    "induced": {"subgraph_type": "induced"},
    "fewer bytes": {"cache": 0.5, "transfer_dtype": "float16"},
    "fixed shapes": {"fixed_shapes": True, "neg_sampling": "binary"},
    "by community": {"shuffle": "cluster", "cluster_mix": 2},
}


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize(("graph", "key"), [("symmetric", EDGE), ("mirrored", RATES)])
def test_lazy_links_give_the_batches_of_downloaded_ones(served, graph, key, case):
    split = RandomLinkSplit(add_negative_train_samples=False, edge_types=key, seed=0)
    parts = zip(split(served(graph, fetch_limit=0)), split(served(graph)), strict=True)
    for lazy, view in list(parts)[:2]:
        given = {"edge_label_index": (key, view[key].edge_label_index.clone())}
        given |= {"edge_label": view[key].edge_label.clone()}
        expected = epoch(loader_of(view, key, **given | OPTIONS[case]))
        assert epoch(loader_of(lazy, key, **OPTIONS[case])) == expected


def test_a_split_takes_the_place_of_the_views_own_splits(served):
    data = served("simple")
    data.test_mask = torch.arange(200) % 2 == 0
    _, view, _ = RandomLinkSplit(seed=0)(data)

    def seen(links, **options):
        [batch] = LinkNeighborLoader(view, [-1, -1], links, batch_size=999, **options)
        return batch.test_mask.sum()

    assert (
        seen(view.edge_label_index) == seen(view.edge_label_index.clone()) == view.test_mask.sum()
    )
    assert seen(view.edge_label_index, edge_mask=~view.test_mask) == seen("test_mask") == 0


@pytest.mark.parametrize("edge_dir", ["in", "out"])
@pytest.mark.parametrize("has_both", [False, True])
def test_a_type_that_is_not_split_keeps_its_own_splits(tmp_path, edge_dir, has_both):
    split, other = ("a", "to", "b"), ("b", "to", "a")
    cells = np.random.default_rng(0).permutation(400)
    ends, is_test = np.stack(np.divmod(cells, 20)), np.arange(90) < 30
    source = {
        **{name: {"count": 20} for name in "ab"},
        split: {"edge_index": ends[:, 90:190]},
        other: {"edge_index": ends[:, :90], "test_mask": is_test},
    }
    with with_engine(build_types(source, tmp_path / "store"), format="torch") as data:
        train, _, _ = RandomLinkSplit(edge_types=split, seed=0)(data)
        links = {other: ends[:, :30]} | ({split: train[split].edge_label_index} if has_both else {})
        options = {"batch_size": 999, "reverse_edge_types": {split: None}, "edge_dir": edge_dir}
        [(*_, [block])] = hopfeed.LinkBlockLoader(train, [-1], links, **options)
        seen = block.edges[other if edge_dir == "in" else other[::-1]].data["_ID"]
        assert len(seen)
        assert not is_test[seen].any()


@pytest.mark.parametrize("graph", ["simple", "symmetric"])
def test_walks_refuse_another_part_as_their_data(served, graph):
    train, _, test = RandomLinkSplit(seed=0)(served(graph))
    saint = hopfeed.GraphSAINTRandomWalkSampler(test, 9, 2)
    for loader in (saint, hopfeed.nn.Node2Vec(test, 2, 3, 2).loader()):
        loader.data = train
        with pytest.raises(GraphChangedError, match="make a new loader"):
            next(iter(loader))


@pytest.mark.parametrize("edge_dir", ["in", "out"])
@pytest.mark.parametrize("keys", [[RATES], [RATES, FOLLOWS]])
def test_block_loaders_take_lazy_links(served, keys, edge_dir):
    _, view, _ = RandomLinkSplit(edge_types=keys, seed=0)(served("mirrored"))
    lazy = {key: view[key].edge_label_index for key in keys}
    found = [
        block_contents(
            hopfeed.LinkBlockLoader(view, [2], given, batch_size=9, seed=0, edge_dir=edge_dir)
        )
        for given in (lazy, {key: each.clone() for key, each in lazy.items()})
    ]
    assert found[0] == found[1]


def test_links_go_with_times_weights_and_other_views(served):
    train, val, _ = RandomLinkSplit(edge_types=RATES, seed=0)(served("mirrored"))
    ends, count = val[RATES].edge_label_index, len(val[RATES].edge_label)
    for key in val.edge_types:
        val[key].time = torch.arange(val[key].num_edges)
    for view, options in [
        (val, {"time_attr": "time", "edge_label_time": torch.arange(count)}),
        (val, {"input_weight": torch.arange(count) % 2}),
        (train, {}),
    ]:
        found = [
            epoch(loader_of(view, RATES, edge_label_index=given, edge_label=None, **options))
            for given in ((RATES, ends), (RATES, ends.clone()))
        ]
        assert found[0] == found[1]
    assert epoch(loader_of(val, RATES, edge_label_index=ends)) == epoch(loader_of(val, RATES))


def test_the_labels_are_attributes_that_no_other_batch_has(served):
    _, val, _ = RandomLinkSplit(seed=0)(served("simple"))
    view = pickle.loads(pickle.dumps(AddSelfLoops()(val.to("cpu"))))
    assert torch.equal(view.edge_label_index, val.edge_label_index)
    assert "edge_label=[40]" in repr(view)
    for kind in ("directional", "bidirectional"):
        batches = list(hopfeed.NeighborLoader(view, [2], batch_size=9, subgraph_type=kind))
        assert "edge_label" not in batches[0]
    check_batches(view, loader_of(view))
    with pytest.raises(ArgumentError, match="cannot be changed in place"):
        view.edge_label += 1
    view.edge_label = view.edge_label.long() * 3
    assert {label for batch in loader_of(view) for label in batch.edge_label.tolist()} == {0, 3}
    del view.edge_label
    assert ("edge_label" in view, val.edge_label.max()) == (False, 1)
    again, _, _ = RandomLinkSplit(split_labels=True, seed=0)(val)
    assert [name for name in again.keys() if "label" in name] == [  # noqa: SIM118
        f"{sign}_edge_label{end}" for sign in ("pos", "neg") for end in ("", "_index")
    ]


@needs_pyg
def test_a_full_batch_script_runs(served):
    from torch_geometric import transforms
    from torch_geometric.nn import GCN
    from torch_geometric.utils import negative_sampling

    steps = [transforms.NormalizeFeatures(), transforms.ToDevice("cpu"), ToUndirected()]
    train, _, _ = transforms.Compose([*steps, RandomLinkSplit(seed=0)])(served("simple", "pyg"))
    model = GCN(3, 8, 2)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    negatives = negative_sampling(train.edge_index, train.num_nodes, 10)
    for _ in range(10):
        z = model(train.x, train.edge_index)
        ends = torch.cat([train.edge_label_index, negatives], dim=-1)
        labels = torch.cat([train.edge_label, train.edge_label.new_zeros(10)])
        scores = (z[ends[0]] * z[ends[1]]).sum(-1)
        losses.append(torch.nn.functional.binary_cross_entropy_with_logits(scores, labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_a_state_needs_the_same_part_of_the_same_split(served):
    train, val, _ = RandomLinkSplit(seed=7)(served("simple"))
    loader = loader_of(train, shuffle=True)
    expected = epoch(loader)
    loader.set_epoch(0)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    data = served("simple", checkpoint=state)
    resumed = loader_of(RandomLinkSplit(seed=7)(data)[0], shuffle=True)
    resumed.load_state_dict(state)
    assert epoch(resumed) == expected[1:]
    for view, remedy in ((val, "same part"), (RandomLinkSplit(seed=8)(data)[0], "pass seed=7 ")):
        with pytest.raises(ArgumentError, match=remedy):
            loader_of(view, shuffle=True).load_state_dict(state)
    loader.data = val
    with pytest.raises(GraphChangedError, match="make a new loader"):
        next(iter(loader))


def test_a_history_does_not_carry_links_into_an_earlier_part(served):
    train, _, test = RandomLinkSplit(seed=0)(served("simple"))
    with hopfeed.History(train, "h", 3) as history:
        for view in (train, test):
            next(iter(hopfeed.BlockLoader(view, [1], history=[history])))
            history.write([0], torch.ones(1, 3))
        with pytest.raises(ArgumentError, match="a History of its own"):
            next(iter(hopfeed.BlockLoader(train, [1], history=[history])))


def test_refresh_splits_other_edges_only_when_told(tmp_path):
    hopfeed.build(FIRST, tmp_path / "store")
    split = RandomLinkSplit(seed=0)
    with with_engine(tmp_path / "store", format="torch") as data:
        views = split(data)
        assert attributes(views[1].refresh()) == attributes(views[1])
        hopfeed.append(tmp_path / "store", MORE)
        with pytest.raises(GraphChangedError, match=r"refresh\(drop_stale=True\) on all three"):
            views[0].refresh()
        newer = [view.refresh(drop_stale=True) for view in views]
        assert list(map(attributes, newer)) == list(map(attributes, split(data.refresh())))


@pytest.mark.parametrize(
    ("graph", "arguments", "message"),
    [
        ("simple", {"num_val": 1.5}, "num_val is a count, or a float"),
        ("simple", {"num_test": -1}, "num_test is a whole number"),
        ("simple", {"num_val": 100, "num_test": 0.5}, "none is left for training"),
        ("simple", {"disjoint_train_ratio": 1.0}, "disjoint_train_ratio takes 140 links"),
        ("simple", {"neg_sampling_ratio": -1}, "neg_sampling_ratio is a number"),
        ("simple", {"seed": -1}, "seed is a whole number"),
        ("simple", {"is_undirected": True}, "apply ToUndirected first"),
        ("simple", {"key": "edge_weight"}, "pass neg_sampling_ratio=0.0"),
        ("simple", {"key": "x"}, "key names 'x'"),
        ("simple", {"key": "edge"}, "key is the name"),
        ("market", {}, "needs edge_types"),
        ("market", {"edge_types": "buys"}, "in edge_types, there is no"),
        (
            "market",
            {"edge_types": RATES, "rev_edge_types": RATED},
            "in rev_edge_types, there is no",
        ),
        ("market", {"edge_types": RATES, "rev_edge_types": SELLS}, "a reverse runs from 'item'"),
        ("market", {"edge_types": [RATES], "rev_edge_types": []}, "an entry for each"),
        ("mirrored", {"edge_types": [RATES, RATED]}, "would be split twice"),
        ("misnamed", {"edge_types": RATES}, "is named as the reverse"),
    ],
)
def test_bad_input_names_the_argument(served, graph, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        RandomLinkSplit(**arguments)(served(graph))
