"""`edge_dir="out"`: against the stored edges, a store of the reversed edges, and DGL."""

import copy
import pickle
from collections import Counter

import hopfeed
import numpy as np
import pytest
import torch
from block_support import (
    FORMATS,
    ID,
    check_blocks,
    contents,
    edge_list,
    global_ends,
    needs_dgl,
    same,
)
from hopfeed import ArgumentError, BlockLoader, LinkBlockLoader
from shard_support import SHARDS, Group, copy_shards
from support import Server, build_types

EDGES = ("node", "to", "node")
# As in PyG's DBLP and IMDB, each of the first two has the name of the other's reversal.
BUYS, SOLD, KNOWS = ("user", "to", "item"), ("item", "to", "user"), ("user", "knows", "user")


def random_source(counts, edge_counts):
    rng = np.random.default_rng(0)
    source = {
        key: {"count": count, "x": rng.standard_normal((count, 3), np.float32)}
        for key, count in counts.items()
    }
    for key, count in edge_counts.items():
        pairs = rng.choice(counts[key[0]] * counts[key[2]], count, replace=False)
        split = rng.integers(0, 5, count)
        source[key] = {
            "edge_index": np.stack(np.divmod(pairs, counts[key[2]])),
            "edge_attr": rng.standard_normal((count, 2), np.float32),
            "w": rng.integers(0, 4, count).astype(np.float32),
            "t": rng.integers(0, 100, count),
            "train_mask": split < 3,
            "val_mask": split == 3,
            "test_mask": split == 4,
        }
    return source


def turned(source):
    return {
        key if isinstance(key, str) else key[::-1]: own
        if isinstance(key, str)
        else own | {"edge_index": own["edge_index"][::-1]}
        for key, own in source.items()
    }


SOURCES = {
    "plain": random_source({"node": 40}, {EDGES: 300}),
    "typed": random_source({"user": 30, "item": 20}, {BUYS: 120, SOLD: 90, KNOWS: 100}),
}
PLAIN = SOURCES["plain"][EDGES]
SOURCES |= {f"{name}-turned": turned(source) for name, source in SOURCES.items()}
SOURCES["paired"] = {
    "user": SOURCES["typed"]["user"],
    "item": SOURCES["typed"]["item"],
    BUYS: SOURCES["typed"][BUYS] | {"reverse": True},
    KNOWS: {"edge_index": np.stack(np.triu_indices(30, 1))[:, ::4]}
    | {"undirected": True, "self_loops": "add", "test_mask": np.arange(109) % 5 == 0},
}
SOURCES["timed"] = SOURCES["plain"] | {EDGES: PLAIN | {"time": "t"}}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    return {name: build_types(source, folder / name) for name, source in SOURCES.items()}


@pytest.fixture(scope="module")
def server(stores):
    with Server(*stores.values()) as server:
        yield server


@pytest.fixture
def view(server):
    return lambda name, **options: server.view(graph=name, **{"format": "torch"} | options)


def out(data, fanouts=(2, 3), seeds=None, kind=BlockLoader, **options):
    options = {"batch_size": 8, "seed": 1, "edge_dir": "out"} | options
    return kind(data, fanouts, seeds, **options)


def ids(graphs, key=None):
    return {each for graph in graphs for each in graph.edges[key or "to"].data[ID].tolist()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("name", "seeds"), [("plain", None), ("typed", "user")])
def test_a_blocks_sources_are_its_destinations_out_neighbours(view, name, seeds, format):
    source = SOURCES[name]
    for *_, blocks in out(view(name), [-1, -1], seeds, format=format):
        if (name, format) == ("plain", "dgl"):
            expected = turned(source)["node"] | turned(source)[EDGES]
        else:
            expected = turned(source)
        check_blocks(expected, blocks)
        for block in blocks:
            for key in block.canonical_etypes:
                stored = source[EDGES if name == "plain" else key[::-1]]["edge_index"]
                wanted = np.flatnonzero(np.isin(stored[0], block.dstnodes[key[2]].data[ID]))
                assert sorted(ids([block], key)) == wanted.tolist()


NODE_OPTIONS = {
    "none": lambda data: {},
    "prob": lambda data: {"prob": "w"},
    "lazy prob": lambda data: {"prob": data.w, "replace": True},
    "given prob": lambda data: {"prob": torch.arange(300.0) % 3},
    "mask": lambda data: {"mask": data.train_mask},
    "edge_mask": lambda data: {"edge_mask": "train_mask"},
    "time": lambda data: {"time_attr": "t", "input_time": torch.arange(40) * 2},
    "last": lambda data: {
        "time_attr": data.t,
        "input_time": torch.arange(40) * 2,
        "temporal_strategy": "last",
    },
    "labor": lambda data: {"method": "labor"},
    "aggregate": lambda data: {"aggregate": "mean"},
    "history": lambda data: {"history": ["x", None]},
    "ranks": lambda data: {"rank": 1, "world_size": 3, "shuffle": True},
    "bytes": lambda data: {"cache": 0.5, "transfer_dtype": "float16"},
    "shapes": lambda data: {"fixed_shapes": True},
}


@pytest.mark.parametrize("name", NODE_OPTIONS)
def test_batches_are_those_of_a_store_of_the_reversed_edges(view, name):
    data, other = view("plain"), view("plain-turned")
    ours = list(out(data, **NODE_OPTIONS[name](data)))
    expected = list(out(other, edge_dir="in", **NODE_OPTIONS[name](other)))
    assert contents(ours) == contents(expected)
    for (*_, blocks), (*_, others) in zip(ours, expected, strict=True):
        for frame in ("srcdata", "dstdata", "edata"):
            torch.testing.assert_close(*(dict(getattr(b[0], frame)) for b in (blocks, others)))


def test_a_store_in_order_of_time_shows_no_later_out_edge(view):
    loader = out(view("timed"), [-1], batch_size=1, time_attr="t", input_time=torch.arange(40) * 2)
    for node, (*_, blocks) in enumerate(loader):
        is_wanted = (PLAIN["edge_index"][0] == node) & (PLAIN["t"] <= node * 2)
        assert ids(blocks) == set(np.flatnonzero(is_wanted))


def test_arguments_name_the_types_as_they_are_stored(view):
    data = view("typed", fetch_limit=1)
    fanouts = [{BUYS: 0, ("item", "user"): 2, "knows": 1}, {"user__to__item": 3, SOLD: 0, KNOWS: 0}]
    options = {"prob": {BUYS: data[BUYS].w}, "prefetch_edge_feats": {SOLD: ["feat"]}}
    ours = list(out(data, fanouts, "user", **options))
    fanouts = [{SOLD: 0, BUYS: 2, KNOWS: 1}, {SOLD: 3, BUYS: 0, KNOWS: 0}]
    expected = out(view("typed-turned"), fanouts, "user", edge_dir="in", prob={SOLD: "w"})
    assert contents(ours) == contents(expected)
    blocks = ours[0][-1]
    assert SOURCES["typed"][BUYS]["w"][list(ids(blocks, BUYS[::-1]))].min() > 0
    assert blocks[0].edata["feat"].keys() == {SOLD[::-1]}


def test_each_epoch_follows_the_view(view):
    data = view("typed")
    loader = out(data, [-1], "user")
    assert "own" not in loader.sample([1])[-1][0].edata
    data[BUYS].own = torch.arange(120)
    del data["knows"], data["item"].x
    for *_, [block] in (next(iter(loader)), loader.sample([1, 2])):
        assert block.canonical_etypes == [SOLD, BUYS]
        assert block.srcdata["x"].keys() == {"user"}
        same(block.edges[SOLD].data["own"], block.edges[SOLD].data[ID])
    loader.data = copy.copy(data)
    with pytest.raises(ArgumentError, match=r"loader\.data cannot be replaced"):
        next(iter(loader))


LINKS = {
    "ids": lambda edges: torch.arange(5, 45),
    "pairs": lambda edges: edges.edge_index[:, 5:45],
    "edge_index": lambda edges: edges.edge_index,
    "mask": lambda edges: edges.train_mask,
    "name": lambda edges: "train_mask",
}


@pytest.mark.parametrize("exclude", ["self", "reverse"])
@pytest.mark.parametrize("form", LINKS)
@pytest.mark.parametrize(("name", "key"), [("plain", EDGES), ("typed", BUYS)])
def test_links_keep_their_direction_and_stay_out_of_the_blocks(view, name, key, form, exclude):
    data, source = view(name), SOURCES[name]
    stored, opposite = (source[each]["edge_index"] for each in (key, key[::-1]))
    chosen = {"edge_index": slice(None), "ids": slice(5, 45), "pairs": slice(5, 45)}
    expected = stored[:, chosen.get(form, source[key]["train_mask"])]
    links, found = {key: LINKS[form](data[key])}, []
    for _, pairs, [block] in out(
        data, [-1], links, LinkBlockLoader, exclude=exclude, edge_mask=True
    ):
        found += (batch := edge_list(pairs, key))
        for own, ends in ((key, stored), (key[::-1], opposite)):
            seeds = block.dstnodes[own[0]].data[ID].tolist()
            excluded = {pair for pair in batch if own == key}
            excluded |= {pair[::-1] for pair in batch if own == key[::-1] and exclude == "reverse"}
            wanted = [(u, v) for u, v in ends.T.tolist() if u in seeds and (u, v) not in excluded]
            assert sorted(pair[::-1] for pair in edge_list(block, own[::-1])) == sorted(wanted)
    assert found == [tuple(pair) for pair in expected.T.tolist()]


@pytest.mark.parametrize("as_pairs", [False, True])
@pytest.mark.parametrize(("split", "hidden"), [("val", ["val", "test"]), ("test", ["test"])])
def test_held_out_edges_carry_no_messages(view, split, hidden, as_pairs):
    data = view("plain")
    links = data[f"{split}_mask"]
    links = data.edge_index[:, links] if as_pairs else links
    blocks = [b[-1][0] for b in out(data, [-1], links, LinkBlockLoader)]
    seen = list(ids(blocks))
    splits = [name for name in ("train", "val", "test") if PLAIN[f"{name}_mask"][seen].any()]
    assert splits == [name for name in ("train", "val", "test") if name not in hidden]


@pytest.mark.parametrize(
    "case", ["split", "assigned split", "hidden", "mask", "one way", "exclude", "undirected"]
)
def test_reverse_relations_hold_out_what_they_do_for_in_edges(view, case):
    data, links, options = view("paired"), {BUYS: "test_mask"}, {}
    if case == "assigned split":
        data[BUYS].test_mask, data[BUYS].val_mask = data[BUYS].val_mask[:], data[BUYS].test_mask[:]
    elif case == "hidden":
        del data[BUYS]
    elif case in ("mask", "one way"):
        options = {"edge_mask": {BUYS: data[BUYS].w > 0}, "mask_reverses": case == "mask"}
    elif case == "exclude":
        options = {
            "edge_mask": True,
            "exclude": "reverse_types",
            "reverse_etypes": {BUYS: "rev_to"},
        }
    elif case == "undirected":
        links, options = {KNOWS: np.arange(0, 200, 7)}, {"edge_mask": True, "exclude": "reverse"}
    seen = {}
    for edge_dir, step in (("in", 1), ("out", -1)):
        # So many hops reach every node.
        loader = out(
            data, [-1] * 6, links, LinkBlockLoader, edge_dir=edge_dir, batch_size=99, **options
        )
        [(*_, blocks)] = loader
        seen[edge_dir] = {key: ids(blocks[:1], key[::step]) for key in data.edge_types}
    if case == "hidden":
        # Without it, some items can be reached in one direction alone.
        held_out = set(np.flatnonzero(SOURCES["paired"][BUYS]["test_mask"]))
        shown = seen["out"]["item", "rev_to", "user"]
        assert shown
        assert shown.isdisjoint(held_out)
    else:
        assert seen["out"] == seen["in"]
    assert sum(map(len, seen["out"].values())) < data.num_edges


def test_added_loops_are_no_links(view):
    loaders = (
        out(view("paired"), [1], KNOWS, LinkBlockLoader, edge_dir=each) for each in ("in", "out")
    )
    inward, outward = ([edge_list(batch[1], KNOWS) for batch in each] for each in loaders)
    assert outward == inward
    assert sum(map(len, outward)) == 2 * 109


def test_negatives_are_drawn_for_the_stored_direction(view):
    data = view("typed")
    users, items = (torch.arange(count) % 5 == 0 for count in (30, 20))
    with pytest.raises(ArgumentError, match=r"edge_dir='out'.*Uniform.*binary"):
        out(data, [2], {BUYS: None}, LinkBlockLoader, neg_sampling="triplet")
    binary = {"mode": "binary", "src_weight": users.float(), "dst_weight": items.float()}
    stored = {tuple(pair) for pair in SOURCES["typed"][BUYS]["edge_index"].T.tolist()}
    options = {"neg_sampling": binary, "strict_negatives": True}
    for _, _, negatives, _ in out(data, [2], {BUYS: None}, LinkBlockLoader, **options):
        assert all(
            users[u] and items[v] and (u, v) not in stored for u, v in edge_list(negatives, BUYS)
        )


def test_a_transformed_view_is_reversed_too(view):
    _, val, _ = hopfeed.transforms.RandomLinkSplit(seed=0)(view("plain"))
    expected, labels = val.edge_label_index[:].T.tolist(), val.edge_label[:]
    options = {"edge_label": val.edge_label, "batch_size": len(labels)}
    [(_, pairs, [block])] = out(val, [-1], val.edge_label_index, LinkBlockLoader, **options)
    assert edge_list(pairs) == list(map(tuple, expected))
    same(pairs.edata["edge_label"], labels)
    same(global_ends(block)[::-1], val.edge_index[:, block.edata[ID]])


def test_one_batch_now_and_links_that_no_store_holds(view):
    data, new = view("typed"), ("user", "wants", "item")
    for key in (BUYS, new):
        loader = out(data, [2], (key, [[29], [3]]), LinkBlockLoader, edge_mask=True)
        assert edge_list(next(iter(loader))[1], key) == [(29, 3)]
        pairs = [[25, 26], [1, 2]]
        for given in ({"nodes": pairs}, {"nodes": {key: pairs}}, {"ids": pairs}):
            assert edge_list(loader.sample(**given)[1], key) == [(25, 1), (26, 2)]


def test_it_resumes_and_is_the_same_everywhere(server, tmp_path):
    def loader(data, **options):
        return out(data, seeds="user", shuffle=True, prob="w", **options)

    with server.connect(graph="typed") as data:
        expected = contents(loader(data))
        assert contents(pickle.loads(pickle.dumps(loader(data)))) == expected
        started = loader(data)
        next(iter(started))
        state = started.state_dict()
    store = build_types(SOURCES["typed"], tmp_path / "typed")
    hopfeed.build(tmp_path / "graph.toml", store, partitions=SHARDS, overwrite=True)
    with Group(copy_shards([store], tmp_path)).wait_for("serving") as group:
        views = [hopfeed.connect(group.uris[2], checkpoint=state), server.open("typed")]
        for data in views:
            with data:
                resumed = loader(data)
                resumed.load_state_dict(state)
                assert contents(resumed) == expected[1:]


def test_what_cannot_be_right_is_refused(view):
    data = view("typed")
    with pytest.raises(ArgumentError, match=r"edge_dir is one of \['in', 'out'\]"):
        out(data, seeds="user", edge_dir="both")
    with pytest.raises(ArgumentError, match=r"in prob, there is no edge type \('item', 'knows'"):
        out(data, seeds="user", prob={("item", "knows", "user"): "w"})
    with pytest.raises(ArgumentError, match="saved with edge_dir='out'"):
        out(view("plain"), edge_dir="in").load_state_dict(out(view("plain")).state_dict())
    loader = out(data, seeds="user")
    with pytest.raises(ArgumentError, match=r"edge_dir='out'.*append"):
        loader.sample(new={"user": {"x": [[1.0, 2, 3]]}})
    with pytest.raises(ArgumentError, match=r"edge_dir='out'.*append"):
        loader.export_request("user")


def in_dgl(name):
    import dgl

    source = SOURCES[name]
    keys = [key for key in source if isinstance(key, tuple)]
    counts = {key: own["count"] for key, own in source.items() if key not in keys}
    graph = dgl.heterograph({key: tuple(source[key]["edge_index"]) for key in keys}, counts)
    for key in keys:
        graph.edges[key].data["w"] = torch.from_numpy(source[key]["w"])
    return graph


@needs_dgl
@pytest.mark.parametrize(("name", "seeds"), [("plain", "node"), ("typed", "user")])
def test_blocks_are_dgls_on_the_reversed_graph_with_its_out_edges(view, name, seeds):
    import dgl

    graph, seeds = in_dgl(name), {seeds: torch.tensor([3, 1, 8])}
    sampler = dgl.dataloading.NeighborSampler([-1, -1])
    *_, expected = sampler.sample(dgl.reverse(graph, copy_edata=True), seeds)
    [(*_, blocks)] = out(hopfeed.DGLGraph(view(name)), [-1, -1], seeds)
    for ours, theirs in zip(blocks, expected, strict=True):
        targets = {key: theirs.dstnodes[key].data[ID] for key in theirs.dsttypes}
        frontier = graph.sample_neighbors(targets, -1, edge_dir="out")
        for own in ours.canonical_etypes:
            key = EDGES if name == "plain" else own
            assert sorted(edge_list(ours, own)) == sorted(edge_list(theirs, key))
            assert ids([ours], own) == ids([theirs], key) == ids([frontier], key[::-1])


@needs_dgl
def test_weighted_draws_are_distributed_as_dgls(view):
    import dgl

    dgl.seed(0)
    graph, seeds = in_dgl("plain"), torch.zeros(4000, dtype=torch.int64)
    theirs = graph.sample_neighbors(seeds, 2, edge_dir="out", prob="w").edata[ID]
    [(*_, [block])] = out(view("plain"), [2], seeds, prob="w", batch_size=4000)
    ours, theirs = (Counter(each.tolist()) for each in (block.edata[ID], theirs))
    assert ours.keys() == theirs.keys()
    assert len(ours) > 3
    assert all(abs(ours[each] - theirs[each]) < 5 * (2 * theirs[each]) ** 0.5 for each in ours)
