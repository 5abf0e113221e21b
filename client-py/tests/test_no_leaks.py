"""No held-out or future edge appears under any default, and no other edge is missing."""

from itertools import product

import hopfeed
import numpy as np
import pytest
from leak_support import COUNTS, SHOWN, SPLITS, edges_of, get, kept, shop
from sampling_support import FOLLOWS, RATED, RATES, once
from shard_support import PARTITIONS, Group, copy_shards
from support import Server, build_types, needs_pyg

pytestmark = [once, pytest.mark.filterwarnings("error::UserWarning:hopfeed")]

TYPES = (RATES, RATED, FOLLOWS)
SPELLINGS = ("{}_mask", "edge_{}_mask", "{}_edge_mask")
SHOPS = {f"shop{seed}": shop(seed, SPELLINGS[seed % 3]) for seed in range(4)}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    for name, source in SHOPS.items():
        build_types(source, folder / name)
        hopfeed.build(folder / "graph.toml", folder / name, partitions=PARTITIONS, overwrite=True)
    return [folder / name for name in SHOPS]


@pytest.fixture(scope="module")
def single(stores):
    with Server(*stores) as server:
        yield server


@pytest.fixture(scope="module")
def shard(stores, tmp_path_factory):
    with Group(copy_shards(stores[-1:], tmp_path_factory.mktemp("shards"))) as group:
        yield group.wait_for("serving").shards[1]


@pytest.fixture(params=[*SHOPS, "shards", "open"])
def served(request):
    """A server, the name of a shop on it, a view of that shop, and its arrays."""
    name = request.param if request.param in SHOPS else list(SHOPS)[-1]
    server = request.getfixturevalue("shard" if request.param == "shards" else "single")
    with (server.open if request.param == "open" else server.connect)(graph=name) as data:
        yield server, name, data, SHOPS[name]


def in_edges(source, key, roots, parts=(0, 1, 2), strict=False):
    """The sorted ids of the in-edges that may be seen from each of these (node, time)."""
    edges, of_sources = edges_of(source, key), source[key[0]]
    (sources, targets), is_kept = edges["edge_index"], kept(source, key, parts)
    latest = np.maximum(edges[edges["time"]], of_sources[of_sources["time"]][sources])
    found = [
        np.flatnonzero(is_kept & (targets == node) & (latest <= time - strict))
        for node, time in roots[key[2]]
    ]
    return sorted(np.concatenate([[], *found]))


def link_roots(source, key, is_link, timed):
    edges, roots = source[key], {"user": [], "item": []}
    times = edges[edges["time"]][is_link] if timed else np.full(is_link.sum(), np.inf)
    for end, nodes in zip(key[::2], edges["edge_index"][:, is_link], strict=True):
        roots[end] += zip(nodes, times, strict=True)
    return roots if timed else {end: set(each) for end, each in roots.items()}


def ids_in(batch):
    if isinstance(batch, tuple):
        return [sorted(batch[-1][0].edges[key].data["_ID"]) for key in TYPES]
    if isinstance(batch, dict):
        return [sorted(batch[f"{'/'.join(key)}/e_id"]) for key in TYPES]
    return [sorted(batch[key].e_id) for key in TYPES]


@pytest.mark.parametrize("timed", [False, True])
def test_links_see_their_splits_and_their_past(served, timed):
    server, name, data, source = served
    spelling = SPELLINGS[int(name[-1]) % 3]
    for key, split in product((RATES, FOLLOWS), SPLITS):
        mask, time = spelling.format(split), source[key]["time"]
        is_link, pairs = source[key][mask], source[key]["edge_index"][:, source[key][mask]]
        roots = link_roots(source, key, is_link, timed)
        expected = [in_edges(source, each, roots, SHOWN[split], timed) for each in TYPES]
        assert any(expected)

        options = {"batch_size": 99} | (
            {"time_attr": time, "edge_label_time": time} if timed else {}
        )
        loaders = [
            hopfeed.LinkNeighborLoader(data, [-1], (key, data[key][mask]), **options),
            hopfeed.LinkNeighborLoader(data, [-1], (key, is_link), **options),
            hopfeed.LinkBlockLoader(data, [-1], {key: data[key][mask]}, **options),
            hopfeed.LinkBlockLoader(data, [-1], {key: np.flatnonzero(is_link)}, **options),
        ]
        if timed:
            options["edge_label_time"] = source[key][time][is_link] - 1
        loaders.append(hopfeed.LinkNeighborLoader(data, [-1], (key, pairs), **options))
        for [batch] in loaders:
            assert ids_in(batch) == expected
        # These have the links' own times, which the last loader has one less than.
        times = source[key][time][is_link] if timed else None
        for loader in loaders[:-1]:
            assert ids_in(loader.sample(pairs, times)) == expected

        seeds = {"edge_type": "/".join(key), "split": mask} | (
            {"time_column": time} if timed else {}
        )
        clock = {"time": {}} if timed else {}
        assert ids_in(get(server, name, seeds=seeds, fanout=[-1], **clock)) == expected
        if not timed:
            seeds = {"edge_type": "/".join(key), "ids": pairs[0].tolist()}
            seeds["target_ids"] = pairs[1].tolist()
            assert ids_in(get(server, name, seeds=seeds, fanout=[-1])) == expected


def test_nodes_see_their_past_whichever_time_is_named(served):
    server, name, data, source = served
    times = np.arange(COUNTS["user"]) + 4
    roots = {"user": list(enumerate(times)), "item": []}
    expected = [in_edges(source, key, roots) for key in TYPES]
    assert any(expected)
    for time_attr, kind in product(
        ("joined", "listed", "rated", "since", {FOLLOWS: "since"}, data["item"].listed),
        (hopfeed.NeighborLoader, hopfeed.BlockLoader),
    ):
        options = {"time_attr": time_attr, "input_time": times, "batch_size": 99}
        [batch] = kind(data, [-1], ("user", None), **options)
        assert ids_in(batch) == expected
    seeds = {"node_type": "user", "all": True, "times": list(map(str, times))}
    assert ids_in(get(server, name, seeds=seeds, fanout=[-1], time={})) == expected


@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
def test_deeper_draws_and_negatives_show_nothing_more(served, subgraph_type):
    _, name, data, source = served
    mask = SPELLINGS[int(name[-1]) % 3].format("test")
    options = {"time_attr": "rated", "edge_label_time": "rated", "neg_sampling": "binary"}
    options |= {"subgraph_type": subgraph_type, "batch_size": 5, "seed": 1}
    seen = 0
    for batch in hopfeed.LinkNeighborLoader(data, [3, 2, 2], (RATES, mask), **options):
        for key in TYPES:
            edges, rows = edges_of(source, key), batch[key]
            now = batch[RATES].edge_label_time[batch[key[2]].batch[rows.edge_index[1]]]
            of_sources = source[key[0]][source[key[0]]["time"]][edges["edge_index"][0, rows.e_id]]
            assert kept(source, key, SHOWN["test"])[rows.e_id].all()
            assert (np.maximum(edges[edges["time"]][rows.e_id], of_sources) < now).all()
            seen += len(rows.e_id)
    assert seen


def test_a_mask_holds_out_reverses_in_loaders_and_tickets(served):
    server, name, data, source = served
    mask = SPELLINGS[int(name[-1]) % 3].format("train")
    expected = [np.flatnonzero(kept(source, key, {0})).tolist() for key in TYPES]
    options = {"edge_mask": {RATES: mask, FOLLOWS: mask}, "batch_size": 99}
    for kind in (hopfeed.NeighborLoader, hopfeed.BlockLoader):
        [batch] = kind(data, [-1], {"user": None, "item": None}, **options)
        assert ids_in(batch) == expected
    seeds = {"ids": [*range(COUNTS["user"]), *range(COUNTS["item"])]}
    seeds["id_types"] = ["user"] * COUNTS["user"] + ["item"] * COUNTS["item"]
    rules = {"/".join(key): {"mask": mask} for key in (RATES, FOLLOWS)}
    for sample in ({"edge_rules": rules}, {"splits": "TRAIN"}):
        assert ids_in(get(server, name, seeds=seeds, fanout=[-1], **sample)) == expected


@needs_pyg
@pytest.mark.parametrize("reduce_on_server", [True, False])
def test_a_mask_holds_out_reverses_in_infer(single, reduce_on_server):
    import torch
    from torch_geometric.nn import HeteroConv, SAGEConv

    class Model(HeteroConv):
        def forward(self, x_dict, edge_index_dict):
            return super().forward(x_dict, edge_index_dict)

    torch.manual_seed(0)
    source, data = SHOPS["shop0"], single.connect(graph="shop0", format="torch")
    model = Model({key: SAGEConv(2, 3) for key in TYPES})
    expected = model(
        {key: torch.from_numpy(source[key]["x"]) for key in COUNTS},
        {
            key: torch.from_numpy(edges_of(source, key)["edge_index"][:, kept(source, key, {0})])
            for key in TYPES
        },
    )
    found = hopfeed.infer(
        model,
        data,
        edge_mask={RATES: "train_mask", FOLLOWS: "train_mask"},
        reduce_on_server=reduce_on_server,
    )
    for key in COUNTS:
        torch.testing.assert_close(found[key].values, expected[key].detach())
