"""Puts what any of the four loaders yields into one form, of numpy arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.testing import assert_array_equal
from sampling_support import EDGE, NODE

OF_SEEDS = ("input_id", "padding", "seed_time")
DGL_NAMES = {
    "feat": ("x", "edge_attr"),
    "label": ("y", "edge_label"),
    "labels": ("y", "edge_label"),
}
DGL_NAMES["edge_weights"] = ("labor_weight",)


@dataclass
class Flat:
    """All but `history` is by type."""

    # A row for each node, or each edge. Here `edge_index` has a row for each edge too.
    rows: dict = field(default_factory=dict)
    # The rows that each hop adds, and for nodes first the seeds. Empty where edges have no hops.
    counts: dict = field(default_factory=dict)
    # Values of the seeds. Links have the `ends` and the positive `owner` of negatives too.
    seeds: dict = field(default_factory=dict)
    x_agg: dict = field(default_factory=dict)
    seed_edges: dict = field(default_factory=dict)
    # By hop and type: the rows of a node type, or the means along an edge type.
    history: dict = field(default_factory=dict)


def flatten(case, batch, options):
    return (_of_blocks if case.of_blocks else _of_subgraph)(case, batch, options)


def _taken(values, names):
    return {name: values.pop(name) for name in names if name in values}


def _of_subgraph(case, batch, options):
    flat = Flat()
    # The links' type is in the batch even if it is hidden.
    keys = {*case.columns, case.seed_type} if case.is_typed else {NODE}
    assert not case.is_typed or keys == {*batch.node_types, *batch.edge_types}
    for key in keys:
        part = batch[key] if case.is_typed else batch
        flat.rows[key] = {name: np.asarray(part[name]) for name in part.keys()}  # noqa: SIM118
    if not case.is_typed:
        of_edges = ["edge_index", "e_id", "num_sampled_edges", "labor_weight", "x_agg"]
        flat.rows[EDGE] = _taken(flat.rows[NODE], [*of_edges, "seed_edge_index"])
        flat.rows[EDGE] |= _taken(flat.rows[NODE], case.columns[EDGE])
    if case.of_links:
        flat.seeds[case.seed_type] = _links(case, flat.rows, options)
    for key, values in flat.rows.items():
        for counts in _taken(values, ["num_sampled_nodes", "num_sampled_edges"]).values():
            flat.counts[key] = counts.tolist()
        if "num_nodes" in values:
            assert values.pop("num_nodes") == len(values["n_id"])
        if "batch_size" in values:
            assert values.pop("batch_size") == len(values["input_id"])
            flat.seeds[key] = _taken(values, OF_SEEDS)
        if "x_agg" in values:
            flat.x_agg[key] = values.pop("x_agg")
        if "seed_edge_index" in values:
            flat.seed_edges[key] = values.pop("seed_edge_index").T
        if "edge_index" in values:
            values["edge_index"] = values["edge_index"].T
    return flat


def _links(case, rows, options):
    key = case.seed_type
    holder = key if case.is_typed else NODE
    links = _taken(rows[holder], ["input_id", "padding", "edge_label", "edge_label_id"])
    count = len(links["input_id"])
    if options.get("neg_sampling", {}).get("mode") == "triplet":
        amount, sources = options["neg_sampling"]["amount"], rows[key[0]].pop("src_index")
        positive, negative = (rows[key[2]].pop(f"dst_{kind}_index") for kind in ("pos", "neg"))
        assert negative.shape == ((count, amount) if amount > 1 else (count,))
        owner = np.concatenate([np.arange(count), np.arange(count).repeat(amount)])
        ends = np.stack([sources[owner], np.concatenate([positive, negative.reshape(-1)])])
        for end in key[::2]:
            links |= _taken(rows[end], ["seed_time"])
    else:
        ends = rows[holder].pop("edge_label_index")
        owner = np.arange(ends.shape[1]) % max(count, 1)
        for times in _taken(rows[holder], ["edge_label_time"]).values():
            links["seed_time"] = times[:count]
            assert_array_equal(times, times[owner])
    if key == case.hidden:
        assert not rows.pop(key)
    return links | {"ends": ends, "owner": owner}


def _frame(frames, key):
    values = {name: np.asarray(each) for name, each in frames[key].data.items()}
    for name, other in _taken(values, DGL_NAMES).items():
        [own] = values.keys() & DGL_NAMES[name]
        assert_array_equal(other, values[own])
    return values


def _take_by_edge_type(case, values, target, name):
    keys = [key for key in case.edge_types if key[2] == target]
    names = {"/".join((name, *key)) if case.is_typed else name: key for key in keys}
    return {names[each]: rows for each, rows in _taken(values, names).items()}


def _of_blocks(case, batch, options):
    flat, blocks, hops = Flat(), batch[-1], case.hops - ("aggregate" in options)
    assert len(blocks) == max(hops, 1)
    for key in case.columns:
        if isinstance(key, str):
            _add_nodes(case, flat, key, blocks[::-1])
            flat.counts[key] = flat.counts[key][: hops + 1]
            inputs = batch[0][key] if case.is_typed else batch[0]
            assert_array_equal(inputs, flat.rows[key]["n_id"])
            continue
        parts = [
            _frame(block.edges, key) | {"edge_index": np.asarray(block.edge_index_dict[key]).T}
            for block in blocks[::-1]
        ]
        assert hops or not len(parts[0]["edge_index"])
        flat.counts[key] = [len(part["edge_index"]) for part in parts][:hops]
        flat.rows[key] = {
            "e_id" if name == "_ID" else name: np.concatenate([part[name] for part in parts])
            for name in parts[0]
        }
    if case.of_links:
        flat.seeds[case.seed_type] = _pair_graphs(case, flat, *batch[1:-1])
    for key in () if case.of_links else flat.seeds:
        outputs = batch[1][key] if case.is_typed else batch[1]
        assert_array_equal(outputs, flat.rows[key]["n_id"][: flat.counts[key][0]])
    return flat


def _add_nodes(case, flat, key, blocks):
    """`blocks` are from the seeds outward. Each frame must be the first rows of the last."""
    sources = [_frame(block.srcnodes, key) for block in blocks]
    targets = [_frame(block.dstnodes, key) for block in blocks]
    flat.x_agg |= _take_by_edge_type(case, sources[-1], key, "x_agg")
    for hop, (source, target) in enumerate(zip(sources, targets, strict=True)):
        found = {key: source.pop("history")} if "history" in source else {}
        found |= _take_by_edge_type(case, target, key, "history_mean")
        flat.history |= {(hop, each): rows for each, rows in found.items()}
    whole = sources[-1]
    if "input_id" in targets[0]:
        labels = case.options.get("label_columns", ["y"])
        flat.seeds[key] = {name: targets[0][name] for name in labels}
        flat.seeds[key] |= _taken(targets[0], targets[0].keys() - whole.keys())
    for frame in sources + targets:
        assert frame.keys() == whole.keys()
        for name, values in frame.items():
            assert np.array_equal(values, whole[name][: len(frame["_ID"])]), name
    stops = [len(frame["_ID"]) for frame in (targets[0], *sources)]
    assert [len(frame["_ID"]) for frame in targets] == stops[:-1]
    flat.counts[key] = np.diff(stops, prepend=0).tolist()
    flat.rows[key] = {"n_id" if name == "_ID" else name: each for name, each in whole.items()}


def _pair_graphs(case, flat, *graphs):
    key = case.seed_type
    assert len(graphs) == 1 + ("neg_sampling" in case.options)
    links = _frame(graphs[0].edges, key)
    ends = np.hstack([np.asarray(graph.edge_index_dict[key]) for graph in graphs])
    count = len(links["input_id"])
    owner = np.sort(np.arange(ends.shape[1] - count) % max(count, 1))
    for graph in graphs:
        for end in key[::2]:
            seeds = flat.rows[end]["n_id"][: flat.counts[end][0]]
            assert_array_equal(graph.nodes[end].data["_ID"], seeds)
    for graph in graphs[1:]:
        inherited = _frame(graph.edges, key)
        assert inherited.keys() == links.keys() & {"padding", "seed_time"}
        for name, values in inherited.items():
            assert_array_equal(values, links[name][owner])
    if "_ID" in links:
        links["edge_label_id"] = links.pop("_ID")
    return links | {"ends": ends, "owner": np.concatenate([np.arange(count), owner])}
