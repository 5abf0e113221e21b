"""Three synthetic graphs for the test of combinations, and every layout that serves them."""

import contextlib
import shutil
import subprocess

import hopfeed
import numpy as np
import pytest
from sampling_support import EDGE, FOLLOWS, NODE, RATED, RATES, SELLS
from shard_support import PARTITIONS, Group, copy_shards
from support import Server, build_types, random_graph

# One partition, one thread and whole tensors in a message. The others are held against it.
SIMPLEST = "simplest"
# The engine in this process, which every case is tried on besides its layout.
OPEN = "open"
LAYOUTS = [
    "partitions, threads and small chunks",
    "TLS",
    "replicas",
    "shards",
    "shards with hot rows",
    "shards with hot rows and the whole topology",
]


def _some(rng, count, true):
    return rng.permutation(count) < true


def _nodes(rng, count, width, dtype):
    sizes = 10.0 ** rng.integers(-2, 3, (count, 1))
    # The first are older than every seed and have a weight, so that a negative can be found.
    is_early = np.arange(count) < 15
    return {
        "count": count,
        "x": (rng.standard_normal((count, width)) * sizes).astype(dtype),
        "wide": rng.standard_normal((count, 3, 3)),
        "y": rng.integers(0, 5, count),
        "born": np.where(is_early, 0, rng.integers(0, 40, count)),
        "fame": (is_early + rng.integers(0, 3, count)) * (0.1 + rng.random(count)),
        "chosen": _some(rng, count, 11),
    }


def _edges(rng, sources, targets, count):
    """Node 0 is a hub and the last has no edges. Many are parallel, opposed or at the same time."""
    ends = np.stack([rng.integers(0, each - 1, count) for each in (sources, targets)])
    ends[:, :100] = rng.integers(0, sources // 2, 100), np.zeros(100)
    ends[:, 100:120] = ends[:, 120:140]
    if sources == targets:
        ends[:, 140:200] = ends[::-1, 200:260]
        ends[0, 260:270] = ends[1, 260:270]
    return {
        "edge_index": ends[:, rng.permutation(count)],
        "edge_attr": rng.standard_normal((count, 5), np.float32),
        "at": rng.integers(0, 40, count),
        "w": (rng.integers(0, 4, count) * (0.1 + rng.random(count))).astype(np.float32),
        "stars": rng.integers(0, 3, count),
        "train": rng.random(count) < 0.7,
        "test": _some(rng, count, 7),
    }


def _sources():
    rng = np.random.default_rng(0)
    sells = {"edge_index": np.stack([rng.integers(0, 6, 70), rng.integers(0, 50, 70)])}
    return {
        "plain": {NODE: _nodes(rng, 70, 19, "float32"), EDGE: _edges(rng, 70, 70, 450)},
        "undirected": {
            NODE: _nodes(rng, 70, 11, "float16"),
            EDGE: _edges(rng, 70, 70, 300) | {"undirected": True, "multigraph": True, "time": "at"},
        },
        "typed": {
            "item": _nodes(rng, 50, 7, "float64"),
            "shop": {"count": 6},
            "user": _nodes(rng, 60, 21, "float32"),
            RATES: _edges(rng, 60, 50, 330) | {"reverse": True, "time": "at"},
            FOLLOWS: _edges(rng, 60, 60, 300),
            SELLS: sells,
        },
    }


def _as_stored(values):
    """An undirected type's arrays with a row for each direction, as `edge_index` has them."""
    if not values.get("undirected"):
        return values
    ends = np.sort(values["edge_index"], axis=0)
    rows = np.hstack([np.arange(ends.shape[1]), np.flatnonzero(ends[0] != ends[1])])
    arrays = {
        n: v[rows] for n, v in values.items() if isinstance(v, np.ndarray) and n != "edge_index"
    }
    return arrays | {"edge_index": np.hstack([ends, ends[::-1, ends[0] != ends[1]]])}


def _stored_edges(source):
    """By edge type, the sources, targets and ids of the edges that a build makes, in order."""
    stored = {}
    for key, values in source.items():
        if isinstance(key, tuple):
            ends = _as_stored(values)["edge_index"]
            stored[key] = edges = np.vstack([ends, np.arange(ends.shape[1])])
            if values.get("reverse"):
                stored[RATED] = edges[[1, 0, 2]]
    return stored


def _columns(source):
    """By type, its columns. Those of edges go by id."""
    source = source | ({RATED: source[RATES]} if RATES in source else {})
    return {
        key: {
            n: v
            for n, v in _as_stored(values).items()
            if isinstance(v, np.ndarray) and n != "edge_index"
        }
        for key, values in source.items()
    }


SOURCES = _sources()
EDGES = {name: _stored_edges(source) for name, source in SOURCES.items()}
COLUMNS = {name: _columns(source) for name, source in SOURCES.items()}


def _build(folder):
    """By the number of partitions, the stores."""
    stores = {1: [], PARTITIONS: []}
    for name, source in SOURCES.items():
        spec = build_types(source, folder / name / "two").parent / "graph.toml"
        for partitions, paths in stores.items():
            (folder / str(partitions)).mkdir(exist_ok=True)
            paths.append(folder / str(partitions) / name)
            hopfeed.build(spec, paths[-1], partitions=partitions)
    return stores


def _certify(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key"
    command = f"openssl req -x509 -subj /CN=test {key} -out tls.crt"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"


def _start(stack, folder, stores):
    """By layout, the arguments of `hopfeed.connect`."""
    tls, split = _certify(folder), stores[PARTITIONS]
    # It competes for the hot rows, so that some of the graphs' rows are still fetched.
    hopfeed.build(random_graph(width=2048), folder / "ballast", partitions=PARTITIONS)
    own = copy_shards([*split, folder / "ballast"], folder / "own")
    whole = copy_shards([*split, folder / "ballast"], folder / "whole", "--topology")
    # One after the other, or two could choose the same free port.
    groups = [
        stack.enter_context(Group(copies, *flags)).wait_for(metric)
        for copies, metric, *flags in (
            (own, "serving", "--threads=1", "--chunk-bytes=3000"),
            (own, "hot_row_bytes", "--threads=2", "--hot-rows=1MiB"),
            (whole, "hot_row_bytes", "--threads=2", "--hot-rows=1MiB", "--chunk-bytes=900"),
        )
    ]
    simplest = stack.enter_context(Server(*stores[1], "--threads=1"))
    parted = stack.enter_context(Server(*split, "--threads=3", "--chunk-bytes=700"))
    secure = stack.enter_context(Server(*split, "--threads=2", "--chunk-bytes=1500", *tls))
    addresses = [
        {"uri": simplest.uri},
        {"uri": parted.uri},
        {"uri": secure.uri, "tls_ca": folder / "tls.crt"},
        {"uri": [simplest.uri, parted.uri]},
        *({"uri": group.uris} for group in groups),
    ]
    return dict(zip([SIMPLEST, *LAYOUTS], addresses, strict=True))


# A module that imports this has `views[layout, graph]`.
@pytest.fixture(scope="module", name="views")
def combination_views(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folder = tmp_path_factory.mktemp("combinations")
        stores = _build(folder)
        addresses = _start(stack, folder, stores)
        opened = {
            (OPEN, store.name): stack.enter_context(hopfeed.open(store, format="numpy", threads=3))
            for store in stores[PARTITIONS]
        }
        yield opened | {
            (layout, name): stack.enter_context(
                hopfeed.connect(graph=name, format="numpy", **address)
            )
            for layout, address in addresses.items()
            for name in SOURCES
        }
