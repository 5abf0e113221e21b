"""`method="ppr"`, against a plain push, exact PageRank and PyG's `get_ppr`."""

from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed import ArgumentError, BlockLoader, LinkBlockLoader, LinkNeighborLoader, NeighborLoader
from new_rows_support import appended, later, same
from page_rank_support import check_batch, check_ranked, exact_ranks, in_edges, push
from sampling_support import (
    EDGE,
    EDGES,
    FOLLOWS,
    MARKET,
    NODE,
    NODES,
    RATED,
    RATES,
    SELLS,
    SOLD,
    SOURCES,
    as_pairs,
    assert_refused,
    epoch,
    pairs_of,
    plain,
)
from support import build_types, needs_pyg, with_engine
from transfer_support import bits, quantized

RANDOM = SOURCES["random"]
SEEDS = [3, 17, 3, 39, 0]
TIMES = [599, 300, 150, 450, 0]


def ranked(data, tops=(4, 2), seeds=SEEDS, **options):
    return NeighborLoader(data, list(tops), seeds, **{"method": "ppr", "batch_size": 5} | options)


def dense(batch):
    """A row of scores for each seed."""
    scores = np.zeros((batch.batch_size, 40))
    scores[batch.edge_index[1], batch.n_id[batch.edge_index[0]]] = batch.ppr_weight
    return scores


def test_a_small_graph_can_be_checked_by_eye(view):
    [batch] = ranked(view("three_in"), [2], [0, 1], ppr_alpha=0.25)
    # The three sources tie, and have no in-edges themselves.
    assert batch.n_id.tolist() == [0, 1, 2]
    assert batch.edge_index.tolist() == [[1, 2], [0, 0]]
    assert batch.ppr_weight.tolist() == [0.0625, 0.0625]
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([2, 1], [2])


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize(
    ("name", "tops", "settings"),
    [
        ("random", [4, 2], {}),
        ("random", [-1], {"alpha": 0.5, "eps": 3e-3}),
        ("random", [3, 0, 2], {"eps": 1.0}),
        ("undirected", [12, 1], {"alpha": 0.1, "eps": 5e-4}),
        ("added_loops", [5], {"eps": 1e-3}),
    ],
)
def test_each_hop_has_the_best_nodes_of_a_plain_push(view, name, tops, settings, disjoint):
    data, options = view(name), {f"ppr_{key}": value for key, value in settings.items()}
    edges = in_edges(plain(40, np.asarray(data.edge_index)))
    [batch] = ranked(data, tops, disjoint=disjoint, **options)
    assert check_batch(batch, lambda _: edges, tops, **settings)
    assert (batch.n_id[:5].tolist(), batch.batch_size) == (SEEDS, 5)
    assert np.array_equal(batch.x, NODES["x"][batch.n_id])


def test_a_batch_has_nothing_of_the_stored_edges(view):
    data = view("random")
    data.mine, data.of_nodes = np.arange(200), np.arange(40)
    [batch] = ranked(data)
    assert not {"e_id", "mine", *EDGES.keys() - {"edge_index"}} & set(batch.keys())
    assert batch.of_nodes.tolist() == batch.n_id.tolist()
    [seeds] = ranked(data, [])
    assert (seeds.n_id.tolist(), seeds.edge_index.shape) == (SEEDS, (2, 0))


@pytest.mark.parametrize("name", ["random", "undirected", "looped"])
@pytest.mark.parametrize(("alpha", "eps"), [(0.15, 1e-3), (0.15, 1e-6), (0.6, 1e-4)])
def test_scores_are_within_the_bound_of_exact_pagerank(view, name, alpha, eps):
    data = view(name)
    exact, bound = exact_ranks(np.asarray(data.edge_index), 40, alpha)
    [batch] = ranked(data, [-1], None, batch_size=40, ppr_alpha=alpha, ppr_eps=eps)
    missing = exact - np.diag(exact.diagonal()) - dense(batch)
    assert (missing > -1e-7).all()
    assert (missing < eps * bound + 1e-7).all()


@needs_pyg
@pytest.mark.skipif(not find_spec("numba"), reason="get_ppr needs numba: run `make test-peers`")
@pytest.mark.parametrize("name", ["random", "undirected"])
def test_scores_agree_with_pygs(view, name):
    from torch_geometric.utils import get_ppr

    data, eps = view(name), 1e-6
    ends = np.array(data.edge_index)
    # PyG's rank flows along out-edges.
    pairs, scores = get_ppr(torch.from_numpy(ends).flip(0), 0.2, eps, num_nodes=40)
    theirs = np.zeros((40, 40))
    theirs[tuple(pairs.numpy())] = scores.numpy()
    np.fill_diagonal(theirs, 0)
    [batch] = ranked(data, [-1], None, batch_size=40, ppr_alpha=0.2, ppr_eps=eps)
    assert theirs.max() > 0.05
    assert (np.abs(dense(batch) - theirs) < eps * exact_ranks(ends, 40, 0.2)[1] + 1e-7).all()


@pytest.mark.parametrize("is_assigned", [False, True])
@pytest.mark.parametrize("weight", ["w", "stars"])
def test_rank_flows_by_weight_along_the_edges_of_a_mask(view, weight, is_assigned):
    given = [EDGES[name] if is_assigned else name for name in (weight, "train")]
    options = {"weight_attr": given[0], "edge_mask": given[1], "mask_reverses": False}
    edges = in_edges(RANDOM, weight, lambda key, own: own["train"])
    [batch] = ranked(view("random"), **options)
    assert check_batch(batch, lambda _: edges, [4, 2])


@pytest.mark.parametrize("name", ["random", "by_time"])
@pytest.mark.parametrize("window", [None, 250])
def test_each_seed_ranks_its_own_past(view, name, window):
    def past(seed):
        ages = TIMES[seed] - EDGES["at"]
        return in_edges(RANDOM, None, lambda *_: (ages >= 0) & (ages <= (window or 600)))

    [batch] = ranked(view(name), time_attr="at", input_time=TIMES, time_window=window)
    assert check_batch(batch, past, [4, 2])
    assert batch.seed_time.tolist() == TIMES


@pytest.mark.parametrize("subgraph_type", ["directional", "induced"])
@pytest.mark.parametrize("rule", ["future", "masked", "split", "excluded"])
def test_edges_that_may_not_be_seen_change_nothing(tmp_path, rule, subgraph_type):
    half = SOURCES["undirected"][EDGE]
    is_hidden = half["at"] > 300 if rule == "future" else half["test"]
    links = half["edge_index"][:, half["test"]]
    options = {"method": "ppr", "subgraph_type": subgraph_type, "batch_size": 99, "edge_ids": False}

    def batches(name, kept):
        edges = {"edge_index": half["edge_index"][:, kept], "at": half["at"][kept]}
        edges |= {"train_mask" if rule == "split" else "train": ~is_hidden[kept]}
        if rule == "split" and not kept.all():
            del edges["train_mask"]
        elif rule == "split":
            edges["val_mask"] = is_hidden
        source = {NODE: NODES, EDGE: edges | {"undirected": True}}
        with with_engine(build_types(source, tmp_path / name / "store"), format="numpy") as data:
            own = options | {"edge_columns": ["at"] if subgraph_type == "induced" else None}
            if rule == "future":
                own |= {"time_attr": "at", "input_time": np.full(40, 300)}
            elif rule == "masked":
                own["edge_mask"] = "train"
            else:
                own["exclude"] = "reverse" if rule == "excluded" else None
                return epoch(LinkNeighborLoader(data, [4, 2], links, **own))
            return epoch(NeighborLoader(data, [4, 2], **own))

    [whole] = batches("whole", np.ones(len(is_hidden), bool))
    assert whole["ppr_weight"]
    assert [whole] == batches("cut", ~is_hidden)


@pytest.mark.parametrize("disjoint", [False, True])
def test_an_induced_batch_has_the_stored_edges_beside_the_ranked_pairs(view, disjoint):
    data = view("random")
    data.mine = np.arange(200)
    options = {"seeds": [3, 17, 39], "disjoint": disjoint, "edge_mask": "train"}
    options["mask_reverses"] = False
    [pairs], [batch] = ranked(data, **options), ranked(data, subgraph_type="induced", **options)
    assert batch.n_id.tolist() == pairs.n_id.tolist()
    assert batch.ppr_edge_index.tolist() == pairs.edge_index.tolist()
    assert batch.ppr_weight.tolist() == pairs.ppr_weight.tolist()
    groups = batch.batch if disjoint else np.zeros(len(batch.n_id))
    rows = {name: row for row, name in enumerate(zip(groups, batch.n_id, strict=True))}
    expected = [
        (rows[group, source], rows[group, target], edge)
        for group in set(groups)
        for edge, (source, target) in enumerate(as_pairs(EDGES["edge_index"]))
        if EDGES["train"][edge] and {(group, source), (group, target)} <= rows.keys()
    ]
    assert sorted(zip(*batch.edge_index, batch.e_id, strict=True)) == sorted(expected)
    assert batch.w.tolist() == EDGES["w"][batch.e_id].tolist()
    assert batch.mine.tolist() == batch.e_id.tolist()


@pytest.mark.parametrize("disjoint", [False, True])
def test_each_pair_of_node_types_has_its_own_ranks(view, disjoint):
    data, seeds = view("market"), {"user": [2, 9], "shop": [1]}
    edges = in_edges(MARKET, "w")
    weights = dict.fromkeys((RATES, RATED, FOLLOWS, SELLS), "w")
    [batch] = ranked(data, [3, 2], seeds, disjoint=disjoint, weight_attr=weights)
    assert batch.edge_types == [(a, "ppr", b) for a in data.node_types for b in data.node_types]
    assert check_batch(batch, lambda _: edges, [3, 2])
    [induced] = ranked(data, [3, 2], seeds, disjoint=disjoint, weight_attr=weights, directed=False)
    assert list(induced.edge_index_dict) == data.edge_types
    assert bits(induced.ppr_edge_index_dict) == bits(batch.edge_index_dict)
    assert pairs_of(induced, RATES) == as_pairs(MARKET[RATES]["edge_index"][:, induced[RATES].e_id])


def test_hidden_types_carry_no_rank(view):
    data = view("market")
    for key in (RATED, FOLLOWS, SOLD):
        del data[key]
    edges = in_edges({RATES: MARKET[RATES] | {"reverse": False}, SELLS: MARKET[SELLS]})
    [batch] = ranked(data, [3, 2], ("item", SEEDS[:2]))
    assert batch.edge_types == [("user", "ppr", "item"), ("shop", "ppr", "item")]
    assert check_batch(batch, lambda _: edges, [3, 2])
    data = view("market")
    del data["shop"], data[RATED]
    [batch] = ranked(data, [3, 2], ("item", SEEDS[:2]))
    assert batch.edge_types == [("user", "ppr", "user"), ("user", "ppr", "item")]
    edges = in_edges({RATES: MARKET[RATES] | {"reverse": False}, FOLLOWS: MARKET[FOLLOWS]})
    assert check_batch(batch, lambda _: edges, [3, 2])


def test_the_ends_of_links_and_of_negatives_are_the_targets(view):
    links = EDGES["edge_index"][:, :6]
    options = {"method": "ppr", "batch_size": 6, "neg_sampling": "binary", "exclude": "self"}
    [batch] = LinkNeighborLoader(view("random"), [4], links, **options)
    edges = in_edges(RANDOM, None, lambda *_: np.arange(200) >= 6)
    assert check_batch(batch, lambda _: edges, [4])
    assert batch.n_id[batch.edge_label_index[:, :6]].tolist() == links.tolist()
    assert set(batch.edge_label_index.flat) == set(range(batch.num_sampled_nodes[0]))
    options = {"method": "ppr", "batch_size": 120, "edge_label": "stars"}
    [batch] = LinkNeighborLoader(view("market"), [2], RATES, **options)
    assert sorted(batch[RATES].edge_label) == sorted(MARKET[RATES]["stars"])
    assert check_batch(batch, lambda _: in_edges(MARKET), [2])


@pytest.mark.parametrize("name", ["random", "market"])
def test_a_block_ranks_for_all_of_its_destinations(view, name):
    data, edges = view(name), in_edges(SOURCES[name])
    seeds = {data.node_types[0]: [3, 17]}
    [(_, _, blocks)] = BlockLoader(data, [2, 3], seeds, method="ppr", batch_size=2)
    links = ("user", "rates", "item") if name == "market" else EDGE
    step = next(iter(LinkBlockLoader(data, [2, 3], links, method="ppr", batch_size=2)))
    for block, top in zip([*blocks, *step[-1]], [2, 3] * 2, strict=True):
        assert len(block.canonical_etypes) == len(data.node_types) ** 2
        for key, (rows, targets) in block.edge_index_dict.items():
            sources = block.srcnodes[key[0]].data["_ID"][rows]
            assert list(block.edges[key].data) == ["ppr_weight"]
            scores = block.edges[key].data["ppr_weight"]
            for row, node in enumerate(block.dstnodes[key[2]].data["_ID"]):
                found = list(zip(sources[targets == row], scores[targets == row], strict=True))
                pushed = push(edges, (key[2], node)).items()
                check_ranked(found, {n: each for (kind, n), each in pushed if kind == key[0]}, top)


@pytest.mark.skipif(not find_spec("dgl"), reason="needs DGL: run `make test-peers`")
@pytest.mark.parametrize("name", ["random", "market"])
def test_dgls_blocks_have_the_scores(view, name):
    data = view(name, "torch")
    own, theirs = (
        next(iter(BlockLoader(data, [3], {data.node_types[0]: [3]}, method="ppr", format=each)))[2]
        for each in ("torch", "dgl")
    )
    assert theirs[0].num_edges() == own[0].num_edges() > 0
    for key, other in zip(own[0].canonical_etypes, theirs[0].canonical_etypes, strict=True):
        scores = theirs[0].edges[other].data["ppr_weight"]
        assert torch.equal(scores, own[0].edges[key].data["ppr_weight"])


@needs_pyg
def test_pygs_layers_take_the_batches(view):
    from torch_geometric.nn import GraphConv

    [batch] = ranked(view("random", "pyg"))
    assert batch.validate()
    out = GraphConv(2, 3)(batch.x, batch.edge_index, batch.ppr_weight)
    assert out.shape == (len(batch.n_id), 3)
    for directed in (True, False):
        [batch] = ranked(view("market", "pyg"), [3], ("user", [2]), directed=directed)
        assert batch.validate()
        assert batch["item", "ppr", "user"].num_edges == 3


def test_quantized_and_cached_rows_are_the_usual_ones(connect):
    data = connect("plain")
    options = {"seeds": range(40), "transfer_dtype": "int8", "node_columns": ["x"]}
    batches, cached = list(ranked(data, **options)), ranked(data, cache=0.3, **options)
    assert bits(cached) == bits(batches)
    assert cached.stats.hit_bytes
    for batch, whole in zip(batches, ranked(data, seeds=range(40)), strict=True):
        assert torch.equal(batch.x, quantized(whole.x, "int8"))


def test_ranks_checkpoints_and_sample_give_the_same_batches(view):
    data, options = view("random"), {"seeds": None, "shuffle": True, "seed": 2}
    whole = list(ranked(data, **options))
    for rank in range(2):
        share = ranked(data, rank=rank, world_size=2, **options)
        assert epoch(share, ["padding"]) == epoch(whole[rank::2])
    loader, resumed = ranked(data, **options), ranked(data, ppr_eps=1e-4, **options)
    next(iter(loader))
    resumed.load_state_dict(state := loader.state_dict())
    assert epoch(resumed) == epoch(whole[1:])
    sampled = loader.sample(whole[3].input_id)
    assert epoch([sampled], ["input_id"]) == epoch(whole[3:4], ["input_id"])
    for name, value in {"ppr_eps": 1e-3, "ppr_alpha": 0.2, "method": "neighbor"}.items():
        with pytest.raises(ArgumentError, match=f"saved with {name}="):
            ranked(data, **options | {name: value}).load_state_dict(state)


def test_new_rows_are_ranked_as_after_their_append(payments, payments_server, tmp_path):
    new = later(1, customer=3, txn=12, knows=9)

    def loader(data):
        return NeighborLoader(data, [4, 2], ("txn", []), time_attr="time", method="ppr")

    with payments_server.view() as data:
        found = loader(data).sample(new=new)
    with with_engine(appended(payments, new, tmp_path), format="numpy") as data:
        same(found, loader(data).sample(ids=new["txn"]["id"].to_pylist()))
    assert len(found["txn", "ppr", "txn"].ppr_weight)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"ppr_alpha": each}, "ppr_alpha is") for each in (0, 1, 5e-4, np.nan, "0.2", True)),
        *(({"ppr_eps": each}, "ppr_eps is") for each in (0, 2, 1e-10, np.nan, [1e-4])),
        ({"method": "pagerank"}, "method is one of"),
    ],
)
def test_bad_arguments_are_refused(view, options, cause):
    assert_refused(lambda: ranked(view("random"), **options), ArgumentError, cause)


def test_what_depends_on_the_graph_is_refused_too(view, tmp_path):
    data = view("market")
    tops = dict.fromkeys(data.edge_types, (3,))
    assert len(NeighborLoader(data, tops, "user", method="ppr")) == 30
    with pytest.raises(ArgumentError, match="num_neighbors cannot differ by type"):
        NeighborLoader(data, tops | {FOLLOWS: [0]}, "user", method="ppr")
    with pytest.raises(ArgumentError, match="method"):
        hopfeed.ShaDowKHopSampler(view("random"), 2, 3, method="ppr")
    source = {"a": {"count": 2}, "b": {"count": 2}, ("a", "ppr", "b"): {"edge_index": [[0], [1]]}}
    with with_engine(build_types(source, tmp_path / "store"), format="numpy") as data:
        assert_refused(lambda: ranked(data, [1], "b"), ArgumentError, "another name")
