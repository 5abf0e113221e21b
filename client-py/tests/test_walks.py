"""`random_walk` takes each step with its exact chance, on any kind of store and view."""

import copy
from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from block_support import needs_dgl
from hopfeed import ArgumentError, NotFoundError, OutOfRangeError, random_walk
from hopfeed._loaders import walk_loader
from sampling_support import CITED, EDGE, as_pairs, assert_refused, once
from shard_support import Group, copy_shards
from support import needs_pyg_lib, with_engine
from walk_support import (
    APVPA,
    CITES,
    DIRECTED,
    GRAPHS,
    IN,
    LIBRARY,
    PRINTS,
    WRITES,
    WRITTEN,
    count_of,
    library_edges,
    misfits,
    out_edges,
    starts,
)

needs_torch_cluster = pytest.mark.skipif(
    not find_spec("torch_cluster"), reason="needs torch-cluster: run `make test-peers`"
)
BIASES = [(1, 1), (0.25, 4), (4, 0.25), (0.5, 0.5), (3, 2)]
# Nearly every try of a rejection loop fails with these.
EXTREME = [(1e-6, 1), (1e6, 1e6), (1, 1e-6), (1e9, 1e-9), (1e-12, 1e12)]


def edges_of(data, weights=None):
    return out_edges(data.edge_index[:], None if weights is None else data[weights][:])


def check_walks(data, edges, p=1, q=1, **options):
    start = starts(data.num_nodes, 24_000 // data.num_nodes)
    walks = random_walk(data, start, 5, p, q, seed=0, **options)
    assert np.array_equal(walks[:, 0], start)
    assert misfits(walks, [edges], p, q, options.get("stay", True)) == []


def test_walks_follow_out_edges_and_stay_or_end_at_a_dead_end(graph_of):
    data = graph_of("ring")
    stayed = [[3, 4, 0, 1], [5, 6, 7, 7], [7, 7, 7, 7]]
    ended = [[3, 4, 0, 1], [5, 6, 7, -1], [7, -1, -1, -1]]
    walks = random_walk(data.edge_index, torch.tensor([3, 5, 7]), 3)
    assert (walks.dtype, walks.tolist()) == (torch.int64, stayed)
    assert random_walk(data, [3, 5, 7], 3, stay=False).tolist() == ended
    assert random_walk(hopfeed.DGLGraph(data), [3, 5, 7], 3).tolist() == ended
    assert random_walk(data, None, 1).tolist() == [
        [*each] for each in enumerate([1, 2, 3, 4, 0, 6, 7, 7])
    ]
    assert random_walk(data, [2, 2], 0).tolist() == [[2], [2]]
    assert random_walk(data, [], 3).shape == (0, 4)
    assert isinstance(random_walk(graph_of("ring", "numpy").edge_index, [3], 3), np.ndarray)


@pytest.mark.parametrize(("p", "q"), BIASES + EXTREME)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("name", ["directed", "undirected", "hub"])
def test_steps_have_the_papers_chances(graph_of, name, weights, p, q):
    data = graph_of(name)
    check_walks(data, edges_of(data, weights), p, q, weight_attr=weights)


def test_the_verifier_notices_other_chances(graph_of):
    data = graph_of("directed")
    walks, edges = random_walk(data, starts(12), 5, 2, 0.5, seed=0), edges_of(data)
    backward = out_edges(DIRECTED["edge_index"][::-1])
    assert not misfits(walks, [edges], 2, 0.5)
    assert misfits(walks, [edges], 2, 0.6)
    assert misfits(walks, [edges], 1.5, 0.5)
    assert misfits(walks, [backward], 2, 0.5)


@pytest.mark.parametrize(("p", "q"), [(1, 1), (4, 0.25), (1e6, 1e6)])
def test_an_edge_of_weight_zero_is_as_if_it_were_not_there(graph_of, p, q):
    data = graph_of("directed")
    check_walks(data, edges_of(data, "stars"), p, q, weight_attr="stars", stay=False)


@pytest.mark.parametrize("name", ["directed", "simple"])
def test_weights_may_be_assigned_or_passed(graph_of, name):
    """In the symmetric graph, an edge and its reverse have different weights."""
    data = graph_of(name)
    lazy, weights = data.edge_index, data.w[:].flip(0) ** 2
    stored = random_walk(data, None, 20, weight_attr="w", seed=0)
    assert torch.equal(random_walk(data, None, 20, weight_attr=data.w, seed=0), stored)
    check_walks(data, out_edges(lazy[:], weights), 2, 0.5, weight_attr=weights)
    passed = random_walk(data, None, 20, weight_attr=weights, seed=0)
    data.w = weights
    assert torch.equal(random_walk(lazy, None, 20, weight_attr="w", seed=0), passed)


def kept_edges(edges, mask):
    """The reverse of an edge that is held out is held out too, and so are its parallel edges."""
    pairs = list(map(tuple, edges["edge_index"].T.tolist()))
    held_out = {pair[::-1] for pair, keep in zip(pairs, mask, strict=True) if not keep}
    return out_edges(edges["edge_index"], mask & [pair not in held_out for pair in pairs])


@pytest.mark.parametrize(("p", "q"), [(1, 1), (4, 0.25)])
def test_walks_keep_off_held_out_edges(graph_of, p, q):
    data, edges = graph_of("split"), GRAPHS["split"][EDGE]
    check_walks(data, kept_edges(edges, edges["train_mask"]), p, q)
    check_walks(data, edges_of(data), p, q, edge_mask=True)
    check_walks(data, kept_edges(edges, edges["keep"]), p, q, edge_mask="keep")
    data, edges = graph_of("simple"), GRAPHS["simple"][EDGE]
    data.edge_train_mask = torch.from_numpy(edges["keep"])
    check_walks(data, kept_edges(edges, edges["keep"]), p, q)


def steps_along(data, key, **options):
    walks = random_walk(data, starts(data[key[0]].num_nodes, 200), 1, metapath=[key], **options)
    return {tuple(each) for each in walks.tolist() if each[1] >= 0}


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("hides", [False, True])
@pytest.mark.parametrize(("masked", "reverse"), [(WRITES, WRITTEN), (PRINTS, IN)])
def test_a_held_out_edge_is_walked_in_neither_direction(graph_of, masked, reverse, hides, is_split):
    """Only one type has the mask. The second pair are reverses without being named so."""
    data, edges, options = graph_of("library"), LIBRARY[masked]["edge_index"], {"seed": 0}
    mask = np.arange(edges.shape[1]) % 3 > 0
    if is_split:
        data[masked].train_mask = torch.from_numpy(mask)
    else:
        options["edge_mask"] = {masked: mask}
    expected = set(as_pairs(edges)) - set(as_pairs(edges[:, ~mask]))
    assert steps_along(data, reverse, **options) == {pair[::-1] for pair in expected}
    if hides:
        del data[reverse]
    assert steps_along(data, masked, **options) == expected


@pytest.mark.parametrize(
    "made", [lambda view: view, copy.copy, copy.deepcopy, hopfeed.transforms.AddSelfLoops()]
)
def test_the_edge_index_of_one_type_knows_the_mask_assigned_to_its_reverse(graph_of, made):
    data, edges = made(graph_of("library")), LIBRARY[WRITES]
    given = {WRITTEN: data[WRITTEN].edge_index}
    data[WRITES].train_mask = torch.from_numpy(edges["keep"])
    walks = random_walk(given, starts(8, 200), 1, metapath=[WRITTEN], seed=0)
    steps = {tuple(each) for each in walks.tolist() if each[1] >= 0}
    assert steps == steps_along(data, WRITTEN, seed=0) < steps_along(data, WRITTEN, edge_mask=True)


def test_weighted_walks_need_the_masks_of_a_reverse_relation_for_themselves(graph_of):
    data, edges = graph_of("library"), LIBRARY[WRITES]
    expected = set(as_pairs(edges["edge_index"][::-1, edges["keep"]]))

    def steps(**options):
        return steps_along(data, WRITTEN, weight_attr="w", seed=0, **options)

    assert steps(edge_mask="keep") == expected
    assert_refused(lambda: steps(edge_mask={WRITES: "keep"}), ArgumentError, "the same edge_mask")
    data[WRITES].train_mask = mask = torch.from_numpy(edges["keep"])
    assert_refused(steps, ArgumentError, "could take them backwards; give both .* same train_mask")
    assert steps(reverse_edge_types={WRITTEN: None}) == steps(edge_mask=True) > expected
    data[WRITTEN].train_mask = ~mask
    assert_refused(steps, ArgumentError, "the same train_mask")
    data[WRITTEN].train_mask = mask
    assert steps() == expected


def test_a_type_without_reverses_holds_out_only_the_masked_edges(graph_of):
    edges, options = GRAPHS["simple"][EDGE], {"reverse_edge_types": {EDGE: None}, "stay": False}
    kept = out_edges(edges["edge_index"], edges["keep"])
    check_walks(graph_of("simple"), kept, edge_mask="keep", **options)


@pytest.mark.parametrize("reverse", [CITED, None])
def test_reverse_edge_types_say_what_a_held_out_edge_hides(view, reverse):
    data, options = view("cited"), {"metapath": [CITED], "edge_mask": {CITES: "train"}}
    assert_refused(lambda: random_walk(data, None, 1, **options), ArgumentError, "reverse_edge_t")
    walks = random_walk(data, None, 1, reverse_edge_types={CITES: reverse}, **options)
    assert walks[:, 1].tolist() == [-1, 0, -1 if reverse else 1, 2]


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_metapath_takes_its_types_in_turn(graph_of, weights):
    data = graph_of("library")
    walks = random_walk(data, starts(6), 9, metapath=APVPA, weight_attr=weights, seed=0)
    assert misfits(walks, [library_edges(key, weights) for key in APVPA], stay=False) == []
    assert walks[5].tolist() == [5] + [-1] * 9
    by_relations = [key[1] for key in APVPA]
    given = {"metapath": by_relations, "weight_attr": weights and data.w_dict, "seed": 0}
    assert torch.equal(random_walk(data.edge_index_dict, starts(6), 9, **given), walks)


def test_one_type_of_a_heterogeneous_graph_has_biased_walks(graph_of):
    walks = random_walk(graph_of("library")[CITES].edge_index, starts(8), 5, 4, 0.25, seed=0)
    assert misfits(walks, [library_edges(CITES)], 4, 0.25) == []


@pytest.mark.parametrize(("p", "q"), [(1, 1), (4, 0.25), (1e6, 1e6)])
@pytest.mark.parametrize("weights", [None, "w"])
class TestOtherStores:
    def test_in_order_of_time(self, graph_of, weights, p, q):
        edges = out_edges(DIRECTED["edge_index"], DIRECTED.get(weights))
        check_walks(graph_of("by_time"), edges, p, q, weight_attr=weights)

    @pytest.mark.parametrize("undirected", [False, True])
    def test_with_appended_edges(self, appended, undirected, weights, p, q):
        with with_engine(appended[undirected], format="torch") as data:
            assert (data.version, data.num_nodes) == (2, 12)
            check_walks(data, edges_of(data, weights), p, q, weight_attr=weights)


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """By whether it is undirected: a store whose last nodes and half its edges came later."""
    stores = {}
    for undirected in (False, True):
        folder = tmp_path_factory.mktemp("appended")
        (sources, targets), weights = DIRECTED["edge_index"], DIRECTED["w"]
        is_first = (np.maximum(sources, targets) < 9) & (np.arange(60) % 3 > 0)
        rows = [f"{a},{b},{w}\n" for a, b, w in zip(sources, targets, weights, strict=True)]
        (folder / "edges.csv").write_text("src,dst,w\n" + "".join(np.array(rows)[is_first]))
        (folder / "nodes.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(9)))
        flags = "undirected = true\nmultigraph = true\n" * undirected
        (folder / "graph.toml").write_text(
            '[nodes.node]\nfile = "nodes.csv"\nid = "id"\n[edges."node/to/node"]\n'
            f'file = "edges.csv"\ncolumns = {{ w = "w" }}\n{flags}'
        )
        stores[undirected] = folder / "store"
        hopfeed.build(folder / "graph.toml", folder / "store")
        later = {"src": sources[~is_first], "dst": targets[~is_first], "w": weights[~is_first]}
        hopfeed.append(folder / "store", {"node": {"id": [9, 10, 11]}, "node/to/node": later})
    return stores


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("name", ["ToUndirected", "AddSelfLoops", "RemoveSelfLoops"])
def test_walks_on_a_transformed_view(graph_of, name, weights):
    data = getattr(hopfeed.transforms, name)()(graph_of("directed"))
    assert data.num_edges != 60
    check_walks(data, edges_of(data, weights), 4, 0.25, weight_attr=weights)


def test_walks_on_a_link_split_take_only_its_own_edges(graph_of):
    torch.manual_seed(0)
    train, _, test = hopfeed.transforms.RandomLinkSplit(0.2, 0.2)(graph_of("directed"))
    assert train.num_edges < test.num_edges < 60
    for data in (train, test):
        check_walks(data, edges_of(data), 4, 0.25)


def test_walks_follow_from_the_seed_or_the_global_generator(graph_of):
    data = graph_of("simple")

    def walks(**options):
        return random_walk(data, [0, 0], 30, **options).tolist()

    assert walks(seed=1) == walks(seed=1) != walks(seed=2)
    torch.manual_seed(0)
    first, second = walks(), walks()
    torch.manual_seed(0)
    assert walks() == first != second
    assert first[0] != first[1]


def test_many_walks_take_several_calls(graph_of, monkeypatch):
    monkeypatch.setattr(walk_loader, "_PLACES_IN_A_CALL", 6 * 1300)
    data = graph_of("directed")
    check_walks(data, edges_of(data), 2, 0.5)
    calls = random_walk(data, [0] * 2600, 5, seed=0).chunk(2)
    assert not torch.equal(*calls)


@once
def test_shards_and_open_give_the_servers_walks(walk_server, walk_stores, tmp_path):
    def walks(reach):
        with reach(graph="directed") as one, reach(graph="by_time") as timed:
            one.own = one.w[:] ** 2
            found = [
                random_walk(data, starts(12, 20), 8, p, q, seed=0, **options)
                for data in (one, timed)
                for p, q in [(1, 1), (4, 0.25), (1e6, 1e6)]
                for options in ({}, {"weight_attr": "w"}, {"edge_mask": "keep", "stay": False})
            ]
            found.append(random_walk(one, None, 8, weight_attr="own", seed=0))
        with reach(graph="library") as library:
            model = hopfeed.nn.MetaPath2Vec(library, 2, APVPA, 6, 3, 4, 2)
            found += [part for batch in model.loader(batch_size=4, seed=0) for part in batch]
        return [each.tolist() for each in found]

    expected = walks(walk_server.connect)
    assert walks(walk_server.open) == expected
    stores = [walk_stores[name] for name in ("directed", "by_time", "library")]
    with Group(copy_shards(stores, tmp_path)).wait_for("serving") as group:
        assert walks(lambda graph: hopfeed.connect(group.uris[1], graph=graph)) == expected


def peer_walks(name, walk):
    """`walk` takes the edges' sources and targets, and the start nodes."""
    torch.manual_seed(0)
    edges = GRAPHS[name][EDGE]["edge_index"]
    return walk(*torch.from_numpy(edges), torch.from_numpy(starts(count_of(name))))


@needs_torch_cluster
@pytest.mark.parametrize(("p", "q"), [*BIASES, (2, 2), (1, 0.25)])
def test_torch_cluster_has_the_same_chances_where_q_is_the_largest(p, q):
    """Its loop accepts any step with the chance of one that leads away, if that is higher."""
    import torch_cluster

    walks = peer_walks("simple", lambda *given: torch_cluster.random_walk(*given, 5, p, q))
    wrong = misfits(walks, [out_edges(GRAPHS["simple"][EDGE]["edge_index"])], p, q)
    assert (wrong == []) == (q >= max(p, 1))


@needs_torch_cluster
def test_torch_cluster_has_the_same_directions_and_dead_ends():
    import torch_cluster

    walks = peer_walks("directed", lambda *given: torch_cluster.random_walk(*given, 5, 0.25, 4))
    assert misfits(walks, [out_edges(DIRECTED["edge_index"])], 0.25, 4) == []


@needs_pyg_lib
def test_pyg_lib_has_the_same_chances():
    from pyg_lib.sampler import random_walk

    def walk(sources, targets, start):
        offsets = torch.searchsorted(sources.sort().values, torch.arange(13))
        return random_walk(offsets, targets[sources.argsort()], start, 5)

    assert misfits(peer_walks("directed", walk), [out_edges(DIRECTED["edge_index"])]) == []


@needs_dgl
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("p", "q"), BIASES)
def test_dgl_has_the_same_chances(weights, p, q):
    import dgl

    def walk(sources, targets, start):
        dgl.seed(0)
        graph = dgl.graph((sources, targets))
        graph.edata["w"] = torch.from_numpy(edges["w"])
        return dgl.sampling.node2vec_random_walk(graph, start, p, q, 5, weights)

    edges = GRAPHS["simple"][EDGE]
    expected = out_edges(edges["edge_index"], edges.get(weights))
    assert misfits(peer_walks("simple", walk), [expected], p, q, stay=False) == []


@needs_dgl
@pytest.mark.parametrize("weights", [None, "w"])
def test_dgl_has_the_same_chances_along_a_metapath(weights):
    import dgl

    dgl.seed(0)
    stored = {key: LIBRARY[WRITES if key == WRITTEN else key] for key in APVPA}
    ends = {key: tuple(torch.from_numpy(each["edge_index"])) for key, each in stored.items()}
    counts = {"author": 6, "paper": 8, "venue": 3}
    graph = dgl.heterograph(ends | {WRITTEN: ends[WRITTEN][::-1]}, counts)
    graph.edata["w"] = {key: torch.from_numpy(stored[key]["w"]) for key in APVPA if key != IN}
    start = torch.from_numpy(starts(6))
    walks, _ = dgl.sampling.random_walk(graph, start, metapath=APVPA * 2, prob=weights)
    assert misfits(walks, [library_edges(key, weights) for key in APVPA], stay=False) == []


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "cause"),
    [
        ("ring", ([8], 3), {}, OutOfRangeError, "start out of range"),
        ("ring", ([0.5], 3), {}, ArgumentError, "start is float64"),
        ("ring", ([0], -1), {}, ArgumentError, "walk_length is a whole number"),
        ("ring", ([0], 2**31 - 1), {}, hopfeed.LimitError, "walk_length"),
        ("ring", ([0], 3, 0), {}, ArgumentError, "p is a number from 1e-12"),
        ("ring", ([0], 3, 1, np.nan), {}, ArgumentError, "q is a number from 1e-12"),
        ("ring", ([0], 3), {"weight_attr": "x"}, NotFoundError, "weight_attr names 'x'"),
        ("ring", ([0], 3), {"weight_attr": "bad"}, ArgumentError, "in weight_attr, "),
        ("ring", ([0], 3), {"weight_attr": [1, 2]}, ArgumentError, "weight_attr has 2 rows"),
        ("library", ([0], 3), {}, ArgumentError, "data has the edge types .* give a metapath"),
        ("library", ([0], 3, 2), {"metapath": APVPA}, ArgumentError, "p and q are for one"),
        ("library", ([0], 3), {"metapath": APVPA, "stay": True}, ArgumentError, "cannot stay"),
        ("library", ([6], 3), {"metapath": APVPA}, OutOfRangeError, "below 6"),
    ],
)
def test_bad_arguments_are_named(graph_of, name, arguments, options, error, cause):
    assert_refused(lambda: random_walk(graph_of(name), *arguments, **options), error, cause)
