"""The fraud example from end to end: Parquet files, a build, a server and two ranks."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sampling_support import once
from support import ROOT, Server, cli, needs_pyg

pytestmark = [needs_pyg, once]

EXAMPLE, EPOCHS = ROOT / "client-py/examples/fraud", 5
OPTIONS = [f"--epochs={EPOCHS}", "--batch-size=128", "--learning-rate=0.03", "--fanout", "1", "3"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fraud")
    writing = [sys.executable, EXAMPLE / "make_payments.py", folder, "--payments=6000"]
    subprocess.run(writing, check=True, capture_output=True)
    built = cli("build", folder / "store", "--spec", folder / "graph.toml")
    assert built.returncode == 0, built.stderr
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(map(str, [EXAMPLE, ROOT / "client-py/src"]))
    loopback = socket.if_indextoname(1)
    with Server(folder / "store") as server:
        script = [Path(__file__).with_name("fraud_rank.py"), server.uri]
        done = subprocess.run(
            [*torchrun, *meeting, *script, *OPTIONS, f"--checkpoint={folder / 'model.pt'}"],
            env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    assert "set_epoch" not in done.stderr
    table = pq.read_table(folder / "payments")
    return SimpleNamespace(
        lines=done.stdout.splitlines(),
        ranks=[torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)],
        payments={name: table[name].to_numpy() for name in table.column_names},
    )


def test_it_learns_what_only_the_past_tells(job):
    precision, count, chance = map(float, re.findall(r"[\d.]+", job.lines[EPOCHS]))
    is_test = job.payments["period"] == "test"
    assert count == is_test.sum()
    assert chance == pytest.approx(job.payments["is_fraud"][is_test].mean(), abs=1e-3)
    assert precision > 0.6 > 10 * chance


def test_the_ranks_agree_and_a_resumed_job_ends_alike(job):
    for rank in job.ranks:
        for name in ("weights", "resumed"):
            torch.testing.assert_close(rank[name], job.ranks[0]["weights"], rtol=0, atol=0)
    assert job.lines[EPOCHS + 1 :] == job.lines[EPOCHS - 1 : EPOCHS + 1]


def test_the_periods_follow_each_other_and_each_pass_has_each_seed_once(job):
    periods, times = job.payments["period"], job.payments["paid_at"]
    assert times[periods == "train"].max() < times[periods == "val"].min()
    assert times[periods == "val"].max() < times[periods == "test"].min()
    parts = [batch["payment"] for rank in job.ranks for batch in rank["batches"]]
    seeds = torch.cat([part.n_id[: part.batch_size][~part.padding] for part in parts])
    assert np.array_equal(seeds.bincount(), np.where(periods == "test", 1, EPOCHS))


def test_no_later_payment_or_edge_is_in_a_batch(job):
    """By the times in the files. An edge is as late as the payment at one of its ends."""
    times, earlier = job.payments["paid_at"], 0
    for batch in (batch for rank in job.ranks for batch in rank["batches"]):
        payments = batch["payment"]
        ages = times[payments.n_id[payments.batch].numpy()] - times[payments.n_id.numpy()]
        assert ages.min() >= np.timedelta64(0)
        earlier += np.count_nonzero(ages)
        # Nor can a message arrive from the subgraph of a later seed.
        for (source, _, target), (starts, ends) in batch.edge_index_dict.items():
            assert torch.equal(batch[source].batch[starts], batch[target].batch[ends])
    assert earlier > 5 * len(times)


def test_average_precision_is_that_of_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    average_precision = runpy.run_path(EXAMPLE / "train_fraud.py")["average_precision"]
    torch.manual_seed(0)
    labels = (torch.rand(500) < 0.1).float()
    tied = (3 * labels + 2 * torch.randn(500)).round()
    expected = metrics.average_precision_score(labels, tied)
    assert average_precision(tied, labels) == pytest.approx(expected)
