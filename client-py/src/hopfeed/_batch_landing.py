"""Where the tensors of a batch go. Narrow rows are widened on their way."""

from typing import Any

from numpy.typing import NDArray

from ._errors import ServerError
from ._formats import Format
from ._host_rows import HostRows
from ._pool import BufferPool
from ._reply import Field, Key, Landing, Piece, numpy_dtype


class BatchLanding(Landing):
    def __init__(self, fields: list[Field], pool: BufferPool, format: Format) -> None:
        self._format = format
        # The tensors that are made here from what is sent, each begun with its first rows.
        self._made: dict[Key, HostRows | None] = {}
        super().__init__(fields, pool)

    def _make_room(self, field: Field) -> None:
        if field.is_narrowed:
            self._made[field.key] = None
        else:
            super()._make_room(field)

    def take(self, pieces: list[Piece]) -> None:
        # Scales come after their rows, in the same message.
        super().take([piece for piece in pieces if piece[0].key not in self._made])
        for field, offset, values in pieces:
            if field.key in self._made:
                self._add(field, offset, values)

    def _add(self, field: Field, offset: int, values: NDArray[Any]) -> None:
        first, (count, rest) = offset // field.width, divmod(len(values), field.width)
        if rest or (field.scales and self.received[field.scales] < first + count):
            raise ServerError("the server sent part of a row, or a row without its scale")
        scales = self.arrays[field.scales][first : first + count] if field.scales else None
        self._rows(field).add(first, values.reshape(count, field.width), scales)

    def _rows(self, field: Field) -> HostRows:
        rows = self._made[field.key] = self._made[field.key] or self._begin(field)
        return rows

    def _begin(self, field: Field) -> HostRows:
        array = self._pool.empty(field.key, field.shape, numpy_dtype(field.wide_dtype))
        self.arrays[field.key] = array
        return HostRows(field, array, self._format)

    def complete(self) -> None:
        for key in self._made:
            self._rows(self.fields[key])
