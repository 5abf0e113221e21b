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
    batch_size: int
    shuffle: bool
    weight: str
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


class HottestRequest(TypedDict):
    sample: SampleRequest
    row_bytes: dict[str, int]
    budget: int


class ReadRequest(TypedDict, total=False):
    node_column: str
    edge_column: str
    edge_index: str
    split: str
    table: str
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
    sample: SampleRequest
    read: ReadRequest
    hottest: HottestRequest


def range_of(places: range) -> Range:
    return {"start": places.start, "stop": places.stop}


def rows_at(rows: range | Numbers) -> ReadRequest:
    return {"range": range_of(rows)} if isinstance(rows, range) else {"ids": rows}
