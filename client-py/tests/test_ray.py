"""`hopfeed.ray.build` on a real Ray cluster of two local nodes."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import hopfeed
import numpy as np
import psutil
import pytest
from bucket_support import by_stem
from ray_support import files_of, freeze_mid_task, has_ended, programs, two_nodes, write_payments
from support import BINARY, ROOT, cli, eventually, python, unnumbered

pytestmark = [
    pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed"),
    pytest.mark.skipif(not psutil.LINUX, reason="watches processes through /proc"),
    pytest.mark.filterwarnings("ignore:.*(dropped 1 of|however small)"),
]
# So little that each stage has several tasks, and the largest merchant's edges are sorted in runs.
SMALL = {"partitions": 3, "memory": "1MB"}
EDGES = "nodes.n.count = 9\nedges.'n/to/n'.file = '{}'"


@pytest.fixture(scope="module")
def running_cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    running_cluster.reset()
    return running_cluster


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return write_payments(tmp_path_factory.mktemp("payments"))


@pytest.fixture(scope="module")
def expected(spec):
    hopfeed.build(spec, spec.parent / "local", partitions=3)
    return files_of(spec.parent / "local")


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "edges.csv").write_text("0 1\n2 1\n")
    (tmp_path / "tiny.toml").write_text(EDGES.format("edges.csv"))
    return tmp_path / "tiny.toml"


def thaw_and_see_end(program):
    with contextlib.suppress(psutil.NoSuchProcess):
        program.resume()
    eventually(lambda: has_ended(program))


def test_two_nodes_build_the_local_store(cluster, spec, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "hopfeed.ray")
    with pytest.warns(UserWarning, match="dropped 1 of 5001 edges"):
        hopfeed.ray.build(os.path.relpath(spec), "g", scratch="scratch", **SMALL)
    assert files_of("g") == expected
    assert os.listdir("scratch") == []
    nodes, assignments = zip(*cluster.attempts(), strict=True)
    assert set(nodes) == {"head", "second"}
    assert len(set(assignments)) == len(assignments)
    assert any(message.startswith("sorting edges: ") for message in caplog.messages)


def test_nodes_without_credentials_build_from_a_bucket_into_it(
    cluster, bucket, spec, expected, tmp_path
):
    refused = f"AWS_ENDPOINT={bucket.s3.endpoint} AWS_ACCESS_KEY_ID=no AWS_SECRET_ACCESS_KEY=no"
    cluster.replace_program(f"export {refused}\n{cluster.program.read_text()}")
    given = (f"{bucket.put_folder('tables', spec.parent)}/graph.toml", bucket.url("g"), 3)
    with pytest.raises(hopfeed.ArgumentError, match="give it as scratch"):
        hopfeed.ray.build(*given)
    hopfeed.ray.build(*given, scratch=tmp_path / "shared", memory="100MB")
    assert by_stem(bucket.files("g")) == by_stem(expected)
    assert cluster.attempts()
    assert [path.name for path in tmp_path.rglob("*")] == ["shared"]


def test_two_nodes_write_the_local_quantized_copies(cluster, tiny, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(9 * 20_000, dtype=np.float32).reshape(9, -1))
    tiny.write_text(tiny.read_text() + "\nnodes.n.columns.x = 'x.npy'")
    quantize = {"x": ["int8", "int4"]}
    hopfeed.build(tiny, tmp_path / "local", 3, quantize=quantize)
    hopfeed.ray.build(tiny, tmp_path / "g", quantize=quantize, **SMALL)
    assert files_of(tmp_path / "g") == files_of(tmp_path / "local")
    assert any("int4" in name for name in os.listdir(tmp_path / "g"))


def test_workers_that_are_killed_mid_task_change_no_byte(cluster, spec, expected, tmp_path):
    store, victims = tmp_path / "g", []
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(hopfeed.ray.build, spec, store, **SMALL)
        # Ray's worker, and then just its child, as the kernel would kill it for memory.
        for choose in (psutil.Process.parent, lambda program: program):
            while not (found := freeze_mid_task(store, but=victims)):
                assert not building.done(), building.result()
            program, assignment = found
            choose(program).kill()
            victims.append(assignment)
            thaw_and_see_end(program)
        building.result()
    assert files_of(store) == expected
    attempts = Counter(assignment for _, assignment in cluster.attempts())
    assert {assignment for assignment, count in attempts.items() if count > 1} == set(victims)


def test_a_worker_ends_with_its_input(tiny, tmp_path):
    # Nobody writes to this pipe, so the worker would wait for ever.
    os.mkfifo(tmp_path / "brief.json")
    command = [BINARY, "build", "g", f"--spec={tiny}", f"--assignment={tmp_path}/assignment"]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=30)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"", b"")


def test_ctrl_c_leaves_nothing_running_and_a_local_build_goes_on(cluster, spec, expected, tmp_path):
    store = tmp_path / "g"
    # The script has no Ray session, so the build connects by itself.
    script = (
        "import hopfeed, signal, sys\n"
        # A job in the background inherits an ignored SIGINT.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"hopfeed.ray.build(*sys.argv[1:], **{SMALL})"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, spec, store], stderr=subprocess.PIPE
    ) as job:
        eventually(lambda: any(store.glob("partial.hop/scratch/receipt4-*.json")))
        # A frozen task stands for a long one.
        while not freeze_mid_task(store):
            assert job.poll() is None, job.stderr.read()
        running = programs(store)
        job.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in job.communicate()[1]
    assert len(running) >= 2
    assert all(map(has_ended, running))
    assert programs(store) == []
    done = cli("build", store, f"--spec={spec}", "--partitions=3")
    assert "going on" in done.stderr
    assert "inferring" not in done.stderr
    assert files_of(store) == expected


def test_a_build_that_ran_out_of_retries_goes_on(cluster, tiny, tmp_path):
    inferred = '[ -e "$2"/partial.hop/scratch/receipt2-0.json ]'
    cluster.replace_program(f'{inferred} && kill -9 $$\nexec "{os.path.abspath(BINARY)}" "$@"')
    with pytest.raises(hopfeed.BuildError, match=r"(?s)shuffling edges: .* status -9.*is kept"):
        hopfeed.ray.build(tiny, tmp_path / "g", retries=1)
    cluster.reset()
    hopfeed.ray.build(tiny, tmp_path / "g")
    resumed = len(cluster.attempts())
    cluster.reset()
    hopfeed.ray.build(tiny, tmp_path / "whole")
    assert resumed == len(cluster.attempts()) - 1
    assert files_of(tmp_path / "g") == files_of(tmp_path / "whole")


def test_bad_input_gives_the_local_message_and_is_not_retried(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("edges")
    for part in range(6):
        (tmp_path / f"edges/{part}.csv").write_text("1,0\n" * 300 + "2,\n" * (part in (2, 5)))
    (tmp_path / "bad.toml").write_text(EDGES.format("edges"))
    with pytest.raises(hopfeed.Error, match=r'"edges/2.csv", line 301') as local:
        hopfeed.build("bad.toml", "g")
    with pytest.raises(hopfeed.BuildError) as on_ray:
        hopfeed.ray.build("bad.toml", "g", **SMALL)
    assert str(on_ray.value) == str(local.value)
    assignments = [assignment for _, assignment in cluster.attempts()]
    assert len(set(assignments)) == len(assignments) > 1
    assert not os.path.exists("g")


def test_a_graph_in_memory_replaces_a_store_only_if_told(cluster, graph, store, tmp_path):
    hopfeed.build({"edge_index": np.array([[0], [1]])}, tmp_path / "g")
    with pytest.raises(hopfeed.BuildError, match="pass overwrite=True"):
        hopfeed.ray.build(graph, tmp_path / "g")
    with warnings.catch_warnings(action="error", category=UserWarning):
        hopfeed.ray.build(graph, tmp_path / "g", 3, overwrite=True)
    found, expected = files_of(tmp_path / "g"), files_of(store)
    assert unnumbered(found.pop("manifest.json")) == unnumbered(expected.pop("manifest.json"))
    assert found == expected
    # Each file is a task, and too small to be worth a process of its own.
    assert len(cluster.attempts()) < len(files_of(store)) / 2


def test_tasks_reserve_their_cpus_and_memory(cluster, tiny, tmp_path):
    import ray

    def reserved():
        free = ray.available_resources()
        return {name: all - free.get(name, 0) for name, all in ray.cluster_resources().items()}

    gate = tmp_path / "gate"
    cluster.replace_program(f'until [ -e "{gate}" ]; do sleep 0.1; done; exit 1')
    with ThreadPoolExecutor(1) as pool:
        options = {"memory": "500MB", "retries": 0, "ray_options": {"num_cpus": 0.5}}
        building = pool.submit(hopfeed.ray.build, tiny, tmp_path / "g", **options)
        try:
            eventually(lambda: reserved()["CPU"] == 0.5 and 500e6 < reserved()["memory"] < 600e6)
        finally:
            gate.touch()
    assert "no hopfeed that runs here" in str(building.exception())


@pytest.mark.parametrize(
    ("script", "message"),
    [(None, "is no program that can be run"), ("echo hopfeed 0.0.1", "is hopfeed 0.0.1, and the")],
)
def test_a_node_needs_the_same_program(cluster, tiny, tmp_path, script, message):
    cluster.replace_program(script) if script else cluster.program.unlink()
    with pytest.raises(hopfeed.BuildError, match=rf"on the node \S+ \(127.0.0.1\): .*{message}"):
        hopfeed.ray.build(tiny, tmp_path / "g", retries=0)


@pytest.mark.parametrize(
    ("private", "message"),
    [
        ("store", "does not see the store's folder"),
        ("scratch", 'cannot read "/proc/self/cwd/scratch/'),
        ("spec", 'cannot read "/proc/self/cwd/tiny.toml"'),
        ("input", 'cannot read "/proc/self/cwd/edges.csv"'),
    ],
)
def test_a_node_needs_the_same_files(cluster, tiny, tmp_path, monkeypatch, private, message):
    # This is another folder for the nodes, as a disk that only the driver has would be.
    monkeypatch.chdir(tmp_path)
    folder = {private: "/proc/self/cwd"}
    tiny.write_text(EDGES.format(f"{folder.get('input', tmp_path)}/edges.csv"))
    spec, store, scratch = (
        f"{folder.get(kind, tmp_path)}/{name}"
        for kind, name in {"spec": "tiny.toml", "store": "g", "scratch": "scratch"}.items()
    )
    with pytest.raises(hopfeed.BuildError, match=f"(?s)on the node .*{message}.*same paths"):
        hopfeed.ray.build(spec, store, scratch=scratch, retries=0)


def test_the_example_in_the_docs_runs(cluster, tiny, tmp_path):
    block = re.search(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)[1]
    exec(block.replace("/shared/payments/graph.toml", str(tiny)).replace("/shared", str(tmp_path)))
    assert cli("verify", tmp_path / "stores/payments").returncode == 0


def test_a_lost_node_changes_no_byte(cluster, spec, expected, tmp_path):
    """The last test to need both nodes."""
    store, (second,) = tmp_path / "g", cluster.nodes.worker_nodes
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(hopfeed.ray.build, spec, store, **SMALL)
        while not (found := freeze_mid_task(store, node="second")):
            assert not building.done(), building.result()
        program, assignment = found
        # As with a lost machine. A worker that outlives its raylet could still hand in its task.
        program.parent().kill()
        cluster.nodes.remove_node(second, allow_graceful=False)
        building.result()
    assert files_of(store) == expected
    assert [one for _, one in cluster.attempts()].count(assignment) > 1
    assert cluster.attempts()[-1][0] == "head"
    thaw_and_see_end(program)


def test_bad_arguments_are_refused(cluster, tiny, tmp_path):
    for options in ({"workers": 0}, {"retries": -1}, {"ray_options": {"max_retries": 9}}):
        with pytest.raises(hopfeed.ArgumentError, match=next(iter(options))):
            hopfeed.ray.build(tiny, tmp_path / "g", **options)
    with pytest.raises(hopfeed.BuildError, match="--memory"):
        hopfeed.ray.build(tiny, tmp_path / "g", memory="much")


def test_ray_is_imported_on_use():
    script = """
import hopfeed, sys
assert "ray" not in sys.modules
sys.modules["ray"] = None
try:
    hopfeed.ray
except ImportError as error:
    print(error)
"""
    assert "hopfeed[ray]" in python(script)
