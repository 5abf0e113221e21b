"""`hopfeed.open`: the engine in the tests' own process."""

import copy
import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import hopfeed
import numpy as np
import pytest
from hopfeed import ArgumentError, LimitError, ServerError, UnavailableError
from sampling_support import once
from support import check_batch, contents, eventually, python, random_graph
from transfer_support import LOADERS, bits, loader

pytestmark = once


@pytest.fixture
def own_store(store, tmp_path):
    return shutil.copytree(store, tmp_path / store.name)


def file_of_x(store):
    [nodes] = json.loads((store / "manifest.json").read_text())["node_types"]
    [x] = (column for column in nodes["columns"] if column["name"] == "x")
    return store / x["parts"][0]["path"]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def batches_of(data, **options):
    options = {"batch_size": 100, "shuffle": True, "seed": 1} | options
    return hopfeed.NeighborLoader(data, [3, 2], **options)


def workers():
    """The ids of the engines' threads in this process."""
    found = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            found |= {task.name} if (task / "comm").read_text().startswith("worker") else set()
    return found


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    "options", [{}, {"transfer_dtype": "int8", "cache": 0.2, "aggregate": "mean"}], ids=" ".join
)
def test_batches_have_the_bytes_of_a_servers(transfer_server, kind, options):
    graph = {"graph": LOADERS[kind][0], "format": "torch"}
    served = loader(transfer_server.connect(**graph), kind, **options)
    expected = bits(served)
    for threads in (1, 3):
        opened = loader(transfer_server.open(threads=threads, **graph), kind, **options)
        assert bits(opened) == expected
        for name in ("batches", "nodes", "edges", "hit_bytes", "missed_bytes", "fill_bytes"):
            assert getattr(opened.stats, name) == getattr(served.stats, name), name


@pytest.mark.parametrize("options", [{}, {"transfer_dtype": "int8", "cache": 0.2}], ids=" ".join)
def test_large_batches_that_are_kept_are_those_of_a_server(wide_server, options):
    options |= {"input_nodes": range(3000), "batch_size": 500}
    kept = list(batches_of(wide_server.open(threads=3), **options))
    assert contents(kept) == contents(batches_of(wide_server.connect(), **options))


def test_the_view_is_that_of_a_server_and_states_pass_between_them(server, graph):
    opened, served = server.open(), server.connect()
    assert opened.keys() == served.keys()
    for name, values in graph.items():
        np.testing.assert_array_equal(opened[name][:], values, strict=True)
    for first, second in ((opened, served), (served, opened)):
        stopped, resumed = batches_of(first), batches_of(second)
        batches = iter(stopped)
        next(batches)
        resumed.load_state_dict(stopped.state_dict())
        assert contents(resumed) == contents(batches)


def test_a_relative_path_holds_after_a_change_of_folder(store, graph, monkeypatch, tmp_path):
    monkeypatch.chdir(store.parent)
    with hopfeed.open(store.name, graph=store.name, format="numpy") as data:
        pickled = pickle.dumps(data)
    monkeypatch.chdir(tmp_path)
    check_batch(graph, next(iter(batches_of(pickle.loads(pickled)))))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"path": "grpc://127.0.0.1:1"}, "hopfeed.connect"),
        ({"path": None}, "folder of a store"),
        ({"path": b"store"}, "folder of a store"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"memory": "much"}, "memory"),
        ({"memory": 0}, "memory"),
        ({"memory": 1 << 70}, "memory"),
        ({"index_memory": -1}, "index_memory"),
        ({"table_memory": 0.5}, "table_memory"),
        ({"scratch_size": "1XB"}, "scratch_size"),
        ({"max_lease": 0}, "max_lease"),
        ({"max_lease": "soon"}, "max_lease"),
        ({"timeout": 0}, "timeout"),
        ({"format": "jax"}, "format"),
    ],
)
def test_a_bad_argument_is_named(store, options, text):
    with pytest.raises(ArgumentError, match=text):
        hopfeed.open(**{"path": store} | options)


def test_the_arguments_of_connect_hold(store):
    with pytest.raises(hopfeed.NotFoundError, match="small"):
        hopfeed.open(store, graph="other")
    with pytest.raises(TypeError, match="token"):
        hopfeed.open(store, token="secret")
    with hopfeed.open(store, fetch_limit=100) as data, pytest.raises(LimitError, match="fetch"):
        np.asarray(data.x)


def test_a_batch_past_the_memory_is_refused_and_a_smaller_one_is_not(wide_store):
    with hopfeed.open(wide_store, memory="2MB", format="numpy") as data:
        whole = hopfeed.NeighborLoader(data, [-1] * 3, batch_size=20_000, disjoint=True)
        with pytest.raises(LimitError, match="memory"):
            next(iter(whole))
        assert hopfeed.NeighborLoader(data, [2]).sample(5).n_id[0] == 5


def test_what_is_no_store_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    for name in ("missing", "empty", "file"):
        with pytest.raises(hopfeed.NotFoundError, match=name):
            hopfeed.open(tmp_path / name)


@pytest.mark.parametrize("damage", [overwrite, Path.unlink, lambda path: os.truncate(path, 8)])
def test_a_damaged_store_is_refused_by_its_files_name(own_store, damage):
    hopfeed.open(own_store).close()
    damage(path := file_of_x(own_store))
    with pytest.raises(ServerError, match=path.name):
        hopfeed.open(own_store)


def test_damage_while_it_is_open_is_an_error_and_no_batch(own_store):
    data = hopfeed.open(own_store, format="numpy")
    kept = batches_of(data)
    kept.sample([1])
    overwrite(path := file_of_x(own_store))
    for use in (lambda: next(iter(kept)), lambda: kept.sample([1]), lambda: data.x[:]):
        with pytest.raises(ServerError, match=path.name):
            use()


def test_a_file_that_is_cut_short_while_it_is_open_gives_no_batch(own_store):
    """As with any mapped file, reading past its end kills the process."""
    code = """if True:
        import os, resource, sys, hopfeed
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        loader = hopfeed.NeighborLoader(hopfeed.open(sys.argv[1], format="numpy"), [2])
        print(loader.sample([1]).batch_size, flush=True)
        os.truncate(sys.argv[2], 0)
        print(loader.sample(range(500)).batch_size)
    """
    command = [sys.executable, "-c", code, own_store, file_of_x(own_store)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.returncode) == ("1\n", -signal.SIGBUS), done.stderr


def test_a_store_that_is_replaced_leaves_the_open_view_whole(own_store, graph):
    with hopfeed.open(own_store, format="numpy") as data:
        pickled = pickle.dumps(batches_of(data))
        hopfeed.build(other := random_graph(seed=1), own_store, overwrite=True)
        for batch in batches_of(data):
            check_batch(graph, batch)
        check_batch(other, next(iter(batches_of(hopfeed.open(own_store, format="numpy")))))
    with pytest.raises(hopfeed.GraphChangedError):
        list(pickle.loads(pickled))


def test_closing_ends_its_copies_and_epochs_but_no_batch_or_other_view(store, graph):
    other = hopfeed.open(store, format="numpy")
    with hopfeed.open(store, format="numpy") as data:
        twin, batches = copy.copy(data), iter(batches_of(data, batch_size=10))
        batch = next(batches)
    data.close()
    for use in (lambda: list(batches), lambda: twin.x[0], lambda: list(batches_of(data))):
        with pytest.raises(UnavailableError, match="closed"):
            use()
    check_batch(graph, batch)
    check_batch(graph, next(iter(batches_of(other))))


@pytest.mark.parametrize("is_closed", [True, False])
def test_its_threads_and_files_go_when_it_is_closed_or_dropped(own_store, is_closed):
    before = workers()
    data = hopfeed.open(own_store, threads=2)
    kept = batches_of(data)
    list(kept), kept.sample([1])
    assert eventually(lambda: len(workers() - before) == 2)
    if is_closed:
        data.close()
    else:
        del data, kept
        gc.collect()
    assert eventually(lambda: not workers() - before)
    assert eventually(lambda: str(own_store) not in Path("/proc/self/maps").read_text())


def save_epoch(loader, path):
    path.write_bytes(pickle.dumps(contents(loader)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_starts_an_engine_of_its_own(store, graph, tmp_path, method):
    with hopfeed.open(store, format="numpy") as data:
        given = batches_of(data, weight_attr=graph["edge_attr"][:, 0] ** 2, cache=0.2)
        expected = contents(given)
        given.set_epoch(0)
        context = multiprocessing.get_context(method)
        child = context.Process(target=save_epoch, args=(given, tmp_path / "epoch"), daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
        assert pickle.loads((tmp_path / "epoch").read_bytes()) == expected == contents(given)


def test_a_history_is_shared_with_pickles_here_and_with_no_other_rank(store, monkeypatch):
    data = hopfeed.open(store, format="numpy")
    history = hopfeed.History(data, "h", 1)
    history.write([3], [[7]])
    assert pickle.loads(pickle.dumps(history))[3].item() == 7
    assert not hopfeed.History(hopfeed.open(store, format="numpy"), "h", 1)[:].any()

    ranked = {"history": [history], "rank": 0, "world_size": 2}
    with pytest.raises(ArgumentError, match=r"hopfeed\.connect"):
        next(iter(hopfeed.BlockLoader(data, [1], **ranked)))
    with pytest.raises(ArgumentError, match=r"hopfeed\.connect"):
        hopfeed.History(data, "h", 1, job="shared")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ArgumentError, match=r"hopfeed\.connect"):
        hopfeed.History(data, "h", 1)


def test_the_ranks_of_a_machine_divide_its_cores(store):
    code = """if True:
        import os, sys, time, hopfeed
        views, counts = [], []
        for ranks, threads in [("1", None), ("2", None), ("9999", None), ("0", None), ("9999", 3)]:
            os.environ["LOCAL_WORLD_SIZE"] = ranks
            views.append(hopfeed.open(sys.argv[1], threads=threads, format="numpy"))
            list(hopfeed.NeighborLoader(views[-1], [2], batch_size=100))
            # A thread names itself once it runs.
            time.sleep(0.3)
            tasks = os.listdir("/proc/self/task")
            names = [open(f"/proc/self/task/{task}/comm").read() for task in tasks]
            counts.append(sum(name.startswith("worker") for name in names) - sum(counts))
        print(*counts)
    """
    alone, *others = map(int, python(code, store).split())
    assert others == [max(alone // 2, 1), 1, alone, 3]


def test_it_needs_no_program_no_socket_and_no_torch(store):
    code = """if True:
        import os, sys
        os.environ |= {"HOPFEED_BIN": "/missing", "PATH": ""}
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print(event))
        import hopfeed
        data = hopfeed.open(sys.argv[1], format="numpy")
        batches = iter(hopfeed.NeighborLoader(data, [2], batch_size=10))
        print(next(batches).batch_size, "torch" in sys.modules)
        files = {os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")}
        with open("/proc/self/net/tcp") as table:
            sockets = [f"socket:[{line.split()[9]}]" for line in table]
        print([each for each in files if os.path.basename(each) in sockets])
    """
    # It also ends with batches on their way.
    assert python(code, store) == "10 False\n[]\n"
