"""A synthetic shop's tables, and what PyTorch Frame and RelBench make of them.

Importing this module skips the tests where those are not installed.
"""

import functools
import zlib

import hopfeed
import numpy as np
import pytest
import torch

pd = pytest.importorskip("pandas")
torch_frame = pytest.importorskip("torch_frame")
relbench = pytest.importorskip("relbench")

START, DAY = pd.Timestamp("2023-01-01"), pd.Timedelta(days=1)
CUT = START + 250 * DAY
# By table: its key, its time and its foreign keys.
KEYS = {
    "customer": ("customer_id", None, {}),
    "product": ("product_id", None, {}),
    "txn": ("txn_id", "paid_at", {"customer_id": "customer", "product_id": "product"}),
    "visit": (None, "seen_at", {"customer_id": "customer"}),
    "wish": (None, None, {"customer_id": "customer", "product_id": "product"}),
}
STYPES = {
    "customer": {
        "age": "numerical",
        "region": "categorical",
        "is_member": "categorical",
        "born": "timestamp",
        "interests": "multicategorical",
        "about": "text_embedded",
    },
    "product": {
        "title": "text_embedded",
        "weight": "numerical",
        "price": "numerical",
        "blank": "numerical",
        "shelf": "categorical",
        "sizes": "sequence_numerical",
        "tags": "multicategorical",
        "colours": "multicategorical",
        "vector": "embedding",
        "blurb": "text_embedded",
    },
    "txn": {"amount": "numerical", "channel": "categorical", "paid_at": "timestamp"},
    "visit": {"seconds": "numerical"},
    "wish": {},
}
WORDS = ["red", "größe", "tea", "日本", "soap", "lamp", "oak", "wool"]


def embed_text(texts):
    """A stand-in for a language model. PyTorch Frame passes NaN for a missing text."""
    rows = np.zeros((len(texts), 20), np.float32)
    for row, text in zip(rows, texts, strict=True):
        for word in text.split() if isinstance(text, str) else ():
            row += np.random.default_rng(zlib.crc32(word.encode())).standard_normal(20)
    return torch.from_numpy(rows)


def shop(customers=120, products=40, txns=900, seed=0):
    """Returns the tables, and each customer's label, which shows only in what they spend."""
    rng = np.random.default_rng(seed)

    def cells(values, missing=0.1):
        return pd.Series([None if rng.random() < missing else v for v in values], dtype=object)

    def numbers(values, missing=0.1):
        return np.where(rng.random(len(values)) < missing, np.nan, values)

    def skewed(choices, count):
        """No two are equally frequent, so that their order in a vocabulary is certain."""
        return rng.permutation(
            np.array(choices, object)[np.log2(1 + np.arange(count) % 15).astype(int)]
        )

    def sets(choices, count):
        shares = 0.8 / 2 ** np.arange(len(choices))
        drawn = (np.array(choices)[rng.random(len(choices)) < shares] for _ in range(count))
        return cells([rng.permutation(each).tolist() for each in drawn])

    def texts(count):
        return cells([" ".join(rng.choice(WORDS, rng.integers(4))) for _ in range(count)])

    def times(count, first=0, last=365):
        seconds = np.sort(rng.integers(first * 86_400, last * 86_400, count))
        return pd.Series(START + pd.to_timedelta(seconds, "s")).astype("M8[ns]")

    def keys(count, of, missing=0.05):
        return pd.array(numbers(rng.integers(of, size=count), missing), "Int64")

    labels = rng.random(customers) < 0.4
    buyers = keys(txns, customers)
    spending = rng.normal(10, 4, txns) + 4 * labels[buyers.fillna(0).to_numpy(int)]
    tables = {
        "customer": {
            "customer_id": np.arange(customers),
            "age": numbers(rng.integers(18, 90, customers)),
            "region": cells(skewed(["north", "", "süd", "NA"], customers), 0.03),
            "is_member": rng.random(customers) < 0.3,
            "born": times(customers, -30_000, -7000).mask(rng.random(customers) < 0.1),
            "interests": sets(["tea", "a, b", "wool"], customers),
            "about": texts(customers),
        },
        "product": {
            "product_id": np.arange(products),
            "title": texts(products),
            "weight": np.r_[np.inf, rng.random(products - 1)],
            "price": numbers(rng.lognormal(3, 1, products)),
            "blank": np.full(products, np.nan),
            "shelf": skewed([7, -2, 30, 4], products).astype(np.int64),
            "sizes": cells([rng.random(rng.integers(4)).tolist() for _ in range(products)]),
            "tags": sets(["new", "sale", "eco"], products),
            "colours": sets([3, 1], products),
            "vector": list(rng.standard_normal((products, 16), np.float32)),
            "blurb": texts(products),
        },
        "txn": {
            "txn_id": np.arange(txns),
            "customer_id": buyers,
            "product_id": keys(txns, products),
            "paid_at": times(txns),
            # One NaN would make PyTorch Frame's default encoder ignore the whole feature.
            "amount": spending,
            "channel": cells(skewed(["mail", "phone", "shop", "web"], txns)),
        },
        "visit": {
            "customer_id": keys(200, customers),
            "seen_at": times(200).sample(frac=1, random_state=seed).to_numpy(),
            "seconds": rng.integers(600, size=200),
        },
        "wish": {"customer_id": keys(60, customers), "product_id": keys(60, products, 0)},
    }
    # This channel opens after the cut.
    tables["txn"]["channel"][txns - 5 :] = "app"
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}, labels


def database(tables):
    from relbench.base import Database, Table

    return Database(
        {name: Table(tables[name], dict(KEYS[name][2]), *KEYS[name][:2]) for name in tables}
    )


def stype_dict(stypes=STYPES):
    """A new one each time, since RelBench edits it."""
    return {
        table: {name: torch_frame.stype(each) for name, each in named.items()}
        for table, named in stypes.items()
    }


def embedder_config(batch_size=None):
    return torch_frame.config.TextEmbedderConfig(embed_text, batch_size)


def their_graph(db, stypes=None, **options):
    from relbench.modeling.graph import make_pkey_fkey_graph

    return make_pkey_fkey_graph(db, stypes or stype_dict(), embedder_config(), **options)


@functools.cache
def reference():
    """RelBench's graph of the default shop, and its statistics. Tests must not change them."""
    return their_graph(database(shop()[0]))


@pytest.fixture(scope="session")
def shop_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "shop"
    db = database(shop()[0])
    hopfeed.build(db, path, 3, col_to_stype_dict=stype_dict(), text_embedder=embedder_config(50))
    return path


def cells_of(tensor):
    """The lists of a `MultiNestedTensor`, row by row."""
    return [each.tolist() for each in tensor.values.cpu().split(tensor.offset.diff().tolist())]


def assert_same_frame(own, theirs, sets_in_order=False):
    """Exactly, but PyTorch Frame lists a cell's categories in the order of a Python set."""
    assert type(own) is torch_frame.TensorFrame
    own.validate()
    assert (own.col_names_dict, len(own), own.y) == (theirs.col_names_dict, len(theirs), None)
    assert (
        own._col_to_stype_idx
        == torch_frame.TensorFrame(theirs.feat_dict, theirs.col_names_dict)._col_to_stype_idx
    )
    for stype, expected in theirs.feat_dict.items():
        found = own.feat_dict[stype]
        assert (type(found), found.shape) == (type(expected), expected.shape), stype
        if not isinstance(found, torch.Tensor):
            found.validate()
            torch.testing.assert_close(found.offset, expected.offset, rtol=0, atol=0)
            if stype == torch_frame.multicategorical and not sets_in_order:
                assert found.dtype == torch.int64
                assert list(map(sorted, cells_of(found))) == list(map(sorted, cells_of(expected)))
                continue
            found, expected = found.values, expected.values
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_stats(own, theirs):
    assert own.keys() == theirs.keys()
    for name, stats in theirs.items():
        assert own[name].keys() == stats.keys(), name
        for kind, expected in stats.items():
            found = own[name][kind]
            if isinstance(expected, torch.Tensor):
                torch.testing.assert_close(found, expected)
            elif "COUNT" in kind.name:
                assert found == expected, name
            else:
                np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=f"{kind} of {name}")


def assert_same_graph(data, graph, stats):
    assert data.metadata() == graph.metadata()
    assert data.col_stats.keys() == stats.keys()
    for name, nodes in graph.node_items():
        assert set(data[name].keys()) == set(nodes.keys())
        assert_same_frame(data[name].tf[:], nodes.tf)
        assert_same_stats(data.col_stats[name], stats[name])
        if "time" in nodes:
            torch.testing.assert_close(data[name].time.clone(), nodes.time)
    for name, edges in graph.edge_items():
        # RelBench sorts a reverse relation, whose edges have their forward ids here.
        assert sorted(data[name].edge_index.T.tolist()) == edges.edge_index.T.tolist(), name
