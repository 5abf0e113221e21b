"""A spec of tables: foreign keys, tables without a key, stypes and `hopfeed init`."""

import json
import tomllib
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import hopfeed
import pyarrow as pa
import pytest
from format_support import build, digests, parquet, refusal
from support import cli

FORWARD, REVERSE = ("txn", "f2p_buyer", "customer"), ("customer", "rev_f2p_buyer", "txn")
CUSTOMERS = '[nodes.customer]\nfile = "customer.parquet"\n'
TXNS = '[nodes.txn]\nfile = "txn.parquet"\nid = false\n'
KEY = 'foreign_keys = { buyer = "customer" }\n'
DAYS = [datetime(2024, 1, day) for day in (3, 1, 2, 4)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet("customer.parquet", {"id": [30, 10, 20]})


def spec(*lines):
    Path("graph.toml").write_text("".join(lines))
    return "--spec=graph.toml"


def opened(*lines):
    build(spec(*lines))
    return hopfeed.open("g", format="numpy")


def features(info):
    columns = info["node_types"][-1]["columns"]
    return {each["name"]: each for column in columns for each in column.get("features", ())}


def feature(values, stype, *lines):
    parquet("txn.parquet", {"v": values}, row_group_size=2)
    return features(build(spec(*lines, TXNS, f"stypes.v = {stype}")))["v"]


@pytest.mark.parametrize(
    "keys",
    [
        [10, None, 30, 10],
        [10.0, float("nan"), 30.0, 10.0],
        ["10", "", "30", "10"],
        pa.array(["10", None, "30", "10"]).dictionary_encode(),
        [Decimal(10), None, Decimal(30), Decimal(10)],
    ],
    ids=["integers", "floats of pandas", "text", "dictionary", "decimals"],
)
def test_a_foreign_key_gives_both_relations_and_a_null_no_edge(keys):
    parquet("txn.parquet", {"buyer": keys})
    with opened(CUSTOMERS, TXNS, KEY) as data:
        assert data.edge_types == [FORWARD, REVERSE]
        assert data[FORWARD].edge_index[:].tolist() == [[0, 2, 3], [1, 0, 1]]
        assert data[REVERSE].edge_index[:].tolist() == [[1, 0, 1], [0, 2, 3]]
    assert "3 edges, 1 null keys, 0 dangling keys" in cli("info", "g").stdout


@pytest.mark.parametrize(
    "text",
    [
        "at,buyer\n1,10\n2,\n3,30\n",
        "\ufeffat;buyer\r\n1;10.0\r\n2;NULL\r\n3; 30.0\r\n\r\n",
        ",at,buyer\n0,1,10\n1,2,NA\n2,3,30\n",
    ],
)
def test_keys_in_text_give_the_store_of_parquet(text):
    parquet("txn.parquet", {"at": [1, 2, 3], "buyer": [10, None, 30]})
    expected = digests(build(spec(CUSTOMERS, TXNS, KEY, 'time = "at"')))
    Path("txn.csv").write_bytes(text.encode())
    from_text = TXNS.replace("parquet", "csv")
    assert digests(build(spec(CUSTOMERS, from_text, KEY, 'time = "at"'))) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("v,w\n1,10\n,\n3,30\n", "line 3: the row is empty"),
        ("v;w\r\n1;10\r\n;\r\n", "line 3: the row is empty"),
        ("v\n1\n\n3\n", "line 3: the row is empty"),
        ("v\r\n1\r\n2\r\n\r\n3\r\n", "the row is empty"),
        ("w,v\n5,2\n5,2\n#rust,a\n6,3\n", "could be a comment or a row"),
    ],
)
def test_a_line_that_may_or_may_not_be_a_numbered_row_is_refused(text, said):
    Path("txn.csv").write_bytes(text.encode())
    assert said in refusal(spec(TXNS.replace("parquet", "csv"), 'stypes.v = "categorical"'))


@pytest.mark.parametrize("text", ['v\r\n1\r\n""\r\n3\r\n\r\n', "v,w\n1,1\n\nNA,\n3,3\n"])
def test_a_row_of_missing_values_keeps_its_number(text):
    Path("txn.csv").write_bytes(text.encode())
    with opened(TXNS.replace("parquet", "csv"), 'stypes.v = "categorical"') as data:
        assert data["txn"].tf[:]["v"].tolist() == [0, -1, 1]


def test_a_key_is_not_taken_for_a_row_number_beside_a_column_of_its_name():
    parquet("customer.parquet", {"buyer": [1, 2, 0]})
    parquet("txn.parquet", {"buyer": [1]})
    assert "make that its `id`" in refusal(spec(CUSTOMERS, "id = false\n", TXNS, KEY))


def test_times_in_two_units_are_refused():
    parquet("customer.parquet", {"id": [1], "at": [1_672_531_200_000]})
    parquet("txn.parquet", {"buyer": [1], "at": [1_700_000_000]})
    timed = 'time = "at"\n'
    assert "different units" in refusal(spec(CUSTOMERS, timed, TXNS, KEY, timed))


def test_float_keys_find_ids_that_are_text():
    parquet("customer.parquet", {"id": ["x", "5", "2"]})
    parquet("txn.parquet", {"buyer": [2.0, None, 5.0]})
    with opened(CUSTOMERS, TXNS, KEY) as data:
        assert data[FORWARD].edge_index[:].tolist() == [[0, 2], [2, 1]]


def test_a_table_without_rows_has_times_like_the_others():
    parquet("customer.parquet", {"id": [1, 2, 3, 4], "at": DAYS})
    parquet("txn.parquet", pa.table({"buyer": [1], "at": DAYS[:1]})[:0])
    timed = 'time = "at"\nstypes = {}\n'
    with opened("fit_until = 2024-01-02\n", CUSTOMERS, timed, TXNS, KEY, timed) as data:
        loader = hopfeed.NeighborLoader(data, [5], "customer", input_time=DAYS, time_attr="time")
        assert next(iter(loader))["txn"].time.dtype == "int64"


@pytest.mark.parametrize(
    ("cells", "given", "codes"),
    [
        ("True False True", '["False", "True"]', [1, 0, 1]),
        ("2.0 1.5 7.0", '["1.5", "2.0"]', [1, 0, -1]),
        ("2 -1 0", "3", [2, -1, 0]),
        ("2 7 0", "3", '"7", which is no code below'),
        ("a b a", '["A", "B"]', "none of them is among its `categories`"),
        ("1 1 1", '["1", "1.0"]', "lists a category twice"),
    ],
)
def test_a_given_vocabulary_is_read_as_the_cells_are(cells, given, codes):
    Path("txn.csv").write_text("\n".join(["v", *cells.split()]))
    lines = (
        TXNS.replace("parquet", "csv"),
        f'stypes.v = {{ stype = "categorical", categories = {given} }}',
    )
    if isinstance(codes, str):
        assert codes in refusal(spec(*lines))
        return
    with opened(*lines) as data:
        assert data["txn"].tf[:]["v"].tolist() == codes


@pytest.mark.parametrize("values", [["b", "a", "b"], DAYS])
def test_an_embedding_is_numbers(values):
    parquet("txn.parquet", {"v": values})
    assert "an embedding is numbers" in refusal(spec(TXNS, 'stypes.v = "embedding"'))


def test_a_customers_transactions_are_in_order_of_time():
    parquet("txn.parquet", {"buyer": [10] * 4, "at": DAYS})
    with opened(CUSTOMERS, TXNS, KEY, 'time = "at"') as data:
        latest = {"time_attr": "at", "temporal_strategy": "last", "input_time": DAYS[:1]}
        [batch] = hopfeed.NeighborLoader(data, [2], ("customer", [1]), **latest)
        assert sorted(batch["txn"].n_id) == [0, 2]


def test_a_key_may_name_its_own_table_or_a_type_without_one():
    parquet("txn.parquet", {"id": ["a", "b", "c"], "refund": [None, "a", None], "shop": [7, 5, 7]})
    keys = 'foreign_keys = { refund = "txn", shop = "shop" }\n'
    with opened(TXNS.replace("false", '"id"'), keys, "[nodes.shop]") as data:
        assert data["txn", "f2p_refund", "txn"].edge_index[:].tolist() == [[1], [0]]
        assert data["txn", "f2p_shop", "shop"].edge_index[:].tolist() == [[0, 1, 2], [1, 0, 1]]


def test_a_key_that_is_null_throughout_gives_empty_relations():
    parquet("txn.parquet", {"buyer": pa.nulls(2)})
    with opened(CUSTOMERS, TXNS, KEY) as data:
        assert (data["txn"].num_nodes, data.num_edges) == (2, 0)


def test_a_dangling_key_is_refused_unless_it_is_dropped():
    parquet("txn.parquet", {"buyer": [10, None, 11, 30, None]})
    message = refusal(spec(CUSTOMERS, TXNS, KEY))
    assert all(part in message for part in ("txn.parquet", "index 2", '"11"', "drop_unknown"))
    for flags in (spec(CUSTOMERS, TXNS, KEY) + " --drop-unknown", None):
        edges = build(flags or spec(CUSTOMERS, TXNS, KEY, "drop_unknown = true"))["edge_types"][0]
        counts = [edges[name] for name in ("num_edges", "num_null_keys", "num_dangling_keys")]
        assert counts == ["2", "2", "1"]


@pytest.mark.parametrize(
    ("keys", "lines", "said"),
    [
        ([1, 2, 10], [KEY, "drop_unknown = true"], "2 of the 3 keys"),
        ([10.5], [KEY], "not whole"),
        ([2.0**53], [KEY], "may have been rounded"),
        ([10], [KEY.replace("customer", "client")], "no node type"),
        ([10], [KEY.replace("buyer", "seller")], 'no column "seller"'),
        ([10], ["drop_unknown = true"], "foreign_keys"),
        ([10], [KEY, '[edges."txn/f2p_buyer/customer"]\nfile = "e.parquet"'], "drop one"),
    ],
)
def test_bad_keys_are_refused(keys, lines, said):
    parquet("txn.parquet", {"buyer": keys})
    parquet("e.parquet", {"src": [0], "dst": [10]})
    assert said in refusal(spec(CUSTOMERS, TXNS, *lines))


@pytest.mark.parametrize(
    ("values", "names", "kind"),
    [
        (["b", "", None, "a", "a"], ["a", "b", ""], "text"),
        (["7", "NA"], ["7", "NA"], "text"),
        ([3.0, float("nan"), 1.0, 1.0], ["1", "3"], "integer"),
        ([0.5, 2.0], ["0.5", "2"], "float"),
        ([True, None, False, False], ["false", "true"], "bool"),
    ],
)
def test_categories_are_in_order_of_count_and_keep_their_type(values, names, kind):
    found = feature(values, '"categorical"')
    assert (found["categories"], found["category_type"]) == (names, kind)


@pytest.mark.parametrize(
    "cell",
    ["['a b', \"c,d\"]", "['a b' 'c,d']", '{"a b","c,d"}', '{a b, "c,d"}', "('a b', 'c,d',)"],
)
def test_lists_in_text_are_read_as_their_writers_meant(cell):
    assert feature([cell, "[]"], '"multicategorical"')["categories"] == ["a b", "c,d"]


def test_lists_in_text_have_escapes_and_nulls_and_are_no_objects():
    cells = [json.dumps(["café", None, "😀"]), "['café', None]", '{NULL,None,"NULL"}']
    assert feature(cells, '"multicategorical"')["categories"] == ["café", "😀", "None", "NULL"]
    parquet("txn.parquet", {"v": ['{"a": 1, "b": 2}']})
    assert "no list in brackets" in refusal(spec(TXNS, 'stypes.v = "multicategorical"'))


def test_too_many_categories_are_refused_unless_the_rarest_may_go():
    values = [*range(70_000), 69_999]
    parquet("txn.parquet", {"v": values})
    assert "max_categories" in refusal(spec(TXNS, 'stypes.v = "categorical"'))
    kept = spec(TXNS, 'stypes.v = { stype = "categorical", max_categories = 2 }')
    assert features(build(kept))["v"]["categories"] == ["69999", "0"]


@pytest.mark.parametrize(
    ("values", "stype", "said"),
    [
        (["1", "1,5"], '"numerical"', 'index 1: the feature "v" has "1,5", which is no number'),
        ([1e300], '"numerical"', "float32"),
        (DAYS, '"numerical"', "holds timestamps"),
        ([[1.0]], '"numerical"', "holds lists"),
        ([5], '"timestamp"', "holds no timestamps"),
        (["31.01.2024"], '"timestamp"', "no date"),
        (["a,b"], '"multicategorical"', "separator"),
        (["[1 2 ... 9]"], '"sequence_numerical"', "no list"),
        (["x" * 300], '"categorical"', "text_embedded"),
        ([[1.0], [1.0, 2.0]], '"embedding"', "give every row as many"),
        ([1], '"text_embedded"', "holds no text"),
        ([1], '"nominal"', "expected one of `numerical`"),
        ([1], '{ stype = "numerical", categories = 3 }', "has no categories"),
        ([1], '{ stype = "categorical", categories = [1, 1] }', "twice"),
        ([1], '"numerical"\ncolumns.tf = "v"', "rename that column"),
    ],
)
def test_cells_that_do_not_fit_their_stype_are_refused(values, stype, said):
    parquet("txn.parquet", {"v": values})
    assert said in refusal(spec(TXNS, f"stypes.v = {stype}"))


def timed(*first, times=DAYS):
    parquet("txn.parquet", {"at": times, "v": [3.0, 1.0, 2.0, 100.0]})
    return spec(*first, TXNS, 'time = "at"\nstypes.v = "numerical"')


@pytest.mark.parametrize("last", ["2024-01-03", '"2024-01-03"', "2024-01-03T01:00:00+01:00"])
def test_later_rows_are_not_fitted(last):
    assert features(build(timed(f"fit_until = {last}\n")))["v"]["quantiles"] == [1, 1.5, 2, 2.5, 3]


def test_a_cut_off_that_cannot_apply_is_refused():
    assert "write a date" in refusal(timed("fit_until = 1704240000\n"))
    assert "write a number" in refusal(timed("fit_until = 2024-01-03\n", times=[1, 2, 3, 4]))
    assert "needs a table" in refusal(spec("fit_until = 5\n", TXNS, 'stypes.v = "numerical"'))


def test_times_beside_stypes_are_seconds_and_a_fraction_has_to_be_settled():
    times = [day.replace(microsecond=700_000) for day in DAYS]
    assert "time_unit" in refusal(timed(times=times))
    for unit, first in [("s", 1704240000), ("ns", 1704240000_700_000_000)]:
        build(timed(f'time_unit = "{unit}"\n', times=times))
        with hopfeed.open("g", format="numpy") as data:
            assert data["txn"].time[0] == first


@pytest.mark.parametrize("time", [1704240000_000, 1704240000 * 10**9, 1704240])
def test_a_seeds_time_in_another_unit_is_refused(time):
    parquet("txn.parquet", {"buyer": [10] * 4, "at": DAYS})
    with opened('time_unit = "s"\n', CUSTOMERS, TXNS, KEY, 'time = "at"') as data:
        options = {"input_nodes": ("customer", [1]), "time_attr": "at"}
        [batch] = hopfeed.NeighborLoader(data, [-1], input_time=[1704240000], **options)
        assert sorted(batch["txn"].n_id) == [0, 1, 2]
        with pytest.raises(hopfeed.ArgumentError, match="seconds since 1970"):
            list(hopfeed.NeighborLoader(data, [-1], input_time=[time], **options))


def test_info_shows_nulls_and_ranges():
    columns = {"at": DAYS, "v": [3.5, None, -2.0, None], "w": [1, float("nan"), 7, 3]}
    parquet("txn.parquet", columns | {"c": ["\x1b[1m", "b", "b", None]})
    stypes = 'stypes = { v = "numerical", c = "categorical", at = "timestamp" }\n'
    build(spec(TXNS, stypes, 'time = "at"\ncolumns.w = "w"'))
    shown = " ".join(cli("info", "g").stdout.split())
    days = "from 2024-01-01 00:00:00 to 2024-01-04 00:00:00"
    assert "v 2 null (50.0%), from -2 to 3.5, mean 0.75, deviation 2.75" in shown
    assert 'c 1 null (25.0%), 2 categories: ["b", "\\u{1b}[1m"]' in shown
    assert f"at 0 null (0.0%), {days}" in shown
    assert f"seconds since 1970, the time, {days}" in shown
    assert "1 null (25.0%), from 1 to 7" in shown


def test_only_embeddings_can_be_added():
    parquet("txn.parquet", {"v": [1.0, 2.0], "e": [[1.0, 2.0], None]})
    build(spec(TXNS, 'stypes.v = "numerical"'))
    for lines, said in [
        ('stypes.w = { stype = "numerical", column = "v" }', "build again"),
        ('columns."tf.numerical" = "v"', "build again"),
        ('stypes.v = { stype = "embedding", column = "e" }', "has the feature"),
    ]:
        assert said in cli("add", "g", "--overwrite", spec(TXNS, lines)).stderr
    assert "fitted features" in cli("add", "g", "--quantize=txn/tf.numerical=int8:only").stderr
    parquet("more.parquet", {"buyer": [1, 0], "e": [[1.0], [2.0]]})
    unkeyed = spec('nodes.txn = { file = "more.parquet", stypes.e = "embedding" }')
    assert "has no key" in cli("add", "g", unkeyed).stderr
    assert cli("add", "g", spec(TXNS, 'stypes.e = "embedding"')).returncode == 0
    assert features(json.loads(cli("info", "g", "--json").stdout)).keys() == {"v", "e"}
    assert cli("verify", "g").returncode == 0


def drafted(folder):
    done = cli("init", folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_init_drafts_a_spec_that_builds():
    rows, odd = range(40), 'we"ird\n# name'
    customers = {
        "CustomerID": [f"c{row}" for row in rows],
        "born_dob": [date(1980, 1, 1 + row % 9) for row in rows],
        "country": ["de", "fr"] * 20,
        "bio": [f"customer number {row}" for row in rows],
        "vector": [[0.5, float(row)] for row in rows],
        "tags": [["a", "b"][: row % 3] for row in rows],
        "address": [{"zip": row} for row in rows],
        odd: [row % 2 == 0 for row in rows],
    }
    parquet("db/customers.parquet", customers)
    txns = {
        "txn_id": list(rows),
        "buyer_customer_id": [f"c{row % 5}" if row % 7 else None for row in rows],
        "category_id": [row % 2 for row in rows],
        "device_id": list(rows),
        "paid": [row * 3 for row in rows],
        "paid_at": [datetime(2024, 1, 1, 0, row) for row in rows],
        "sizes": [[0.5] * (row % 3) for row in rows],
    }
    parquet("db/transactions/region=eu/part-0.parquet", txns)
    Path("db/categories.csv").write_text("id;zip;price\n0;01234;1.5\n1;01234;\n")
    Path("db/visits.csv").write_text("txn_id,seen\n3,2024-01-02\n3,2024-01-03\n")
    Path("db/README.md").write_text("not a table")
    Path("db/broken.parquet").write_bytes(b"PAR1")
    draft = drafted("db")
    tables = tomllib.loads(draft)["nodes"]
    assert {name: (each["id"], each.get("time")) for name, each in tables.items()} == {
        "categories": ("id", None),
        "customers": ("CustomerID", None),
        "transactions": ("txn_id", "paid_at"),
        "visits": (False, "seen"),
    }
    keys = {"buyer_customer_id": "customers", "category_id": "categories"}
    assert tables["transactions"]["foreign_keys"] == keys
    assert tables["visits"]["foreign_keys"] == {"txn_id": "transactions"}
    assert tables["categories"]["stypes"] == {"zip": "categorical", "price": "numerical"}
    assert tables["customers"]["stypes"] == {
        "born_dob": "timestamp",
        "country": "categorical",
        "vector": "embedding",
        "tags": "multicategorical",
        odd: "categorical",
    }
    assert tables["transactions"]["stypes"] == {
        "paid": "numerical",
        "paid_at": "timestamp",
        "sizes": "sequence_numerical",
        "region": "categorical",
    }
    comments = [line for line in draft.splitlines() if line.startswith("#")]
    for name in ("bio", "address", "device_id", "broken.parquet"):
        assert any(name in line for line in comments), name
    settings = [line for line in draft.splitlines() if " = " in line and line not in comments]
    assert all("# guess" in line or line.startswith("file") for line in settings)
    Path("elsewhere").mkdir()
    Path("elsewhere/graph.toml").write_text(draft)
    assert len(build("--spec=elsewhere/graph.toml")["edge_types"]) == 6


def test_init_keeps_a_key_that_repeats_and_prefers_the_exact_time():
    parquet("db/customers.parquet", {"customer_id": [*range(1, 20), 7], "created_at": range(20)})
    exact = [datetime(2024, 1, 25, 15), None]
    orders = {"customer_id": [1, 2], "shipped_at": [datetime(2024, 2, 1, 9)] * 2, "at": exact}
    parquet("db/orders/month=2024-01-01/part-0.parquet", orders)
    draft = drafted("db")
    tables = tomllib.loads(draft)["nodes"]
    assert (tables["customers"]["id"], tables["orders"]["time"]) == ("customer_id", "at")
    assert 'It may also be "month" or "shipped_at"' in draft
    assert 'Is it "created_at"?' in draft
    for old, new in [('time = "at"', "#"), ("# time =", "time ="), ("# columns.", "columns.")]:
        draft = draft.replace(old, new)
    assert '"7" is on index 6 too' in refusal(spec(draft))
    parquet("db/customers.parquet", {"customer_id": range(20), "created_at": range(20)})
    build(spec(draft))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["notes.txt"], "holds no table"),
        (["part-0.parquet"], "parts of one table"),
        (["a.csv", "a.parquet"], "the same table"),
    ],
)
def test_init_says_what_is_wrong_with_a_folder(files, said):
    for name in files:
        parquet(f"db/{name}", {"id": [1]})
    done = cli("init", "db")
    assert (done.returncode, done.stdout) == (1, "")
    assert said in done.stderr
