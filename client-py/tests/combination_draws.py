"""Draws a combination of a graph, a loader, its options and a layout from a seed."""

import copy
from importlib.util import find_spec

import hopfeed
import numpy as np
from combination_graphs import COLUMNS, EDGES, LAYOUTS, SOURCES
from sampling_support import EDGE, FOLLOWS, NODE, RATES, SELLS

LOADERS = ["NeighborLoader", "LinkNeighborLoader", "BlockLoader", "LinkBlockLoader"]
FORMATS = ["numpy", "torch", "pyg" if find_spec("torch_geometric") else "torch"]


class Case:
    """`options` decide what is drawn, and `transfer` only how and how much of it travels.

    Options are drawn without regard to those that they do not combine with. `listed` has for each
    position in the list of seeds a (type, node), or a link's (source, target, id or None).
    """

    def __init__(self, number):
        self.number, self._rng = number, np.random.default_rng(number)
        # Pairs of a subject and a choice.
        self.offered, self.taken = set(), set()
        self.graph = self._pick("graph", ["plain", "undirected", "typed", "typed"])
        self.loader, self.layout = self._pick("loader", LOADERS), self._pick("layout", LAYOUTS)
        self.is_typed = self.graph == "typed"
        self.of_links, self.of_blocks = "Link" in self.loader, "Block" in self.loader
        self.options, self.transfer, self.ranks = {"seed": number}, {}, {}
        self.epoch = int(self._rng.integers(3))
        self._draw_view()
        self._draw_fanouts()
        (self._draw_links if self.of_links else self._draw_nodes)()
        self._draw_order()
        self._draw_mode()
        self._draw_eligibility()
        self._draw_time()
        self._draw_transfer()

    def __repr__(self):
        return f"case {self.number}: {sorted(self.taken, key=str)}, fan-outs {self.fanouts}"

    def _pick(self, subject, choices, chance=1.0):
        """None with the rest of the chance."""
        self.offered |= {(subject, str(each)) for each in choices}
        if self._rng.random() >= chance:
            return None
        choice = choices[self._rng.integers(len(choices))]
        self.taken.add((subject, str(choice)))
        return choice

    def _set(self, options, name, choices, chance=1.0):
        if (choice := self._pick(name, choices, chance)) is not None:
            options[name] = choice
        return choice

    def _rows(self, key):
        if isinstance(key, str):
            return SOURCES[self.graph][key]["count"]
        return EDGES[self.graph][key].shape[1]

    def _draw_view(self):
        self.main = RATES if self.is_typed else EDGE
        self.hidden = self.is_typed and self._pick("hidden type", [SELLS, FOLLOWS], 0.25)
        self.columns = {k: dict(v) for k, v in COLUMNS[self.graph].items() if k != self.hidden}
        self.edge_types = [key for key in self.columns if isinstance(key, tuple)]
        self.assigned = {}
        if self._pick("assigned columns", [True], 0.2):
            for key, name in ((self.main[0], "own"), (self.main, "own_of_edges")):
                self.assigned[key, name] = self._rng.random((self._rows(key), 2))
                self.columns[key][name] = self.assigned[key, name]

    def _draw_fanouts(self):
        """The seeds' come first."""
        self.hops = self._pick("hops", [1, 2, 2, 3])

        def fanouts():
            many = [-1, 70] if self.hops < 3 else []
            return [self._pick("fan-out", [0, *[1, 2, 3] * 3, *many]) for _ in range(self.hops)]

        is_by_type = self.is_typed and self._pick("fan-outs by type", [True], 0.5)
        self.fanouts = {key: fanouts() for key in self.edge_types} if is_by_type else fanouts()

    def _draw_nodes(self):
        key = self.seed_type = ["item", "user"][self._rng.integers(2)] if self.is_typed else NODE
        mixed = ["several types"] * self.is_typed
        self.form = self._pick("input_nodes", ["list", "mask", "stored split", *mixed])
        nodes = np.flatnonzero(self.columns[key]["chosen"])
        if self.form in ("list", "several types"):
            # With repeats, the hub and the isolated node.
            nodes = self._rng.choice([0, 0, self._rows(key) - 1, *self._rng.choice(40, 7)], 10)
        self.listed = [(key, node) for node in nodes.tolist()]
        self._seeds = (key, self.columns[key]["chosen"] if self.form == "mask" else nodes)
        if self.form == "several types":
            self._seeds = {"user": nodes[:5] % 40, "item": nodes[5:] % 40}
            self.listed = [(k, node) for k, each in self._seeds.items() for node in each.tolist()]
        if self.of_blocks:
            self._set(self.options, "label_columns", [["y", "born"]], 0.3)

    def _draw_links(self):
        key = self.seed_type = [RATES, FOLLOWS][self._rng.integers(2)] if self.is_typed else EDGE
        edges, test = EDGES[self.graph][key], COLUMNS[self.graph][key]["test"]
        by_id = ["edge ids"] * (self.of_blocks and self.graph != "undirected")
        self.form = self._pick("edge_label_index", ["pairs", "stored mask", "mask", *by_id])
        if "mask" in self.form:
            links, given = edges[:, test[edges[2]]], test if self.form == "mask" else "test"
        else:
            links = edges[:, self._rng.choice(self._rng.choice(edges.shape[1], 12), 9)]
            given = links[2]
        if self.form == "pairs":
            # Not all are edges.
            given = np.hstack([links[:2], self._rng.integers(0, 50, (2, 2))])
            links = [*given, [None] * given.shape[1]]
        self._seeds, self.listed = (key, given), list(zip(*links, strict=True))
        if self._pick("edge_label", [True], 0.3):
            self.options["edge_label"] = self._for_each_seed("stars", self._rng.integers(2), 4)
        if self.of_blocks:
            self._set(self.options, "label_columns", [["stars", "edge_attr"]], 0.25)
        self._set(self.options, "exclude", ["self", "reverse"], 0.6)
        modes = [("binary", 1), ("binary", 0.5), ("binary", 2.5), ("triplet", 1), ("triplet", 2)]
        if mode := self._pick("neg_sampling", modes, 0.65):
            negatives = self.options["neg_sampling"] = {"mode": mode[0], "amount": mode[1]}
            self._set(negatives, "dst_weight", ["fame"], 0.3)
            self._set(negatives, "src_weight", ["fame"], 0.2)
            self._set(self.options, "strict_negatives", [True], 0.4)

    def _for_each_seed(self, column, least, most):
        """A column's name, or an array with a row for each position."""
        has_column = self.form not in ("pairs", "several types")
        if has_column and self._pick(f"{column} as a column", [True], 0.5):
            return column
        return self._rng.permutation(np.resize(np.arange(most, least - 1, -1), len(self.listed)))

    def _draw_order(self):
        options, count = self.options, len(self.listed)
        order = ["shuffle", "shuffle", "sampler", "batch_sampler", "input_weight", "input_weight"]
        order = self._pick("order", order, 0.8)
        positions = self._rng.integers(0, count, 9).tolist()
        if order == "batch_sampler":
            options[order] = [positions[:2], positions[2:8], positions[8:]]
        else:
            self._set(options, "batch_size", [3, 4, 6])
            self._set(options, "drop_last", [True], 0.15)
        if order == "sampler":
            options[order] = positions
        elif order == "input_weight":
            options[order] = self._for_each_seed("w" if self.of_links else "fame", 0, 2)
            self._set(options, "num_samples", [7], 0.5)
        elif order == "shuffle" or self._rng.random() < 0.05:
            options["shuffle"] = True
        if size := self._set(self.ranks, "world_size", [1, 2, 3], 0.3):
            self.ranks["rank"] = int(self._rng.integers(size))
            self._set(self.ranks, "pad", [False], 0.5)

    def _draw_mode(self):
        options, rarely_in_blocks = self.options, 0.1 if self.of_blocks else 1
        if self._set(options, "method", ["labor"], 0.25):
            self._set(options, "layer_dependency", [True], 0.5)
        self._rarely_in_labor = 0.2 if "method" in options else 1
        self._set(options, "replace", [True], 0.3 * self._rarely_in_labor)
        self._set(options, "disjoint", [True], 0.3 * self._rarely_in_labor)
        self._set(options, "subgraph_type", ["bidirectional", "induced"], 0.4 * rarely_in_blocks)
        if options.get("subgraph_type") == "bidirectional" and self.is_typed:
            options["reverse_edge_types"] = {SELLS: None}
        self._set(options, "seed_edges", [True], 0.35 * rarely_in_blocks)

    def _draw_eligibility(self):
        options, rows = self.options, self._rows(self.main)
        forms = ["stored", "stored for one type", "tensor"]
        weights = self._rng.integers(0, 3, rows) * self._rng.random(rows)
        for name, column, tensor in (
            ("weight_attr", "w", weights),
            ("edge_mask", "train", self._rng.random(rows) < 0.6),
        ):
            if form := self._pick(name, forms, 0.35):
                given = [column, {self.main: column}, {self.main: tensor}]
                options[name] = given[forms.index(form)]
        if "edge_mask" in options:
            self._set(options, "mask_reverses", [True, False], 0.5)

    def _draw_time(self):
        options, forms = self.options, ["of edges", "of nodes", "tensor"]
        if not (form := self._pick("time_attr", forms, 0.45 * self._rarely_in_labor)):
            return
        timed = [key for key in self.edge_types if key != SELLS]
        tensors = {key: self._rng.integers(0, 80, self._rows(key)) / 2 for key in timed}
        options["time_attr"] = ["at", "born", tensors][forms.index(form)]
        self._set(options, "temporal_strategy", ["last"], 0.35)
        self._set(options, "time_strict", [True], 0.4)
        self._set(options, "time_window", [12, 20.5], 0.4)
        has_own = form == "of nodes" and not self.of_links and self.form != "several types"
        if self.of_links:
            options["edge_label_time"] = self._for_each_seed("at", 0, 35)
        elif not (has_own and self._pick("the seeds' own time", [True], 0.5)):
            options["input_time"] = self._for_each_seed("born", 0, 35)

    def _draw_transfer(self):
        transfer = self.transfer
        self._set(transfer, "format", FORMATS)
        self._set(transfer, "prefetch", [0, 1], 0.3)
        self._set(transfer, "edge_ids", [False], 0.3)
        self._set(transfer, "edge_columns", [[], ["edge_attr", "at"]], 0.35)
        self._set(transfer, "node_columns", [["x"], ["wide", "y"], []], 0.35)
        if self._set(transfer, "aggregate", ["mean", "sum"], 0.3) and SELLS in self.edge_types:
            # Shops have no features to reduce.
            if not isinstance(self.fanouts, dict):
                self.fanouts = dict.fromkeys(self.edge_types, self.fanouts)
            self.fanouts[SELLS] = [*self.fanouts[SELLS][:-1], 0]
        sent = transfer.get("node_columns", ["x"])
        one_for_all = ["float16", "bfloat16", "int8", "int4"] * (
            "x" in sent or "aggregate" in transfer
        )
        by_name = [{"x": "int8", "wide": "bfloat16"}, {"wide": "int8", "edge_attr": "float16"}]
        self._set(transfer, "transfer_dtype", one_for_all + by_name, 0.5)
        if sent:
            self._set(transfer, "cache", [0.3, 0.3, 1.0, "2KB", 0], 0.45)
        self.kept_whole = self._pick("whole columns", [("x",), ("y", "wide")], 0.15)
        if self.of_blocks and self._pick("history", [True], 0.45):
            layers = [self._pick("history of", ["x", "wide"], 0.6) for _ in range(self.hops)]
            transfer["history"] = layers if any(layers) else [*layers[1:], "x"]

    def make(self, data, options):
        """The loader, on a view of its own."""
        data = copy.copy(data)

        def part(key):
            return data[key] if self.is_typed else data

        if self.hidden:
            del data[self.hidden]
        for (key, name), values in self.assigned.items():
            setattr(part(key), name, values)
        if self.kept_whole and "format" in options:
            data = data.to("cpu", *self.kept_whole)
        seeds, fanouts = self._seeds, self.fanouts
        if self.form == "stored split":
            seeds = (self.seed_type, part(self.seed_type).chosen)
        if self.of_blocks:
            is_by_type = isinstance(fanouts, dict)
            fanouts = {k: v[::-1] for k, v in fanouts.items()} if is_by_type else fanouts[::-1]
        loader = getattr(hopfeed, self.loader)(data, fanouts, seeds, **options)
        loader.set_epoch(self.epoch)
        return loader
