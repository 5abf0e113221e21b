"""`hopfeed cluster`, and when `ClusterData` goes by the column that it writes."""

import json
import shutil

import hetero_support
import hopfeed
import numpy as np
import pytest
from bucket_support import fails, once_for_both_backends, succeeds
from hopfeed import ClusterData, ClusterLoader
from sampling_support import epoch, once
from subgraph_support import planted
from support import cli, with_engine

pytestmark = once

GRAPH, BLOCKS = planted(blocks=12, size=250)


@pytest.fixture(scope="module")
def unclustered(tmp_path_factory):
    path = tmp_path_factory.mktemp("planted") / "planted"
    hopfeed.build(GRAPH, path, partitions=3)
    return path


@pytest.fixture
def store(unclustered, tmp_path):
    return shutil.copytree(unclustered, tmp_path / "planted")


def stored_parts(store):
    with hopfeed.open(store, format="numpy") as data:
        return np.concatenate([nodes.cluster[:] for nodes in data.node_stores])


def parts_of(clusters):
    partition = clusters.partition
    in_order = np.arange(len(clusters)).repeat(np.diff(partition.partptr))
    return in_order[np.argsort(partition.node_perm)]


def goes_by_column(clusters):
    return "/cluster" in ClusterLoader(clusters).state_dict()["settings"]["cluster_attr"]


def version_of(store):
    return json.loads(succeeds("info", store, "--json"))["version"]


def test_planted_blocks_are_recovered(store):
    succeeds("cluster", store, "--parts=12")
    parts = stored_parts(store)
    assert parts.dtype == np.int32
    overlaps = np.bincount(parts * 12 + BLOCKS, minlength=144).reshape(12, 12)
    assert sorted(overlaps.argmax(1)) == list(range(12))
    assert overlaps.max(1).sum() > 0.98 * len(parts)


@pytest.mark.parametrize("count", [1, 2, 7, 50, 700, 3000])
def test_parts_are_balanced_and_the_same_at_any_threads_and_on_the_server(count, store):
    with with_engine(store, format="numpy") as data:
        worked_out = parts_of(ClusterData(data, count))
    for threads in (1, 3):
        succeeds("cluster", store, f"--parts={count}", f"--threads={threads}", "--overwrite")
        assert np.array_equal(stored_parts(store), worked_out)
    sizes, even = np.bincount(worked_out, minlength=count), 3000 / count
    assert np.abs(sizes - even).max() <= max(0.04 * even, 1)


def test_the_column_is_used_where_it_has_as_many_parts(store):
    with with_engine(store, format="numpy") as data:
        expected = {count: epoch(ClusterData(data, count)) for count in (5, 6, 7)}
    succeeds("cluster", store, "--parts=6")
    with with_engine(store, format="numpy") as data:
        for count, batches in expected.items():
            clusters = ClusterData(data, count)
            assert goes_by_column(clusters) == (count == 6)
            assert epoch(clusters, without=["cluster"]) == batches
        assert goes_by_column(ClusterData(hopfeed.transforms.ToUndirected()(data), 6))
        # The column has seen the held-out links.
        train, *_ = hopfeed.transforms.RandomLinkSplit()(data)
        assert not goes_by_column(ClusterData(train, 6))


def test_all_node_types_share_the_parts(tmp_path):
    store = hetero_support.build(hetero_support.SOURCE, tmp_path / "typed")
    with with_engine(store, format="numpy") as data:
        worked_out = parts_of(ClusterData(data, 4))
    succeeds("cluster", store, "--parts=4")
    assert np.array_equal(stored_parts(store), worked_out)
    assert np.abs(np.bincount(worked_out) - 33).max() <= 1
    with with_engine(store, format="numpy") as data:
        assert goes_by_column(ClusterData(data, 4))
        del data["author"]
        assert not goes_by_column(clusters := ClusterData(data, 4))
        assert np.abs(np.diff(clusters.partition.partptr) - 18).max() <= 1


def test_nodes_that_are_appended_later_are_in_no_stored_part(tmp_path):
    ring = "".join(f"n{node},n{(node + 1) % 40}\n" for node in range(40))
    (tmp_path / "first.csv").write_text(f"src,dst\n{ring}")
    (tmp_path / "later.csv").write_text("src,dst\nn0,new\nnew,newer\n")
    store = tmp_path / "ring"
    succeeds("build", store, f"--edges={tmp_path / 'first.csv'}")
    succeeds("cluster", store, "--parts=2")
    before = stored_parts(store).tolist()
    succeeds("append", store, f"--edges={tmp_path / 'later.csv'}")
    assert stored_parts(store).tolist() == [*before, -1, -1]
    with with_engine(store, format="numpy") as data:
        worked_out = parts_of(ClusterData(data, 2))
        assert np.bincount(worked_out).tolist() == [21, 21]
        with pytest.raises(hopfeed.ArgumentError, match=r"cluster_attr.*-1"):
            ClusterData(data, 2, cluster_attr="cluster")
    succeeds("cluster", store, "--parts=2", "--overwrite")
    assert np.array_equal(stored_parts(store), worked_out)


def test_bad_input_is_named_and_changes_nothing(store, tmp_path):
    for flags in (["--parts=3001"], ["--parts=0"], ["--parts=many"], []):
        done = cli("cluster", store, *flags)
        assert done.returncode in (1, 2)
        assert "--parts" in done.stderr
    assert "absent" in fails("cluster", tmp_path / "absent", "--parts=2")
    first = version_of(store)
    succeeds("cluster", store, "--parts=2")
    assert "--overwrite" in fails("cluster", store, "--parts=3")
    assert (int(version_of(store)), stored_parts(store).max()) == (int(first) + 1, 1)


def test_a_shard_alone_is_refused(store, tmp_path):
    succeeds("shard", store, "--shard=0", "--shards=3", f"--to={tmp_path / 'shard'}")
    assert "panicked" not in fails("cluster", tmp_path / "shard", "--parts=2")


@once_for_both_backends
def test_a_store_in_a_bucket_gets_the_same_column(bucket, store):
    hopfeed.build(GRAPH, url := bucket.url("planted"), partitions=3)
    for each in (url, store):
        succeeds("cluster", each, "--parts=5")
    assert np.array_equal(stored_parts(url), stored_parts(store))
