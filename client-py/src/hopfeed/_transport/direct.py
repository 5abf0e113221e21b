"""Makes a DoGet without gRPC, so that the kernel copies a tensor's bytes straight into its array.

pyarrow's reader in `reply` is the plain twin. It also serves TLS, and what is declined here.
"""

import re
import struct
from urllib.parse import unquote

import numpy as np

from .._base.errors import ServerError
from .call import Progress
from .flight_data import Span, metadata_of, request, schema, spans, up_to_body
from .hpack import Headers
from .http2 import Declined, Http2
from .pool import BufferPool
from .reply import Assembly, Land, Piece, Reply, numpy_dtype
from .wire import IS_SUPPORTED, check_not_cancelled

__all__ = ["Declined", "DirectChannel", "Refused"]

# A proxy's status is not of this form.
_OWN_STATUS = re.compile(r"\[[A-Z_]+\] ")
_OK, _UNAVAILABLE = b"0", b"14"
# An HTTP/2 proxy cuts a reply into frames of 16 KB. Each holds the GIL here, and not in pyarrow.
_MOST_EXTRA_FRAMES = 256
_MALFORMED = (ServerError, ValueError, LookupError, TypeError, AttributeError, struct.error)


class Refused(Declined):
    """The server ended the call with a status of its own, and this is its "[CODE] text"."""


class DirectChannel:
    """One plaintext connection, for one call at a time. It connects when it is first used.

    A server that is silent for a second is pinged, and has `connect_timeout` to answer that too.
    """

    def __init__(self, host: str, port: int, authority: str, connect_timeout: float) -> None:
        self._address = (host, port, connect_timeout)
        self._headers = [
            (b":method", b"POST"),
            (b":scheme", b"http"),
            (b":path", b"/arrow.flight.protocol.FlightService/DoGet"),
            (b":authority", authority.encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
            # Each chunk takes the GIL from the training loop.
            (b"hopfeed-chunks", b"large"),
        ]
        self._http2: Http2 | None = None
        # For the parts of a message's body that do not go straight into place.
        self._scratch = np.empty(0, np.uint8)
        self._is_recut = False

    def get(
        self,
        ticket: bytes,
        headers: Headers,
        pool: BufferPool,
        land: Land,
        progress: Progress,
        started: float,
    ) -> Reply:
        """Raises `Refused`, `Declined`, or `OSError` if the call is cut off or cancelled."""
        if not IS_SUPPORTED:
            raise Declined("this system's sockets cannot scatter what they receive")
        if self._is_recut:
            self.close()
            raise Declined("a proxy cuts the replies into small frames")
        try:
            http2 = self._connected(progress)
            progress.interrupt_with(http2.wire.interrupt)
            try:
                http2.request(self._headers + headers, request(ticket))
                assembly = self._receive(http2, pool, land, progress)
            finally:
                progress.interrupt_with(None)
            # A late cancellation has still shut the socket down.
            check_not_cancelled(progress)
            return assembly.finish(progress, started)
        except Refused:
            raise
        except BaseException as error:
            progress.is_patient = False
            if self._http2:
                # Closing alone would not stop the server if a forked child has the socket too.
                self._http2.wire.interrupt()
            self.close()
            if isinstance(error, _MALFORMED):
                raise Declined(f"the reply cannot be read: {error!r}") from error
            raise

    def close(self) -> None:
        if self._http2:
            self._http2.wire.close()
        self._http2 = None

    def _connected(self, progress: Progress) -> Http2:
        """A connection that the server ended while it was idle is no failure of this call."""
        if self._http2 is None or not self._http2.resume(progress):
            self.close()
            self._http2 = Http2(*self._address, progress)
        return self._http2

    def _receive(self, http2: Http2, pool: BufferPool, land: Land, progress: Progress) -> Assembly:
        try:
            assembly = self._messages(http2, pool, land, progress)
        except EOFError:
            # A proxy that loses its server gives a status, wherever it was in the stream.
            assembly = None
        _check_status(http2.trailers())
        if assembly is None:
            raise Declined("the call ended without a whole batch")
        return assembly

    def _messages(
        self, http2: Http2, pool: BufferPool, land: Land, progress: Progress
    ) -> Assembly | None:
        unshaped = assembly = None
        # The most that the server itself makes: one for each message, and two for each piece.
        own_frames = 1
        while http2.has_more():
            header, app_metadata, read, size = up_to_body(http2.read)
            if unshaped is None:
                unshaped = schema(header)
                http2.read(size - read)
                continue
            check_not_cancelled(progress)
            progress.steps += 1
            metadata = metadata_of(app_metadata)
            assembly = assembly or Assembly(unshaped, metadata, pool, land)
            pieces = spans(metadata, header)
            self._read_body(http2, read, size, pieces, assembly)
            assembly.footer = metadata.get("footer")
            own_frames += 1 + 2 * len(pieces)
        self._is_recut = http2.data_frames > own_frames + _MOST_EXTRA_FRAMES
        return assembly

    def _read_body(
        self, http2: Http2, read: int, size: int, pieces: list[Span], assembly: Assembly
    ) -> None:
        """Its first `read` bytes are gone."""
        if len(self._scratch) < size:
            self._scratch = np.empty(size + size // 4, np.uint8)
        scratch, landing = self._scratch.data, assembly.landing
        unplaced: list[Piece] = []
        listed = read
        for piece, start, stop in pieces:
            field = assembly.fields[piece.get("tensor", 0)]
            dtype = numpy_dtype(field.dtype)
            count, rest = divmod(stop - start, dtype.itemsize)
            if rest or not listed <= start <= stop <= size:
                raise Declined("a piece lies outside its part of the message")
            offset, listed = assembly.admit(field, piece, count), stop
            if (place := landing.place_for(field, offset, count)) is None:
                unplaced.append((field, offset, self._scratch[start:stop].view(dtype)))
            else:
                http2.read_into(scratch[read:start])
                http2.read_into(place.view(np.uint8).data)
                read = stop
        http2.read_into(scratch[read:size])
        if unplaced:
            landing.take(unplaced)


def _check_status(trailers: dict[bytes, bytes]) -> None:
    if (code := trailers.get(b"grpc-status")) != _OK:
        text = unquote(trailers.get(b"grpc-message", b""))
        if _OWN_STATUS.match(text):
            raise Refused(text)
        if code == _UNAVAILABLE:
            raise ConnectionError(f"a proxy cannot reach the server: {text}")
        raise Declined(f"the call ended with the status {code!r}: {text}")
