"""What lets a client in: a token, the authority that it trusts, and its certificate."""

import os
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from .. import _core
from .._base.errors import ArgumentError

File = str | os.PathLike[str]

_TOKEN_VARIABLE = "HOPFEED_TOKEN_FILE"
_TLS_VARIABLES = {
    "tls_ca": "HOPFEED_TLS_CA",
    "client_cert": "HOPFEED_CLIENT_CERT",
    "client_key": "HOPFEED_CLIENT_KEY",
}


def _path(argument: str, given: Any) -> Path:
    # The message does not quote it, since it may be the key itself.
    if not isinstance(given, str | os.PathLike) or "-----" in str(given):
        raise ArgumentError(f"{argument} is the path of a PEM file, not its contents")
    return Path(given).absolute()


class Access:
    """The core reads the files for each new TCP connection, so a long job takes up renewed ones."""

    def __init__(
        self,
        is_tls: bool,
        token: File | None = None,
        tls_files: Mapping[str, File | None] | None = None,
        uses_environment: bool = True,
    ) -> None:
        self._is_tls = is_tls
        self._tls_files = {
            name: _path(name, file) for name, file in (tls_files or {}).items() if file is not None
        }
        if self._tls_files and not is_tls:
            raise ArgumentError(f"{next(iter(self._tls_files))} is for TLS; connect to grpc+tls://")
        if not isinstance(token, str | os.PathLike | None):
            raise ArgumentError("token is ASCII text without spaces, or the pathlib.Path of a file")
        self._token = token.strip() if isinstance(token, str) else None
        self._token_file = Path(token).absolute() if isinstance(token, os.PathLike) else None
        variables = os.environ if uses_environment else {}

        def named(argument: str, given: Path | None, variable: str) -> tuple[str, Path] | None:
            if given:
                return argument, given
            return (variable, _path(variable, own)) if (own := variables.get(variable)) else None

        self.core = _core.Access(
            self._token,
            None if isinstance(token, str) else named("token", self._token_file, _TOKEN_VARIABLE),
            [
                named(name, self._tls_files.get(name), variable) if is_tls else None
                for name, variable in _TLS_VARIABLES.items()
            ],
            None if is_tls else next(filter(variables.get, _TLS_VARIABLES.values()), None),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles end up in checkpoints. Like multiprocessing's own key, it goes only to a child.
        token = self._token_file or (self._token if get_spawning_popen() else None)
        return Access, (self._is_tls, token, self._tls_files)


class LocalAccess(Access):
    """To a server of `hopfeed.serve`. It pickles as the path of a private file."""

    def __init__(self, token_file: Path) -> None:
        self._private_file, token = token_file, None
        # The file goes with the server, and a pickled view must load after that too.
        with suppress(OSError):
            token = token_file.read_text()
        super().__init__(False, token, uses_environment=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalAccess, (self._private_file,)
