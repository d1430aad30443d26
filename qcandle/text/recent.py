"""Remembers the ids of recent texts, since each turn of a chat repeats all the turns before it."""

from collections.abc import Callable

Encode = Callable[[list[str], bool], list[list[int]]]

MOST_CHARACTERS = 1 << 19  # in each of the two generations
_SHORTEST = 128  # what an entry counts as, at least


class RecentTexts:
    """Wraps a tokenizer's encoder. A text that is not used again within a generation is forgotten. Thread-safe."""

    def __init__(self, encode: Encode) -> None:
        self._encode, self._characters = encode, 0
        self._new, self._old = dict[tuple[str, bool], list[int]](), dict[tuple[str, bool], list[int]]()

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        keys = [(text, first and not index) for index, text in enumerate(texts)]
        found = {key: self._new.get(key) or self._old.get(key) or [] for key in keys}
        if missing := [key for key, ids in found.items() if not ids]:
            found |= zip(missing, self._encode([text for text, _ in missing], missing[0][1]), strict=True)
        for key, ids in found.items():
            if key not in self._new and len(key[0]) <= MOST_CHARACTERS:
                self._remember(key, ids)
        return [found[key] for key in keys]

    def _remember(self, key: tuple[str, bool], ids: list[int]) -> None:
        if self._characters > MOST_CHARACTERS:
            self._new, self._old, self._characters = {}, self._new, 0
        self._new[key] = ids
        self._characters += max(len(key[0]), _SHORTEST)
