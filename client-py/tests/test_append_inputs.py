"""The files of an append as people save them, bad rows, names, versions, old stores and buckets."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pytest
from bucket_support import fails, files_in, once_for_both_backends, succeeds
from format_support import build, digests, original_edges, parquet
from support import BINARY, ROOT

pytestmark = once_for_both_backends

SPEC = """
[nodes.card]
file = "card.{0}"
id = "card"
split = "part"
columns.y = "verdict"
columns.x = "f0..f1"

[nodes.payment]
file = "payment.{0}"
id = false
time = "at"
foreign_keys = {{ card = "card" }}
columns.amount = {{ column = "amount", fill = 0 }}
"""
STORED = {
    "card": "card,part,verdict,f0,f1\n7,train,fine,0.5,1.5\n3,val,fraud,2.5,3.5\n",
    "payment": "card,at,amount\n7,2024-01-02 10:00:00,1.5\n3,2024-01-03 11:00:00,2.5\n",
}
CARDS, PAYMENTS = "card,part,verdict,f0,f1\n", "card,at,amount\n"
LATER = {
    "card": CARDS + "12,test,disputed,4.5,5.5\n5,,fraud,6.5,7.5\n",
    "payment": PAYMENTS
    + "12,2024-01-04 09:30:00,3.5\n,2024-01-05 00:00:00,\n7,2024-01-01 08:00:00,4.5\n",
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def table_of(text):
    options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    return pyarrow.csv.read_csv(pa.py_buffer(text.encode()), convert_options=options)


def build_shop(extension="csv", store="g"):
    for name, text in STORED.items():
        write(f"{name}.csv", text)
        parquet(f"{name}.parquet", table_of(text))
    succeeds("build", store, "--spec", write("shop.toml", SPEC.format(extension)))


def append(*flags, store="g"):
    return json.loads(succeeds("append", store, "--json", *flags))


def later_flags():
    return [f"--table={name}={write(f'new-{name}.csv', text)}" for name, text in LATER.items()]


def refusal(*flags):
    before = files_in("g")
    message = fails("append", "g", *flags)
    assert files_in("g") == before
    return message


def versions(store="g"):
    return [json.loads(line) for line in succeeds("versions", store, "--json").splitlines()]


def check_shop(store="g"):
    succeeds("verify", store)
    with hopfeed.open(store, format="numpy") as data:
        cards, payments = data["card"], data["payment"]
        assert cards.original_ids(np.arange(cards.num_nodes)).tolist() == [7, 3, 12, 5]
        assert cards.class_names() == ["fine", "fraud", "disputed"]
        assert cards.y[:].tolist() == [0, 1, 2, 1]
        assert cards.x[:].ravel().tolist() == [at + 0.5 for at in range(8)]
        splits = {name: seeds[:].tolist() for name, seeds in cards.get_idx_split().items()}
        assert splits == {"train": [0], "valid": [1], "test": [2]}
        assert payments.amount[:].tolist() == [1.5, 2.5, 3.5, 0, 4.5]
        times = payments.at[2:].astype("M8[ns]").astype("M8[m]").astype(str).tolist()
        assert times == ["2024-01-04T09:30", "2024-01-05T00:00", "2024-01-01T08:00"]
        assert data["f2p_card"].edge_index[:].tolist() == [[0, 1, 2, 4], [0, 1, 2, 0]]


def as_text(change):
    return lambda name, text: write(f"{name}.txt", change(text))


def by_line(change):
    def changed(text):
        rows = (change(line.split(","), at) for at, line in enumerate(text.splitlines()))
        return "".join(",".join(row) + "\n" for row in rows)

    return as_text(changed)


def as_parquet(change):
    def save(name, text):
        parquet(f"{name}.pq", change(table_of(text)))
        return f"{name}.pq"

    return save


def with_float_keys(table):
    """pandas saves them so where one is null."""
    keys = table["card"]
    return table.set_column(0, "card", keys.cast("float64") if keys.null_count else keys)


def as_arrow(name, text):
    pyarrow.feather.write_feather(table_of(text), f"{name}.arrow")
    return f"{name}.arrow"


def as_folder(name, text):
    header, *rows = text.splitlines(keepends=True)
    for number, row in enumerate(["", *rows], 8):
        write(f"{name}/part-{number}.csv", header + row)
    write(f"{name}/_SUCCESS", "")
    return name


FORMS = {
    "byte order mark and CRLF": as_text(lambda text: "\ufeff" + text.replace("\n", "\r\n")),
    "semicolons": as_text(lambda text: text.replace(",", ";")),
    "tabs": as_text(lambda text: text.replace(",", "\t")),
    "blank lines": as_text(lambda text: text.replace("\n", "\n\n")),
    "gzip": as_text(lambda text: gzip.compress(text.encode())),
    "columns in reverse": by_line(lambda cells, _: cells[::-1]),
    "an index and a note": by_line(lambda cells, at: [str(at or ""), *cells, "note"]),
    "names in capitals": by_line(lambda cells, at: cells if at else map(str.upper, cells)),
    "quotes": by_line(lambda cells, _: [f'"{cell}"' for cell in cells]),
    "keys as floats in text": as_text(
        lambda text: text.replace(",2024", ".0,2024").replace("\n.0", "\n")
    ),
    "Parquet": as_parquet(lambda table: table),
    "Parquet in reverse": as_parquet(lambda table: table.select(table.column_names[::-1])),
    "keys as floats in Parquet": as_parquet(with_float_keys),
    "Arrow": as_arrow,
    "a folder": as_folder,
    "a glob": lambda name, text: as_folder(name, text) + "/part-*.csv",
}


@pytest.mark.parametrize(
    ("form", "built_from"),
    [(form, "csv") for form in FORMS]
    + [(form, "parquet") for form in ("semicolons", "columns in reverse", "Parquet in reverse")],
)
def test_each_form_of_the_files_gives_the_same_rows(form, built_from):
    build_shop(built_from)
    flags = [f"--table={name}={FORMS[form](f'new-{name}', text)}" for name, text in LATER.items()]
    counts = {"num_nodes": 5, "num_updated": 0, "num_edges": 4}
    assert append(*flags).items() >= ({"version": 2, "is_repeat": False} | counts).items()
    check_shop()


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("form", ["header", "Parquet"])
def test_an_empty_table_makes_no_version(name, form):
    build_shop()
    write("header", STORED[name].splitlines(keepends=True)[0])
    parquet("Parquet", table_of(STORED[name]).slice(0, 0))
    before = files_in("g")
    assert append(f"--table={name}={form}")["version"] == 1
    assert files_in("g") == before


@pytest.mark.parametrize("name", STORED)
def test_the_file_that_a_failed_export_leaves_does_not_use_up_a_name(name):
    build_shop()
    assert "no rows" in refusal("--name=day", f"--table={name}={write('new.csv', '')}")


GOOD_CARD, GOOD_PAYMENT = CARDS + "20,val,fine,1,1\n", PAYMENTS + "7,2024-02-01,1\n"
BAD_ROWS = {
    "a stored id": ("card", "7,val,fine,1,1", 'the id "7" is in the store already'),
    "an id twice": ("card", "20,val,fine,1,1", 'the id "20" is in an earlier row'),
    "no id": ("card", ",val,fine,1,1", "blank"),
    "an id of another kind": ("card", "c21,val,fine,1,1", '"c21" is not of the store\'s kind'),
    "no split": ("card", "21,holdout,fine,1,1", '"holdout" is no split'),
    "a code for a label": ("card", "21,val,1,1,1", "not their codes"),
    "a word for a number": ("card", "21,val,fine,1,high", '"high" is not a valid float32'),
    "no number": ("card", "21,val,fine,1,", 'column "f1" is empty'),
    "a dangling key": ("payment", "99,2024-02-01,1", '"99", which is no id of "card"'),
    "a key with a fraction": ("payment", "7.5,2024-02-01,1", '"7.5"'),
    "no time": ("payment", "7,,1", 'column "at" is empty'),
    "a number for a date": ("payment", "7,1706745600,1", '"1706745600" is not a valid time'),
}


@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_refused_with_its_table_and_line_and_changes_nothing(fault):
    build_shop()
    table, row, cause = BAD_ROWS[fault]
    texts = {"card": GOOD_CARD, "payment": GOOD_PAYMENT}
    texts[table] += row
    message = refusal(*(f"--table={name}={write(name, text)}" for name, text in texts.items()))
    assert f'"{table}", line 3: in the table "{table}"' in message
    assert cause in message


@pytest.mark.parametrize(
    ("table", "text", "cause"),
    [
        ("card", GOOD_PAYMENT, 'no column "verdict"'),
        ("card", "card,part,verdict,f0\n20,val,fine,1\n", 'no column "f1"'),
        ("card", "20,val,fine,1,1\n21,val,fine,1,1\n", 'the header starts ["20"'),
        ("payment", "7,2024-02-01,1\n", 'the header starts ["7"'),
        (
            "payment",
            "card,at,amount,amount\n7,2024-02-01,1,2\n",
            'several columns are named "amount"',
        ),
        ("refund", GOOD_PAYMENT, 'choose from ["card", "payment"]'),
    ],
)
def test_a_table_of_another_schema_is_refused(table, text, cause):
    build_shop()
    assert cause in refusal(f"--table={table}={write('new.csv', text)}")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"card": [20.0]}, "the ids are float64"),
        ({"f0": [[1.0, 2.0]]}, "the shape [2] in the store, and 3 values here"),
        ({"f0": pa.array([5], pa.timestamp("ms"))}, "has timestamps"),
        ({"f0": [1e60]}, "is not a valid float32"),
        ({"verdict": [1]}, "not their codes"),
        ({"verdict": [["fine"]]}, "verdict"),
    ],
)
def test_a_column_of_another_kind_is_refused(changed, cause):
    build_shop()
    parquet("new.parquet", table_of(GOOD_CARD).to_pydict() | changed)
    assert cause in refusal("--table=card=new.parquet")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0,3,2024-01-02 10:00:00,9", 'cannot change the key "card"'),
        ("0,,2024-01-02 10:00:00,9", 'cannot change the key "card"'),
        ("0,7,2024-01-09 10:00:00,9", "cannot change a node's time"),
        ("5,7,2024-01-02 10:00:00,9", 'is not the next one, "2"'),
    ],
)
def test_an_update_moves_no_edge(row, cause):
    build_shop()
    assert cause in refusal("--update", "--table=payment=" + write("new", f"n_id,{PAYMENTS}{row}"))


def test_an_update_names_a_row_without_a_key_by_its_number_and_may_fill_a_null_key():
    build_shop()
    append(*later_flags())
    rows = "3,5,2024-01-05 00:00:00,8\n0,7,2024-01-02 10:00:00,9\n"
    done = append("--update", "--table=payment=" + write("new", f"n_id,{PAYMENTS}{rows}"))
    assert (done["num_nodes"], done["num_updated"], done["num_edges"]) == (0, 2, 2)
    with hopfeed.open("g", format="numpy") as data:
        assert data["payment"].amount[:].tolist() == [9, 2.5, 3.5, 8, 4.5]
        assert data["f2p_card"].edge_index[:, 4:].tolist() == [[3], [3]]


def build_plain(flags="", edges="src,dst\n1,2\n", nodes=None):
    given = f"--nodes {write('nodes.csv', nodes)}" if nodes else ""
    build(f"--edges {write('edges.csv', edges)} {given} {flags}")


def edges_after(*flags):
    append(*flags)
    with hopfeed.open("g", format="numpy") as data:
        return original_edges(data)


@pytest.mark.parametrize("text", ["3 4 0.5\n", "3,4,0.5\n", "w,dst,src\n0.5,4,3\n"])
def test_a_store_from_a_file_without_a_header_takes_positions_or_its_own_names(text):
    build_plain("--edge-column w=2", "1 2 1.5\n")
    assert edges_after("--edges", write("new.csv", text)) == [[1, 3], [2, 4]]
    assert "4 columns and no header" in refusal("--edges", write("new.csv", "3,4,5,0.5\n"))


def test_chosen_positions_say_nothing_of_a_table_with_other_names():
    build_plain("--source-column 1 --target-column 0", "2,1\n")
    parquet("new.parquet", {"a": [4], "b": [3]})
    assert "which columns hold the ids" in refusal("--edges=new.parquet")
    assert edges_after("--edges", write("new.csv", "4,3\n")) == [[1, 3], [2, 4]]


def test_a_header_is_no_edge_where_the_build_had_none():
    build_plain("--edges-header no", "a,b\n")
    assert edges_after("--edges", write("new.csv", "src,dst\nb,c\n")) == [["a", "b"], ["b", "c"]]


def test_one_day_of_a_partitioned_table_has_its_folders_column():
    write("events/day=1/part.csv", "src,dst\n1,2\n")
    build("--edges events --edge-time day")
    write("events/day=2/part.csv", "src,dst\n2,3\n")
    append("--edges=events/day=2")
    with hopfeed.open("g", format="numpy") as data:
        assert data.day[:].tolist() == [1, 2]


def test_a_split_by_files_is_a_column_of_later_rows():
    files = {name: write(f"{name}.csv", f"src,dst\n1,{len(name)}\n") for name in ("train", "test")}
    lines = [f'file.{name} = "{file}"' for name, file in files.items()]
    build("--spec " + write("g.toml", "\n".join(["[nodes.n]", '[edges."n/to/n"]', *lines])))
    append("--edges", write("new.csv", "src,dst,split\n1,6,test\n1,7,train\n"))
    with hopfeed.open("g", format="numpy") as data:
        assert data.test_mask[2:].tolist() == (~data.train_mask[2:]).tolist() == [True, False]


def test_no_row_gets_into_two_splits():
    build_plain("--split train=0.5 --split val=0.5", nodes="id\n1\n2\n")
    for flags, rows in [
        ([], "id,train_mask,val_mask\n3,1,1\n"),
        (["--update"], "id,train_mask\n1,1\n2,1\n"),
    ]:
        message = refusal(*flags, "--nodes", write("new.csv", rows))
        assert '"train_mask"' in message
        assert '"val_mask"' in message
    append("--nodes", write("new.csv", "id,val_mask\n3,0\n4,1\n"))
    with hopfeed.open("g", format="numpy") as data:
        assert (data.train_mask[2:].tolist(), data.val_mask[2:].tolist()) == ([0, 0], [0, 1])


@pytest.mark.parametrize(("stored", "later"), [("{}.0", "{}"), ("{}", "{}.0")])
def test_labels_that_pandas_made_floats_of_keep_their_classes(stored, later):
    nodes = f"id,y\n1,{stored.format(10)}\n2,{stored.format(20)}\n"
    build_plain("--node-column y=y --classes y", nodes=nodes)
    append("--nodes", write("new.csv", f"id,y\n3,{later.format(20)}\n4,\n"))
    with hopfeed.open("g", format="numpy") as data:
        assert (data.y[:].tolist(), data.num_classes) == ([0, 1, 1, -1], 2)


def test_listed_classes_take_no_other():
    write("n.csv", "id,y\n1,low\n")
    column = 'columns.y = { column = "y", classes = ["low", "high"] }'
    build("--spec " + write("g.toml", f'[nodes.n]\nfile = "n.csv"\n{column}'))
    assert "not among the classes" in refusal("--nodes", write("new.csv", "id,y\n2,high\n3,mid\n"))


def test_keys_as_floats_are_not_dropped_as_dangling_where_ids_are_text():
    parquet("c.parquet", {"id": ["1", "2"]})
    parquet("v.parquet", {"id": [1], "c": ["1"]})
    keys = 'foreign_keys.c = "c", drop_unknown = true'
    spec = f'nodes.c.file = "c.parquet"\nnodes.v = {{ file = "v.parquet", {keys} }}'
    build("--spec " + write("g.toml", spec))
    assert "looks like a float" in refusal("--table=v=" + write("new.csv", "id,c\n2,2.0\n3,\n"))


@pytest.mark.parametrize(("source", "row"), [("a", [5]), ("b", [6, 7]), ("a..c", [5, 6, 7, 8])])
def test_lists_in_cells_of_text_are_read_as_in_the_build(source, row):
    build_plain(f"--node-column x={source}", nodes="id,a,b,c\n1,[1],[2 3],4\n2,[1],[2 3],4\n")
    append("--nodes", write("new.csv", "id,a,b,c\n3,[5],[6 7],8\n"))
    with hopfeed.open("g", format="numpy") as data:
        assert data.x[2].tolist() == row


ONE_FILE = """
nodes.payment = { file = "p.csv", id = "key", columns.y = "y" }
nodes.shop = {}
edges."payment/to/shop" = { file = "p.csv", source = "key", target = "shop", columns.w = "w" }
"""


def test_one_table_gives_all_the_types_that_were_built_from_its_file():
    def rows(text):
        return "--table=payment=" + write("p.csv", "key,y,shop,w\n" + text)

    rows("a,0,inn,1\n")
    build("--spec " + write("g.toml", ONE_FILE))
    append(rows("b,0,bar,2\n"))
    for changed, cause in (("b,1,inn,2\n", "gave another"), ("b,1,bar,9\n", 'its "w" differs')):
        assert cause in refusal("--update", rows(changed))
    append("--update", rows("c,0,inn,3\nb,1,bar,2\n"))
    with hopfeed.open("g", format="numpy") as data:
        assert data["payment"].y[:].tolist() == [0, 1, 0]
        assert data["shop"].original_ids([0, 1]).tolist() == ["inn", "bar"]
        assert data["to"].edge_index[:].tolist() == [[0, 1, 2], [0, 1, 0]]
        assert data["to"].w[:].tolist() == [1, 2, 3]


def user_rows(text):
    return "--table=user=" + write("u.csv", "key,twin,boss,y\n" + text)


def build_users(edges):
    user_rows("a,a,b,0\nb,b,d,0\nc,c,,0\nd,d,,0\n")
    spec = f"""
    nodes.user = {{ file = "u.csv", id = "key", columns.y = "y" }}
    edges."user/to/user" = {{ file = "u.csv", drop_unknown = true, {edges} }}
    """
    build("--spec " + write("g.toml", spec))
    append(user_rows("e,e,b,0\n"))


@pytest.mark.parametrize("loops", ["add", "remove"])
@pytest.mark.parametrize(
    "ends",
    [
        'source = "key", target = "boss"',
        'source = "key", target = "boss", reverse = true',
        'source = "boss", target = "key", coalesce = true',
    ],
)
def test_an_update_cannot_take_a_rows_edge_away(ends, loops):
    build_users(f'{ends}, self_loops = "{loops}"')
    for user in "ae":
        for boss in ("", "nobody", "d", user):
            row = user_rows(f"{user},{user},{boss},1\n")
            assert "cannot change the row's edge" in refusal("--update", row)
    done = append("--update", user_rows("a,a,b,1\nc,c,,1\nd,d,,1\n"))
    assert (done["num_updated"], done["num_edges"], done["num_dropped"]) == (3, 0, 0)


@pytest.mark.parametrize("ends", ['source = "key", undirected = true', 'source = "twin"'])
def test_a_row_whose_edge_cannot_be_told_from_another_rows_is_not_updated(ends):
    build_users(f'{ends}, target = "boss"')
    assert "cannot tell which edge" in refusal("--update", user_rows("b,b,a,1\n"))
    assert append("--update", user_rows("f,f,a,1\n"))["num_nodes"] == 1


def test_unknown_ends_are_counted_and_may_not_be_most_of_those_that_are_given():
    build_plain("--drop-unknown", nodes="id\n1\n2\n")
    assert "unknown nodes" in refusal("--edges", write("new.csv", "src,dst\n2,1\n" + "1,9\n" * 30))
    done = append("--edges", write("new.csv", "src,dst\n2,1\n1,9\n"))
    assert (done["num_edges"], done["num_dropped"]) == (1, 1)
    assert append("--edges", write("new.csv", "src,dst\n2,1\n" + "1,\n" * 30))["num_edges"] == 1


def test_strings_of_parquet_are_labels_as_they_are_spelled():
    parquet("nodes.parquet", {"id": [1, 2], "y": ["1.0", "beta"]})
    build_plain("--nodes nodes.parquet --node-column y=y")
    parquet("new.parquet", {"id": [3], "y": ["1"]})
    append("--nodes=new.parquet")
    with hopfeed.open("g", format="numpy") as data:
        assert data.class_names() == ["1.0", "beta", "1"]


def test_a_time_in_another_unit_is_refused():
    build_plain("--edge-time at", "src,dst,at\n1,2,1700000000\n")
    assert "another unit" in refusal("--edges", write("new.csv", "src,dst,at\n2,1,1700000000000\n"))


def test_a_file_of_one_column_needs_a_row_of_the_right_width_for_each_node_in_order():
    np.save("x.npy", np.ones((2, 3), np.float32))
    build_plain("--node-column x=x.npy", nodes="id\n1\n2\n")
    nodes = "--nodes=" + write("new.csv", "id\n3\n4\n")
    assert 'no column "x"' in refusal(nodes)
    assert "need a table with their nodes' ids" in refusal("--node-column=x=x.npy")
    for shape, cause in {(3, 3): '2 rows, and 3 of "x"', (2, 4): "and 4 values here"}.items():
        np.save("x.npy", np.zeros(shape))
        assert cause in refusal(nodes, "--node-column=x=x.npy")
    np.save("x.npy", np.zeros((2, 3)))
    parts = as_folder("parts", "id\n3\n4\n")
    assert "part 2 comes before part 10" in refusal("--nodes", parts, "--node-column=x=x.npy")
    append(nodes, "--node-column=x=x.npy")
    with hopfeed.open("g", format="numpy") as data:
        assert data.x[:].tolist() == [[1] * 3] * 2 + [[0] * 3] * 2


def test_a_copy_in_int4_takes_rows_like_its_own_and_refuses_what_it_would_clip():
    x = np.random.default_rng(0).random((600, 16), np.float32) + 1
    graph = {"edge_index": np.array([[0, 1, 2], [1, 2, 0]]), "x": x[:500]}
    hopfeed.build(graph, "g", quantize={"x": "int4:only"})
    np.save("x.npy", -x[500:])
    assert "does not fit its copy in int4" in refusal("--node-column=x=x.npy")
    np.save("x.npy", x[500:])
    append("--node-column=x=x.npy")
    with hopfeed.open("g", format="numpy") as data:
        np.testing.assert_allclose(data.x[:], x, atol=0.1)


def test_a_named_append_happens_once_also_after_its_version_is_dropped():
    build_shop()
    assert '"99"' in refusal(
        "--name=day/1", "--table=payment=" + write("bad", PAYMENTS + "99,2024-02-01,1")
    )
    assert not append("--name=day/1", *later_flags())["is_repeat"]
    succeeds("remove", "g", "--column=card/x")
    succeeds("compact", "g", "--keep=1")
    before = files_in("g")
    again = append("--name=day/1", *later_flags())
    assert (again["version"], again["is_repeat"], again["num_nodes"]) == (2, True, 0)
    assert files_in("g") == before


def test_compaction_keeps_the_versions_that_it_is_told_to_and_frees_the_rest():
    build_shop()
    for day in range(3):
        append(f"--name=day {day}", "--table=payment=" + write("new.csv", GOOD_PAYMENT))
    listed = versions()
    assert [(of["version"], of["num_nodes"], of["num_edges"]) for of in listed] == [
        (1 + day, 4 + day, 4 + 2 * day) for day in range(4)
    ]
    assert 'append "day 2"' in succeeds("versions", "g").splitlines()[4]
    for flags, kept in [([], 4), (["--keep=9"], 4), (["--keep=2"], 2), (["--keep=1"], 1)]:
        succeeds("compact", "g", *flags)
        succeeds("verify", "g")
        assert versions() == listed[-kept:]
        for version in range(5 - kept, 5):
            with hopfeed.open("g", version=version, format="numpy") as data:
                assert data["payment"].amount[:].tolist() == [1.5, 2.5] + [1] * (version - 1)
    with pytest.raises(hopfeed.GraphChangedError, match="version 3"):
        hopfeed.open("g", version=3)
    manifest = Path("g/manifest.json").read_text()
    assert [name for name in files_in("g") if name.endswith(".hop") and name not in manifest] == []
    assert not [name for name in files_in("g") if name.startswith("append")]


@pytest.mark.parametrize(
    ("column", "cause"), [("payment/at", "the edges are in order of"), ("card/z", "card/x")]
)
def test_a_removal_that_is_refused_changes_nothing(column, cause):
    build_shop()
    before = files_in("g")
    assert cause in fails("remove", "g", "--column=amount", f"--column={column}")
    assert files_in("g") == before


DENSE = '[nodes.node]\ncount = 3\n[edges."node/to/node"]\nfile = "gone.csv"\n'


@pytest.mark.parametrize("with_rows", [True, False])
def test_a_store_of_format_1_needs_its_spec_once(with_rows):
    shutil.copytree(Path(__file__).parent / "frozen/format-1/dense", "g")
    edges = "--edges=" + write("new.csv", "0,2\n")
    assert "--spec" in refusal(edges)
    other = write("other.toml", DENSE.replace("/to/", "/likes/"))
    assert "the spec that it was built with" in refusal(edges, "--spec", other)
    append("--spec", write("g.toml", DENSE), *[edges] * with_rows)
    added = 1 + with_rows
    assert edges_after(edges) == [[2, 0, 1, 2] + [0] * added, [0, 1, 1, 1] + [2] * added]


OLD_SPEC = """
nodes.tag.count = 3
nodes.item = { file = "i.csv", columns = { x = "f0..f3", sales = "sales", listed = "day" } }
edges."user/knows/user" = { file = "k.csv", undirected = true, columns.since = "since" }

[nodes.user]
file = "u.csv"
split = "part"
columns = { x = "x.npy", y = "label", joined = "day" }

[edges."user/buys/item"]
file = "b.csv"
time = "at"
columns = { amount = "sum", kept = "kept" }
"""


def test_a_migrated_store_takes_rows_by_the_names_of_its_spec():
    shutil.copytree(ROOT / "tests/frozen/format-1/store", "g")
    np.save("x.npy", np.ones((1, 8)))
    flags = [
        "--spec=" + write("g.toml", OLD_SPEC),
        "--table=user=" + write("u.csv", "id,part,day,label\nzed,test,5,keen\n"),
        "--table=item=" + write("i.csv", "id,f0,f1,f2,f3,sales,day\n99999,1,2,3,4,5,6\n"),
        "--table=buys=" + write("b.csv", "src,dst,at,sum,kept\nzed,99999,7,1.5,true\n"),
        "--column=user/x=x.npy",
    ]
    assert "hopfeed migrate" in refusal(*flags)
    succeeds("migrate", "g")
    append(*flags)
    succeeds("verify", "g")
    with hopfeed.open("g", format="numpy") as data:
        users = data["user"]
        assert users.class_names() == ["lapsed", "new", "regular", "keen"]
        assert (users.y[40], users.joined[40], users.test_mask[40]) == (3, 5, True)
        assert data["item"].x[90].tolist() == [1, 2, 3, 4]
        assert data["rev_buys"].edge_index[:, 400:].tolist() == [[90], [40]]
        assert data["rev_buys"].amount[400] == 1.5


def test_a_store_in_a_bucket_changes_as_one_in_a_folder_does(bucket):
    url = bucket.url("g")
    files = [f"--table={name}={bucket.put(f'{name}.csv', text)}" for name, text in LATER.items()]
    for store, flags in {"g": later_flags(), url: files}.items():
        build_shop(store=store)
        append("--name=day", *flags, store=store)
        assert append("--name=day", *flags, store=store)["is_repeat"]
        check_shop(store)
    before = bucket.files("g")
    assert f'{bucket.url("card.csv")}", line 2' in fails("append", url, *files)
    assert bucket.files("g") == before

    for store in ("g", url):
        succeeds("compact", store, "--keep=1")
        check_shop(store)
        succeeds("remove", store, "--column=amount")
        assert [of["version"] for of in versions(store)] == [2, 3]
    own, other = (digests(json.loads(succeeds("info", of, "--json"))) for of in ("g", url))
    assert own == other
    assert not [name for name in bucket.names("g") if name.startswith("append")]


@pytest.mark.parametrize("own_caches", [False, True])
def test_appends_to_a_bucket_at_once_lose_nothing_and_repeat_nothing(bucket, own_caches):
    url, commands = bucket.url("g"), []
    build_shop(store=url)
    for at, day in enumerate([1, 2, 3, 3]):
        file = write(f"{at}.csv", f"{PAYMENTS}7,2024-02-01,{day}0\n")
        commands.append(["append", url, f"--name={day}", f"--table=payment={file}"])
    commands.append(["compact", url])
    processes = [
        subprocess.Popen([BINARY, *command, *[f"--cache-dir=cache{at}"] * own_caches])
        for at, command in enumerate(commands)
    ]
    assert [process.wait() for process in processes] == [0] * len(commands)
    succeeds("verify", url)
    with hopfeed.open(url, format="numpy") as data:
        assert sorted(data["payment"].amount[:]) == [1.5, 2.5, 10, 20, 30]
    assert [of["version"] for of in versions(url)] == [1, 2, 3, 4]
