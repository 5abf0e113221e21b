"""Builds the wheel, which holds the client, its core and the program.

maturin packs either a program or an extension module. So cargo builds the whole workspace, maturin
packs the program from that build with the Python source, and the core is added to its wheel.

The setting `profile` names cargo's profile, which is `release` by default.
"""

import base64
import csv
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from email import message_from_bytes
from pathlib import Path
from typing import NoReturn

import maturin

PROJECT = Path(__file__).resolve().parents[1]
CORE = "hopfeed/_core.abi3.so"
# The core's Cargo.toml asks PyO3 for the same.
PYTHON_AND_ABI = "cp311-abi3"

Settings = Mapping[str, str] | None

# maturin would warn that pip does not use it, because pyproject.toml names this module.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


class UnsupportedOperation(Exception):
    """The standard name by which a backend declines to make an sdist."""


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    _require_cargo()
    return maturin.prepare_metadata_for_build_wheel(metadata_directory)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    core, platform, files = _build(config_settings)
    files[CORE] = core.read_bytes()
    return _write_wheel(Path(wheel_directory), platform, files)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    core, platform, files = _build(config_settings)
    link = PROJECT / "src" / CORE
    link.unlink(missing_ok=True)
    link.symlink_to(core)
    files = {name: data for name, data in files.items() if not name.startswith("hopfeed/")}
    files["hopfeed.pth"] = f"{PROJECT / 'src'}\n".encode()
    return _write_wheel(Path(wheel_directory), platform, files)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> NoReturn:
    raise UnsupportedOperation(
        "hopfeed has no sdist, because its Rust source lies outside this folder; "
        "build the wheel with --wheel, or run `make packages` for an archive of the source"
    )


def _require_cargo() -> None:
    if not shutil.which("cargo"):
        sys.exit(
            "building hopfeed needs Rust, and cargo is not on PATH; install Rust, or install a "
            "wheel that `make packages` has built elsewhere"
        )


def _build(settings: Settings) -> tuple[Path, str, dict[str, bytes]]:
    """Returns the compiled core, and the platform tag and the files of maturin's wheel."""
    _require_cargo()
    flags = ["--locked", "--profile", (settings or {}).get("profile", "release")]
    core = _compile_core(flags)
    with tempfile.TemporaryDirectory() as folder:
        # Without a value, --compatibility picks the oldest manylinux tag that the program allows.
        name = maturin.build_wheel(folder, {"maturin.build-args": ["--compatibility", *flags]})
        with zipfile.ZipFile(Path(folder, name)) as wheel:
            files = {each: wheel.read(each) for each in wheel.namelist()}
    return core, Path(name).stem.rpartition("-")[2], files


def _compile_core(flags: list[str]) -> Path:
    command = ["cargo", "build", "--workspace", "--message-format=json-render-diagnostics", *flags]
    done = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit("cargo could not build hopfeed, for the reason above")
    [core] = (
        message["filenames"][0]
        for message in map(json.loads, done.stdout.splitlines())
        if message["reason"] == "compiler-artifact"
        and message["target"]["name"] == "hopfeed_python"
    )
    return Path(core)


def _write_wheel(folder: Path, platform: str, files: dict[str, bytes]) -> str:
    """Writes the files with new tags and a new RECORD, and returns the wheel's name."""
    [info] = {name.partition("/")[0] for name in files if ".dist-info/" in name}
    release = info.removesuffix(".dist-info")

    description = message_from_bytes(files[f"{info}/WHEEL"])
    del description["Tag"]
    for each in platform.split("."):
        description["Tag"] = f"{PYTHON_AND_ABI}-{each}"
    files[f"{info}/WHEEL"] = description.as_bytes()
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")

    path = folder / f"{release}-{PYTHON_AND_ABI}-{platform}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name in sorted(files, key=lambda name: name.startswith(info)):
            entry = zipfile.ZipInfo(name)
            is_program = name.startswith(f"{release}.data/scripts/")
            entry.external_attr = (0o100755 if is_program else 0o100644) << 16
            wheel.writestr(entry, files[name], zipfile.ZIP_DEFLATED)
    return path.name


def _record(files: Mapping[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([name, "", ""] if name == own_name else [name, f"sha256={digest}", len(data)])
    return text.getvalue().encode()
