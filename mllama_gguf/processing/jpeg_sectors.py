"""Finds a sector that a disk or a download lost from a JPEG. libjpeg decodes its zeros as if they were pixels."""

import re

_SECTOR = bytes(512)
_TABLES, _SCAN = 0xC4, 0xDA  # Markers.
_LUMA_AC, _END_OF_BLOCK = 0x10, 0x00  # A Huffman table, and a symbol in it.
_END_OF_SCAN = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_PADDING = re.compile(rb"\0*+(?:\xff[^\0]|\Z)")


def zeroed_sector(data: bytes) -> int | None:
    """Its offset, in a sequential JPEG. A blank area is zeros too, but only if they are the code that ends a block."""
    at, marker, zeros_are_blank = 2, 0, True
    while marker != _SCAN:
        if len(head := data[at : at + 4]) < 4 or head[0] != 0xFF:
            return None
        marker, start, at = head[1], at + 4, at + 2 + int.from_bytes(head[2:])
        # A table is its number, how many codes it has of each of 16 lengths, and their symbols from the code 0 on.
        while marker == _TABLES and start + 17 < min(at, len(data)):
            if data[start] == _LUMA_AC:
                zeros_are_blank = data[start + 17] == _END_OF_BLOCK
            start += 17 + sum(data[start + 1 : start + 17])
    if zeros_are_blank or (found := data.find(_SECTOR, at)) < 0 or _PADDING.match(data, found):
        return None
    return None if _END_OF_SCAN.search(data, at, found) else found
