"""SentencePiece's compiled normalization rules, such as its default `nmt_nfkc`.

The layout is a 32-bit size, a double-array trie of that size over UTF-8 bytes, and the NUL-terminated replacements.
"""

import numpy as np

from qcandle.text.keys import damaged


class Charsmap:
    def __init__(self, blob: bytes) -> None:
        size = int.from_bytes(blob[:4], "little")
        if size % 4 or not 0 < size <= len(blob) - 4:
            raise damaged("its normalization rules are cut off")
        units = np.frombuffer(blob, "<u4", size // 4, 4)
        self._label = (units & 0x800000FF).tolist()
        self._ends_rule = (units & 0x100).tolist()
        self._offset = ((units >> 10) << ((units & 0x200) >> 6)).tolist()
        self._value = (units & 0x7FFFFFFF).tolist()
        self._replacements = blob[4 + size :]

    def normalize(self, text: str) -> str:
        data, result, position = text.encode(), bytearray(), 0
        try:
            while position < len(data):
                position, replacement = self._longest_rule(data, position)
                result += replacement
            return result.decode()
        except (IndexError, ValueError):
            raise damaged("its normalization rules are not valid") from None

    def _longest_rule(self, data: bytes, start: int) -> tuple[int, bytes]:
        """Where the rule's match ends, and its replacement. Without a rule, one byte stays as it is."""
        best, node = (start + 1, data[start : start + 1]), self._offset[0]
        for position in range(start, len(data)):
            node ^= data[position]
            if not data[position] or self._label[node] != data[position]:
                break
            ends_rule, node = self._ends_rule[node], node ^ self._offset[node]
            if ends_rule:
                value = self._value[node]
                best = position + 1, self._replacements[value : self._replacements.index(0, value)]
        return best
