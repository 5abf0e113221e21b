"""The fields of `proto/hopfeed/v1/request.proto` that loaders use, for the type checker.

The core turns them into the protocol's own types, and refuses a field that those lack.
"""

from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

# These travel in binary.
Numbers = NDArray[np.int64]
Splits = Literal["BY_LINKS", "TRAIN", "TRAIN_AND_VAL", "ALL", "BY_EACH_LINK"]
Exclude = Literal["NOTHING", "LINKS", "LINKS_AND_REVERSES"]
Layout = Literal["DIRECTIONAL", "BLOCKS", "BIDIRECTIONAL", "INDUCED"]
Method = Literal["NEIGHBOR", "LABOR", "LABOR_ACROSS_HOPS"]
Reduction = Literal["SUM", "MEAN", "COUNT"]

Range = TypedDict("Range", {"start": int, "stop": int})  # noqa: UP013
Positions = TypedDict("Positions", {"values": Numbers})  # noqa: UP013
Fanout = TypedDict("Fanout", {"hops": list[int]})  # noqa: UP013
Names = TypedDict("Names", {"names": list[str]}, total=False)  # noqa: UP013
Aggregate = TypedDict("Aggregate", {"columns": list[str], "mean": bool})  # noqa: UP013


class Undirected(TypedDict, total=False):
    reduce: str


class AddLoops(TypedDict, total=False):
    column: str
    fill: list[str]
    reduce: str


class Labels(TypedDict, total=False):
    column: str
    count_from_one: bool
    negatives: Range


class LinkSplit(TypedDict, total=False):
    seed: int
    undirected: bool
    links: Range
    labels: Labels


class Transform(TypedDict, total=False):
    edge_type: str
    into: str
    origin_column: str
    reverse: bool
    undirected: Undirected
    add_loops: AddLoops
    remove_loops: bool
    split: LinkSplit


class Transforms(TypedDict, total=False):
    steps: list[Transform]
    digests: dict[str, str]


class Parts(TypedDict, total=False):
    count: int
    columns: dict[str, str]
    node_types: Names
    edge_types: Names


class Drawn(TypedDict, total=False):
    sources_of: str
    by_degrees: list[str]


class Seeds(TypedDict, total=False):
    node_type: str
    edge_type: str
    edge_types: list[str]
    ids: Numbers
    target_ids: Numbers
    original_ids: list[str]
    original_target_ids: list[str]
    new: bool
    id_types: list[str]
    split: str
    all: bool
    node_types: list[str]
    parts: Parts
    list_edge_type: str
    batch_size: int
    shuffle: bool
    weight: str
    drawn: Drawn
    num_draws: int
    places: Range
    positions: Positions
    times: list[str]
    time_column: str
    send_positions: bool
    columns: list[str]


class Time(TypedDict, total=False):
    strict: bool | None
    window: str
    last: bool
    columns: dict[str, str]
    in_nanoseconds: list[str]
    at: str


class EdgeRule(TypedDict, total=False):
    weight: str
    mask: str
    unmasked: bool
    split_columns: dict[str, str]
    ignored: bool


class Negatives(TypedDict, total=False):
    amount: float
    triplet: bool
    strict: bool
    source_weight: str
    target_weight: str


class Neighborhood(TypedDict, total=False):
    edge_type: str
    reduction: Reduction
    without_loops: bool
    keep: bool


class Extra(TypedDict, total=False):
    name: str
    hops: int
    column: str
    table: str
    neighborhood: Neighborhood


class Walks(TypedDict, total=False):
    edge_types: list[str]
    any_type: bool
    steps: int
    per_seed: int
    stay: bool
    p: float
    q: float
    negatives: int


class PageRank(TypedDict, total=False):
    top: list[int]
    alpha: float
    epsilon: float


class Norms(TypedDict, total=False):
    coverage: int
    batch_size: int


class SampleRequest(TypedDict, total=False):
    seeds: Seeds
    fanout: list[int]
    edge_fanouts: dict[str, Fanout]
    replace: bool
    seed: int
    epoch: int
    draw_version: int
    node_columns: Names
    edge_columns: Names
    edge_ids: bool
    layout: Layout
    method: Method
    disjoint: bool
    independent: bool
    time: Time
    edge_rules: dict[str, EdgeRule]
    splits: Splits
    mask_reverses: bool
    exclude: Exclude
    reverse_edge_types: dict[str, str]
    negatives: Negatives
    transfer_dtypes: dict[str, str]
    cached: dict[str, str]
    aggregate: Aggregate
    extras: list[Extra]
    seed_edges: bool
    revisit: bool
    walks: Walks
    page_rank: PageRank
    sort_nodes: bool
    norms: Norms


class HottestRequest(TypedDict):
    sample: SampleRequest
    row_bytes: dict[str, int]
    budget: int


class PartOf(TypedDict):
    node_type: str
    parts: Parts


class ReadRequest(TypedDict, total=False):
    node_column: str
    edge_column: str
    edge_index: str
    split: str
    table: str
    degree: str
    part: PartOf
    ids: Numbers
    range: Range
    transfer_dtype: str


class NewRows(TypedDict, total=False):
    table: str
    # In base64.
    arrow: str


class Request(TypedDict, total=False):
    graph: str
    digests: dict[str, str]
    version: int
    lineage: str
    edge_type_order: list[str]
    new_rows: list[NewRows]
    transforms: Transforms
    sample: SampleRequest
    read: ReadRequest
    hottest: HottestRequest


def range_of(places: range) -> Range:
    return {"start": places.start, "stop": places.stop}


def rows_at(rows: range | Numbers) -> ReadRequest:
    return {"range": range_of(rows)} if isinstance(rows, range) else {"ids": rows}
