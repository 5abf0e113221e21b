"""The fraud example from end to end: a build, two ranks, an appended day and live scores."""

import json
import math
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sampling_support import once
from support import ROOT, Server, cli, eventually, needs_pyg

pytestmark = [needs_pyg, once]

EXAMPLE, EPOCHS = ROOT / "client-py/examples/fraud", 5
OPTIONS = [f"--epochs={EPOCHS}", "--batch-size=128", "--learning-rate=0.03", "--fanout", "1", "3"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(map(str, [EXAMPLE, ROOT / "client-py/src"])),
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
}
# The store has the payment's card and merchant, but not these two.
CARD = {"card_id": "c-new", "credit_limit": 0.4, "is_business": 0}
MERCHANT = {"merchant_id": "m-new", "size": 0.7, "is_online": 1}
PAYMENT = {
    "payment_id": "live",
    "card_id": "c7",
    "merchant_id": "m3",
    "paid_at": "2025-04-12T09:30:00",
    "log_amount": 0.3,
    "is_contactless": 1,
}


def make_payments(folder, *flags):
    writing = [sys.executable, EXAMPLE / "make_payments.py", folder, "--payments=6000", *flags]
    subprocess.run(writing, check=True, capture_output=True)


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, *meeting, *arguments],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "set_epoch" not in done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fraud")
    make_payments(folder)
    built = cli("build", folder / "store", "--spec", folder / "graph.toml")
    assert built.returncode == 0, built.stderr
    with Server(folder / "store") as server:
        script = [Path(__file__).with_name("fraud_rank.py"), server.uri]
        lines = torchrun(2, *script, *OPTIONS, f"--checkpoint={folder / 'model.pt'}")
    table = pq.read_table(folder / "payments")
    return SimpleNamespace(
        folder=folder,
        lines=lines,
        ranks=[torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)],
        payments={name: table[name].to_numpy() for name in table.column_names},
    )


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(EXAMPLE / "train_fraud.py"))


@pytest.fixture(scope="module")
def next_day(job):
    """The server stays up through the append, and the job goes on with a single rank."""
    store, day, checkpoint = (job.folder / name for name in ("store", "day-100", "next.pt"))
    make_payments(job.folder, "--day=100")
    shutil.copy(job.folder / "model.pt", checkpoint)
    with Server(store) as server:
        tables = [
            f"--table={name}={day / name}s.parquet" for name in ("card", "merchant", "payment")
        ]
        appended = cli("append", store, *tables, "--name=day-100")
        assert appended.returncode == 0, appended.stderr
        flags = [*OPTIONS, f"--checkpoint={checkpoint}", "--new-data"]
        lines = torchrun(1, EXAMPLE / "train_fraud.py", server.uri, *flags)
        yield SimpleNamespace(server=server, store=store, checkpoint=checkpoint, lines=lines)


@pytest.fixture(scope="module")
def ask(next_day):
    """Sends a request to the scorer, and returns the status and the JSON of the reply."""
    flags = [f"--checkpoint={next_day.checkpoint}", "--port=0", "--refresh=0.05"]
    command = [sys.executable, EXAMPLE / "score_payments.py", next_day.server.uri, *flags]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:

        def request(body, method="POST", path="/score", headers=None):
            with closing(HTTPConnection(url.netloc, timeout=60)) as connection:
                text = json.dumps(body) if isinstance(body, dict) else body
                connection.request(method, path, text, headers or {})
                reply = connection.getresponse()
                return reply.status, json.load(reply)

        try:
            url = urlsplit(process.stdout.readline())
            assert url.hostname == "127.0.0.1"
            yield request
        finally:
            process.kill()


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


def test_training_goes_on_from_the_checkpoint_with_the_appended_day(job, next_day):
    """The first job's checkpoint lacks its last epoch."""
    epoch, test = next_day.lines
    assert epoch.startswith(f"epoch {EPOCHS}:")
    assert float(re.search(r"\d\.\d+", test)[0]) > 0.6
    before, after = (torch.load(each) for each in (job.folder / "model.pt", next_day.checkpoint))
    steps = [saved["optimizer"]["state"][0]["step"] for saved in (before, after)]
    day = pq.read_table(job.folder / "day-100/payments.parquet")
    assert steps[1] - steps[0] == math.ceil(
        ((job.payments["period"] == "train").sum() + len(day)) / 128
    )
    assert after["loader"]["digests"] != before["loader"]["digests"]


def test_the_checkpoint_of_a_single_rank_skips_no_epoch(next_day, example):
    assert example.restore({}, SimpleNamespace(checkpoint=next_day.checkpoint)) == EPOCHS


@pytest.mark.parametrize(
    ("name", "parties"),
    [("known", {}), ("card", {"card": CARD}), ("both", {"card": CARD, "merchant": MERCHANT})],
)
def test_a_live_score_is_that_of_the_payment_after_its_append(
    name, parties, ask, next_day, example
):
    keys = {f"{kind}_id": f"{kind}-of-{name}" for kind in parties}
    rows = {kind: row | {f"{kind}_id": keys[f"{kind}_id"]} for kind, row in parties.items()}
    payment = PAYMENT | keys | {"payment_id": name}
    status, live = ask(rows | {"payment": payment})
    assert status == 200, live

    judged = {
        "paid_at": datetime.fromisoformat(payment["paid_at"]),
        "period": "test",
        "is_fraud": 1,
    }
    tables = rows | {"payment": payment | judged}
    version = hopfeed.append(
        next_day.store, {n: pa.Table.from_pylist([r]) for n, r in tables.items()}
    )
    assert version == live["version"] + 1
    saved = torch.load(next_day.checkpoint)
    with next_day.server.connect(format="pyg") as data:
        model = example.RGCN(data, 32, 2)
        model.load_state_dict(saved["model"])
        seeds = ("payment", data["payment"].lookup([name]))
        [batch] = hopfeed.NeighborLoader(data, [1, 3], seeds, **example.SAMPLING)
    assert batch["payment"].num_nodes == 1 + 2 * (2 - len(parties))
    assert live["score"] == pytest.approx(model(batch).sigmoid().item(), rel=1e-5)

    # The scorer moves on, and then knows the payment, its card and its merchant.
    following = {"payment": payment | {"payment_id": "following"}}
    eventually(lambda: ask(following)[1].get("version") == version)
    assert ask(following | rows) == ask(following)
    status, repeated = ask({"payment": payment})
    assert status == 400
    assert f'"{payment["payment_id"]}"' in repeated["error"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not JSON"),
        ("[" * 5000, "not JSON"),
        ("[]", "an object with payment"),
        ({"card": CARD}, "an object with payment"),
        ({"payment": PAYMENT, "cards": CARD}, "an object with payment"),
        ({"payment": {"payment_id": "live"}}, "log_amount"),
        ({"payment": PAYMENT | {"card_id": None}}, "card_id"),
        ({"payment": PAYMENT | {"paid_at": "noon"}}, "paid_at"),
        ({"payment": PAYMENT | {"paid_at": "9999-01-01"}}, "paid_at"),
        ({"payment": PAYMENT | {"is_contactless": 10**30}}, "is_contactless"),
        ({"payment": PAYMENT | {"log_amount": math.nan}}, "log_amount"),
        ({"payment": PAYMENT | {"card_id": "c-new"}}, "c-new"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_payment_is_refused_with_its_cause(body, cause, ask):
    status, answer = ask(body)
    assert status == 400
    assert cause in answer["error"]


def test_a_bad_request_is_refused(ask):
    assert ask(None, "GET")[0] == 405
    assert ask({"payment": PAYMENT}, path="/")[0] == 404
    assert ask(None, headers={"Content-Length": "-1"})[0] == 411
    assert ask(None, headers={"Content-Length": "1000000"})[0] == 413
    assert ask({"payment": PAYMENT | {"log_amount": 1e300}})[0] == 400
    assert ask({"payment": PAYMENT})[0] == 200


def test_average_precision_is_that_of_scikit_learn(example):
    metrics = pytest.importorskip("sklearn.metrics")
    torch.manual_seed(0)
    labels = (torch.rand(500) < 0.1).float()
    tied = (3 * labels + 2 * torch.randn(500)).round()
    expected = metrics.average_precision_score(labels, tied)
    assert example.average_precision(tied, labels) == pytest.approx(expected)
