"""Writes a graph that is in memory to a store."""

import os
import subprocess
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arguments import whole_number
from ._binary import find_binary
from ._errors import ArgumentError, BuildError
from ._formats import is_tensor, to_numpy


def build(
    data: Any, path: str | os.PathLike[str], partitions: int = 1, *, overwrite: bool = False
) -> None:
    """Builds a store from a PyG `Data`, or from a dict of the same attributes as arrays.

    Each attribute with a row for every node or every edge becomes a column. With as many nodes as
    edges, those with "edge" in their name belong to the edges, as in PyG. Any other attribute is
    left out, with a warning.
    """
    attributes = _attributes(data)
    edge_index = _array("edge_index", attributes.pop("edge_index"))
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise ArgumentError(f"edge_index has the shape {list(edge_index.shape)}, not [2, E]")
    num_nodes = attributes.pop("num_nodes", None)
    if num_nodes is None:
        num_nodes = len(attributes["x"]) if "x" in attributes else edge_index.max(initial=-1) + 1
    counts = {"node": whole_number("num_nodes", num_nodes, 0), "edge": edge_index.shape[1]}

    store = Path(path).absolute()
    flags = [f"--num-nodes={counts['node']}", "--edges-layout=columns"]
    flags += [f"--partitions={whole_number('partitions', partitions, 1)}"]
    flags += ["--overwrite"] * overwrite
    store.parent.mkdir(parents=True, exist_ok=True)
    # Beside the store, because the system's temporary folder is often small or in memory.
    with tempfile.TemporaryDirectory(prefix=".hopfeed-", dir=store.parent) as scratch:
        np.save(Path(scratch, "edge_index.npy"), edge_index)
        for index, (name, value) in enumerate(attributes.items()):
            if owner := _owner(name, value, counts):
                array = _array(name, value)
                np.save(Path(scratch, f"column{index}.npy"), array)
                flags.append(f"--{owner}-column={name}=column{index}.npy")
                flags += [f"--dtype={name}=bfloat16"] * (array.dtype.kind == "V")
        command = [os.path.abspath(find_binary()), "build", str(store), "--edges=edge_index.npy"]
        done = subprocess.run(command + flags, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().removeprefix("error: ").replace("--overwrite", "overwrite=True")
        raise BuildError(cause or f"the build ended with status {done.returncode}")


def _attributes(data: Any) -> dict[str, Any]:
    if hasattr(data, "edge_types"):
        raise ArgumentError("heterogeneous graphs are not supported yet; pass a Data")
    if isinstance(data, Mapping):
        attributes = dict(data)
    elif hasattr(data, "to_dict"):
        attributes = data.to_dict() | {"num_nodes": data.num_nodes}
    else:
        raise ArgumentError(f"data is a {type(data).__name__}; pass a Data, such as dataset[0]")
    if "edge_index" not in attributes:
        raise ArgumentError("data has no edge_index; build the store before making it sparse")
    return {name: value for name, value in attributes.items() if value is not None}


def _owner(name: str, value: Any, counts: dict[str, int]) -> str | None:
    rows = next(iter(getattr(value, "shape", ())), None)
    owners = [owner for owner, count in counts.items() if count == rows]
    if name in ("n_id", "e_id") and np.array_equal(to_numpy(value), np.arange(rows or 0)):
        return None
    if owners and "=" in name:
        raise ArgumentError(f"the name {name!r} holds '='; rename the attribute")
    if owners:
        return owners[-1] if "edge" in name else owners[0]
    if name in ("x", "edge_attr", "edge_weight"):
        raise ArgumentError(
            f"{name} has {rows} rows, and the graph has {counts['node']} nodes and "
            f"{counts['edge']} edges"
        )
    warnings.warn(
        f"{name!r} is not an array with a row for each node or edge, so the store leaves it out; "
        "assign it to the connection to have it in batches",
        stacklevel=3,
    )
    return None


def _array(name: str, value: Any) -> NDArray[Any]:
    if is_tensor(value):
        import torch

        if value.layout != torch.strided:
            raise ArgumentError(f"{name} is sparse; a store holds dense rows, so call to_dense()")
        # numpy has no bfloat16, and saves it as two raw bytes.
        if value.dtype == torch.bfloat16:
            return to_numpy(value.view(torch.int16)).view("V2")
    array = to_numpy(value)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{name} holds {array.dtype}; columns hold numbers or booleans")
    return array
