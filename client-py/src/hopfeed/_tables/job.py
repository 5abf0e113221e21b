"""Which processes are one job, and so share their tables."""

import hashlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Container
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from .._base.errors import ArgumentError, UnavailableError

_VARIABLE = "HOPFEED_JOB"
# What the launchers of torch, Slurm, Open MPI and MPICH call the number of ranks.
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_STORE_TIMEOUT = timedelta(seconds=30)
_REMEDY = (
    "open the History after torch.distributed.init_process_group, or give all ranks one secret, "
    f"as job= or in {_VARIABLE}"
)

# By key in the store, the server that this process last agreed to.
_agreed_servers: dict[str, str] = {}


@dataclass(frozen=True)
class Job:
    key: str
    # Whether it was chosen for this process and those that it spawns.
    is_private: bool = False
    is_from_launcher: bool = False

    def agree_on_server(self, table: str, proposal: str, reachable: Container[str]) -> str:
        """The first rank's proposal. It gives way only if it was reached once, and is gone."""
        store = _ranks_store() if self.is_from_launcher else _group_store()
        if store is None:
            return proposal
        # torchrun's store outlives its workers, and their server may have ended with them.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"hopfeed/server/{attempt}/{_digest(f'{self.key}/{table}'.encode())}"
        server = _replace(store, key, "", proposal)
        if server not in reachable and server == _agreed_servers.get(key):
            server = _replace(store, key, server, proposal)
        if server in reachable:
            _agreed_servers[key] = server
        return server

    def warn_if_apart(self, world_size: int) -> None:
        """Ranks that were started by hand tell nothing of each other until they have a group."""
        has_ranks = world_size > 1 or _group_size() > 1
        if self.is_private and has_ranks and not multiprocessing.parent_process():
            warnings.warn(
                f"there are several ranks, and this process's History is its own; {_REMEDY}",
                stacklevel=2,
            )


def find_job(given: Any) -> Job:
    if given is not None and not (isinstance(given, str) and given):
        raise ArgumentError(f"job is some text that all ranks know, not {given!r}")
    if key := given or os.environ.get(_VARIABLE):
        return Job(key)
    if (store := _ranks_store()) is not None:
        # A run's id may be "none", and other jobs have the same MASTER_ADDR and MASTER_PORT.
        secret = _replace(store, "hopfeed/job", "", os.urandom(16).hex())
        return Job(secret, is_from_launcher=True)
    for name in _SIZE_VARIABLES:
        if (size := os.environ.get(name, "")).isdigit() and int(size) > 1:
            raise ArgumentError(f"{name} is {size}, and the ranks cannot meet yet; {_REMEDY}")
    return Job(_digest(bytes(multiprocessing.current_process().authkey)), is_private=True)


def _digest(secret: bytes) -> str:
    return hashlib.sha256(b"hopfeed/" + secret).hexdigest()


def _replace(store: Any, key: str, old: str, new: str) -> str:
    """The value afterwards. It waits for no other rank, so only some of them may call it."""
    try:
        return bytes(store.compare_set(key, old, new)).decode()
    except RuntimeError as error:
        raise UnavailableError(f"the store of this job's ranks is gone ({error})") from None


def _ranks_store() -> Any:
    """torchrun's comes first, since it is the same before and after the ranks form a group."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _agent_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return _group_store()


@cache
def _agent_store(host: str, port: int) -> Any:
    try:
        return import_module("torch.distributed").TCPStore(host, port, timeout=_STORE_TIMEOUT)
    except RuntimeError as error:
        raise UnavailableError(
            f"torchrun's store at {host}:{port} cannot be reached; leave MASTER_ADDR and "
            f"MASTER_PORT as torchrun sets them, or set {_VARIABLE} ({error})"
        ) from None


def _group_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if distributed and has_group else 0


def _group_store() -> Any:
    if not _group_size():
        return None
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()
