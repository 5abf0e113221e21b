"""Replicas, shards and buckets take up a new version without a restart."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pytest
from bucket_support import once_for_both_backends
from fault_support import connect, until_used
from shard_support import SHARDS, Group, copy_shards
from support import check_batch, cli, contents, eventually, random_graph
from version_support import FIRST, MORE, SECOND, epoch, loader_of

pytestmark = once_for_both_backends


@pytest.fixture
def path(tmp_path):
    hopfeed.build(FIRST, tmp_path / "g", partitions=4)
    return tmp_path / "g"


def local_epoch(path, version):
    with hopfeed.open(path, version=version, format="numpy", threads=1) as data:
        return epoch(data)


@pytest.mark.parametrize("order", [1, -1])
def test_a_replica_that_is_behind_is_passed_over(path, start, tmp_path, order):
    copy = shutil.copytree(path, tmp_path / "copy/g")
    ahead, behind = start(path), start(copy)
    servers = [ahead, behind][::order]
    old = until_used(connect(*servers), *servers)
    state = loader_of(old).state_dict()
    hopfeed.append(path, MORE)
    expected = local_epoch(path, 2)
    for new in (old.refresh(), connect(*servers), connect(*servers, version=2)):
        assert (new.version, epoch(new)) == (2, expected)
        assert new.lookup([69]).tolist() == [69]
    with hopfeed.History(new, "h", 1) as history:
        history.write([69], [[1]])
        assert history[69] == 1
    assert connect(*servers, checkpoint=state).version == 1
    with pytest.raises(hopfeed.GraphChangedError, match="version 3"):
        connect(*servers, version=3)

    # Now only the replica that is behind has the first version.
    cli("compact", path, "--keep=1").check_returncode()
    assert connect(*servers).version == 2
    assert epoch(connect(*servers, version=1)) == local_epoch(copy, 1)
    assert connect(*servers, checkpoint=state).version == 1

    hopfeed.append(copy, MORE)
    ahead.kill()
    assert epoch(new) == expected


def test_a_replica_of_another_store_is_not_taken_for_one_that_is_behind(path, start, tmp_path):
    hopfeed.append(path, MORE)
    hopfeed.build(random_graph(60, 400, seed=5), tmp_path / "other/g")
    servers = [start(path), start(tmp_path / "other/g")]
    with pytest.raises(hopfeed.GraphChangedError, match="different data"):
        connect(*servers)
    hopfeed.append(tmp_path / "other/g", MORE)
    with pytest.raises(hopfeed.GraphChangedError, match="different data"):
        connect(*servers)


def test_a_restarted_server_opens_a_views_version_again(path, start):
    server = start(path)
    data = server.connect()
    data.w = np.arange(400.0)
    expected = epoch(data, weight_attr="w")
    server.kill()
    hopfeed.append(path, MORE)
    cli("compact", path).check_returncode()
    server = start(path, port=server.port)
    assert epoch(data, weight_attr="w") == expected
    server.kill()
    cli("compact", path, "--keep=1").check_returncode()
    start(path, port=server.port)
    with pytest.raises(hopfeed.GraphChangedError, match=r"version 1.* 2"):
        epoch(data)


@pytest.mark.parametrize("has_copies", [False, True])
def test_shards_take_up_appends_and_compactions(path, tmp_path, has_copies):
    def publish():
        return copy_shards([path], tmp_path / "copies") if has_copies else [[path]] * 3

    with Group(publish(), "--reload-interval=100ms", "--threads=1") as group:
        old = connect(*group.wait_for("serving").shards)
        hopfeed.append(path, MORE)
        if has_copies:
            flags = ("--shard=0", "--shards=3", f"--to={tmp_path / 'copies/0/g'}")
            cli("shard", path, *flags).check_returncode()
            # The last shard alone has learnt of the version from its peer by then.
            for shards in (group.shards, group.shards[-1:]):
                with pytest.raises(hopfeed.UnavailableError, match="same files of version 2"):
                    connect(*shards, timeout=4, version=1).refresh()
            with pytest.raises(hopfeed.UnavailableError, match="connect with version=1"):
                connect(*group.shards, timeout=4)
        publish()
        new = old.refresh()
        assert epoch(old) == local_epoch(path, 1)
        assert np.array_equal(new.x[:], SECOND["x"])

        batches = []
        for step, batch in enumerate(loader_of(new, prefetch=0)):
            batches += contents([batch])
            if step == 2:
                cli("compact", path).check_returncode()
                publish()
                hopfeed.append(path, MORE)
                publish()
                third = old.refresh()
        assert batches == local_epoch(path, 2)
        assert epoch(third) == local_epoch(path, 3)
        assert epoch(connect(*group.shards, version=1)) == local_epoch(path, 1)


def test_a_bucket_is_appended_to_under_a_server_and_an_engine(bucket, path, start):
    url = bucket.put_folder("g", path)
    server = start(url)
    with server.connect() as served, hopfeed.open(url, format="numpy", threads=1) as local:
        assert [hopfeed.append(url, MORE, name="day") for _ in range(2)] == [2, 2]
        views = [served.refresh(), local.refresh()]
        cli("compact", url, "--keep=1").check_returncode()
        for old, new in zip((served, local), views, strict=True):
            with new, new.refresh() as compacted:
                assert epoch(old) == local_epoch(path, 1)
                assert epoch(new) == epoch(compacted)
                for batch in loader_of(compacted):
                    check_batch(SECOND, batch)
    with pytest.raises(hopfeed.GraphChangedError, match=r"version 1.* 2"):
        hopfeed.open(url, version=1)


def test_shards_take_up_versions_from_a_bucket(bucket, path, tmp_path):
    url = bucket.put_folder("g", path)
    with Group([[url, f"--cache-dir={tmp_path / str(at)}"] for at in range(SHARDS)]) as group:
        old = connect(*group.wait_for("serving").shards)
        for store in (url, path):
            hopfeed.append(store, MORE)
        new = old.refresh()
        assert (new.version, epoch(new)) == (2, local_epoch(path, 2))
        cli("compact", url).check_returncode()
        for store in (url, path):
            hopfeed.append(store, MORE)
        assert epoch(new.refresh()) == local_epoch(path, 3)
        assert [epoch(old), epoch(new)] == [local_epoch(path, version) for version in (1, 2)]


def test_hot_rows_are_those_of_each_views_version(path):
    changed = {name: FIRST[name][::-1].copy() for name in FIRST if len(FIRST[name]) == 60}
    with Group([[path]] * SHARDS, "--hot-rows=1MiB", "--relay", "--threads=1") as group:
        views = [connect(*group.wait_for("hot_row_bytes").shards)]
        hopfeed.append(path, {"nodes": changed | {"n_id": np.arange(60)}}, update=True)
        views.append(views[0].refresh())
        assert np.array_equal(views[1].x[:], changed["x"])
        hopfeed.append(path, MORE)
        cli("compact", path).check_returncode()
        views.append(views[0].refresh())
        expected = [local_epoch(path, version) for version in (1, 2, 3)]

        def copies_were_made_again():
            assert [epoch(view) for view in views] == expected
            counts = (sum("of hot rows are here" in line for line in s.lines) for s in group.shards)
            return all(count > 1 for count in counts)

        eventually(copies_were_made_again)
        assert [epoch(view) for view in views] == expected


@pytest.mark.parametrize("pattern", ["manifest.json", "append2*"])
def test_an_earlier_version_is_not_passed_off_as_the_newest(path, start, pattern):
    server = start(path, "--reload-interval=off")
    old = connect(server, timeout=3)
    hopfeed.append(path, MORE)
    [lost] = path.glob(pattern)
    aside = lost.rename(path.parent / "aside")
    with pytest.raises(hopfeed.UnavailableError, match=f"newest version.*{lost.name}"):
        old.refresh()
    with pytest.raises(hopfeed.UnavailableError, match=f"version 2.*{lost.name}"):
        connect(server, version=2, timeout=3)
    with pytest.raises(hopfeed.UnavailableError, match=f"{lost.name}.*connect with version=1"):
        connect(server, timeout=3)
    assert connect(server, checkpoint=loader_of(old).state_dict()).version == 1
    data = connect(server, version=1)
    assert data.version == 1
    with ThreadPoolExecutor() as script:
        refreshing = script.submit(data.refresh)
        expected = epoch(data)
        assert not refreshing.done()
        aside.rename(lost)
        assert refreshing.result().version == 2
    assert expected == local_epoch(path, 1)


def test_a_replica_that_can_read_its_store_says_what_is_newest(path, start, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy/g")
    data = connect(start(copy), start(path))
    (copy / "manifest.json").rename(tmp_path / "aside")
    assert data.refresh().version == 1


def test_unless_another_has_seen_a_later_version(path, start, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy/g")
    data = connect(start(copy), start(path, "--reload-interval=off"), timeout=3)
    hopfeed.append(path, MORE)
    next(path.glob("append2*")).unlink()
    with pytest.raises(hopfeed.UnavailableError, match="append2"):
        data.refresh()


def test_a_group_says_that_its_shards_differ_in_the_newest_version(path, tmp_path):
    for _ in range(2):
        hopfeed.append(path, MORE)
    copies = copy_shards([path], tmp_path / "copies")
    cli("compact", path).check_returncode()
    copies[0] = copy_shards([path], tmp_path / "compacted")[0]
    with Group(copies, "--threads=1") as group:
        data = connect(*group.wait_for("serving").shards, version=2, timeout=5)
        with pytest.raises(hopfeed.UnavailableError, match="same files of version 3"):
            data.refresh()
