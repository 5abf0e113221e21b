"""Forks and Ctrl-C, with a server and with the engine in the script's process."""

import os
import re
import signal
import subprocess
import sys

import pytest
from support import Server, python

START = """
import gc, os, signal, sys, hopfeed
signal.signal(signal.SIGINT, signal.default_int_handler)

def view():
    make = hopfeed.connect if "://" in sys.argv[1] else hopfeed.open
    return make(sys.argv[1], format="numpy")

def contents(batches):
    return [(batch.n_id.tolist(), batch.x.tobytes()) for batch in batches]

def in_child(check):
    if os.fork() == 0:
        signal.alarm(60)
        check()
        sys.exit()
    assert os.wait()[1] == 0
"""


@pytest.fixture(params=["connect", "open"])
def script(request):
    """Runs code in a new process, in which `view()` gives a view."""

    def run(code, wide=False):
        prefix = "wide_" if wide else ""
        if request.param == "open":
            return python(START + code, request.getfixturevalue(f"{prefix}store")).split()
        return python(START + code, request.getfixturevalue(f"{prefix}server").uri).split()

    return run


def test_a_forked_child_uses_its_parents_loaders_and_views_of_its_own(script):
    code = """
import numpy as np
data = view()
weights = np.linspace(1, 2, data.num_edges)

def loaders(data):
    options = {"batch_size": 100, "seed": 0, "shuffle": True}
    return [
        hopfeed.NeighborLoader(data, [3, 3], **options),
        hopfeed.NeighborLoader(data, [3], weight_attr=weights, cache=0.3, **options),
        hopfeed.NeighborLoader(data, [3], subgraph_type="induced", input_weight="y", **options),
        hopfeed.LinkNeighborLoader(data, [2], neg_sampling_ratio=1, batch_size=2000, seed=0),
    ]

def epochs(loaders):
    for loader in loaders:
        loader.set_epoch(0)
    return [contents(loader) for loader in loaders], loaders[0].sample([5]).n_id[0]

inherited = loaders(data)
expected = epochs(inherited)

def check():
    assert epochs(inherited) == epochs(loaders(data)) == epochs(loaders(view())) == expected
    data.close()

in_child(lambda: (in_child(check), check()))
print(epochs(inherited) == expected)
"""
    assert script(code) == ["True"]


def test_what_was_begun_before_a_fork_goes_on_only_in_the_parent(script):
    code = """
import numpy as np
data = view()
history = hopfeed.History(data, "forked", 1)
loader = hopfeed.NeighborLoader(data, [2], batch_size=50, seed=0)
batches = iter(loader)

def check():
    for attempt in (lambda: next(batches), lambda: history.write([0], np.ones((1, 1)))):
        try:
            attempt()
        except hopfeed.ForkError as error:
            print("child" in str(error), flush=True)

in_child(check)
history.write([0], np.full((1, 1), 2.0))
print(len(list(batches)), history[:1].item())
history.close()
"""
    assert script(code) == ["True", "True", "10", "2.0"]


def test_forked_children_give_their_calls_ids_of_their_own(store):
    code = """
loader = hopfeed.NeighborLoader(view(), [1])
loader.sample([0])
for _ in range(3):
    in_child(lambda: loader.sample([0]))
"""
    with Server(store) as server:
        python(START + code, server.uri)
    ids = [re.search(r"request_id=(\S+)", line)[1] for line in server.streams_started()]
    assert len(set(ids)) == len(ids) == 4


def test_a_pickle_in_a_forked_child_finds_the_childs_engine(store):
    code = """
import pickle
data = view()
copy = lambda: pickle.loads(pickle.dumps(data))
in_child(lambda: print(copy()._graph.connection is data._graph.connection))
"""
    assert python(START + code, store) == "True\n"


def test_a_child_that_is_forked_amid_calls_can_drop_all_and_start_anew(script):
    code = """
def loader(data):
    return hopfeed.NeighborLoader(data, [5, 5], range(600), batch_size=20, seed=0, prefetch=6)

data = view()
expected, found, batches = contents(loader(data)), [], iter(loader(data))

def check():
    global data, batches, batch
    del data, batches, batch
    gc.collect()
    assert contents([next(iter(loader(view())))]) == expected[:1]

for step in range(30):
    batch = next(batches)
    if step % 3 == 0:
        in_child(check)
    found += contents([batch])
print(found == expected)
"""
    assert script(code, wide=True) == ["True"]


def test_the_workers_of_torchs_loader_are_unharmed_by_a_view_and_can_use_one(script):
    code = """
from torch.utils.data import DataLoader

def in_workers(collate):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    return list(DataLoader(range(8), batch_size=2, collate_fn=collate, **options))

expected = [view().y[ids].tolist() for ids in ([0, 1], [2, 3], [4, 5], [6, 7])]
next(iter(hopfeed.NeighborLoader(view(), [2], batch_size=50)))
print(sum(in_workers(sum)))
print(in_workers(lambda ids: view().y[ids].tolist()) == expected)
data = view()
print(in_workers(lambda ids: data.y[ids].tolist()) == expected)
"""
    assert script(code) == ["28", "True", "True"]


def test_a_forked_child_uses_the_server_of_serve_and_does_not_stop_it(store):
    code = """
data = hopfeed.serve(sys.argv[1], format="numpy")
loader = hopfeed.NeighborLoader(data, [2], batch_size=50)
in_child(lambda: (print(len(list(loader)), flush=True), data.close()))
print(len(list(loader)))
"""
    assert python(START + code, store).split() == ["10", "10"]


def test_ctrl_c_at_any_moment_of_an_epoch_is_raised_and_harms_nothing(script):
    code = """
import random
lost, fired, caught = [], 0, 0
sys.unraisablehook = lost.append

def interrupt(*arguments):
    global fired
    fired += 1
    raise KeyboardInterrupt

loader = hopfeed.NeighborLoader(view(), [3], range(60), batch_size=20, seed=0, prefetch=2)
expected = contents(loader)
signal.signal(signal.SIGALRM, interrupt)
random.seed(0)
for trial in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.01))
        while fired == trial:
            list(loader)
            next(iter(loader))
            loader.sample([1])
    except KeyboardInterrupt:
        caught += 1
loader.set_epoch(0)
print(caught, len(lost), contents(loader) == expected)
"""
    assert script(code) == ["500", "0", "True"]


@pytest.mark.parametrize("call", ["next(iter(loader))", "loader.sample(range(20_000))"])
def test_ctrl_c_stops_the_engine_in_the_middle_of_a_batch(wide_store, call):
    code = f"""
import psutil, threading, time
options = {{"replace": True, "node_columns": [], "edge_columns": [], "batch_size": 20_000}}
loader, process = hopfeed.NeighborLoader(view(), [4000], **options), psutil.Process()
idle, growth = process.memory_info().rss, [0]

def watch():
    while True:
        growth.append(process.memory_info().rss - idle)
        if growth[-1] > 50e6 >= max(growth[:-1]):
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.005)

threading.Thread(target=watch, daemon=True).start()
try:
    {call}
except KeyboardInterrupt:
    while process.cpu_percent(0.3) > 30:
        pass
    print(max(growth), len(loader.sample([0]).n_id) > 0)
"""
    growth, goes_on = python(START + code, wide_store).split()
    # The whole batch has 80 million edges of 24 bytes.
    assert (int(growth) < 900e6, goes_on) == (True, "True")


@pytest.mark.parametrize(
    "call",
    [
        "next(iter(hopfeed.NeighborLoader(data, [5], batch_size=100)))",
        "hopfeed.NeighborLoader(data, [5], input_weight='y')",
        "hopfeed.NeighborLoader(data, [5]).sample([0])",
    ],
    ids=["next", "prepare", "sample"],
)
def test_ctrl_c_ends_a_wait_for_a_paused_server(wide_server, call):
    code = f"""
import threading
data = hopfeed.connect(sys.argv[1], timeout=1000, format="numpy")
print(flush=True)
input()
try:
    threading.Timer(0.3, print, kwargs={{"flush": True}}).start()
    {call}
except KeyboardInterrupt:
    sys.exit(42)
"""
    command = [sys.executable, "-c", START + code, wide_server.uri]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        wide_server.freeze()
        os.write(trainer.stdin.fileno(), b"\n")
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait(60) == 42
