"""The verifier's part for what travels: columns, their rounding, aggregates and history."""

import numpy as np
from numpy.testing import assert_array_equal, assert_equal

STRUCTURE = ("n_id", "batch", "edge_index", "e_id", "labor_weight")


def _transfer_dtype(options, name):
    given = options.get("transfer_dtype")
    if isinstance(given, dict):
        return given.get(name)
    return given if name in ("x", "edge_attr") else None


def _error(exact, quantized_to, column):
    """The most that the docs allow. `column` has the rows whose range int4 follows."""
    size = np.abs(exact, dtype=np.float64)
    if quantized_to == "int4":
        return 0 * size + (0 if column is None else np.ptp(column.astype(np.float64), axis=0) / 30)
    largest = size.max(tuple(range(1, size.ndim)), keepdims=True)
    errors = {"float16": size / 2**11 + 3e-8, "bfloat16": size / 2**8, "int8": largest / 254}
    return 0 * size + errors.get(quantized_to, 0)


def _check_values(found, exact, quantized_to, column=None, slack=0.0):
    """They are exact, or within the error that the docs give for the dtype that they travel in."""
    assert (found.dtype, found.shape) == (exact.dtype, exact.shape)
    if not (quantized_to or np.any(slack)) or not exact.size:
        assert np.array_equal(found, exact)
        return
    # Dequantizing rounds once more, to the stored dtype.
    bound = (_error(np.abs(exact) + slack, quantized_to, column) + slack) * 1.001
    bound += (np.abs(exact) + bound) * np.finfo(exact.dtype).eps
    assert (np.abs(found.astype(np.float64) - exact) <= bound).all()


def _sent(case, options, key):
    own = case.columns[key].keys()
    chosen = options.get("node_columns" if isinstance(key, str) else "edge_columns")
    if chosen is not None:
        return own & set(chosen)
    return own - {"y"} if case.of_blocks and key in {seed[0] for seed in case.listed} else own


def check_rows(verifier, flat, ordinary, options):
    """`ordinary` has been verified, and is the same batch without the quantized_to options."""
    case, has_aggregate = verifier.case, "aggregate" in options
    counts = {key: each[: len(each) - has_aggregate] for key, each in ordinary.counts.items()}
    reduced_hop = [0] * (has_aggregate and not case.of_blocks)
    assert flat.counts == {key: each + reduced_hop for key, each in counts.items()}
    assert_equal(flat.seeds, ordinary.seeds)
    assert flat.rows.keys() == case.columns.keys()
    for key, found in flat.rows.items():
        kept = sum(counts[key]) if counts else None
        drawn = {
            name: each[:kept] for name, each in ordinary.rows[key].items() if name in STRUCTURE
        }
        ids = drawn["n_id" if isinstance(key, str) else "e_id"]
        if "edge_ids" in options:
            drawn.pop("e_id", None)
        sent = _sent(case, options, key)
        assert found.keys() == drawn.keys() | sent
        for name, values in drawn.items():
            assert_array_equal(found[name], values, name, strict=True)
        for name in sent:
            column = case.columns[key][name]
            _check_values(found[name], column[ids], _transfer_dtype(options, name), column)
    verifier.check_seed_edges(flat)
    _check_aggregates(case, flat, ordinary, options)
    _check_history(verifier, flat, options)


def _check_aggregates(case, flat, ordinary, options):
    keys = [key for key in case.edge_types if "x" in case.columns[key[0]]]
    assert flat.x_agg.keys() == set(keys if "aggregate" in options else ())
    for key, found in flat.x_agg.items():
        # A block's are over the input layer alone.
        start = sum(ordinary.counts[key][:-1]) if case.of_blocks else 0
        sources, targets = ordinary.rows[key]["edge_index"][start:].T
        column, dtype = case.columns[key[0]]["x"], _transfer_dtype(options, "x")
        x = column[ordinary.rows[key[0]]["n_id"]].astype(np.float32)
        exact = np.zeros((len(flat.rows[key[2]]["n_id"]), x.shape[1]), np.float32)
        np.add.at(exact, targets, x[sources])
        # The rows are quantized before they are added, and an int4 sum is as coarse as they are.
        slack = np.zeros(exact.shape)
        if dtype and len(x):
            np.add.at(slack, targets, _error(x, dtype, column)[sources] * (1 + (dtype == "int4")))
        if options["aggregate"] == "mean":
            counts = np.bincount(targets, minlength=len(exact)).clip(1).astype(np.float32)[:, None]
            exact, slack = exact / counts, slack / counts
        _check_values(found, exact, dtype, slack=slack)


def _check_history(verifier, flat, options):
    case = verifier.case
    names = {
        (hop, key): name
        for hop, name in enumerate(options.get("history", [])[::-1])
        for key in case.columns
        if name in case.columns[key if isinstance(key, str) else key[0]]
    }
    assert flat.history.keys() == names.keys()
    for (hop, key), name in names.items():
        found, quantized_to = flat.history[hop, key], _transfer_dtype(options, name)
        if isinstance(key, str):
            nodes = flat.rows[key]["n_id"][: sum(flat.counts[key][: hop + 2])]
            _check_values(
                found, case.columns[key][name][nodes], quantized_to, case.columns[key][name]
            )
            continue
        column = case.columns[key[0]][name].astype(np.float64)
        exact = np.zeros((sum(flat.counts[key[2]][: hop + 1]), *column.shape[1:]), np.float32)
        # The order of the sum in float32 is the server's own.
        slack = np.zeros(exact.shape)
        for row in range(len(exact)):
            if sources := [source for source, _ in verifier.eligible(key, row).values()]:
                exact[row], slack[row] = column[sources].mean(0), abs(column[sources]).mean(0) / 1e5
        _check_values(found, exact, quantized_to, slack=slack)
