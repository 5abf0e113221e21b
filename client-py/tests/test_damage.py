"""A replica whose store is damaged gives no wrong batch, and the client goes to another."""

import json
import shutil

import hopfeed
import pytest
from fault_support import connect, digests, loader_of, until_used


@pytest.fixture
def copy(wide_store, tmp_path):
    return shutil.copytree(wide_store, tmp_path / wide_store.name)


def file_of_x(store):
    [nodes] = json.loads((store / "manifest.json").read_text())["node_types"]
    [x] = (column for column in nodes["columns"] if column["name"] == "x")
    return store / x["parts"][0]["path"]


def zero_first_rows(store):
    with file_of_x(store).open("r+b") as file:
        file.write(bytes(1 << 20))


def test_an_epoch_goes_on_at_the_whole_replica(start, wide_store, copy, caplog):
    whole, damaged = start(wide_store), start(copy)
    quiet = digests(loader_of(whole.connect()))
    loader = loader_of(until_used(connect(damaged, whole), damaged, whole))
    assert digests(loader, {3: lambda: zero_first_rows(copy)}) == quiet
    assert loader.stats.failovers
    assert file_of_x(copy).name in caplog.text


def test_a_lone_server_names_the_damaged_file(start, copy):
    loader = loader_of(start(copy).connect())
    zero_first_rows(copy)
    with pytest.raises(hopfeed.ServerError, match=f"{file_of_x(copy).name}.* is damaged"):
        next(iter(loader))
    with pytest.raises(hopfeed.ServerError, match=r"did not start.*its checksum is wrong"):
        hopfeed.serve(copy)
