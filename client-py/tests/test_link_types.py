"""Links of a type that the store does not hold, and links of several types in one loader."""

import json
import pickle

import hopfeed
import numpy as np
import pyarrow.flight as flight
import pytest
import torch
from block_support import ID, check_blocks, edge_list, global_ends, needs_dgl
from hetero_support import contents
from hopfeed import ArgumentError, LinkBlockLoader, LinkNeighborLoader
from shard_support import Group, copy_shards
from support import Server, build_types, needs_pyg_lib
from task_support import (
    BOUGHT,
    BUYER,
    BUYS,
    LAUNCHED,
    NEXT,
    WHEN,
    WHO,
    past,
    pyg_shop,
    seen,
    subgraphs,
)

RATES, RATED = ("user", "rates", "item"), ("item", "rev_rates", "user")
FOLLOWS, TAGS = ("user", "follows", "user"), ("tag", "tags", "item")
# The store lacks these two. The first runs beside `rates`, and nothing joins the second's ends.
RATE, LIKES = ("user", "rate", "item"), ("user", "likes", "tag")
COUNTS = {"user": 30, "item": 20, "tag": 6}
PAIRS = np.stack([WHO, [each[0] for each in NEXT]])


def random_source():
    """No two edges of a type have the same ends, in either direction."""
    rng = np.random.default_rng(0)
    source = {key: {"count": n, "x": rng.random((n, 2), np.float32)} for key, n in COUNTS.items()}
    for key, count in ((RATES, 120), (FOLLOWS, 70), (TAGS, 30)):
        ends = np.indices([COUNTS[end] for end in key[::2]]).reshape(2, -1)
        ends = ends[:, ends[0] < ends[1]] if key == FOLLOWS else ends
        source[key] = {"edge_index": rng.permutation(ends, axis=1)[:, :count]}
        source[key] |= {"when": rng.integers(0, 50, count), "y": rng.integers(1, 5, count)}
    source[RATED] = source[RATES] | {"edge_index": source[RATES]["edge_index"][::-1].copy()}
    del source[TAGS]["y"]
    return source


SOURCE = random_source()
LINKS = {
    key: SOURCE[key]["edge_index"][:, :n] for key, n in ((TAGS, 3), (RATES, 40), (FOLLOWS, 25))
}
TIMES = {key: SOURCE[key]["when"][: each.shape[1]] for key, each in LINKS.items()}
FIRST = {TAGS: 0, RATES: 3, FOLLOWS: 43}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    build_types(SOURCE, folder / "g")
    hopfeed.build(folder / "graph.toml", folder / "g", partitions=3, overwrite=True)
    return folder / "g"


@pytest.fixture(scope="module")
def server(store):
    with Server(store) as server:
        yield server


@pytest.fixture
def data(server):
    with server.view() as data:
        yield data


def ends_of(batch, key, rows):
    return np.stack([batch[end].n_id[own] for end, own in zip(key[::2], rows, strict=True)])


def edges_of(batch, key):
    return set(map(tuple, ends_of(batch, key, batch[key].edge_index).T.tolist()))


def in_shop(data, **options):
    options = {"edge_label_time": WHEN, "time_attr": "time", "batch_size": 16, "seed": 1} | options
    return LinkNeighborLoader(data, [-1], (BUYS, PAIRS), **options)


@pytest.mark.parametrize("negatives", [None, ("binary", 1.5), ("triplet", 2)])
def test_unstored_links_see_the_past_of_their_ends(shop, negatives):
    for batch in in_shop(shop, neg_sampling=negatives, shuffle=True):
        links, users, items = batch[BUYS], batch["customer"], batch["product"]
        count, ids = len(links.input_id), links.input_id
        assert "edge_index" not in links
        if negatives and negatives[0] == "triplet":
            positives = [users.src_index, items.dst_pos_index]
            assert items.dst_neg_index.shape == (count, 2)
        else:
            positives = links.edge_label_index[:, :count]
            assert links.edge_label_index.shape[1] == np.ceil(count * (2.5 if negatives else 1))
        assert ends_of(batch, BUYS, positives).tolist() == PAIRS[:, ids].tolist()
        assert (LAUNCHED[items.n_id] <= WHEN[ids][items.batch]).all()
        for link, time in enumerate(WHEN[ids]):
            own = [(BUYER, n) for n in users.n_id[users.batch == link]]
            own += [(BOUGHT, n) for n in items.n_id[items.batch == link]]
            assert seen(batch, link) == sorted(t for each in own for t in past(*each, time))


@needs_pyg_lib
@pytest.mark.parametrize("negatives", [None, "binary", "triplet"])
def test_unstored_links_give_pygs_batch(shop_server, negatives):
    from torch_geometric.loader import LinkNeighborLoader as PygLoader

    options = {"edge_label_index": (BUYS, torch.tensor(PAIRS)), "neg_sampling": negatives}
    options |= {"edge_label_time": torch.tensor(WHEN), "time_attr": "time", "batch_size": 32}
    with shop_server.view(format="pyg") as data:
        ours = list(LinkNeighborLoader(data, [-1, -1], node_columns=["time"], **options))
    names = ["input_id", "edge_label_index", "edge_label", "edge_label_time", "seed_time"]
    names += ["src_index", "dst_pos_index", "dst_neg_index"]
    for batch, theirs in zip(ours, PygLoader(pyg_shop(), [-1, -1], **options), strict=True):
        assert set(batch.edge_types) == set(theirs.edge_types)
        assert set(batch[BUYS].keys()) == set(theirs[BUYS].keys())
        for name in names:
            own, expected = (each.collect(name, allow_empty=True) for each in (batch, theirs))
            torch.testing.assert_close(own, expected, rtol=0, atol=0)
        assert negatives or subgraphs(batch) == subgraphs(theirs)


def test_unstored_links_are_sampled_resumed_and_pickled(shop):
    loader, resumed = (in_shop(shop, neg_sampling="binary") for _ in range(2))
    batches = iter(loader)
    first = next(batches)
    resumed = pickle.loads(pickle.dumps(resumed))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert contents(resumed) == contents(batches)
    for links in (PAIRS[:, :16], (BUYS, PAIRS[:, :16])):
        assert contents([resumed.sample(links, WHEN[:16])]) == contents([first])


def test_a_slip_in_the_relation_turns_no_protection_off(data):
    def loader(key, **options):
        links = LINKS[RATES] if key[0] == "user" else LINKS[RATES][::-1]
        return LinkNeighborLoader(data, [-1], (key, links), batch_size=40, **options)

    assert contents(loader(RATE))[0][:-1] == contents(loader(RATES))[0][:-1]
    strict = {"neg_sampling": "binary", "strict_negatives": True}
    for key in (RATE, RATE[::-1]):
        for options in ({"exclude": "self"}, {"exclude": "reverse"}, strict):
            with pytest.raises(ArgumentError, match=r"has no edge type.*user/rates/item"):
                loader(key, **options)

    data[RATES].test_mask = is_test = np.arange(120) < 40
    for key in (RATE, RATE[::-1]):
        with pytest.raises(ArgumentError, match="which splits"):
            loader(key)
    held_out = set(map(tuple, LINKS[RATES].T.tolist()))
    for mask, is_shown in ((True, True), ({RATES: ~is_test}, False)):
        told = loader(RATE, edge_mask=mask)
        for batch in (*told, told.sample(LINKS[RATES])):
            assert bool(edges_of(batch, RATES) & held_out) == is_shown


def test_a_slip_is_refused_beside_stored_splits_that_are_hidden(tmp_path):
    split = SOURCE | {RATES: SOURCE[RATES] | {"test_mask": np.arange(120) < 40}}
    with hopfeed.open(build_types(split, tmp_path / "g")) as data:
        del data[RATES]
        with pytest.raises(ArgumentError, match="which splits"):
            LinkNeighborLoader(data, [1], (RATE, LINKS[RATES]))


def test_strict_negatives_of_an_unstored_type_avoid_the_positives(data):
    links = [[0] * 5, [0, 1, 2, 3, 5]]
    options = {"neg_sampling": ("triplet", 3), "strict_negatives": True, "batch_size": 5}
    [batch] = LinkNeighborLoader(data, [0], (LIKES, links), **options)
    assert (batch["tag"].n_id[batch["tag"].dst_neg_index] == 4).all()


@pytest.mark.parametrize(
    ("links", "message"),
    [
        (LIKES, "no edge type"),
        ((LIKES, "train_mask"), "no edge type"),
        ((LIKES, np.ones(3, bool)), "no edge type"),
        (("likes", [[0], [0]]), "no edge type"),
        ((("user", "likes", "nope"), [[0], [0]]), "no node type"),
        ((("user", "a/b", "tag"), [[0], [0]]), "slash"),
        ((LIKES, [[0], [6]]), "targets"),
        ({}, "empty"),
        ({RATES: None, "rates": None}, "twice"),
    ],
)
def test_bad_types_are_refused(data, links, message):
    with pytest.raises(hopfeed.Error, match=message):
        LinkNeighborLoader(data, [1], links)


def mixed(data, links=LINKS, **options):
    options = {"batch_size": 16, "shuffle": True, "seed": 1} | options
    return LinkNeighborLoader(data, options.pop("fanouts", [-1]), links, **options)


@pytest.mark.parametrize("negatives", [None, ("binary", 0.5), ("triplet", 2)])
@pytest.mark.parametrize("is_timed", [False, True])
def test_links_of_several_types_share_batches(data, negatives, is_timed):
    options = {"edge_label_time": TIMES, "time_attr": "when"} if is_timed else {}
    options |= {"neg_sampling": negatives, "strict_negatives": bool(negatives)}
    visited = []
    for batch in mixed(data, exclude="reverse", **options):
        # By node type, the rows that are ends. Each is given with its positive.
        roots, times, excluded = {key: set() for key in COUNTS}, [], set()
        for key, own in ((key, batch[key]) for key in LINKS):
            ids, count = own.input_id - FIRST[key], len(own.input_id)
            if negatives and negatives[0] == "triplet":
                # Round after round, as the negatives of `edge_label_index` lie.
                drawn = own.dst_neg_index.T.reshape(-1)
                targets = np.concatenate([own.dst_pos_index, drawn])
                rows = np.stack([np.tile(own.src_index, 3), targets])
            else:
                rows = own.edge_label_index
                assert rows.shape[1] == np.ceil(count * (1.5 if negatives else 1))
            pairs = list(map(tuple, ends_of(batch, key, rows).T.tolist()))
            assert pairs[:count] == list(map(tuple, LINKS[key][:, ids].T.tolist()))
            assert not {*pairs[count:]} & {*map(tuple, SOURCE[key]["edge_index"].T.tolist())}
            for end, own_rows in zip(key[::2], rows, strict=True):
                roots[end] |= {(r, len(times) + n % count) for n, r in enumerate(own_rows.tolist())}
            reverse = {RATES: RATED, FOLLOWS: FOLLOWS}.get(key)
            excluded |= {e for a, b in pairs[:count] for e in ((key, a, b), (reverse, b, a))}
            times += TIMES[key][ids].tolist()
            visited += own.input_id.tolist()
        for key in batch.edge_types:
            ends, when = SOURCE[key]["edge_index"].T.tolist(), SOURCE[key]["when"]
            targets = batch[key[2]]
            assert not is_timed or all(targets.batch[row] == link for row, link in roots[key[2]])
            expected = {
                (edge, row)
                for row, link in roots[key[2]]
                for edge, (a, b) in enumerate(ends)
                if b == targets.n_id[row]
                and (key, a, b) not in excluded
                and (not is_timed or when[edge] <= times[link])
            }
            found = zip(batch[key].e_id.tolist(), batch[key].edge_index[1].tolist(), strict=True)
            assert sorted(found) == sorted(expected)
    assert sorted(visited) == list(range(68))


def test_several_types_see_only_the_splits_that_all_may(data):
    data[RATES].test_mask = np.arange(120) < 40
    data[TAGS].val_mask = np.arange(30) < 3
    # Test links alone would see the validation edges, and links without splits all.
    [batch] = mixed(data, {FOLLOWS: None, RATES: "test_mask", TAGS: "val_mask"}, batch_size=999)
    assert [len(batch[key].input_id) for key in (FOLLOWS, RATES, TAGS)] == [70, 40, 3]
    assert (batch[RATES].e_id.min(), batch[RATED].e_id.min(), batch[TAGS].e_id.min()) == (40, 40, 3)


def test_several_types_have_labels_ranks_checkpoints_and_samples(data):
    links = LINKS | {LIKES: np.array([[4, 5], [0, 1]])}
    labels = {key: each[0] + 1 for key, each in links.items()}
    options = {"edge_label": labels, "neg_sampling": "binary", "world_size": 2, "fanouts": [2, 2]}
    loaders = [mixed(data, links, rank=rank, **options) for rank in (0, 1, 1)]
    batches = [*loaders[0], *loaders[1]]
    for key in links:
        ends = [ends_of(b, key, b[key].edge_label_index)[0] + 1 for b in batches]
        own = np.concatenate([b[key].edge_label for b in batches])
        assert own[own > 0].tolist() == np.concatenate(ends)[own > 0].tolist()
        assert sorted(own[own > 0]) == sorted(labels[key])
    loaders[0].set_epoch(0)
    next(iter(loaders[0]))
    loaders[2].load_state_dict(loaders[0].state_dict())
    assert contents(loaders[2]) == contents(batches[4:])

    timed = mixed(data, edge_label_time=TIMES, time_attr="when")
    batch = timed.sample({FOLLOWS: [[1], [2]], "rates": [[3], [4]]}, [7, 9])
    assert [batch[key].edge_label_time.tolist() for key in LINKS] == [[], [9], [7]]
    assert ends_of(batch, FOLLOWS, batch[FOLLOWS].edge_label_index).tolist() == [[1], [2]]
    assert batch["user"].batch[batch[FOLLOWS].edge_label_index].tolist() == [[1], [1]]
    with pytest.raises(ArgumentError, match="dict by type"):
        timed.sample([[1], [2]], 7)


def test_several_types_take_weights_and_original_ids_and_may_be_empty(server):
    with server.view(format="torch") as data:
        links = {RATES: [[1], [2]], TAGS: [[3], [4]]}
        weighted = {"mode": "triplet", "amount": 2, "dst_weight": torch.eye(20)[7]}
        ranks = {"rank": 2, "world_size": 3, "pad": False}
        [batch], [empty] = (
            mixed(data, links, neg_sampling=weighted, **each) for each in ({}, ranks)
        )
        for key in links:
            assert batch["item"].n_id[batch[key].dst_neg_index].tolist() == [[7, 7]]
            assert empty[key].dst_neg_index.shape == (0, 2)
        loader = mixed(data, links)
        assert contents([loader.sample(ids=links)]) == contents([loader.sample(links)])
        with pytest.raises(ArgumentError, match="name of a stored column"):
            mixed(data, neg_sampling=weighted)


def test_several_types_are_padded_to_fixed_shapes(data):
    options = {"neg_sampling": "binary", "disjoint": True}
    for padded, batch in zip(
        mixed(data, fixed_shapes=True, **options), mixed(data, **options), strict=True
    ):
        for place, key in enumerate(LINKS):
            rows = padded[key].edge_label_index[:, padded[key].pad_label_mask]
            assert padded[key].edge_label_index.shape == (2, 34)
            expected = ends_of(batch, key, batch[key].edge_label_index)
            assert ends_of(padded, key, rows).tolist() == expected.tolist()
            own = 17 * place + np.flatnonzero(padded[key].pad_input_mask)
            assert padded[key[0]].batch[rows[0]].tolist() == own.tolist() * 2


def test_blocks_take_ids_masks_and_pairs_of_several_types(data):
    links = {RATES: np.arange(5, 45), FOLLOWS: np.arange(70) % 2 == 0, TAGS: None}
    options = {"edge_label_time": "when", "time_attr": "when", "neg_sampling": ("triplet", 2)}
    visited = {key: [] for key in links}
    for _, positives, negatives, blocks in LinkBlockLoader(
        data, [2, 2], links, batch_size=16, shuffle=True, **options
    ):
        check_blocks(SOURCE, blocks)
        for key in links:
            frame = positives.edges[key].data
            ids = frame[ID].tolist()
            assert (
                global_ends(positives, key).tolist() == SOURCE[key]["edge_index"][:, ids].tolist()
            )
            assert frame["seed_time"].tolist() == SOURCE[key]["when"][ids].tolist()
            assert (
                "y" not in frame if key == TAGS else (frame["label"] == SOURCE[key]["y"][ids]).all()
            )
            assert (
                global_ends(negatives, key)[0].tolist()
                == global_ends(positives, key)[0].repeat(2).tolist()
            )
            visited[key] += ids
    assert list(map(sorted, visited.values())) == [
        [*range(5, 45)],
        [*range(0, 70, 2)],
        [*range(30)],
    ]

    [(_, pairs, _)] = LinkBlockLoader(data, [2], {RATES: [7], LIKES: [[4], [1]]}, batch_size=2)
    assert (pairs.edges[RATES].data[ID].tolist(), edge_list(pairs, LIKES)) == ([7], [(4, 1)])


@needs_dgl
@pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
@pytest.mark.parametrize("exclude", [None, "self", "reverse_types"])
def test_several_types_give_dgls_batches(data, exclude):
    import dgl

    keys = (RATES, RATED, FOLLOWS, TAGS)
    graph = dgl.heterograph({key: tuple(SOURCE[key]["edge_index"]) for key in keys}, COUNTS)
    ids = {"tags": torch.arange(3), "rates": torch.arange(5, 45), "rev_rates": torch.arange(9)}
    options = {"exclude": exclude, "reverse_etypes": {"rates": "rev_rates", "rev_rates": "rates"}}
    sampling = dgl.dataloading
    sampler = sampling.as_edge_prediction_sampler(sampling.NeighborSampler([-1, -1]), **options)
    theirs = sampling.DataLoader(graph, ids, sampler, batch_size=16)
    options |= {"batch_size": 16, "format": "dgl"}
    for own, expected in zip(LinkBlockLoader(data, [-1, -1], ids, **options), theirs, strict=True):
        for key in keys:
            assert edge_list(own[1], key) == edge_list(expected[1], key)
            if key[1] in ids:
                assert own[1].edata[ID][key].tolist() == expected[1].edata[ID][key].tolist()
            for block, other in zip(own[2], expected[2], strict=True):
                assert sorted(edge_list(block, key)) == sorted(edge_list(other, key))

    for sampler in (
        sampling.negative_sampler.Uniform(2),
        sampling.negative_sampler.GlobalUniform(1),
    ):
        _, positives, negatives, _ = next(
            iter(LinkBlockLoader(data, [1], ids, negative_sampler=sampler, **options))
        )
        for key in keys:
            most = sampler.k * positives.num_edges(key)
            assert most / 2 <= negatives.num_edges(key) <= most


def test_shards_give_the_same_batches(data, store, tmp_path):
    timed = {"edge_label_time": TIMES, "time_attr": "when", "exclude": "reverse"}
    strict = {"neg_sampling": "binary", "strict_negatives": True, "fanouts": [2, 2]}
    unstored = {"links": {LIKES: [[4, 5], [0, 1]], RATES: None}, "cache": 0.5}
    with (
        Group(copy_shards([store], tmp_path)) as group,
        hopfeed.connect(group.wait_for("serving").uris[0], format="numpy") as sharded,
    ):
        for options in (timed | strict, unstored | strict):
            assert contents(mixed(sharded, **options)) == contents(mixed(data, **options))


def test_stock_tickets_name_such_types(server):
    names = ["/".join(key) for key in (LIKES, RATES)]
    seeds = {"ids": [3, 4, 5], "target_ids": [0, 19, 2], "batch_size": 2}
    several = {"edge_types": names, "id_types": [names[0], names[1], names[0]]}

    def links(client, **fields):
        request = json.dumps({"sample": {"seeds": seeds | fields, "fanout": [2]}})
        for each in client.get_flight_info(flight.FlightDescriptor.for_command(request)).endpoints:
            table = client.do_get(each.ticket).read_all()
            flat = {name: table[name].combine_chunks().flatten() for name in table.column_names}
            for name in (each for each in names if f"{each}/input/pairs" in flat):
                rows = flat[f"{name}/input/pairs"].to_numpy().reshape(2, -1)
                ends = zip(name.split("/")[::2], rows, strict=True)
                yield [flat[f"{end}/n_id"].take(own).to_pylist() for end, own in ends]

    with flight.connect(server.uri) as client:
        assert list(links(client, **several)) == [[[3], [0]], [[4], [19]], [[5], [2]], [[], []]]
        alone = links(client, edge_type=names[0], target_ids=[0, 1, 2])
        assert list(alone) == [[[3, 4], [0, 1]], [[5], [2]]]
        for fields, message in [
            ({"edge_type": names[0]}, "OUT_OF_RANGE"),
            ({"edge_type": names[0], "ids": [], "target_ids": [], "all": True}, "edge type"),
            ({"edge_type": "user/likes/nope"}, "node type"),
            ({"edge_type": "user/a\nb/tag"}, "control character"),
            (several | {"edge_type": names[0]}, "takes the place"),
            (several | {"id_types": names}, "for each"),
            (several | {"edge_types": names[:1]}, "must be one of"),
            (several | {"edge_types": names * 2}, "twice"),
            (several | {"columns": ["y"]}, "no column in common"),
        ]:
            with pytest.raises(Exception, match=message):
                list(links(client, **fields))


def test_joining_the_types_times_does_not_round_them(data):
    links, late = {RATES: LINKS[RATES][:, :1], TAGS: LINKS[TAGS][:, :0]}, 1_709_251_199
    times = {RATES: torch.tensor([late]), TAGS: torch.tensor([])}
    [batch] = LinkNeighborLoader(data, [1], links, edge_label_time=times, time_attr="when")
    assert batch[RATES].edge_label_time.tolist() == [late]
    links[TAGS], times[TAGS] = LINKS[TAGS][:, :1], torch.tensor([1.0])
    with pytest.raises(ArgumentError, match="differ in their dtypes"):
        LinkNeighborLoader(data, [1], links, edge_label_time=times, time_attr="when")
