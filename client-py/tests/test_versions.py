"""A view stays on its version, with its loaders, checkpoints and tables, until `refresh`."""

import gc
import multiprocessing
import pickle
import shutil
import weakref
from collections import defaultdict

import hopfeed
import numpy as np
import pytest
from hopfeed import GraphChangedError, History
from hopfeed._loaders import same_data
from support import build_types, check_batch, cli, contents, random_graph, with_engine
from version_support import FIRST, MORE, SECOND, epoch, loader_of


@pytest.fixture
def path(tmp_path):
    hopfeed.build(FIRST, tmp_path / "g", partitions=2)
    return tmp_path / "g"


@pytest.fixture(params=[hopfeed.serve, hopfeed.open], ids=["serve", "open"])
def view_of(request, path):
    return lambda **options: request.param(path, format="numpy", threads=2, **options)


def test_a_view_stays_and_refresh_moves_on(path, view_of):
    with view_of() as old:
        before = epoch(old)
        assert hopfeed.append(path, MORE) == 2
        with old.refresh() as new, view_of(version=1) as first:
            assert (old.version, new.version, first.version) == (1, 2, 1)
            assert "version=1" in repr(old)
            assert (old.num_nodes, new.num_nodes) == (60, 70)
            assert epoch(old) == epoch(first) == before != epoch(new)
            for batch in loader_of(new):
                check_batch(SECOND, batch)
            assert np.array_equal(old.edge_index[:], FIRST["edge_index"])
            assert np.array_equal(new.x[:], SECOND["x"])
            assert old.lookup([3, 65], default=-1).tolist() == [3, -1]
            assert new.lookup([[65, 70, "a"]], default=99).tolist() == [[65, 99, 99]]
            with pytest.raises(hopfeed.NotFoundError, match="65"):
                old.lookup([65])
            with pytest.raises(hopfeed.OutOfRangeError):
                old.original_ids([65])
            with pytest.raises(hopfeed.ArgumentError, match="default"):
                old.lookup([65], default=0.5)
            for ids in ([3.0], np.array([3, np.nan]), [b"3"], [[3], [4, 5]]):
                with pytest.raises(hopfeed.ArgumentError, match="ids are integers or text"):
                    old.lookup(ids, default=-1)


def test_a_loader_cannot_be_given_a_view_of_another_version(path, view_of):
    with view_of() as old:
        loader = loader_of(old)
        hopfeed.append(path, MORE)
        with old.refresh() as loader.data, pytest.raises(GraphChangedError, match="a new loader"):
            next(iter(loader))


def test_an_append_and_a_compaction_change_no_batch_of_a_running_epoch(path, view_of):
    hopfeed.append(path, MORE)
    with view_of() as data:
        weights = np.arange(1.0, data.num_edges + 1)
        data.w = weights
        expected, batches = epoch(data, weight_attr="w"), []
        steps = {
            1: lambda: cli("compact", path).check_returncode(),
            3: lambda: hopfeed.append(path, MORE),
            5: lambda: cli("compact", path, "--keep=1").check_returncode(),
        }
        for step, batch in enumerate(loader_of(data, weight_attr="w", prefetch=0)):
            batches += contents([batch])
            if step in steps:
                steps[step]()
                # This makes the engine take the change up at once.
                data._graph.newest().connection.close()
        assert batches == expected == epoch(data, weight_attr="w")


def test_a_version_that_is_gone_lists_those_that_exist(path, view_of):
    for _ in range(3):
        hopfeed.append(path, MORE)
    cli("compact", path, "--keep=2").check_returncode()
    for version in (1, 5):
        with pytest.raises(GraphChangedError, match=f"version {version}.* 3.* 4"):
            view_of(version=version)
    for version in (0, "1", 1.0):
        with pytest.raises(hopfeed.ArgumentError, match="version is a whole number"):
            view_of(version=version)


def test_closing_one_view_leaves_the_other_open(view_of):
    first = view_of()
    second = first.refresh()
    third, expected = second.refresh(), epoch(first)
    for closed in (first, third):
        closed.close()
        for use in (epoch, type(closed).refresh):
            with pytest.raises(hopfeed.UnavailableError, match="closed"):
                use(closed)
        assert epoch(second) == expected
    second.close()


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_scripts_server_stops_with_its_last_view(path, is_closed):
    with hopfeed.serve(path, format="numpy") as first:
        second, stop = first.refresh(), first._graph.connection.clients.stop_server
    assert stop.alive
    if is_closed:
        second.close()
    else:
        del second
        gc.collect()
    assert not stop.alive


@pytest.fixture
def rare_collections():
    """As in a process that has imported torch, whose oldest objects are seldom looked at."""
    gc.disable()
    yield
    gc.enable()


def test_a_view_that_refresh_has_replaced_does_not_keep_the_server(path, rare_collections):
    data = hopfeed.serve(path, format="numpy")
    stop = data._graph.connection.clients.stop_server
    data = data.refresh()
    data.close()
    assert not stop.alive


def test_nor_the_columns_that_it_has_kept_whole(path, start, rare_collections):
    data, kept = start(path).connect(format="torch").to("cpu", "x"), []
    for _ in range(3):
        data = data.refresh()
        next(iter(loader_of(data)))
        kept += map(weakref.ref, data._graph.connection.whole_columns.values())
    assert [each() is None for each in kept] == [True, True, False]


def version_and_epoch(data):
    return data.version, epoch(data)


def test_pickles_and_workers_stay_on_the_version(path, view_of):
    with view_of() as data:
        expected, saved = (1, epoch(data)), pickle.dumps(data)
        hopfeed.append(path, MORE)
        data.refresh().close()
        assert version_and_epoch(pickle.loads(saved)) == expected
        with pickle.loads(saved).refresh() as new:
            assert new.version == 2
        for method in ("spawn", "fork"):
            with multiprocessing.get_context(method).Pool(1) as workers:
                assert workers.apply(version_and_epoch, [data]) == expected


def test_refresh_repeats_what_the_script_did_to_the_view(path):
    with with_engine(path, format="numpy") as data:
        data.features, data.name = data.x, "mine"
        data.score = np.arange(60)
        del data.y, data.x
        hopfeed.append(path, {"edge_index": [[0], [1]], "edge_attr": [[0.0, 0.0]]})
        with data.refresh() as new:
            assert new.keys() == data.keys()
            batch = next(iter(loader_of(new)))
            assert np.array_equal(batch.score, batch.n_id)
            assert np.array_equal(batch.features, FIRST["x"][batch.n_id])
            assert ("y" in batch, batch.name) == (False, "mine")

        row = {name: FIRST[name][1:2] for name in ("x", "y", "train_mask", "val_mask")}
        for rows, update in (({"nodes": row | {"n_id": [0]}}, True), (MORE, False)):
            hopfeed.append(path, rows, update=update)
            with pytest.raises(GraphChangedError, match="'score' was assigned for version 1"):
                data.refresh()
        with data.refresh(drop_stale=True) as new:
            assert (new.features.shape, new.name, "score" in data) == ((70, 6), "mine", True)
            assert not {"score", "x", "y"} & set(new.keys())


def test_a_replaced_column_can_be_made_again_after_an_append(tmp_path):
    nodes = {"a": {"x": [1.0, 2.0]}, "b": {"x": [5.0, 6.0]}}
    path = build_types(nodes | {("a", "r", "b"): {"edge_index": [[0], [1]]}}, tmp_path / "g")
    with with_engine(path, format="numpy") as data:
        for name in nodes:
            data[name].x = data[name].x[:] * 2
        hopfeed.append(path, {"a": {"x": [3.0]}})
        with pytest.raises(GraphChangedError, match=r"refresh\(drop_stale=True\)"):
            data.refresh()
        with data.refresh(drop_stale=True) as new:
            new["a"].x = new["a"].x[:] * 2
            assert (new["a"].x.tolist(), new["b"].x.tolist()) == ([2, 4, 6], [10, 12])


def test_refresh_keeps_hidden_types_and_follows_the_stores_columns(tmp_path):
    ends = {"edge_index": [[0, 1, 1], [1, 0, 1]]}
    nodes = {"a": {"x": [1.0, 2.0], "z": [3, 4]}, "b": {"x": [5.0, 6.0]}}
    path = build_types(nodes | {("a", "r", "a"): ends, ("a", "s", "b"): ends}, tmp_path / "g")
    with with_engine(path, format="numpy") as data:
        del data["b"]
        np.save(tmp_path / "w.npy", [7, 8])
        (tmp_path / "w.toml").write_text('nodes.a.columns.w = "w.npy"')
        cli("add", path, f"--spec={tmp_path / 'w.toml'}").check_returncode()
        cli("remove", path, "--column=a/z").check_returncode()
        with data.refresh() as new:
            assert (new.version, new.metadata()) == (3, data.metadata())
            assert new["a"].keys() == ["x", "w"]
        assert data["a"].z[:].tolist() == [3, 4]


def test_caches_and_uploads_are_those_of_their_version(path):
    def check(data, graph):
        data.w = np.arange(data.num_edges) % 2
        for batch in loader_of(data, weight_attr="w", cache="1MB"):
            assert np.array_equal(batch.x, graph["x"][batch.n_id])
            assert (batch.e_id % 2).all()
        del data.w

    with hopfeed.serve(path, format="numpy") as old:
        check(old, FIRST)
        rows = {name: FIRST[name] for name in ("y", "train_mask", "val_mask")}
        rows |= {"n_id": range(60), "x": -FIRST["x"]}
        hopfeed.append(path, {"nodes": rows}, update=True)
        with old.refresh() as new:
            check(new, {"x": -FIRST["x"]})
            check(old, FIRST)


def test_a_checkpoint_says_which_version_to_open(path, start):
    hopfeed.append(path, MORE)
    server = start(path)
    loader = loader_of(server.connect())
    next(iter(loader))
    state, rest = loader.state_dict(), epoch(server.connect())[1:]
    hopfeed.append(path, MORE)
    cli("compact", path).check_returncode()
    for other in (None, 1):
        with pytest.raises(GraphChangedError, match=r"saved at version 2.*version=2"):
            loader_of(server.connect(version=other)).load_state_dict(state)
    for data in (server.connect(checkpoint=state), server.open(version=state["version"])):
        resumed = loader_of(data)
        resumed.load_state_dict(state)
        assert (data.version, contents(resumed)) == (2, rest)


def test_a_checkpoint_of_a_dropped_version_says_which_exist(path, view_of):
    with view_of() as data:
        state = loader_of(data).state_dict()
    hopfeed.append(path, MORE)
    with view_of(checkpoint=state) as data:
        assert data.version == 1
    with pytest.raises(hopfeed.ArgumentError, match="pass its entry 'loader'"):
        view_of(checkpoint={"model": {}, "loader": state})
    cli("compact", path, "--keep=1").check_returncode()
    with pytest.raises(GraphChangedError, match=r"version 1, which the store has dropped.* 2\b"):
        view_of(checkpoint=state)


def test_a_checkpoint_fits_another_version_with_the_same_data(path, start):
    server = start(path)
    state, expected = loader_of(server.connect()).state_dict(), epoch(server.connect())
    hopfeed.build(FIRST, path, overwrite=True)
    resumed = loader_of(server.connect(checkpoint=state))
    resumed.load_state_dict(state)
    assert (resumed.data.version, contents(resumed)) == (2, expected)


def rows_in_a_batch(data, history):
    loader = hopfeed.BlockLoader(data, [2], range(20), batch_size=20, history=[history], seed=0)
    nodes, _, [block] = next(iter(loader))
    assert np.array_equal(block.srcdata["history"], history[nodes])
    return nodes


def test_a_history_stays_on_its_version_and_a_new_one_goes_on_from_it(path, view_of):
    rows = np.arange(120, dtype=np.float32).reshape(60, 2)
    with view_of() as old, History(old, "h", 2) as history:
        history.write(range(60), rows)
        hopfeed.append(path, {"edge_index": [[0], [1]], "edge_attr": [[0.0, 0.0]]})
        with old.refresh() as same_nodes:
            rows_in_a_batch(same_nodes, history)
        hopfeed.append(path, MORE)
        cli("compact", path).check_returncode()
        with old.refresh() as new, History(new, "h", 2) as later:
            rows_in_a_batch(old, history)
            with pytest.raises(hopfeed.ArgumentError, match="open it with data"):
                rows_in_a_batch(new, history)
            later.write([69], [[1, 1]])
            later.load_state_dict(history.state_dict())
            assert np.array_equal(later[:], np.pad(rows, ((0, 10), (0, 0))))
            rows_in_a_batch(new, later)
            with pytest.raises(GraphChangedError, match="version=3"):
                history.load_state_dict(later.state_dict())

        hopfeed.build(random_graph(80), path, overwrite=True)
        with old.refresh() as rebuilt, pytest.raises(GraphChangedError, match="other nodes"):
            History(rebuilt, "h", 2).load_state_dict(history.state_dict())
        assert np.array_equal(history[:], rows)


def test_refresh_never_goes_back(path, start, tmp_path):
    shutil.copytree(path, tmp_path / "copy/g")
    hopfeed.append(path, MORE)
    ahead = start(path)
    data = ahead.connect()
    ahead.kill()
    start(tmp_path / "copy/g", port=ahead.port)
    with pytest.raises(GraphChangedError, match="version 2"):
        data.refresh()


def test_ranks_that_connect_or_refresh_around_an_append_are_stopped(path, monkeypatch):
    import torch.distributed as dist

    used = [defaultdict(list), defaultdict(list)]

    def train(rank, view):
        monkeypatch.setattr(same_data, "_used", used[rank])
        next(iter(loader_of(view, rank=rank, world_size=2)))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with with_engine(path, format="numpy") as data:
            train(0, data)
            train(1, data)
            early = data.refresh()
            hopfeed.append(path, MORE)
            with early, data.refresh() as late:
                train(0, late)
                with pytest.raises(GraphChangedError, match="another rank has version 2"):
                    train(1, early)
                train(1, late)
    finally:
        dist.destroy_process_group()
