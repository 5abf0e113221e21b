"""Time, weights, subgraphs and links beside PyG's loaders with pyg-lib."""

from collections import Counter

import hopfeed
import numpy as np
import pytest
import torch
from sampling_support import EDGES, FOLLOWS, NODES, RATED, RATES, SELLS, SOLD
from support import cli, needs_pyg_lib, public_graph, with_engine

pytestmark = needs_pyg_lib

IN_ORDER = (
    *("input_id", "batch_size", "seed_time", "num_sampled_nodes", "num_sampled_edges"),
    *("edge_label_index", "edge_label", "edge_label_time"),
    *("src_index", "dst_pos_index", "dst_neg_index"),
)
OF_NODES = ("n_id", "batch", "train_mask", "val_mask", "test_mask", *NODES)


def fetched(data):
    from torch_geometric.data import Data, HeteroData

    source = Data() if isinstance(data, Data) else HeteroData()
    for store in data.node_stores + data.edge_stores:
        own = source if store is data else source[store._key]
        own.update({name: value[:] for name, value in store.items()})
        if store in data.node_stores and "x" not in store:
            own.num_nodes = store.num_nodes
    return source


def canonical(batch):
    """What does not depend on the order within a hop, which in PyG follows the input's."""

    def nodes(store):
        owners = store.batch.tolist() if "batch" in store else [0] * len(store.n_id)
        return list(zip(owners, store.n_id.tolist(), strict=True))

    values = {}
    for store in batch.stores:
        key = getattr(store, "_key", None)
        for name, value in store.items():
            values[key, name, "dtype"] = getattr(value, "dtype", type(value))
            if name in IN_ORDER:
                values[key, name] = np.asarray(value).tolist()
            elif torch.is_tensor(value) and name not in ("edge_index", "edge_label_id"):
                ids = store.n_id if name in OF_NODES else store.e_id
                values[key, name] = sorted(zip(ids.tolist(), value.tolist(), strict=True))
        if "n_id" in store:
            values[key, "seeds"] = nodes(store)[: store.num_sampled_nodes[0]]
        if "edge_index" in store:
            ends = [nodes(batch[end] if key else store) for end in (key or "...")[::2]]
            rows = zip(*store.edge_index.tolist(), store.e_id.tolist(), strict=True)
            values[key, "edges"] = sorted((ends[0][u], ends[1][v], id) for u, v, id in rows)
    return {key: value for key, value in values.items() if key[1] != "edge_label_id"}


def loaders(name, data, source, *arguments, **options):
    import torch_geometric.loader

    ours = getattr(hopfeed, name)(data, *arguments, seed=0, **options)
    theirs = getattr(torch_geometric.loader, name)(source, *arguments, **options)
    assert (len(ours), len(ours.dataset)) == (len(theirs), len(theirs.dataset))
    return ours, theirs


def assert_same_nodes(data, *arguments, **options):
    both = loaders("NeighborLoader", data, fetched(data), *arguments, **options)
    for ours, theirs in zip(*both, strict=True):
        assert canonical(ours) == canonical(theirs)


def assert_same_links(data, monkeypatch, *arguments, **options):
    """PyG is handed our negatives, which makes the rest of its batch determined."""
    from torch_geometric.sampler import neighbor_sampler

    ours, theirs = loaders("LinkNeighborLoader", data, fetched(data), *arguments, **options)
    key, theirs = theirs.input_data.input_type, iter(theirs)
    for batch in ours:
        sources, links, targets = (batch[k] for k in (key[0], key, key[2])) if key else [batch] * 3
        if "dst_neg_index" in targets:
            rows = targets.dst_neg_index.t() if "batch" in targets else targets.dst_neg_index
            drawn = {"dst": targets.n_id[rows.reshape(-1)]}
        else:
            rows = links.edge_label_index[:, len(links.input_id) :]
            drawn = {"src": sources.n_id[rows[0]], "dst": targets.n_id[rows[1]]}
        monkeypatch.setattr(
            neighbor_sampler, "neg_sample", lambda *_, endpoint, d=drawn: d[endpoint]
        )
        assert canonical(batch) == canonical(next(theirs))


def times(count):
    return torch.randint(200, 600, (count,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("graph", "seeds", "count"), [("random", None, 40), ("market", "item", 20)]
)
@pytest.mark.parametrize(
    ("fanouts", "options"),
    [
        ([-1, -1], {"disjoint": True}),
        ([-1, -1], {"time_attr": "born"}),
        ([-1, -1], {"time_attr": "born", "input_time": True}),
        ([-1, -1], {"time_attr": "at", "input_time": True}),
        ([2, 2, 1], {"time_attr": "born", "input_time": True, "temporal_strategy": "last"}),
        ([2, 2, 1], {"time_attr": "at", "input_time": True, "temporal_strategy": "last"}),
    ],
)
def test_disjoint_and_temporal_batches_are_pygs(view, graph, seeds, count, fanouts, options):
    data = view(graph, "pyg")
    if graph == "market":
        # Which edges are the latest is open where a type has no times.
        del data["shop"]
    if "input_time" in options:
        options = options | {"input_time": times(count)}
    assert_same_nodes(data, fanouts, seeds, batch_size=7, **options)


@pytest.mark.parametrize(
    ("graph", "key"), [("random", None), ("market", RATES), ("market", FOLLOWS)]
)
@pytest.mark.parametrize("neg_sampling", [None, "binary", ("binary", 2), "triplet", ("triplet", 3)])
@pytest.mark.parametrize("mode", ["shared", "disjoint", "at", "born"])
def test_link_batches_are_pygs(view, monkeypatch, graph, key, neg_sampling, mode):
    data = view(graph, "pyg")
    if graph == "market" and mode == "at":
        # Its `sold_by` has no times, and would show the future of `sells`.
        del data["shop"]
    edges = data[key] if key else data
    options = {"neg_sampling": neg_sampling, "disjoint": mode == "disjoint", "sampler": range(13)}
    if mode in ("at", "born"):
        options |= {"time_attr": mode, "edge_label_time": times(edges.num_edges)}
    if neg_sampling in (None, ("binary", 2)):
        options["edge_label"] = edges.stars[:]
    assert_same_links(data, monkeypatch, [-1, -1], key, batch_size=6, **options)


def test_given_pairs_with_a_fractional_ratio_are_pygs(view, monkeypatch):
    pairs = torch.tensor([[0, 5, 5, 39, 7], [1, 5, 6, 0, 7]])
    labels = torch.tensor([1.0, 2, 3, 4, 5])
    options = {"neg_sampling_ratio": 1.4, "batch_size": 3}
    assert_same_links(view("random", "pyg"), monkeypatch, [-1], pairs, labels, **options)


@pytest.mark.parametrize(("graph", "seeds"), [("random", None), ("market", "item")])
def test_bidirectional_batches_have_pygs_edges(view, graph, seeds):
    def edges(batch):
        found = {}
        for key in (RATES, RATED, FOLLOWS, SELLS, SOLD) if seeds else [None]:
            ends = [batch[end] if key else batch for end in (key or "...")[::2]]
            rows = (batch[key] if key else batch).edge_index
            found[key] = sorted(
                torch.stack([ends[0].n_id[rows[0]], ends[1].n_id[rows[1]]], 1).tolist()
            )
        return found

    data, options = view(graph, "pyg"), {"subgraph_type": "bidirectional", "batch_size": 3}
    source = fetched(data)
    for ours, theirs in zip(
        *loaders("NeighborLoader", data, source, [-1, -1], seeds, **options), strict=True
    ):
        assert edges(ours) == edges(theirs)
        # In a heterogeneous batch, PyG loses `e_id` and the edge columns.
        assert set(ours.keys()) == {*theirs.keys(), *(["e_id", *EDGES] if seeds else [])}


def assert_alike(ours, theirs):
    """Two samples' counts differ by no more than chance explains."""
    keys = ours.keys() | theirs.keys()
    chi_square = sum((ours[key] - theirs[key]) ** 2 / (ours[key] + theirs[key]) for key in keys)
    assert chi_square < len(keys) + 4.5 * (2 * len(keys)) ** 0.5


def edge_counts(loader):
    counts = Counter()
    for batch in loader:
        for index, store in enumerate(batch.edge_stores):
            counts.update((index, id) for id in store.e_id.tolist())
    return counts


@pytest.mark.parametrize(("graph", "count"), [("random", 40), ("market", 20)])
@pytest.mark.parametrize(
    "options",
    [
        {"weight_attr": "w"},
        {"weight_attr": "w", "replace": True},
        {"time_attr": "at"},
        {"time_attr": "born"},
    ],
)
def test_edges_are_drawn_as_often_as_by_pyg(view, graph, count, options):
    torch.manual_seed(0)
    data = view(graph, "pyg")
    if graph == "market":
        del data["shop"]
    options = options | {"sampler": list(range(count)) * 150, "batch_size": count}
    if "time_attr" in options:
        options["input_time"] = times(count)
    seeds = "item" if graph == "market" else None
    assert_alike(
        *map(edge_counts, loaders("NeighborLoader", data, fetched(data), [2], seeds, **options))
    )


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_negatives_are_drawn_as_often_as_by_pyg(view, mode):
    from torch_geometric.sampler import NegativeSampling

    def counts(loader):
        [batch] = loader
        items = batch["item"]
        rows = items.dst_neg_index if mode == "triplet" else batch[RATES].edge_label_index[1, 120:]
        return Counter(items.n_id[rows].reshape(-1).tolist())

    torch.manual_seed(0)
    data = view("market", "pyg")
    options = {"neg_sampling": NegativeSampling(mode, 50, dst_weight=data["item"].fame)}
    both = loaders("LinkNeighborLoader", data, fetched(data), [0], RATES, batch_size=120, **options)
    assert_alike(*map(counts, both))


def test_acm(acm, monkeypatch):
    with with_engine(acm) as data:
        del data["paper"].x, data["author"].x
        options = {"batch_size": 16, "sampler": range(0, 4000, 100)}
        assert_same_nodes(data, [-1], "paper", disjoint=True, **options)
        for neg_sampling in ("binary", ("triplet", 2)):
            links = ("paper", "written_by", "author")
            assert_same_links(
                data, monkeypatch, [-1, -1], links, neg_sampling=neg_sampling, **options
            )


def timed_graph(folder, name, file, *columns):
    edges = public_graph(name) / file
    done = cli("build", name, f"--edges={edges}", *columns, "--edge-time=time", cwd=folder)
    assert done.returncode == 0, done.stderr
    return with_engine(folder / name)


def test_collegemsg(tmp_path, monkeypatch):
    with timed_graph(tmp_path, "collegemsg", "CollegeMsg.txt") as data:
        options = {"time_attr": "time", "edge_label_time": data.time, "batch_size": 8}
        options |= {"neg_sampling": "binary", "sampler": range(0, 59_835, 3000)}
        assert_same_links(data, monkeypatch, [-1], **options)


def test_bitcoin_otc(tmp_path):
    columns = ("--edge-column=rating=2", "--edge-column=time=3")
    with timed_graph(tmp_path, "bitcoin_otc", "soc-sign-bitcoinotc.csv.gz", *columns) as data:
        from torch_geometric.loader import NeighborLoader

        # pyg-lib takes whole times only, so it gets their ranks.
        source = fetched(data)
        source.rank = source.time.unique(return_inverse=True)[1]
        seeds, options = (
            source.edge_index[1, ::200],
            {"temporal_strategy": "last", "batch_size": 64},
        )
        ours = hopfeed.NeighborLoader(
            data, [3, 3], seeds, source.time[::200], time_attr="time", **options
        )
        theirs = NeighborLoader(
            source, [3, 3], seeds, source.rank[::200], time_attr="rank", **options
        )
        for one, other in zip(ours, theirs, strict=True):
            assert canonical(one)[None, "edges"] == canonical(other)[None, "edges"]

        torch.manual_seed(0)
        data.trust = source.trust = (source.rating + 11).float()
        options = {"weight_attr": "trust", "sampler": list(range(30)) * 100, "batch_size": 30}
        assert_alike(*map(edge_counts, loaders("NeighborLoader", data, source, [3], **options)))
