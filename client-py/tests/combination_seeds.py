"""The verifier's part for seeds: which an epoch visits, their values, and negatives."""

import math
from collections import Counter
from itertools import chain

import numpy as np
from combination_graphs import COLUMNS, EDGES
from numpy.testing import assert_array_equal


def steering(case, name, key):
    """The values that an argument such as `time_attr` gives a type, or None."""
    given = case.options.get(name)
    given = given.get(key) if isinstance(given, dict) else given
    return COLUMNS[case.graph][key].get(given) if isinstance(given, str) else given


def _by_position(case, given):
    """An argument's value for each position in the list of seeds."""
    if not isinstance(given, str):
        return given
    return COLUMNS[case.graph][case.seed_type][given][[seed[-1] for seed in case.listed]]


def positions_of(case, flat):
    """By type, where its seeds are in `case.listed`."""
    found = {}
    for key, values in flat.seeds.items():
        ids = values["input_id"]
        if case.of_links:
            seeds = links_of(case, flat)[: len(ids)]
            edge_ids = values.get("edge_label_id", [None] * len(ids))
            seeds = [(*ends, id) for ends, id in zip(seeds, edge_ids, strict=True)]
        else:
            seeds = [(key, node) for node in flat.rows[key]["n_id"][: flat.counts[key][0]]]
            if case.form in ("mask", "stored split"):
                ids = np.searchsorted([node for _, node in case.listed], ids)
                assert values["input_id"].tolist() == [node for _, node in seeds]
        assert [case.listed[position] for position in ids] == seeds
        found[key] = ids
    return found


def links_of(case, flat):
    """As node numbers: the positives, and then the negatives."""
    key = case.seed_type
    ends = zip(key[::2], flat.seeds[key]["ends"], strict=True)
    return list(zip(*(flat.rows[end]["n_id"][rows].tolist() for end, rows in ends), strict=True))


def check_seeds(case, flat, options):
    """Returns the time of each subgraph's number in `batch`, or None."""
    given_time = options.get("edge_label_time" if case.of_links else "input_time")
    times = []
    for key, positions in sorted(positions_of(case, flat).items()):
        values, expected = flat.seeds[key], {}
        if "time_attr" in options:
            own = _by_position(case, "born" if given_time is None else given_time)[positions]
            times += own.tolist()
            expected |= {} if given_time is None else {"seed_time": own}
        if case.of_blocks:
            ids = [case.listed[position][-1] for position in positions]
            labels = options.get("label_columns", [] if case.of_links else ["y"])
            expected |= {name: COLUMNS[case.graph][key][name][ids] for name in labels}
        if case.of_links:
            expected |= _edge_label(case, positions, len(values["owner"]))
            _check_negatives(case, links_of(case, flat), values["owner"], len(positions), times)
        others = {"input_id", "ends", "owner", "edge_label_id"}
        assert values.keys() - others == {*expected, *["padding"] * ("world_size" in options)}
        for name, rows in expected.items():
            assert_array_equal(values[name], rows, name)
    return times if "time_attr" in options else None


def _edge_label(case, positions, total):
    labels = _by_position(case, case.options.get("edge_label"))
    if case.of_blocks or case.options.get("neg_sampling", {}).get("mode") != "binary":
        return {} if labels is None else {"edge_label": labels[positions]}
    labels = np.ones(len(case.listed)) if labels is None else labels + (labels.min() == 0)
    return {"edge_label": np.pad(labels[positions], (0, total - len(positions)))}


def _check_negatives(case, links, owners, count, times):
    wanted, key = case.options.get("neg_sampling", {"amount": 0}), case.seed_type
    assert len(links) == count + math.ceil(count * wanted["amount"])
    is_strict = "strict_negatives" in case.options
    if is_strict:
        real = {*map(tuple, EDGES[case.graph][key][:2].T.tolist()), *links[:count]}
        assert not real & set(links[count:])
    for link, owner in zip(links[count:], owners[count:], strict=True):
        drawn = [("dst_weight", key[2], link[1]), ("src_weight", key[0], link[0])]
        if wanted["mode"] == "triplet":
            assert drawn.pop()[2] == links[owner][0]
        for weight, end, node in drawn:
            assert weight not in wanted or COLUMNS[case.graph][end][wanted[weight]][node] > 0
            # For a strict one, later nodes may have to stand in.
            if (born := steering(case, "time_attr", end)) is not None and not is_strict:
                assert born[node] <= times[owner]


def check_epoch(case, ranks):
    """`ranks` has the batches of each."""
    options, count = case.options, len(case.listed)
    assert len({len(batches) for batches in ranks}) == 1
    visited = []
    for flat in (flat for step in zip(*ranks, strict=True) for flat in step):
        for key, positions in positions_of(case, flat).items():
            is_padding = flat.seeds[key].get("padding", np.zeros(len(positions), bool))
            assert case.ranks.get("pad", True) or not is_padding.any()
            visited += positions[~is_padding].tolist()
    planned = options.get("sampler", range(options.get("num_samples", count)))
    planned = list(chain(*options.get("batch_sampler", [planned])))
    left_out = len(planned) % (options["batch_size"] * len(ranks)) if "drop_last" in options else 0
    assert len(visited) == len(planned) - left_out
    if "input_weight" in options:
        assert (_by_position(case, options["input_weight"])[visited] > 0).all()
    elif "shuffle" in options:
        assert not Counter(visited) - Counter(planned)
    else:
        assert Counter(visited) == Counter(planned[: len(visited)])
