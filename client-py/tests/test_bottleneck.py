"""The last line of `loader.stats`. The totals are made up, so that nothing depends on a clock."""

import dataclasses
import itertools
import pickle
import time

import hopfeed
import pytest
import torch
from hopfeed._transport.bottleneck import Setup, Totals, bottleneck
from transfer_support import loader

PLAIN = {"features": "x", "can_cache": True, "can_aggregate": True, "sends_edge_ids": True}
WAITS = {"batches": 100, "step": 1.0, "waiting": 3.0, "bytes": 10**10}
NETWORK = {"queue": 0.1, "sampling": 2.0, "gathering": 2.0, "network": 9.0}
GATHERING = NETWORK | {"gathering": 8.0}
QUEUE = GATHERING | {"queue": 20.0}
SAMPLING = NETWORK | {"sampling": 12.0}
INT8 = {"transfer_dtype": "int8"}
CACHED = {"can_cache": False, "has_cache": True}
ADD = "`hopfeed add STORE --quantize x=int8`"


@pytest.mark.parametrize(
    ("totals", "setup", "cause", "remedy"),
    [
        (NETWORK | {"batches": 1}, {}, "not known", "two batches"),
        (QUEUE | {"waiting": 0.04}, {}, "the model (the trainer waits 4%", "no loader option"),
        (
            NETWORK,
            {},
            "the network (the trainer waits 75%",
            'transfer_dtype="int8", or cache="auto"',
        ),
        (NETWORK, {"features_key": "text"}, "the network", 'transfer_dtype={"text": "int8"}'),
        (NETWORK, INT8, "the network", 'try cache="auto", or aggregate='),
        (
            NETWORK,
            INT8 | CACHED | {"can_aggregate": False},
            "the network",
            'cache, or transfer_dtype="int4"',
        ),
        (
            NETWORK | {"hit_rate": 0.99},
            CACHED,
            "the network",
            "try edge_ids=False, or hopfeed.open",
        ),
        (NETWORK | {"bytes": 10**6}, {}, "the network's round trips", "a larger prefetch"),
        (NETWORK | {"relayed_bytes": 7 * 10**9}, {}, "the network between the shards", "--peers"),
        (GATHERING, {}, "gathering rows on the server", f'{ADD} with transfer_dtype="int8"'),
        (GATHERING, INT8, "gathering rows on the server", f"try {ADD}, or cache"),
        (GATHERING, {"stored_copies": ("int4",)}, "gathering", 'try transfer_dtype="int4", or'),
        (GATHERING, INT8 | {"stored_copies": ("int8",)}, "gathering", 'try cache="auto", or more'),
        (
            NETWORK,
            INT8 | {"is_embedded": True, "stored_copies": ("int8",), "dequantizes_on_host": True},
            "gathering rows in this process",
            "try dequantize=False",
        ),
        (QUEUE, INT8, "the queue for a worker on the server", f"--threads or replicas, or {ADD}"),
        (QUEUE, {"prefetch": 1}, "the queue", "--threads"),
        (QUEUE, {"is_embedded": True}, "the queue for a worker in this process", "hopfeed.open"),
        (SAMPLING, {}, "sampling on the server", "a larger prefetch, or lower fan-outs"),
        (SAMPLING | {"queue": 5.0}, {}, "sampling on the server", "--threads"),
        (NETWORK, {"prefetch": 0}, "too few batches", "raising prefetch to 3"),
        (NETWORK, {"prefetch": 1, "has_tables": True}, "too few batches", "staleness"),
        (QUEUE | {"transform": 2.0}, {}, "the transform", "hopfeed add"),
        (NETWORK | {"finishing": 2.0}, {"assigned": ("z",)}, "the loader's work", "storing z"),
        (NETWORK | {"finishing": 2.0}, {}, "the loader's work", "try a larger batch_size"),
    ],
)
def test_it_names_the_cause_and_a_remedy(totals, setup, cause, remedy):
    line = bottleneck(Totals(**WAITS | totals), Setup(**PLAIN | setup))
    assert line.startswith(cause)
    assert remedy in line


def test_it_never_suggests_what_is_on_or_cannot_apply():
    flags = [each.name for each in dataclasses.fields(Setup) if each.default is False]
    dtypes, copies = (None, "float16", "int8", "int4"), ((), ("int8",))
    for values in itertools.product((False, True), repeat=len(flags)):
        for stage, features, dtype, stored in itertools.product(
            (NETWORK, GATHERING, QUEUE), (None, "x"), dtypes, copies
        ):
            own = {"features": features, "transfer_dtype": dtype, "stored_copies": stored}
            setup = Setup(**dict(zip(flags, values, strict=True)), **own)
            cause, remedy = bottleneck(Totals(**WAITS | stage), setup).split("; try ")
            ruled_out = {
                f'transfer_dtype="{dtype}"': True,
                "transfer_dtype": not features or dtype == "int4",
                "--quantize": not features or dtype in stored or setup.is_only_quantized,
                'cache="auto"': not setup.can_cache or setup.has_cache,
                "aggregate": not setup.can_aggregate or setup.is_embedded,
                "dequantize": not setup.dequantizes_on_host,
                "edge_ids": not setup.sends_edge_ids,
                "--threads": setup.is_embedded,
            }
            assert remedy
            assert not [word for word, is_out in ruled_out.items() if is_out and word in remedy]
            assert not (setup.is_embedded and "network" in cause)


def setup_of(batches):
    next(iter(batches))
    return batches.stats._setup


def test_a_loader_says_what_it_has_on(transfer_server):
    data, columns = transfer_server.connect(graph="plain", format="torch"), {"node_columns": ["x"]}
    assert setup_of(loader(data, **columns)) == Setup(**PLAIN)
    options = {"cache": 0.1, "aggregate": "sum", "edge_ids": False, "prefetch": 1} | INT8
    assert setup_of(loader(data, **columns, **options)) == Setup(
        prefetch=1, features="x", dequantizes_on_host=True, has_cache=True, **INT8
    )
    assert not setup_of(loader(data, subgraph_type="induced")).can_aggregate
    other = setup_of(loader(data, node_columns=["half"], transfer_dtype={"half": "bfloat16"}))
    assert (other.features, other.features_key, other.transfer_dtype) == ("half", "half", None)
    data.x = torch.ones(500, 3)
    assert setup_of(loader(data, **columns, edge_columns=[], fixed_shapes=True)) == Setup(
        sends_edge_ids=True, assigned=("x",), pads_on_host=True
    )
    with transfer_server.open(graph="plain") as opened:
        expected = Setup(**PLAIN | {"is_embedded": True, "can_cache": False})
        assert setup_of(loader(opened, **columns)) == expected


@pytest.mark.parametrize(("slow", "cause"), [("step", "the model"), ("transform", "the transform")])
def test_the_time_of_a_step_and_of_a_transform_are_told_apart(connect, monkeypatch, slow, cause):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def work(name, batch):
        now[0] += name == slow
        return batch

    batches = loader(connect(), batch_size=10, transform=lambda batch: work("transform", batch))
    for _ in range(2):
        for batch in batches:
            work("step", batch)
        # What happens between two epochs is no step.
        now[0] += 100
    stats = batches.stats
    times = (stats.step_seconds, stats.transform_seconds, stats.waiting_seconds)
    assert (times, stats.finishing_seconds) == ((8, 0, 0) if slow == "step" else (0, 8, 8), 0)
    assert str(stats).splitlines()[-1] == f"bottleneck: {stats.bottleneck}"
    assert pickle.loads(pickle.dumps(stats)).bottleneck.startswith(cause)
    assert "not known" in str(hopfeed.Stats())
