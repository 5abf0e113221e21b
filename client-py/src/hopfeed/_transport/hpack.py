"""HTTP/2's header blocks (RFC 7541), between peers that keep no table of earlier headers."""

from collections.abc import Iterator
from functools import lru_cache

Headers = list[tuple[bytes, bytes]]

_INDEXED, _INDEXING, _TABLE_SIZE, _NEVER_INDEXED, _IS_HUFFMAN = 0x80, 0x40, 0x20, 0x10, 0x80
# The Huffman code is canonical, so it follows from the letters that have each length. These cover
# printable ASCII, to which gRPC keeps its status.
_LETTERS_BY_BITS = {
    5: b"012aceiost",
    6: b" %-./3456789=A_bdfghlmnpru",
    7: b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz",
    8: b"&*,;XZ",
    10: b'!"()?',
    11: b"'+|",
    12: b"#>",
    13: b"\0$@[]~",
    14: b"^}",
    15: b"<`{",
    19: b"\\",
}


def _letters_by_code() -> dict[str, int]:
    letters, code = {}, 0
    for bits in range(max(_LETTERS_BY_BITS) + 1):
        code <<= 1
        for letter in _LETTERS_BY_BITS.get(bits, b""):
            letters[f"{code:0{bits}b}"] = letter
            code += 1
    return letters


_LETTERS = _letters_by_code()


def varint(value: int) -> bytes:
    """Seven bits a byte, lowest first, as in both HPACK and protobuf."""
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def encode(headers: Headers) -> bytes:
    def literal(text: bytes) -> bytes:
        return (varint(len(text)) if len(text) < 127 else b"\x7f" + varint(len(text) - 127)) + text

    # A table of size zero suits any server. A token is kept out of a proxy's table too.
    kind = bytes([_NEVER_INDEXED])
    fields = (kind + literal(name.lower()) + literal(value) for name, value in headers)
    return bytes([_TABLE_SIZE]) + b"".join(fields)


def decode(block: bytes) -> dict[bytes, bytes]:
    """The headers whose names are spelt out, as gRPC's are. Raises `ValueError` if it is cut."""
    headers, rest = {}, iter(block)
    try:
        for first in rest:
            if first & _INDEXED:
                _number(first, 7, rest)
            elif first & (_INDEXING | _TABLE_SIZE) == _TABLE_SIZE:
                _number(first, 5, rest)
            elif _number(first, 6 if first & _INDEXING else 4, rest):
                _string(rest)
            else:
                name = _text(*_string(rest))
                headers[name] = _text(*_string(rest))
    except StopIteration:
        raise ValueError("a block of headers ends inside one") from None
    return headers


def _number(first: int, bits: int, rest: Iterator[int]) -> int:
    most = (1 << bits) - 1
    value, shift = first & most, 0
    has_more = value == most
    while has_more:
        has_more, part = (byte := next(rest)) > 127, byte & 127
        value, shift = value + (part << shift), shift + 7
    return value


def _string(rest: Iterator[int]) -> tuple[bytes, bool]:
    first = next(rest)
    return bytes([next(rest) for _ in range(_number(first, 7, rest))]), bool(first & _IS_HUFFMAN)


@lru_cache(maxsize=16)
def _text(data: bytes, is_huffman: bool) -> bytes:
    """It ends at the first letter that is not ASCII."""
    if not is_huffman:
        return data
    text, code = bytearray(), ""
    for bit in "".join(map("{:08b}".format, data)):
        if (code := code + bit) in _LETTERS:
            text.append(_LETTERS[code])
            code = ""
    return bytes(text)
