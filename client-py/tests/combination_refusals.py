"""Reads the docs' table of options that do not combine, and turns its phrases into arguments."""

import copy
import re
from itertools import product

import hopfeed
import numpy as np
import torch
from support import ROOT

PAIRS = np.array([[0, 1, 2], [3, 4, 5]])
LINKS = {"loader": "LinkNeighborLoader", "seeds": PAIRS}
BLOCKS = {"loader": "BlockLoader"}
LINK_BLOCKS = {"loader": "LinkBlockLoader", "seeds": PAIRS}
TIMED = {"time_attr": "born"}

# What each phrase stands for, with whatever else it needs. `attempt` takes the first few keys.
ARGUMENTS = {
    "`BlockLoader`": BLOCKS,
    "`LinkBlockLoader`": LINK_BLOCKS,
    "an assigned `x`": {"assigns_x": True},
    "shards": {"layout": "shards"},
    "no hops": {"fanouts": []},
    "links given as pairs": LINK_BLOCKS,
    "seeds of several types": {"graph": "typed", "seeds": {"user": [0], "item": [1, 2]}},
    "a stored `x` to send": {"node_columns": ["x"]},
    '`method="labor"`': {"method": "labor"},
    '`method="ppr"`': {"method": "ppr"},
    "`ppr_alpha`": {"ppr_alpha": 0.5},
    "`ppr_eps`": {"ppr_eps": 0.01},
    "`edge_columns` in a directional batch": {"edge_columns": ["w"]},
    "`layer_dependency`": {"layer_dependency": True},
    "`disjoint`": {"disjoint": True},
    "`replace`": {"replace": True},
    '`subgraph_type="induced"`': {"subgraph_type": "induced"},
    '`subgraph_type="bidirectional"`': {"subgraph_type": "bidirectional"},
    "`directed=False`": {"directed": False},
    "`seed_edges`": {"seed_edges": True},
    "`weight_attr`": {"weight_attr": "w"},
    "`prob`": BLOCKS | {"prob": "w"},
    "`edge_mask`": {"edge_mask": "train"},
    "`mask_reverses=True`": {"mask_reverses": True},
    "`time_attr`": TIMED,
    "`time_attr` in a link loader": LINKS | TIMED,
    '`temporal_strategy="last"`': {"temporal_strategy": "last"} | TIMED,
    "`time_window`": {"time_window": 5},
    "`time_strict`": {"time_strict": True},
    "`input_time`": {"input_time": [1, 2, 3]},
    "`edge_label_time`": LINKS | TIMED | {"edge_label_time": [1, 2, 3]},
    "`aggregate`": {"aggregate": "mean"},
    "`transfer_dtype`": {"transfer_dtype": "int8", "edge_columns": [], "node_columns": []},
    "`cache`": {"cache": 0.5, "node_columns": []},
    "`dequantize=False`": {"dequantize": False, "transfer_dtype": "int8"},
    "`history` of a quantized column": BLOCKS | {"history": [None, "x"], "transfer_dtype": "int8"},
    "`fixed_shapes`": {"fixed_shapes": True},
    "`history`": BLOCKS | {"history": [None, "x"]},
    "`history` for the input layer": BLOCKS | {"history": ["x", None]},
    "`staleness`": BLOCKS | {"staleness": 0},
    "a `History`": BLOCKS | {"has_table": True},
    "`exclude`": {"exclude": "self"} | LINK_BLOCKS,
    "`neg_sampling`": LINKS | {"neg_sampling": "binary"},
    "`neg_sampling_ratio`": LINKS | {"neg_sampling_ratio": 1.0},
    "`strict_negatives`": LINKS | {"strict_negatives": True},
    "triplet negatives": LINKS | {"negatives": {"mode": "triplet"}},
    "`src_weight`": LINKS | {"negatives": {"src_weight": "fame"}},
    "`edge_label` in a `LinkNeighborLoader`": LINKS | {"edge_label": [0, 1, 2]},
    "`label_columns`": {"loader": "LinkBlockLoader", "seeds": "test", "label_columns": ["stars"]},
    "a column's name as `input_weight`": {"input_weight": "fame"},
    "a column's name as `input_time`": TIMED | {"input_time": "born"},
    "a column's name as `edge_label`": LINKS | {"seeds": "test", "edge_label": "stars"},
    "a column's name as `edge_label_time`": (
        LINKS | TIMED | {"seeds": "test", "edge_label_time": "at"}
    ),
    "`sampler`": {"sampler": [0, 2]},
    "`batch_sampler`": {"batch_sampler": [[0, 2]]},
    "a `DistributedSampler`": {"sampler": torch.utils.data.DistributedSampler(range(3), 2, 0)},
    "`shuffle`": {"shuffle": True},
    '`shuffle="cluster"`': {"shuffle": "cluster"},
    "`cluster_mix`": {"cluster_mix": 2},
    "`batch_size`": {"batch_size": 2},
    "`drop_last`": {"drop_last": True},
    "`input_weight`": {"input_weight": [1, 2, 3]},
    "`num_samples`": {"num_samples": 2},
    "`generator`": {"generator": torch.Generator()},
    "`seed`": {"seed": 1},
    "`world_size` above 1": {"world_size": 2, "rank": 0},
    "`rank`": {"rank": 0},
}
# How a message names these. It names the others by the first name in their backticks.
WORDS = {
    "shards": "shards",
    "no hops": "hop",
    "links given as pairs": "pairs|given links",
    "seeds of several types": "several types",
    "triplet negatives": "triplet",
    "a `DistributedSampler`": "sampler",
}


def _read_table():
    section = (ROOT / "docs/loaders.md").read_text().split("## Options that do not combine\n")[1]
    rows = re.findall(r"^\| (.+?) \| (with|without) (.+?) \|", section.split("\n## ")[0], re.M)
    return [
        (option, relation, other)
        for options, relation, others in rows
        for option, other in product(options.split(", "), others.split(", "))
    ]


# As (option, "with" or "without", other).
REFUSED = _read_table()


def names_both(message, option, other):
    words = (WORDS.get(each) or re.search(r"`(\w+)", each)[1] for each in (option, other))
    return all(re.search(rf"\b({word})\b", message) for word in words)


def joined(*phrases):
    parts = [ARGUMENTS[phrase] for phrase in phrases]
    arguments = {name: value for part in parts for name, value in part.items()}
    if "negatives" in arguments:
        fields = (field for part in parts for field in part.get("negatives", {}).items())
        arguments["negatives"] = {"mode": "binary"} | dict(fields)
    return arguments


def attempt(views, simplest, **arguments):
    """Gets a first batch."""
    data = copy.copy(views[arguments.pop("layout", simplest), arguments.pop("graph", "plain")])
    loader = getattr(hopfeed, arguments.pop("loader", "NeighborLoader"))
    fanouts, seeds = arguments.pop("fanouts", [2, 2]), arguments.pop("seeds", [0, 1, 2])
    if arguments.pop("assigns_x", False):
        data.x = np.zeros((data.num_nodes, 2), np.float32)
    if "negatives" in arguments:
        arguments["neg_sampling"] = arguments.pop("negatives")
    if arguments.pop("has_table", False):
        with hopfeed.History(data, "hidden", 2) as table:
            return next(iter(loader(data, fanouts, seeds, history=[None, table], **arguments)))
    return next(iter(loader(data, fanouts, seeds, **arguments)))


def refusals_of(case):
    """The rows of the table that apply to a drawn case. It has all that its options need."""
    options = case.options | case.transfer | case.ranks
    negatives = options.get("neg_sampling", {})
    phrases = {f"`{name}`" for name in (case.loader, *options, *negatives)}
    phrases |= {f'`{name}="{value}"`' for name, value in options.items() if isinstance(value, str)}
    for phrase, applies in {
        "shards": "shards" in case.layout,
        "links given as pairs": case.form == "pairs",
        "triplet negatives": negatives.get("mode") == "triplet",
        "`edge_label` in a `LinkNeighborLoader`": "edge_label" in options and not case.of_blocks,
        "`history` for the input layer": options.get("history", [None])[0],
    }.items():
        phrases |= {phrase} if applies else set()
    return [(a, b) for a, relation, b in REFUSED if relation == "with" and {a, b} <= phrases]
