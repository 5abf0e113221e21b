"""Which processes are one job, and so share their tables."""

import hashlib
import os
import sys
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib import import_module
from itertools import chain, count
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
_NOT_SHARED = (
    "with hopfeed.open a History is in this process, so other ranks cannot share it; run `hopfeed "
    "serve`, and use hopfeed.connect in all ranks"
)

# By key in the store, the server that this process last agreed to.
_agreed_servers: dict[str, str] = {}
# The job, the graph and the name of each table that this process has opened.
_opened: set[tuple[str, str, str]] = set()
_opened_lock = threading.Lock()
_seeds_asked = count()


@dataclass(frozen=True)
class Job:
    key: str
    # Whether it was chosen for this process alone.
    is_private: bool = False
    is_from_launcher: bool = False
    # Whether its tables are in this process, where no other can reach them.
    is_embedded: bool = False

    @contextmanager
    def next_table(self, graph: str, name: str) -> Iterator[str]:
        """The server's name for the next table of this name, which counts only if it is opened.

        Each rank counts for itself, so the ranks share their first tables, and their second ones.
        """
        names = chain([name], (f"{name} #{number}" for number in count(2)))
        with _opened_lock:
            unused = next(each for each in names if (self.key, graph, each) not in _opened)
            _opened.add((self.key, graph, unused))
        try:
            yield unused
        except BaseException:
            _opened.discard((self.key, graph, unused))
            raise

    @property
    def has_ranks_without_store(self) -> bool:
        return not self.is_private and self._store() is None

    def _store(self) -> Any:
        if self.is_private:
            return None
        return _ranks_store() if self.is_from_launcher else _group_store()

    def agree_on_server(self, table: str, proposal: str, reachable: Container[str]) -> str:
        """The first rank's proposal. It gives way only if it was reached once, and is gone."""
        if (store := self._store()) is None:
            return proposal
        key = f"hopfeed/server/{_digest(f'{self.key}/{table}'.encode())}"
        server = _replace(store, key, "", proposal)
        if server not in reachable and server == _agreed_servers.get(key):
            server = _replace(store, key, server, proposal)
        if server in reachable:
            _agreed_servers[key] = server
        return server

    def check_shared(self, world_size: int, is_pickled: bool) -> None:
        """Raises if other ranks cannot have this job's table. A pickle may have taken it there."""
        if self.is_embedded and max(world_size, _group_size()) > 1:
            raise ArgumentError(_NOT_SHARED)
        if self.is_private and not is_pickled and max(world_size, _group_size()) > 1:
            raise ArgumentError(
                f"there are several ranks, and this process's History is its own; {_REMEDY}"
            )
        is_superseded = (
            self.is_from_launcher
            and _has_agent()
            and _replace(_ranks_store(), _attempt_key(), "", self.key) != self.key
        )
        if is_superseded:
            raise ArgumentError(
                "another rank has begun a later attempt of this job, and has other tables; restart "
                f"the workers, or give all ranks one secret, as job= or in {_VARIABLE}"
            )


def find_job(given: Any, is_embedded: bool = False) -> Job:
    if given is not None and not (isinstance(given, str) and given):
        raise ArgumentError(f"job is some text that all ranks know, not {given!r}")
    if is_embedded:
        if given or _group_size() > 1 or _launched_ranks():
            raise ArgumentError(_NOT_SHARED)
        return Job(_own_secret(os.getpid()), is_private=True, is_embedded=True)
    if key := given or os.environ.get(_VARIABLE):
        return Job(key)
    # A run's id may be "none", and other jobs have the same MASTER_ADDR and MASTER_PORT.
    if _has_agent():
        return Job(_attempt_secret(), is_from_launcher=True)
    if (store := _group_store()) is not None:
        return Job(_replace(store, "hopfeed/job", "", _new_secret()), is_from_launcher=True)
    if ranks := _launched_ranks():
        raise ArgumentError(f"{ranks}, and the ranks cannot meet yet; {_REMEDY}")
    return Job(_own_secret(os.getpid()), is_private=True)


def _launched_ranks() -> str | None:
    """Names the variable by which a launcher has started several ranks."""
    sizes = ((name, os.environ.get(name, "")) for name in _SIZE_VARIABLES)
    return next((f"{name} is {n}" for name, n in sizes if n.isdigit() and int(n) > 1), None)


def first_ranks_value(name: str, own: str) -> str | None:
    """What the first rank to call this gave. None without a process group, or after its end."""
    if (store := _group_store()) is None:
        return None
    try:
        attempt = _attempt_secret() if _has_agent() else ""
        return _replace(store, f"hopfeed/{attempt}/{name}", "", own)
    except UnavailableError:
        return None


def common_seed(own: int) -> int:
    """One for all ranks, if each asks equally often. Those that cannot meet yet count from 0."""
    number = next(_seeds_asked)
    if (first := first_ranks_value(f"seed/{number}", str(own))) is not None:
        return int(first)
    return number if _launched_ranks() else own


def _new_secret() -> str:
    return os.urandom(16).hex()


@cache
def _own_secret(process: int) -> str:
    """By process id, so that the forked trials of a pool each have their own."""
    return _new_secret()


def _attempt_key() -> str:
    return f"hopfeed/job/{os.environ['WORLD_SIZE']}"


@cache
def _attempt_secret() -> str:
    """torchrun's store outlives its workers, so a rank that has had the secret before replaces it.

    torchrun's count of restarts will not do, since each machine has its own.
    """
    store, key, mark = _ranks_store(), _attempt_key(), _new_secret()
    secret = _replace(store, key, "", _new_secret())
    while _replace(store, f"{key}/{secret}/{os.environ['RANK']}", "", mark) != mark:
        secret = _replace(store, key, secret, _new_secret())
    return secret


def _digest(secret: bytes) -> str:
    return hashlib.sha256(b"hopfeed/" + secret).hexdigest()


def _replace(store: Any, key: str, old: str, new: str) -> str:
    """The value afterwards. It waits for no other rank, so only some of them may call it."""
    try:
        return bytes(store.compare_set(key, old, new)).decode()
    except RuntimeError as error:
        raise UnavailableError(f"the store of this job's ranks is gone ({error})") from None


def _has_agent() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _ranks_store() -> Any:
    """torchrun's comes first, since it is the same before and after the ranks form a group."""
    if _has_agent():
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
