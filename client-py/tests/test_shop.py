"""The shop example from end to end: Parquet files in a bucket, a store there, and two models."""

import re
import subprocess
import sys

import pytest
from support import ROOT

EXAMPLE = ROOT / "client-py/examples/shop"


def run(script, *arguments):
    command = [sys.executable, EXAMPLE / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_both_models_learn_what_only_the_past_tells(bucket, tmp_path):
    pytest.importorskip("relbench")
    run("make_tables.py", tmp_path, "--customers=600")
    bucket.put_folder("warehouse", tmp_path / "warehouse")
    flags = [f"--spec={bucket.url('warehouse/graph.toml')}", f"--tasks={tmp_path / 'tasks'}"]
    said = run("train_shop.py", bucket.url("store"), *flags, "--batch-size=64")
    auc, recall, chance = map(float, re.findall(r"\d\.\d+", said))
    assert auc > 0.75
    assert recall > 3 * chance
    assert "manifest.json" in bucket.names("store")
