"""Appends to a synthetic shop's tables, against a fresh build of all the rows, by original id."""

import datetime
import json
import zlib
from collections import Counter
from pathlib import Path

import hopfeed
import numpy as np
import pyarrow as pa
import pytest
from bucket_support import succeeds
from format_support import digests, parquet

START = datetime.datetime(2024, 1, 1)
SPEC = """
{unit}

[nodes.customer]
file = "customer.parquet"
id = "key"
split = "part"
foreign_keys = {{ friend = "customer" }}
drop_unknown = true
columns.y = "verdict"
columns.rank = {{ column = "rank", dtype = "int8", fill = -3 }}
columns.x = {{ column = "f0..f1", dtype = "float16" }}
columns.side = {{ file = "side.npy", quantize = {copies} }}
stypes.age = "numerical"
stypes.region = "categorical"
stypes.born = "timestamp"
stypes.likes = "multicategorical"
stypes.tags = {{ stype = "multicategorical", separator = "|" }}
stypes.sizes = "sequence_numerical"
stypes.vector = "embedding"
stypes.about = "text_embedded"

[nodes.order]
file = "order.parquet"
id = "key"
time = "at"
foreign_keys = {{ buyer = "customer", shop = "shop" }}
stypes = {{ amount = "numerical", at = "timestamp" }}

[nodes.visit]
file = "visit.parquet"
id = false
time = "at"
foreign_keys = {{ guest = "customer" }}
stypes = {{}}

[nodes.shop]

[edges."customer/rates/order"]
file = "rates.parquet"
source = "who"
target = "what"
time = "at"
reverse = true
split = "part"
columns.mood = "mood"
columns.row = {{ column = "row", quantize = {copies} }}
"""
UNITS = ["", 'time_unit = "s"', 'time_unit = "ns"']
COPIES = [["int8"], ["int8:only"], ["float16", "int8"], ["bfloat16:only"]]


def embed_text(texts):
    return np.array([[len(text), zlib.crc32(text.encode()) % 999] for text in texts], np.float32)


class Shop:
    """Draws rows, and keeps all of them as a build would get them."""

    def __init__(self, seed):
        self.rng, self.seed, self.step = np.random.default_rng(seed), seed, 0
        self.tables = {"customer": [], "order": [], "visit": [], "rates": []}
        self.unit, self.copies = UNITS[seed % 3], COPIES[seed % 4]
        self.has_score, self.has_rank = False, True

    def pick(self, values, missing=0.0):
        return None if self.rng.random() < missing else values[self.rng.integers(len(values))]

    def key(self, number):
        """Text, integers that count the rows, or integers in no order."""
        return [f"k{number * 37 % 1009}é", number, number * 37 % 1009 - 500][self.seed // 2 % 3]

    def keys(self, table, more=0):
        return [self.key(number) for number in range(len(self.tables[table]) + more)]

    def word(self, missing=0.15):
        """Each step brings a new one, which sorts before the others."""
        return self.pick("zyxwvutsrqponm"[: 3 + self.step], missing)

    def time(self):
        """Many are equal, and many are earlier than stored ones."""
        fraction = self.rng.random() if self.unit else 0
        return START + datetime.timedelta(int(self.rng.integers(20)), fraction)

    def floats(self, count):
        return self.rng.standard_normal(count).astype(np.float32).tolist()

    def customer(self, key, friend):
        def some(draw):
            return self.pick([[draw() for _ in range(self.rng.integers(4))]], 0.15)

        return {
            "key": key,
            "friend": friend,
            "part": self.pick(["train", "val", "test"], 0.2),
            "verdict": self.word(),
            "rank": self.pick(range(100), 0.2),
            "f0": self.rng.random(),
            "f1": self.rng.random(),
            "side": self.floats(12),
            "score": self.rng.random(),
            "age": self.pick(range(90), 0.2),
            "region": self.word(),
            "born": self.pick([self.time()], 0.2),
            "likes": some(self.word),
            "tags": self.pick([f"{self.word(0)}|{self.word(0)}"], 0.2),
            "sizes": some(self.rng.random),
            "vector": self.pick([self.floats(3)], 0.2),
            "about": self.pick(["", "tea", "größe " * self.step], 0.2),
        }

    def draw(self, counts, updates=0):
        """The next rows, by table. The store has `updates` of the customers and of the orders."""
        customers = self.keys("customer", counts["customer"])
        orders = self.keys("order", counts["order"])
        shops = [self.key(number) for number in range(3 + 2 * self.step)]
        friends = [*customers, self.key(1000)]

        def order(key):
            buyer, shop = self.pick(customers, 0.2), self.pick(shops, 0.2)
            amount = self.pick([self.rng.random()], 0.2)
            return {"key": key, "buyer": buyer, "shop": shop, "at": self.time(), "amount": amount}

        new = {
            "customer": [
                self.customer(key, self.pick(friends, 0.3))
                for key in customers[len(self.tables["customer"]) :]
            ],
            "order": [order(key) for key in orders[len(self.tables["order"]) :]],
            "visit": [
                {"guest": self.pick(customers, 0.2), "at": self.time()}
                for _ in range(counts["visit"])
            ],
            "rates": [
                {"who": self.pick(customers), "what": self.pick(orders), "at": self.time()}
                | {"part": self.pick(["train", "test"]), "mood": self.word(), "row": self.floats(8)}
                for _ in range(counts["rates"])
            ],
        }
        changes = {
            "customer": (lambda key: self.customer(key, self.pick(friends, 0.5)), ["friend"]),
            "order": (order, ["buyer", "shop", "at"]),
        }
        given = {name: list(rows) for name, rows in new.items()}
        for name, (redraw, fixed) in changes.items():
            stored = self.tables[name]
            for at in self.rng.permutation(len(stored))[:updates]:
                kept = {
                    field: stored[at][field] for field in fixed if stored[at][field] is not None
                }
                stored[at] = redraw(stored[at]["key"]) | kept
                given[name].insert(self.rng.integers(len(given[name]) + 1), stored[at])
        for name, rows in new.items():
            self.tables[name] += rows
        self.step += 1
        return {name: rows for name, rows in given.items() if rows}

    def save(self, folder, tables):
        for name, rows in tables.items():
            columns = {field: [row[field] for row in rows] for field in rows[0]}
            side = columns.pop("side", None)
            parquet(folder / f"{name}.parquet", columns)
            if side:
                np.save(folder / "side.npy", np.float32(side))

    def build(self, folder):
        self.save(folder, self.tables)
        lines = SPEC.format(unit=self.unit, copies=json.dumps(self.copies)).splitlines()
        lines = [line for line in lines if self.has_rank or not line.startswith("columns.rank")]
        lines.insert(lines.index('id = "key"'), 'columns.score = "score"' * self.has_score)
        (folder / "shop.toml").write_text("\n".join(lines))
        succeeds("build", folder / "g", "--spec", folder / "shop.toml", "--partitions=2")
        return folder / "g"

    def append(self, store, updates):
        counts = {name: self.pick([0, 1, 9]) for name in self.tables} | {"visit": 2}
        folder, tables = store.parent / str(self.step), self.draw(counts, updates)
        self.save(folder, tables)
        flags = [f"--table={name}={folder}/{name}.parquet" for name in tables]
        flags += [f"--column=customer/side={folder}/side.npy"] * ("customer" in tables)
        succeeds("append", store, *flags, *["--update"] * bool(updates))

    def add_score(self, store):
        self.has_score, rows = True, self.tables["customer"][::-1]
        parquet("score.parquet", {name: [row[name] for row in rows] for name in ("key", "score")})
        flags = "--type=customer --nodes=score.parquet --id-column=key --node-column=score=score"
        succeeds("add", store, *flags.split())

    def remove_rank(self, store):
        self.has_rank = False
        succeeds("remove", store, "--column=customer/rank")


def cells(values):
    """As text, in which NaN equals NaN."""
    rows = values.to_pylist() if isinstance(values, pa.Array) else values.tolist()
    return [str(getattr(values, "dtype", "")) + repr(row) for row in rows]


def decoded(classes, name, values):
    if name not in classes:
        return cells(values)
    return [None if code < 0 else classes[name][code] for code in values.tolist()]


def features(data, name, frame, known):
    """Categories are words. One that `known` lacks is unknown, as in a store that never saw it."""
    found = {}
    for feature, values in frame.items():
        counts = {kind: of for kind, of in data.col_stats[name][feature].items() if "COUNT" in kind}
        if not counts:
            found[feature] = cells(values)
            continue
        [(words, _)] = counts.values()
        allowed = {*known.setdefault(feature, words), "missing"}
        words = [*words, "missing"]
        if isinstance(values, pa.Array):
            rows = [[words[code] for code in row] for row in values.to_pylist()]
            found[feature] = [[word for word in row if word in allowed] for row in rows]
        else:
            found[feature] = [words[at] if words[at] in allowed else "missing" for at in values]
    return found


def class_names(store):
    info = json.loads(succeeds("info", store, "--json"))
    columns = [
        of for owner in info["node_types"] + info["edge_types"] for of in owner.get("columns", ())
    ]
    return {of["name"]: of["class_names"] for of in columns if of.get("class_names")}


def by_id(store, known, transfer_dtype):
    """All rows, and what each node sees at some times, without numbers or codes."""
    classes, found = class_names(store), {}
    with hopfeed.open(store, format="numpy") as data:
        data["customer"].tf = data["customer"].tf.drop("about")
        ids = {
            name: data[name].original_ids(np.arange(data[name].num_nodes)).tolist()
            for name in data.node_types
        }

        def edges(key, of, sources, targets):
            names = sorted(set(data[key].keys()) - {"edge_index"})
            ends = of.edge_index[:].tolist()
            rows = [[sources[at] for at in ends[0]], [targets[at] for at in ends[1]]]
            rows += [decoded(classes, name, of[name][:]) for name in names]
            return Counter(zip(*rows, strict=True))

        for name in data.node_types:
            nodes = data[name]
            assert nodes.lookup(ids[name]).tolist() == list(range(nodes.num_nodes))
            names = set(nodes.keys()) - {"tf", "num_nodes"}
            columns = {each: decoded(classes, each, nodes[each][:]) for each in names}
            columns |= features(data, name, nodes.tf[:], known) if "tf" in nodes else {}
            found[name, "ids"] = set(ids[name])
            for column, rows in columns.items():
                found[name, column] = dict(zip(ids[name], rows, strict=True))
        for key in data.edge_types:
            found[key] = edges(key, data[key], ids[key[0]], ids[key[2]])
        for split, seeds in data.get_idx_split().items():
            found[split] = {ids["customer"][at] for at in seeds["customer"][:]}

        times = np.unique(data["order"].time[:])
        times = np.resize(times, len(ids["customer"]))
        options = {"time_attr": "time", "input_time": times, "batch_size": len(times)}
        options["transfer_dtype"] = {"side": transfer_dtype}
        [batch] = hopfeed.NeighborLoader(data, [-1, -1], "customer", **options)
        seen = {
            name: [(tree, ids[name][at]) for tree, at in zip(of.batch, of.n_id, strict=True)]
            for name in batch.node_types
            for of in [batch[name]]
        }
        found["copy"] = dict(zip(seen["customer"], cells(batch["customer"].side), strict=True))
        for key in batch.edge_types:
            found["seen", key] = edges(key, batch[key], seen[key[0]], seen[key[2]])
    return found


def batches(store):
    with hopfeed.open(store, format="numpy") as data:
        data["customer"].tf = data["customer"].tf.drop("about")
        loader = hopfeed.NeighborLoader(
            data, [2, 2], "customer", batch_size=8, shuffle=True, seed=1
        )
        return [
            [batch[name].n_id.tolist() for name in batch.node_types]
            + [batch[key].e_id.tolist() for key in batch.edge_types]
            + [cells(values) for values in batch["customer"].tf.values()]
            + [cells(batch["customer"].side), cells(batch["rates"].row)]
            for batch in loader
        ]


def compact(store):
    def state():
        info = json.loads(succeeds("info", store, "--json"))
        return info["version"], digests(info), batches(store)

    before = state()
    succeeds("compact", store)
    assert state() == before


def summary(store):
    """What the manifest counts, and an append has to keep up."""
    manifest = json.loads((store / "manifest.json").read_text())
    counted = ("degree_histogram", "max_degree")
    info = json.loads(succeeds("info", store, "--json"))
    return [[of.get(name) for name in counted] for of in manifest["edge_types"]] + [
        [column.get(name) for name in ("name", "split_size", "num_unreached")]
        for column in sorted(info["node_types"][0]["columns"], key=lambda of: of["name"])
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_changes_gives_the_graph_of_a_fresh_build(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop = Shop(seed)
    shop.draw(dict.fromkeys(shop.tables, 20))
    store = shop.build(Path("grown"))
    steps = [compact, compact, shop.add_score, shop.remove_rank]
    steps += [lambda store, count=count: shop.append(store, count) for count in (0, 0, 4, 4)]
    classes = class_names(store)
    for step in [steps[-1], *shop.rng.permutation(steps), steps[-1]]:
        step(store)
        succeeds("verify", store)
        earlier, classes = classes, class_names(store)
        assert {name: classes[name][: len(of)] for name, of in earlier.items()} == earlier

    fresh = shop.build(Path("fresh"))
    assert summary(store) == summary(fresh)
    known, copy = {}, shop.copies[0].removesuffix(":only")
    grown, expected = by_id(store, known, copy), by_id(fresh, known, copy)
    assert grown.keys() == expected.keys()
    for key, rows in expected.items():
        assert grown[key] == rows, key
    for each in (store, fresh):
        hopfeed.embed(each, embed_text, progress=False)
    with hopfeed.open(store, format="numpy") as own, hopfeed.open(fresh, format="numpy") as other:
        assert cells(own["customer"].tf[:]["about"]) == cells(other["customer"].tf[:]["about"])
