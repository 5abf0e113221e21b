"""Runs the commands of docs/datasets.md on the real graphs."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import hopfeed
import numpy as np
import pytest
from stored import read_store
from support import ROOT, cli, public_graph

PAGE = (ROOT / "docs/datasets.md").read_text()
COMMANDS = {
    words[1]: words
    for words in map(shlex.split, re.findall(r"^hopfeed (.*)", PAGE.replace("\\\n", ""), re.M))
}
# The nodes of each type, then the stored edges of each type.
COUNTS = {
    "cora": [2708, 10556],
    "citeseer": [3327, 9104],
    "inj_cora": [2708, 11060],
    "cora_linqs": [2708, 5429],
    "bitcoin_otc": [5881, 35592],
    "collegemsg": [1899, 59835],
    "slashdot": [82168, 948464],
    "ogbl_ddi": [4267, 2 * 1067911],
    "netscience": [1589, 2 * 2742],
    "acm": [4019, 7167, 60, 13407, 13407, 4019, 4019],
}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs a graph's command among links to its files, and returns the store's description."""

    def run(name, *flags):
        source = public_graph(name)
        monkeypatch.chdir(tmp_path)
        for path in source.iterdir():
            if not Path(path.name).exists():
                Path(path.name).symlink_to(path)
        Path("graph.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
        done = cli(*COMMANDS[name], "--overwrite", *flags)
        assert (done.returncode, "WARN" in done.stderr) == (0, False), done.stderr
        assert cli("verify", name).returncode == 0
        return json.loads(cli("info", name, "--json").stdout)

    return run


def counts(info):
    nodes = [int(each["num_nodes"]) for each in info["node_types"]]
    return nodes + [int(each["num_edges"]) for each in info["edge_types"]]


@pytest.mark.parametrize("name", COUNTS | COMMANDS)
def test_a_documented_command_gives_the_published_counts(build, name):
    assert counts(build(name)) == COUNTS[name]


def test_text_labels_and_sparse_ids_of_cora(build):
    build("cora_linqs")
    with hopfeed.serve("cora_linqs", format="numpy") as data:
        assert (data.num_classes, data.x.shape) == (7, (2708, 1433))
        assert data.class_names()[data.y[data.lookup([31336])][0]] == "Neural_Networks"
        assert data.original_ids(data.edge_index[:, 0]).tolist() == [1033, 35]


def test_bitcoin_times_keep_every_digit_and_order_the_edges(build):
    build("bitcoin_otc")
    table = np.loadtxt("soc-sign-bitcoinotc.csv.gz", delimiter=",")
    with hopfeed.serve("bitcoin_otc", format="numpy") as data:
        assert np.array_equal(np.stack([data.rating[:], data.time[:]], 1), table[:, 2:])
        [batch] = hopfeed.NeighborLoader(data, [-1], data.lookup([35]))
        assert batch.time.tolist() == sorted(table[table[:, 1] == 35, 3])


def test_repeated_messages_coalesce_to_the_first(build):
    assert counts(build("collegemsg", "--coalesce", "--reduce=time=min")) == [1899, 59835 - 39539]
    rows = np.loadtxt("CollegeMsg.txt", skiprows=1, dtype=np.int64)
    first = np.sort(np.unique(rows[:, :2], axis=0, return_index=True)[1])
    stored = read_store("collegemsg")["node/to/node"]
    assert np.array_equal(stored["edge_index"].T + 1, rows[first, :2])
    assert np.array_equal(stored["time"], rows[first, 2])


def test_loops_of_slashdot(build):
    assert counts(build("slashdot", "--self-loops=remove"))[1] == 948464 - 78303
    assert counts(build("slashdot", "--self-loops=add"))[1] == 948464 - 78303 + 82168


def test_isolated_and_unlabelled_nodes_of_citeseer(build):
    assert build("citeseer")["edge_types"][0]["degree_histogram"][0] == "48"
    assert Counter(read_store("citeseer")["node"]["y"].tolist())[-1] == 15


def test_weights_of_netscience(build):
    assert build("netscience")["edge_types"][0]["degree_histogram"][0] == "128"
    entries = np.loadtxt("netscience.mtx", comments="%")[1:]
    with hopfeed.serve("netscience", format="numpy") as data:
        assert np.array_equal(data.edge_weight[:2742], entries[:, 2].astype(np.float32))
        assert np.array_equal(data.original_ids(data.edge_index[:, :2742]).T, entries[:, 1::-1])


def test_the_hub_of_acm(build):
    assert build("acm")["edge_types"][2]["max_degree"] == "1841"
