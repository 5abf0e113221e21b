"""`hopfeed.embed`, which needs neither PyTorch Frame nor pandas."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch

NOTES = [None, "", *(f"größe {'x' * (number % 7)} {number}" for number in range(98))]
TEXTS = [each or "" for each in NOTES]
SPEC = """
[nodes.post]
file = "posts.parquet"
id = false
stypes = { note = "text_embedded", title = "text_embedded", stars = "numerical" }
"""


def vectors(texts):
    return np.array([[len(each), sum(each.encode()), 1, 2] * 4 for each in texts], np.float32)


class Counting:
    """It is interrupted once it has been given `most` texts."""

    def __init__(self, most=None):
        self.calls, self._most = [], most

    def __call__(self, texts):
        if self._most is not None and self.count >= self._most:
            raise KeyboardInterrupt
        self.calls.append(texts)
        return vectors(texts)

    @property
    def count(self):
        return sum(map(len, self.calls))


def write_spec(folder, notes=NOTES):
    columns = {"note": notes, "title": notes[::-1], "stars": [1.0] * len(notes)}
    schema = pa.schema({"note": pa.string(), "title": pa.string(), "stars": pa.float32()})
    parquet.write_table(pa.table(columns, schema), folder / "posts.parquet")
    (folder / "graph.toml").write_text(SPEC)
    return folder / "graph.toml"


@pytest.fixture
def posts(tmp_path):
    hopfeed.build(write_spec(tmp_path), tmp_path / "store", partitions=2)
    return tmp_path / "store"


def check_embedded(store, texts=TEXTS, function=vectors):
    with hopfeed.open(store, format="numpy") as data:
        frame = data["post"].tf[:]
        assert list(frame) == ["stars", "note", "title"]
        assert np.array_equal(frame["note"], function(texts))
        assert np.array_equal(frame["title"], function(texts[::-1]))
    assert not list(store.parent.glob(".*"))


def test_text_is_embedded_once_and_in_batches(posts, monkeypatch):
    monkeypatch.setattr("hopfeed._program.text_parts._PART_BYTES", 2000)
    monkeypatch.setattr("hopfeed._program.text_parts._READ_ROWS", 40)
    function = Counting()
    for _ in range(2):
        hopfeed.embed(posts, function, 16)
    assert list(map(len, function.calls)) == ([16] * 6 + [4]) * 2
    check_embedded(posts)
    hopfeed.embed(posts, lambda texts: torch.from_numpy(-vectors(texts)).double(), overwrite=True)
    check_embedded(posts, function=lambda texts: -vectors(texts))


def test_text_without_embeddings_is_refused_or_left_out(posts):
    with hopfeed.open(posts, format="numpy") as data:
        uses = [lambda: hopfeed.NeighborLoader(data, []), lambda: data.col_stats]
        for use in [*uses, lambda: data["post"].tf[0]]:
            with pytest.raises(hopfeed.ArgumentError, match=r"'note', 'title'.*hopfeed\.embed"):
                use()
        data["post"].tf = data["post"].tf.drop("note", "title")
        assert list(next(iter(hopfeed.NeighborLoader(data, [])))["post"].tf) == ["stars"]


def test_only_tensors_need_pytorch_frame(posts, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_frame", None)
    hopfeed.embed(posts, vectors)
    check_embedded(posts)
    with hopfeed.open(posts, format="torch") as data:
        with pytest.raises(hopfeed.ArgumentError, match="needs PyTorch Frame"):
            hopfeed.NeighborLoader(data, [])
        assert len(hopfeed.NeighborLoader(data, [], node_columns=[])) == 100


def test_a_dict_chooses_columns_in_any_order(posts):
    function = Counting()
    with pytest.raises(
        hopfeed.NotFoundError, match=r"'stars', which is no column of text.*post/note"
    ):
        hopfeed.embed(posts, {"note": function, "stars": function})
    hopfeed.embed(posts, {"title": SimpleNamespace(text_embedder=function, batch_size=60)})
    assert list(map(len, function.calls)) == [60, 40]
    hopfeed.embed(posts, {("post", "note"): vectors})
    check_embedded(posts)


KILLED = """
import os, signal, sys
import hopfeed
from hopfeed._program import text_parts

text_parts._PART_SECONDS, calls = 0, []

def vectors(texts):
    calls.append(texts)
    if len(calls) == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    return [[len(each), sum(each.encode()), 1, 2] * 4 for each in texts]

hopfeed.embed(sys.argv[1], vectors, 20, work_dir=sys.argv[2])
"""


def test_a_killed_run_is_resumed(posts, tmp_path):
    work = tmp_path / "work"
    assert subprocess.run([sys.executable, "-c", KILLED, posts, work]).returncode == -signal.SIGKILL
    function = Counting()
    hopfeed.embed(posts, function, 25, work_dir=work)
    # A few texts of each of the seven parts show that the function is the same.
    assert list(map(len, function.calls)) == [4] * 7 + [25, 25, 10]
    check_embedded(posts)
    assert not list(work.iterdir())


def test_parts_of_another_function_are_refused_and_kept(posts):
    with pytest.raises(KeyboardInterrupt):
        hopfeed.embed(posts, Counting(most=50), 10)
    for other in (lambda texts: vectors(texts)[:, ::-1], lambda texts: vectors(texts)[:, :3]):
        with pytest.raises(hopfeed.ArgumentError, match="an earlier run left other embeddings"):
            hopfeed.embed(posts, other)
    hopfeed.embed(posts, function := Counting())
    assert function.count == 4 + 150
    check_embedded(posts)


@pytest.mark.parametrize("changes", [False, True])
def test_the_same_build_keeps_the_parts_of_the_same_text(changes, tmp_path):
    spec, store = write_spec(tmp_path), tmp_path / "store"
    with pytest.raises(KeyboardInterrupt):
        hopfeed.build(spec, store, text_embedder=Counting(most=100))
    # The same bytes, with another boundary between two rows.
    texts = [*TEXTS[:2], TEXTS[2][:-1], TEXTS[2][-1] + TEXTS[3], *TEXTS[4:]] if changes else TEXTS
    write_spec(tmp_path, [None, *texts[1:]])
    hopfeed.build(spec, store, text_embedder=(function := Counting()))
    assert function.count == (200 if changes else 4 + 100)
    check_embedded(store, texts)
    with pytest.raises(hopfeed.BuildError, match="overwrite=True"):
        hopfeed.build(spec, store, text_embedder=vectors)


def test_an_old_store_stays_until_all_text_of_the_new_is_embedded(tmp_path):
    store = tmp_path / "store"
    hopfeed.build(write_spec(tmp_path), store, text_embedder=vectors)
    old, spec = (
        {each: each.read_bytes() for each in store.iterdir()},
        write_spec(tmp_path, TEXTS[::-1]),
    )
    with pytest.raises(hopfeed.BuildError, match="overwrite=True"):
        hopfeed.build(spec, store, text_embedder=Counting(most=0))
    copies = {"tf.embedding.nose": "int8"}
    with pytest.raises(hopfeed.NotFoundError, match=r"quantize names .*post/tf\.embedding\.note"):
        hopfeed.build(spec, store, overwrite=True, text_embedder=Counting(most=0), quantize=copies)
    with pytest.raises(KeyboardInterrupt):
        hopfeed.build(spec, store, overwrite=True, text_embedder=Counting(most=100))
    assert {each: each.read_bytes() for each in store.iterdir()} == old
    hopfeed.build(spec, store, overwrite=True, text_embedder=vectors)
    check_embedded(store, TEXTS[::-1])
    assert len(list(store.iterdir())) == len(old)


def test_a_build_quantizes_the_embeddings_that_it_adds(tmp_path):
    copies = {"tf.embedding.note": "bfloat16:only"}
    hopfeed.build(write_spec(tmp_path), tmp_path / "store", text_embedder=vectors, quantize=copies)
    with hopfeed.open(tmp_path / "store", format="numpy") as data:
        [batch] = hopfeed.NeighborLoader(data, [], batch_size=100)
    expected = torch.from_numpy(vectors(TEXTS)).bfloat16().float().numpy()
    assert not np.array_equal(expected, vectors(TEXTS))
    np.testing.assert_array_equal(batch["post"].tf["note"], expected, strict=True)


def test_a_table_without_rows_gets_the_functions_width(tmp_path):
    hopfeed.build(write_spec(tmp_path, []), tmp_path / "store", text_embedder=vectors)
    with hopfeed.open(tmp_path / "store", format="numpy") as data:
        assert data.col_stats["post"]["note"] == {"EMB_DIM": 16}


def test_what_the_function_returns_is_checked(posts):
    for function, problem in [
        (lambda texts: vectors(texts)[1:], r"the shape \[59, 16\], not \[60, width\]"),
        (lambda texts: vectors(texts)[:, 0], r"the shape \[60\]"),
        (lambda texts: vectors(texts) * np.nan, "NaN or an infinity"),
        (lambda texts: {"embeddings": vectors(texts)}, "a dict that is no array of numbers"),
        (lambda texts: [[0.5] * len(each) for each in texts], "a list that is no array"),
        (lambda texts: np.ones((len(texts), len(texts))), r"the shape \[40, 40\], not \[40, 60\]"),
        ("a model's name", "text_embedder is a function"),
    ]:
        with pytest.raises(hopfeed.ArgumentError, match=problem):
            hopfeed.embed(posts, function, 60)


def test_two_runs_do_not_share_a_work_folder(posts):
    def starts_another(texts):
        with pytest.raises(hopfeed.ArgumentError, match="another process is embedding"):
            hopfeed.embed(posts, vectors)
        return vectors(texts)

    hopfeed.embed(str(Path(posts, "..", posts.name)), starts_another)
    check_embedded(posts)


def test_text_that_changes_meanwhile_gets_no_embeddings(posts):
    def rebuilds(texts):
        hopfeed.build(write_spec(posts.parent, NOTES[::-1]), posts, overwrite=True)
        return vectors(texts)

    with pytest.raises(hopfeed.BuildError, match="changed meanwhile"):
        hopfeed.embed(posts, {"note": rebuilds})
