"""The loader options that save bytes, and the stores on which the benchmarks try them."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from mode_graphs import once
from processes import BINARY, shaped_graph_flags

BATCH_SIZE = 1024
PLAIN = "plain"
BEST = "int4, cache, aggregate"
COPIES = [f"--quantize=x={dtype}" for dtype in ("float16", "int8", "int4")]

_CACHE_AND_AGGREGATE = {"cache": 0.2, "aggregate": "mean"}
OPTIONS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "float16": {"transfer_dtype": "float16"},
    "int8": {"transfer_dtype": "int8"},
    "int4": {"transfer_dtype": "int4"},
    "cache": {"cache": 0.2},
    "aggregate": {"aggregate": "mean"},
    "int4, cache": {"transfer_dtype": "int4", "cache": 0.2},
    "int8, cache, aggregate": {"transfer_dtype": "int8", **_CACHE_AND_AGGREGATE},
    BEST: {"transfer_dtype": "int4", **_CACHE_AND_AGGREGATE},
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def graph_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    return parser


def common_arguments(description: str | None, options: list[str]) -> argparse.ArgumentParser:
    parser = graph_arguments(description)
    parser.add_argument(
        "--options",
        nargs="*",
        choices=[name for name in OPTIONS if name != PLAIN],
        default=[name for name in options if name != PLAIN],
        metavar="NAME",
        help="what to run beside plain; default: %(default)s",
    )
    return parser


def chosen_options(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    return {name: OPTIONS[name] for name in (PLAIN, *args.options)}


def built_store(folder: Path, binary: Path, flags: list[str]) -> Path:
    def build(partial: Path) -> None:
        subprocess.run([binary, "build", partial, "--overwrite", *flags], check=True, stdout=2)

    return once(folder, build)


def shaped_store(args: argparse.Namespace, has_copies: bool = True) -> Path:
    flags = shaped_graph_flags(args.shape, args.data / args.shape) + COPIES * has_copies
    folder = args.data / f"transfer-{args.shape}" / ("with-copies" if has_copies else "float32")
    return built_store(folder, args.hopfeed, flags)


def linked_copy(store: Path, copy: Path) -> Path:
    """A store's data files never change, so a command may add a version to the copy alone."""
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir(parents=True)
    for file in store.iterdir():
        (os.link if file.suffix == ".hop" else shutil.copy)(file, copy / file.name)
    return copy


def save(args: argparse.Namespace, name: str, results: Any) -> None:
    (args.data / f"{name}-{args.shape}.json").write_text(json.dumps(results, indent=1))
