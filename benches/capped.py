"""A cap on the memory of some processes, page cache included, by way of a Docker container.

The image is empty and the host's programs are mounted read-only, so nothing is downloaded or built.
"""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from processes import CannotRun, set_up

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/passwd")
_EMPTY_TAR = bytes(1024)
# A container whose script was killed ends by itself.
_LIFETIME_SECONDS = 900


@contextmanager
def empty_image() -> Iterator[str]:
    if set_up("docker", "info", "--format={{.MemoryLimit}}") != "true":
        raise CannotRun("Docker cannot limit memory on this kernel")
    name = f"hopfeed-bench-empty:{os.getpid()}"
    with NamedTemporaryFile() as archive:
        Path(archive.name).write_bytes(_EMPTY_TAR)
        set_up("docker", "import", archive.name, name)
    try:
        yield name
    finally:
        subprocess.run(["docker", "rmi", name], check=True, stdout=subprocess.DEVNULL)


@contextmanager
def capped(image: str, limit: int, paths: Iterable[Path]) -> Iterator[list[str]]:
    """Yields the words that run a command under the cap, where it can read `paths`."""
    visible = {str(path) for path in paths} | set(filter(os.path.exists, _SYSTEM))
    container = set_up(
        *("docker", "run", "--detach", "--rm", "--network=none", "--tmpfs=/tmp"),
        *(f"--{option}={limit}" for option in ("memory", "memory-swap", "shm-size")),
        *(f"--volume={path}:{path}:ro" for path in sorted(visible)),
        *(image, "sleep", str(_LIFETIME_SECONDS)),
    )
    try:
        yield ["docker", "exec", "--interactive", "--env=HOPFEED_LOG", container]
    finally:
        subprocess.run(["docker", "rm", "--force", container], check=True, capture_output=True)
