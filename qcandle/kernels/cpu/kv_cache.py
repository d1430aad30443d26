"""One KV head's part of a cache page, and how a query, a key and a value are rotated, rounded and stored.

    keys     [dimension][64 positions]    so a vector holds several positions' scores, and no sum crosses lanes
    values   [64 positions][dimension]

In q8_0 each is followed by float16 scales, [run of 32 dimensions][position]. A latent cache has only the keys.

In i16 a lane holds the two codes that one instruction multiplies and adds, so keys are [dimension / 2][position][2] and
values [position / 2][dimension][2]. Each is followed by a bfloat16 scale for each position. The scales bound the codes'
Euclidean lengths, so by the Cauchy-Schwarz inequality no dot product overflows int32.
"""

from collections.abc import Callable
from typing import NamedTuple

from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Value
from qcandle.program.state import PAGE, Storage, head_page_bytes

VALUE_LIMIT = 4095  # of an i16 code. It leaves the weights of 256 positions a length of 2 ** 15
_KEY_LENGTH = 46340  # the root of 2 ** 31, for queries too
_SMALLEST = 1e-9  # of the magnitudes that scales follow; their squares must not underflow


class Part(NamedTuple):
    """The keys, or the values."""

    size: int
    storage: Storage

    @property
    def padded(self) -> int:
        return -(-self.size // 16) * 16

    @property
    def item(self) -> int:
        return 1 if self.storage == "q8_0" else 2

    @property
    def depth(self) -> int:
        """Terms of a dot product that one lane holds."""
        return 2 if self.storage == "i16" else 1

    @property
    def runs(self) -> list[range]:
        """The dimensions that share a scale."""
        step = 32 if self.storage == "q8_0" else self.size
        return [range(start, min(start + step, self.size)) for start in range(0, self.size, step)]

    @property
    def bytes(self) -> int:
        return head_page_bytes(self.size, self.storage, 16)

    def scale(self, start: Value, run: Value | int, slot: Value) -> Value:
        return start + (slot + run * PAGE) * 2 + PAGE * self.padded * self.item

    def load_scales(self, k: Machine, start: Value, run: Value | int, slot: Value, count: int) -> Value:
        bits = k.load(self.scale(start, run, slot), I16.of(count))
        return k.from_half(bits) if self.storage == "q8_0" else (bits.to(I32, unsigned=True) << 16).view(F32)

    def prefetch_scales(self, k: Machine, start: Value) -> None:
        for line in range(PAGE * self.padded * self.item, self.bytes, 64):
            k.prefetch(start + line, k.isa.stream_level)

    def load(self, k: Machine, address: Value, scale: Callable[[], Value]) -> Value:
        """A vector of floats, or in i16 of pairs of codes."""
        if self.storage == "i16":
            return k.load(address, k.ints)
        if self.storage == "f16":
            return k.from_half(k.load(address, I16.of(k.lanes)))
        return k.load(address, I8.of(k.lanes)).to(F32) * scale()


class Heads(NamedTuple):
    keys: Part
    values: Part
    kv: int
    group: int  # query heads per KV head
    latent: bool = False  # values are the ends of the keys

    @property
    def stride(self) -> int:
        """Bytes from one head to the next."""
        return self.keys.bytes + self.values.bytes

    @property
    def query_size(self) -> int:
        """Bytes of a stored query: floats, or in i16 codes and then a float32 scale."""
        return 4 * self.keys.padded // self.keys.depth + 64

    def key(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        """`dimension` is a multiple of the depth."""
        return page + (slot * self.keys.depth + dimension * PAGE) * self.keys.item

    def value(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        """`slot` is a multiple of the depth."""
        offset = slot * self.values.padded + dimension * self.values.depth
        return page + offset * self.values.item + self.keys.bytes


class Rotation(NamedTuple):
    pairs: int
    interleaved: bool

    def apply(self, k: Machine, x: Value, angles: Value, token: Value) -> Value:
        """`angles` is [token](cosines, sines)."""
        pairs, size = self.pairs, x.type.lanes
        if not pairs:
            return x
        pair = [min(i // 2 if self.interleaved else i % pairs, pairs - 1) for i in range(size)]
        partner = [min(i ^ 1 if self.interleaved else (i + pairs) % (2 * pairs), size - 1) for i in range(size)]
        signs = k.constant(x.type, [-1 if i < other else 1 for i, other in enumerate(partner)])
        table = k.load(angles + token * (8 * pairs), F32.of(2 * pairs))
        turned = k.fma(x.pick(partner), table.pick(pairs + p for p in pair) * signs, x * table.pick(pair))
        return (k.constant(I32.of(size), range(size)) < 2 * pairs).where(turned, x)


def _to_half(k: Machine, x: Value) -> Value:
    """Overflow becomes NaN, which reaches the logits; an infinite key could vanish in the softmax."""
    return k.to_half((abs(x) < 65520.0).where(x, float("nan")))


def _padded(k: Machine, x: Value, lanes: int) -> Value:
    size = x.type.lanes
    if size == lanes:
        return x
    wide = x.spread(lanes) if size == 1 else x.pick(min(lane, size - 1) for lane in range(lanes))
    return (k.constant(I32.of(lanes), range(lanes)) < size).where(wide, 0.0)


def _largest(x: Value) -> Value:
    """Of the magnitudes. Compared as integers, NaN is the largest and reaches the scale."""
    return abs(x).view(I32).fold(Value.max).view(F32)


def _words(k: Machine, part: Part, x: Value, is_value: bool) -> tuple[Value, Value]:
    """Padded i16 codes, and a scale that bfloat16 holds. A value's scale is that of `VALUE_LIMIT` codes."""
    whole = _padded(k, x, 1 << (part.padded - 1).bit_length())
    scale = k.constant(F32, _SMALLEST).max(_largest(whole))
    if not is_value:  # rounding adds up to half the root of the size to the length
        scale = (scale / 32767.0).max((whole * whole).fold().sqrt() / (_KEY_LENGTH - part.size**0.5))
    scale = ((scale * (1 + 2**-7)).view(I32) & -0x10000).view(F32)
    inverse = (VALUE_LIMIT if is_value else 1.0) / scale
    return k.round_to_int(whole.pick(range(part.padded)) * inverse).to(I16), scale


def store_query(k: Machine, heads: Heads, query: Value, target: Value) -> None:
    if heads.keys.storage == "i16":
        query, scale = _words(k, heads.keys, query, False)
        k.store(target + 2 * heads.keys.padded, scale)
    k.store(target, query)


def _store(k: Machine, part: Part, x: Value, is_value: bool, target: Value, start: Value, slot: Value) -> None:
    """Writes the elements side by side at `target`, and any scales in the part that begins at `start`."""
    if part.storage == "f16":
        k.store(target, _to_half(k, x))
    elif part.storage == "i16":
        codes, scale = _words(k, part, x, is_value)
        k.store(target, codes)
        k.store(part.scale(start, 0, slot), (scale.view(I32) >> 16).to(I16))
    else:
        for index, run in enumerate(part.runs):
            step = _largest(x.pick((list(run) * 32)[:32])) / 127.0
            k.store(part.scale(start, index, slot), _to_half(k, step))
            k.store(target + run.start, k.round_to_int(x.pick(run) / step.max(1e-30)).to(I8))


def _scatter(k: Machine, source: Value, target: Value, count: int, size: int, stride: int) -> None:
    """Spreads `count` elements of `size` bytes, eight at a time. The count is rounded up."""
    with k.loop(0, count, 8) as first:
        origin, place = source + first * size, target + first * stride
        for index in range(8):
            k.store(place + index * stride, k.load(origin + index * size, {1: I8, 2: I16, 4: I32}[size]))


def store_key(k: Machine, heads: Heads, key: Value, page: Value, slot: Value, scratch: Value) -> None:
    part, lane = heads.keys, heads.keys.item * heads.keys.depth
    _store(k, part, key, False, scratch, page, slot)
    _scatter(k, scratch, heads.key(page, 0, slot), -(-part.size // part.depth), lane, PAGE * lane)


def store_value(k: Machine, heads: Heads, value: Value, page: Value, slot: Value, scratch: Value) -> None:
    part, start = heads.values, page + heads.keys.bytes
    if part.depth == 1:
        _store(k, part, value, True, heads.value(page, 0, slot), start, slot)
    else:  # another thread may be writing the other halves of these lanes
        _store(k, part, value, True, scratch, start, slot)
        _scatter(k, scratch, heads.value(page, 0, slot // 2 * 2) + slot % 2 * 2, part.padded, 2, 4)


def prefetch_slot(k: Machine, heads: Heads, page: Value, slot: Value) -> None:
    """A key lies across many cache lines, and each of its stores would otherwise wait for memory."""
    with k.loop(0, heads.keys.size, heads.keys.depth) as dimension:
        k.prefetch(heads.key(page, dimension, slot))
