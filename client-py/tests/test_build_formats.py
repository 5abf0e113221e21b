"""Every input format gives the same store, as pyarrow, numpy and scipy write it."""

import gzip
import io
import struct
from functools import partial
from pathlib import Path

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from format_support import assert_same, build, digests, original_edges, parquet, refusal, served
from support import needs_pyg, unnumbered

RING = np.array([[0, 1, 2], [1, 2, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ring.npy", RING)


def sparse_graph(nodes=60, edges=300):
    """Its floats are quarters, which text holds exactly."""
    rng = np.random.default_rng(0)
    ids = rng.choice(2**62, nodes, replace=False)
    return {
        "ids": ids,
        "x": np.float32(rng.integers(-99, 99, (nodes, 3)) / 4),
        "ends": ids[rng.integers(0, nodes, (2, edges))],
        "w": np.float32(rng.integers(0, 99, edges) / 4),
    }


def npy(array):
    saved = io.BytesIO()
    np.save(saved, array)
    return saved.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def two_frames(compress, content):
    """As `cat a.gz b.gz` and parallel compressors give."""
    return compress(content[:100]) + compress(content[100:])


def ipc(new_writer, path, table, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=50)


def parts(path, table):
    for number, start in enumerate(range(0, len(table), 25)):
        parquet(f"{path}/part-{number}.parquet", table.slice(start, 25))


def csv(compress, path, table):
    text = io.BytesIO()
    pa.csv.write_csv(table, text)
    Path(path).write_bytes(compress(text.getvalue()))


def as_tables(write, graph):
    """The files have no extension, because a format is known by its content."""
    features = {f"f{at}": values for at, values in enumerate(graph["x"].T)}
    write("nodes", pa.table({"id": graph["ids"]} | features))
    write("edges", pa.table({"src": graph["ends"][0], "dst": graph["ends"][1], "w": graph["w"]}))
    return "--edges=edges --nodes=nodes --node-column=x=f0..f2 --edge-column=w=w"


def array_flags(pattern):
    ends, ids, x, w = map(pattern.format, ("ends", "ids", "x", "w"))
    return f"--edges={ends} --nodes={ids} --node-column=x={x} --edge-column=w={w}"


def as_arrays(suffix, compress, graph, order="C", endian="<"):
    for name, array in graph.items():
        content = npy(array.astype(array.dtype.newbyteorder(endian), order))
        Path(name + suffix).write_bytes(compress(content))
    return array_flags("{}" + suffix)


def as_archive(save, graph):
    save("graph.npz", **{name: np.asfortranarray(array) for name, array in graph.items()})
    return array_flags("graph.npz/{}")


TABLE_WRITERS = {
    f"parquet-{codec}": partial(parquet, compression=codec)
    for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd")
} | {
    "parquet-row-groups": partial(parquet, row_group_size=7),
    "parquet-v2-pages": partial(parquet, data_page_version="2.0", use_dictionary=False),
    "parquet-parts": parts,
    "arrow-file": partial(ipc, pa.ipc.new_file),
    "arrow-file-lz4": partial(ipc, pa.ipc.new_file, compression="lz4"),
    "arrow-stream": partial(ipc, pa.ipc.new_stream),
    "arrow-stream-zstd": partial(ipc, pa.ipc.new_stream, compression="zstd"),
    "csv": partial(csv, bytes),
    "csv-gzip": partial(csv, gzip.compress),
    "csv-zstd": partial(csv, zstd),
}
# Each writes a graph and returns the flags that build it.
FORMATS = {name: partial(as_tables, write) for name, write in TABLE_WRITERS.items()} | {
    "npy": partial(as_arrays, ".npy", bytes),
    "npy-gzip": partial(as_arrays, ".npy.gz", gzip.compress),
    "npy-zstd": partial(as_arrays, ".npy.zst", zstd),
    "npy-gzip-fortran": partial(as_arrays, ".npy.gz", gzip.compress, order="F"),
    "npy-zstd-fortran-big-endian": partial(as_arrays, ".npy.zst", zstd, order="F", endian=">"),
    "npy-gzip-frames": partial(as_arrays, ".npy.gz", partial(two_frames, gzip.compress)),
    "npy-zstd-frames": partial(as_arrays, ".npy.zst", partial(two_frames, zstd)),
    "npz": partial(as_archive, np.savez),
    "npz-compressed": partial(as_archive, np.savez_compressed),
}


@pytest.fixture(scope="module")
def checked_digests(tmp_path_factory):
    """Of a store that was compared with the graph value by value."""
    graph = sparse_graph()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reference"))
        info = build(FORMATS["npy"](graph))
        with hopfeed.serve("g", format="numpy") as data:
            assert data.lookup(graph["ids"]).tolist() == list(range(data.num_nodes))
            assert original_edges(data) == graph["ends"].tolist()
            assert_same(data.x, graph["x"])
            assert_same(data.w, graph["w"])
    return digests(info)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_digests(format, checked_digests):
    assert digests(build(FORMATS[format](sparse_graph()))) == checked_digests


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("parquet-row-groups", "edges"),
        ("parquet-parts", "edges/part-3.parquet"),
        ("arrow-file-lz4", "edges"),
        ("arrow-stream", "edges"),
        ("csv-gzip", "edges"),
        ("csv-zstd", "edges"),
        ("npy-gzip", "ends.npy.gz"),
        ("npy-zstd-fortran-big-endian", "x.npy.zst"),
        ("npz-compressed", "graph.npz"),
    ],
)
def test_a_file_cut_short_is_refused(format, name):
    flags = FORMATS[format](sparse_graph())
    whole = Path(name).read_bytes()
    for length in [0, 3, *range(9, len(whole), len(whole) // 8), len(whole) - 5, len(whole) - 1]:
        Path(name).write_bytes(whole[:length])
        assert name in refusal(flags), length


def test_an_arrow_stream_cut_between_batches_is_refused():
    batch = pa.record_batch({"src": RING[0], "dst": RING[1]})
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
        Path("edges.arrows").write_bytes(sink.getvalue())
    assert "edges.arrows" in refusal("--edges=edges.arrows")


def marked_big_endian(content):
    """pyarrow leaves `Schema.endianness` out. This points its slot at a 1, which is `Big`."""
    content = bytearray(content)

    def number(format, at):
        return struct.unpack_from(format, content, at)[0]

    def slot(table, field):
        return table - number("<i", table) + 4 + 2 * field

    # The schema is a field of a file's footer, and of a stream's first message.
    start, field = 8, 2
    if content.startswith(b"ARROW1"):
        start, field = len(content) - 10 - number("<i", len(content) - 10), 1
    root = start + number("<I", start)
    reference = root + number("<H", slot(root, field))
    schema = reference + number("<I", reference)
    one = next(at for at in range(schema, len(content), 2) if number("<H", at) == 1)
    struct.pack_into("<H", content, slot(schema, 0), one - schema)
    return bytes(content)


@pytest.mark.parametrize(
    ("new_writer", "new_reader"),
    [(pa.ipc.new_file, pa.ipc.open_file), (pa.ipc.new_stream, pa.ipc.open_stream)],
)
def test_arrow_from_a_big_endian_machine_is_refused(new_writer, new_reader):
    ends = {"src": RING[0].byteswap(), "dst": RING[1].byteswap()}
    ipc(new_writer, "edges", pa.table(ends, metadata={"its length": "is the 1"}))
    Path("edges").write_bytes(marked_big_endian(Path("edges").read_bytes()))
    assert new_reader("edges").read_all()["dst"].to_pylist() == RING[1].tolist()
    assert "big-endian" in refusal("--edges=edges")


def test_a_key_that_an_archive_lacks_is_answered_with_its_keys():
    np.savez("graph.npz", edge_index=RING, features=np.zeros(3))
    message = refusal("--edges=graph.npz/edges")
    assert "edge_index" in message
    assert "features" in message


@pytest.mark.parametrize("format", ["parquet-row-groups", "npy-gzip-fortran"])
def test_memory_and_threads_do_not_change_the_store(format):
    graph = sparse_graph(nodes=2000, edges=6000)
    graph["ends"][1, ::3] = graph["ids"][17]
    flags = f"{FORMATS[format](graph)} --undirected --multigraph --partitions=3"
    manifests = set()
    for resources in ("", "--memory=64KB --threads=1", "--memory=64KB --threads=3"):
        build(f"{flags} {resources}")
        manifests.add(unnumbered(Path("g/manifest.json").read_bytes()))
    assert len(manifests) == 1


def column_flags(format, values):
    if format == "npy":
        np.save("v.npy", values)
        return "--edges=ring.npy --node-column=v=v.npy"
    parquet("v.parquet", {"id": [0, 1, 2], "v": values})
    return "--edges=ring.npy --nodes=v.parquet --node-column=v=v"


@pytest.mark.parametrize("format", ["npy", "parquet"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.float64([0.1, 1e-7, -65504]), "float16"),
        (np.float64([np.nan, -np.inf, 1e-60]), "float32"),
        (np.float32([-3, 0, 2**31]), "int64"),
        (np.int64([0, 255, 7]), "uint8"),
        (np.int64([0, 1, 1]), "bool"),
        (np.bool_([True, False, True]), "float32"),
    ],
)
def test_dtype_converts_as_numpy_does(format, values, dtype):
    with served(f"{column_flags(format, values)} --dtype=v={dtype}") as data:
        assert_same(data.v, values.astype(dtype))


@pytest.mark.parametrize("format", ["npy", "parquet"])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (70000.0, "float16"),
        (256, "uint8"),
        (-1, "uint64"),
        (0.5, "int32"),
        (np.nan, "int64"),
        (2.0**63, "int64"),
        (2, "bool"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_row(format, value, dtype):
    message = refusal(f"{column_flags(format, np.array([0, 1, value]))} --dtype=v={dtype}")
    assert f"v.{format}" in message
    assert "index 2" in message
    assert ("NaN" if value is np.nan else dtype) in message


def matrix_market(matrix, **options):
    reason = "scipy is not installed"
    sparse = pytest.importorskip("scipy.sparse", reason=reason)
    mmwrite = pytest.importorskip("scipy.io", reason=reason).mmwrite
    mmwrite("m.mtx", sparse.coo_matrix(matrix), comment="a graph", **options)
    return "--edges=m.mtx"


# The last node has no edges, so only the header tells of it.
GENERAL = np.array([[0, 2, 0, 0], [0, 3, 4, 0], [5, 0, 0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("field", ["real", "integer", "pattern"])
def test_matrix_market_gives_its_matrix(symmetry, field):
    matrix = GENERAL + GENERAL.T if symmetry == "symmetric" else GENERAL
    matrix = {"real": matrix / 4, "integer": matrix, "pattern": np.sign(matrix)}[field]
    with served(matrix_market(matrix, field=field, symmetry=symmetry)) as data:
        assert data.lookup([1, 4]).tolist() == [0, 3]
        assert ("edge_weight" in data) == (field != "pattern")
        [batch] = hopfeed.NeighborLoader(data, [-1], batch_size=4)
    dense = np.zeros((4, 4))
    np.add.at(dense, tuple(batch.edge_index), 1 if field == "pattern" else batch.edge_weight)
    assert np.array_equal(dense, matrix)


def test_matrix_market_takes_columns_from_arrays_in_place_of_its_values():
    np.save("x.npy", np.arange(4))
    np.save("w.npy", -np.arange(4))
    flags = f"{matrix_market(GENERAL)} --node-column=x=x.npy --edge-column=w=w.npy"
    with served(flags) as data:
        assert sorted(data.keys()) == ["edge_index", "w", "x"]
        assert data.x[data.lookup([1, 4])].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("array real general\n2 2\n1\n2\n3\n4\n", "array"),
        ("coordinate complex general\n2 2 1\n1 2 1 1\n", "complex"),
        ("coordinate real skew-symmetric\n2 2 1\n2 1 1\n", "skew-symmetric"),
        ("coordinate pattern general\n2 2 77\n1 2\n2 1\n", "77"),
        ("coordinate pattern general\n2 2 1\n1 2\n2 1\n", "entries"),
        ("coordinate pattern general\n2 2 1\n0 1\n", '"0"'),
        ("coordinate pattern general\n2 2 1\n1 3\n", '"3"'),
    ],
)
def test_matrix_market_that_is_no_graph_is_refused(content, cause):
    Path("m.mtx").write_text(f"%%MatrixMarket matrix {content}")
    message = refusal("--edges=m.mtx")
    assert "m.mtx" in message
    assert cause in message


def test_matrix_market_cut_short_is_refused():
    flags = matrix_market(GENERAL * 111)
    whole = Path("m.mtx").read_bytes()
    # A cut within the last value cannot be told from a file typed without a final newline.
    for length in range(whole.rindex(b" "), len("%%MatrixMarket"), -7):
        Path("m.mtx").write_bytes(whole[:length])
        assert "m.mtx" in refusal(flags), length


@needs_pyg
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_coalesced_undirected_edges_are_pygs(reduce):
    from torch_geometric.utils import to_undirected

    rng = np.random.default_rng(0)
    ends, w = rng.integers(0, 8, (2, 60)), rng.standard_normal((60, 2))
    ends[:, :3] = [[4, 4, 5], [4, 4, 5]]
    np.save("ends.npy", ends)
    np.save("w.npy", w)
    flags = f"--edges=ends.npy --edge-column=w=w.npy --coalesce --undirected --reduce=w={reduce}"
    with served(f"{flags} --num-nodes=8") as data:
        [batch] = hopfeed.NeighborLoader(data, [-1], batch_size=8)
    edge_index, weights = to_undirected(torch.tensor(ends), torch.tensor(w), reduce=reduce)
    order = np.lexsort(batch.edge_index[::-1])
    assert np.array_equal(batch.edge_index[:, order], edge_index)
    assert np.allclose(batch.w[order], weights)
