"""A loader's `transfer_dtype`: which columns travel quantized."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from .._base.errors import ArgumentError, NotFoundError
from .._view.data import RemoteData
from .._view.frame import TF
from .._view.graph import Column
from .aggregate import X_AGG

_DTYPES = ["float16", "bfloat16", "int8", "int4"]
# With `dequantize=False`, these follow the name of a tensor of codes.
SCALE, LEVELS = "_scale", "_levels"

# One for the features, or one by column name.
TransferDtype = str | dict[str, str] | None


def parse_transfer_dtype(given: Any) -> TransferDtype:
    if isinstance(given, Mapping):
        named = {name: each for name, each in given.items() if each is not None}
        return {
            name: quantized_dtype(f"transfer_dtype[{name!r}]", named[name]) for name in named
        } or None
    return None if given is None else quantized_dtype("transfer_dtype", given)


def quantized_dtype(argument: str, given: Any) -> str:
    # numpy's scalar types are classes.
    name = str(getattr(given, "__name__", given)).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(f"{argument} is one of {_DTYPES}, not {given!r}")
    return name


def quantized_columns(
    data: RemoteData, given: TransferDtype, sent: Collection[Column]
) -> dict[Column, str]:
    """Of those that are sent or aggregated. The server leaves rows that would not shrink alone."""
    stored = {each: each.quantized[0] for each in sent if each.is_only_quantized}
    return stored if given is None else stored | _asked_for(data, given, sent)


def _asked_for(
    data: RemoteData, given: str | dict[str, str], sent: Collection[Column]
) -> dict[Column, str]:
    if isinstance(given, dict):
        names: dict[Column, str] = {}
        for name in given:
            for column in _named(data, name):
                if given[other := names.setdefault(column, name)] != given[name]:
                    raise ArgumentError(
                        f"transfer_dtype gives {other!r} and {name!r} different dtypes, and they "
                        "are one stored column, which travels once; give them the same"
                    )
        return {column: given[name] for column, name in names.items() if column in sent}
    vectors = [each for each in _stored(data, "edge_attr") if math.prod(each.shape[1:]) > 1]
    features = [each for each in _stored(data, "x") + vectors + _embeddings(data) if each in sent]
    if not features:
        raise ArgumentError(
            "transfer_dtype quantizes a stored x or edge_attr, or a frame's embeddings, and this "
            f"loader is sent none; name the columns, as in {{'NAME': {given!r}}}, or leave it out"
        )
    return dict.fromkeys(features, given)


def _stored(data: RemoteData, name: str) -> list[Column]:
    values = (store._values.get(name) for store in data.stores)
    return [each for each in values if isinstance(each, Column)]


def _embeddings(data: RemoteData) -> list[Column]:
    return [each for store in data.stores if store._frame for each in store._frame.embeddings]


def _named(data: RemoteData, name: str) -> list[Column]:
    if name not in data:
        remedy = "it travels as x does" if name == X_AGG else f"choose from {data.keys()}"
        raise NotFoundError(f"transfer_dtype names {name!r}, which is no column; {remedy}")
    # An aggregate is of floats, whatever `x` holds.
    found = [each for each in _stored(data, name) if "float" in each.dtype or name == "x"]
    found += _embeddings(data) if name == TF else []
    if not found:
        raise ArgumentError(
            f"transfer_dtype names {name!r}, and only stored columns of floats can be quantized, "
            "or a frame's embeddings; leave it out"
        )
    return found
