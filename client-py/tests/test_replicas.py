"""Which servers a connection uses: lists, names, and replicas that differ or lack something."""

import pickle
import re
import socket

import hopfeed
import numpy as np
import pytest
from fault_support import connect, digests, loader_of, read_labels, until_used
from relays import Relay, Slow
from support import build_types, eventually, random_graph


@pytest.fixture(scope="module")
def quiet(server):
    return digests(loader_of(server.connect()))


@pytest.fixture(scope="module")
def variants(graph, tmp_path_factory):
    """Stores to take for `store`, of which only the first two may be."""
    sources = {
        "repartitioned": graph,
        "with a new column": graph | {"z": graph["y"]},
        "one label": graph | {"y": graph["y"] + (np.arange(500) == 499)},
        "edges": graph | {"edge_index": random_graph(seed=1)["edge_index"]},
        "without x": {name: values for name, values in graph.items() if name != "x"},
        "name": graph,
    }
    stores = {}
    for kind, source in sources.items():
        stores[kind] = tmp_path_factory.mktemp("variant") / ("other" if kind == "name" else "small")
        hopfeed.build(source, stores[kind])
    return stores


@pytest.fixture
def vacant():
    """A URI at which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"grpc://127.0.0.1:{unused.getsockname()[1]}"


def until_asked(data, server):
    def is_asked():
        digests(loader_of(data, input_nodes=[0, 1], batch_size=1))
        return any("call refused" in line for line in server.lines)

    eventually(is_asked)


def test_batches_are_spread_over_stores_of_equal_content(start, store, variants, quiet):
    stores = (store, variants["repartitioned"], variants["with a new column"])
    servers = [start(each) for each in stores]
    data = until_used(connect(*servers), *servers)
    before = [len(each.streams_started()) for each in servers]
    loader = loader_of(data, prefetch=0)
    assert digests(loader) == quiet
    for server, count in zip(servers, before, strict=True):
        eventually(lambda: len(server.streams_started()) >= count + 8)  # noqa: B023
    assert loader.stats.retries == 0


def test_the_first_uri_has_the_first_turn_whichever_was_last_asked_alone(start, store):
    with Slow(start(store)) as first, Slow(start(store)) as second:
        data = connect(first, second)
        data._graph.connection.each_replica()[0].action("describe", {"graph": "small"})
        read_labels(data, 1)
        assert first.calls == ["describe", "describe", "get"]
        assert second.calls == ["describe"]


def test_the_uri_and_a_pickle_hold_every_replica(start, store, quiet):
    servers = [start(store), start(store)]
    data = connect(*servers)
    assert data.uri == f"{servers[0].uri},{servers[1].uri}"
    pickled = pickle.dumps(data)
    servers[0].kill()
    for view in (pickle.loads(pickled), hopfeed.connect(data.uri, format="numpy")):
        assert digests(loader_of(view)) == quiet


def test_a_replica_that_is_not_there_yet_is_reported_and_used_later(start, store, quiet, caplog):
    late, running = start(store), start(store)
    late.kill()
    data = connect(late, running)
    loader = loader_of(data)
    assert digests(loader) == quiet
    assert loader.stats.retries == 0
    eventually(lambda: list(loader) and late.uri in caplog.text)
    until_used(data, start(store, port=late.port))


def test_connecting_to_nothing_does_not_wait(vacant):
    by_name = vacant.replace("127.0.0.1", "localhost")
    with pytest.raises(hopfeed.UnavailableError, match=rf"{vacant}: .*{by_name} \(127.0.0.1\): "):
        hopfeed.connect([vacant, by_name], timeout=1000)


def test_a_server_is_found_by_its_name(server, quiet, caplog):
    """Where the name has an IPv6 address too, nothing listens there, and that is no news."""
    data = hopfeed.connect(f"localhost:{server.port}", format="numpy")
    assert data.uri == f"grpc://localhost:{server.port}"
    loader = loader_of(data)
    assert digests(loader) == quiet
    assert (loader.stats.retries, caplog.text) == (0, "")
    with pytest.raises(hopfeed.NotFoundError, match="no graph"):
        hopfeed.connect(data.uri, "missing", timeout=1000)


@pytest.mark.parametrize("kind", ["one label", "edges", "without x", "name"])
def test_a_replica_with_other_data_is_refused(start, store, variants, graph, quiet, kind, caplog):
    right, replaced = start(store), start(store)
    data = connect(right, replaced, timeout=1000)
    replaced.kill()
    wrong = start(variants[kind], port=replaced.port)
    until_asked(data, wrong)
    assert digests(loader_of(data)) == quiet
    assert wrong.streams_started() == []
    assert sum(bool(re.search("other data|no graph", each)) for each in caplog.messages) == 1
    assert np.array_equal(data.x[:], graph["x"])
    assert np.array_equal(data.y[:], graph["y"])

    right.kill()
    with pytest.raises(hopfeed.UnavailableError, match=f"{wrong.uri}: .*(other data|no graph)"):
        next(iter(loader_of(data, timeout=0.5)))
    start(variants[kind], port=right.port)
    with pytest.raises(hopfeed.NotFoundError if kind == "name" else hopfeed.GraphChangedError):
        next(iter(loader_of(data)))


@pytest.mark.parametrize(("kind", "name"), [("one label", "node/y"), ("edges", "node/to/node")])
def test_connecting_to_different_data_needs_a_checkpoint(start, variants, server, kind, name):
    servers = [server, start(variants[kind])]
    for order in (servers, servers[::-1]):
        with pytest.raises(hopfeed.GraphChangedError, match=f"different data, in {name}"):
            connect(*order)
        for chosen in servers:
            saved = loader_of(chosen.connect())
            next(iter(saved))
            resumed = loader_of(connect(*order, checkpoint=saved.state_dict()))
            resumed.load_state_dict(saved.state_dict())
            assert digests(resumed) == digests(loader_of(chosen.connect()))[1:]
    with pytest.raises(hopfeed.ArgumentError, match="state_dict"):
        connect(*servers, checkpoint="run.pt")


def test_replicas_must_declare_the_same_of_equal_columns(start, tmp_path):
    def served(name, labels="ab", time=""):
        (tmp_path / "nodes.csv").write_text("id,t,y\n0,1,{}\n1,2,{}\n".format(*labels))
        (tmp_path / "edges.csv").write_text("src,dst\n0,1\n")
        (tmp_path / "spec.toml").write_text(
            f'[nodes.n]\nfile = "nodes.csv"\ncolumns = {{ t = "t", y = "y" }}\n{time}\n'
            '[edges."n/e/n"]\nfile = "edges.csv"\n'
        )
        hopfeed.build(tmp_path / "spec.toml", tmp_path / name / "g")
        return start(tmp_path / name / "g")

    plain = served("plain")
    for other, cause in [
        (served("timed", time='time = "t"'), "the time of n"),
        (served("renamed", labels="cd"), "the classes of n/y"),
    ]:
        assert other.connect()._graph.digests == plain.connect()._graph.digests
        with pytest.raises(hopfeed.GraphChangedError, match=f"different data, in {cause}"):
            connect(plain, other)


def test_replicas_may_differ_by_added_columns(start, variants, server, graph, quiet):
    newer = start(variants["with a new column"])
    assert digests(loader_of(connect(server, newer))) == quiet
    assert np.array_equal(connect(newer, server).z[:], graph["y"])
    state = loader_of(newer.connect()).state_dict()
    assert np.array_equal(connect(server, newer, checkpoint=state).z[:], graph["y"])
    hopfeed.build(graph | {"w": graph["y"]}, variants["name"].with_name("small"))
    with pytest.raises(hopfeed.GraphChangedError, match="node/w, node/z"):
        connect(newer, start(variants["name"].with_name("small")))


def test_a_replica_serves_the_loaders_whose_columns_it_has(start, store, variants, quiet):
    right, other = start(store), start(variants["one label"])
    data = connect(right, other, checkpoint=loader_of(right.connect()).state_dict())
    right.kill()
    assert digests(loader_of(data, node_columns=["x"])) == quiet


def test_a_store_rebuilt_in_the_middle_of_an_epoch_is_never_mixed_in(start, graph, quiet, tmp_path):
    hopfeed.build(graph, tmp_path / "small")
    old, replaced = start(tmp_path / "small"), start(tmp_path / "small")
    data = until_used(connect(old, replaced), old, replaced)

    def rebuild():
        hopfeed.build(random_graph(seed=1), tmp_path / "small", overwrite=True)
        replaced.kill()
        until_asked(data, start(tmp_path / "small", port=replaced.port))

    assert digests(loader_of(data), {5: rebuild}) == quiet


def test_the_order_of_edge_types_is_pinned_and_that_of_node_types_does_not_matter(start, tmp_path):
    rng = np.random.default_rng(0)
    nodes = {name: {"x": rng.random((50, 2))} for name in "ab"}
    keys = [("a", "r", "a"), ("a", "s", "a"), ("b", "t", "a")]
    edges = {key: {"edge_index": rng.integers(0, 50, (2, 300))} for key in keys}

    def served(name, source, **place):
        return start(build_types(source, tmp_path / name / "g"), **place)

    def loader(data):
        return hopfeed.NeighborLoader(data, [3, 3], "a", batch_size=10, seed=0)

    def ids(data):
        return [batch[name].n_id.tolist() for batch in loader(data) for name in "ab"]

    first = served("first", nodes | edges)
    data = first.connect()
    expected, state = ids(data), loader(data).state_dict()
    first.kill()
    second = served("nodes", dict(reversed(nodes.items())) | edges, port=first.port)
    assert ids(data) == expected
    second.kill()
    third = served("edges", nodes | dict(reversed(edges.items())), port=first.port)
    assert third.connect()._graph.digests == data._graph.digests
    assert ids(third.connect()) != expected
    with pytest.raises(hopfeed.GraphChangedError, match="order of their edge types"):
        connect(third, start(tmp_path / "first/g"))
    fewer = served("fewer", nodes | {key: edges[key] for key in keys[1:][::-1]})
    with pytest.raises(hopfeed.GraphChangedError, match="different data, in a/r/a"):
        connect(third, fewer)
    state = loader(fewer.connect()).state_dict()
    assert ids(connect(third, fewer, checkpoint=state)) == ids(fewer.connect())
    with pytest.raises(hopfeed.GraphChangedError, match="another order"):
        ids(data)
    with pytest.raises(hopfeed.ArgumentError, match="saved with num_neighbors"):
        loader(third.connect()).load_state_dict(state)


def assert_all_take_turns(data, *servers):
    """One that was taken for down would lose its first turn, until its probe is answered."""

    def reads():
        return [sum("bytes=24 " in line for line in each.streams_ended()) for each in servers]

    before = reads()
    for _ in servers:
        read_labels(data, 3)
    eventually(lambda: sum(reads()) == sum(before) + len(servers))
    assert reads() == [count + 1 for count in before]


def large(data):
    return loader_of(data, input_nodes=[0] * 36_000, batch_size=9000, prefetch=0)


def test_a_batch_over_one_replicas_limit_is_served_by_another(start, store, server, caplog):
    small = start(store, "--memory=1MiB")
    data = until_used(connect(small, server), small, server)
    loader = large(data)
    assert digests(loader) == digests(large(server.connect()))
    assert loader.stats.failovers
    assert_all_take_turns(data, small, server)
    assert caplog.text == ""


def test_a_batch_over_every_replicas_limit_is_refused_at_once(start, store, vacant, caplog):
    servers = [start(store, "--memory=1MiB") for _ in range(2)]
    data = until_used(connect(*servers, timeout=1000), *servers)
    with pytest.raises(hopfeed.LimitError) as alone:
        digests(large(servers[0].connect()))
    loader = large(data)
    with pytest.raises(hopfeed.LimitError) as together:
        digests(loader)
    assert (str(together.value), loader.stats.failovers) == (str(alone.value), 1)
    assert caplog.text == ""
    assert_all_take_turns(data, *servers)
    with pytest.raises(hopfeed.LimitError, match="--memory"):
        digests(large(hopfeed.connect([servers[0].uri, vacant], format="numpy", timeout=1000)))


def test_a_limit_of_the_client_is_tried_at_no_other_replica(start, store, server):
    other, seeds = start(store), np.zeros(1 << 24, np.int64)
    data = until_used(connect(server, other), server, other)
    loader = loader_of(data, input_nodes=seeds, batch_size=len(seeds), shuffle=False, prefetch=0)
    with pytest.raises(hopfeed.LimitError, match="smaller batch_size"):
        digests(loader)
    assert loader.stats.retries == 0


class Older(Relay):
    """Makes every request newer than its server knows."""

    def _requests(self, client, server):
        while data := client.recv(1 << 16):
            server.sendall(re.sub(rb'("draw_?[vV]ersion":)\d', rb"\g<1>9", data))


def test_a_replica_that_is_not_upgraded_yet_is_passed_by(start, store, server, quiet, caplog):
    behind = start(store)
    with Older(behind.port) as older:
        loader = loader_of(until_used(connect(older, server), behind, server))
        assert digests(loader) == quiet
        assert (loader.stats.failovers > 0, caplog.text) == (True, "")
        with pytest.raises(hopfeed.ArgumentError, match="upgrade the server"):
            digests(loader_of(connect(older, timeout=1000)))


def steered(data, graph):
    """It needs supplied weights, a supplied list of links, a cache's set, and indexes of them."""
    weights = np.abs(graph["edge_attr"][:, 0])
    options = {"weight_attr": weights, "neg_sampling_ratio": 1, "cache": 0.3, "shuffle": True}
    return hopfeed.LinkNeighborLoader(data, [3], weights > 1, batch_size=50, seed=0, **options)


def test_each_replica_is_given_what_it_lacks(start, store, server, graph):
    expected = digests(steered(server.connect(), graph))
    first, second = start(store), start(store)
    data, later = until_used(connect(first, second), first, second), []

    def replace():
        first.kill()
        later.append(start(store, port=first.port))
        second.kill()

    assert digests(steered(data, graph), {8: replace}) == expected
    assert later[0].streams_started()


def test_servers_behind_a_balancer_of_connections_are_each_supplied(start, store, server, graph):
    expected = digests(steered(server.connect(), graph))
    with Relay(*(start(store).port for _ in range(3))) as balancer:
        assert digests(steered(connect(balancer), graph)) == expected
