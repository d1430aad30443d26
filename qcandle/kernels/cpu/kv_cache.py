"""One KV head's part of a cache page, and the kernel that rotates queries and keys and fills it.

    keys     [dimension][64 positions]    so a vector holds several positions' scores, and no sum crosses lanes
    values   [64 positions][dimension]

In q8_0 each is followed by float16 scales, [run of 32 dimensions][position]. A latent cache has only the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Value
from qcandle.kernels.cpu.rows import row_stride
from qcandle.program.state import PAGE, KVType, head_page_bytes

TOKEN_RUN = 32  # tokens per task of `append`: one cache line of a dimension's keys


@dataclass(frozen=True)
class Part:
    """The keys, or the values."""

    size: int
    kv_type: KVType

    @property
    def padded(self) -> int:
        return -(-self.size // 16) * 16

    @property
    def item(self) -> int:
        return 2 if self.kv_type == "f16" else 1

    @property
    def runs(self) -> list[range]:
        """The dimensions that share a scale."""
        step = self.size if self.kv_type == "f16" else 32
        return [range(start, min(start + step, self.size)) for start in range(0, self.size, step)]

    @property
    def bytes(self) -> int:
        return head_page_bytes(self.size, self.kv_type, 16)

    def scale(self, start: Value, run: Value | int, slot: Value) -> Value:
        return start + (slot + run * PAGE) * 2 + PAGE * self.padded * self.item

    def load(self, k: Machine, address: Value, scale: Callable[[], Value]) -> Value:
        if self.kv_type == "f16":
            return k.from_half(k.load(address, I16.of(k.lanes)))
        return k.load(address, I8.of(k.lanes)).to(F32) * scale()


@dataclass(frozen=True)
class Heads:
    keys: Part
    values: Part
    kv: int
    group: int  # query heads per KV head
    latent: bool = False  # values are the ends of the keys, and the `kv` heads are all one

    @property
    def stride(self) -> int:
        """Bytes from one head to the next."""
        return 0 if self.latent else self.keys.bytes + self.values.bytes

    def key(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        return page + (slot + dimension * PAGE) * self.keys.item

    def value(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        return page + (slot * self.values.padded + dimension) * self.values.item + self.keys.bytes


def _to_half(k: Machine, x: Value) -> Value:
    """Overflow becomes NaN, which reaches the logits; an infinite key could vanish in the softmax."""
    return k.to_half((abs(x) < 65520.0).where(x, float("nan")))


def _rotate(k: Machine, x: Value, table: Value, pairs: int, interleaved: bool) -> Value:
    if not pairs:
        return x
    size = x.type.lanes
    pair = [min(i // 2 if interleaved else i % pairs, pairs - 1) for i in range(size)]
    partner = [min(i ^ 1 if interleaved else (i + pairs) % (2 * pairs), size - 1) for i in range(size)]
    signs = k.constant(x.type, [-1 if i < other else 1 for i, other in enumerate(partner)])
    angles = k.load(table, F32.of(2 * pairs))
    turned = k.fma(x.pick(partner), angles.pick(pairs + p for p in pair) * signs, x * angles.pick(pair))
    return (k.constant(I32.of(size), range(size)) < 2 * pairs).where(turned, x)


def _store(k: Machine, part: Part, vector: Value, target: Value, start: Value, slot: Value) -> None:
    """Writes the elements side by side at `target`, and any scales in the part that begins at `start`."""
    if part.kv_type == "f16":
        k.store(target, _to_half(k, vector))
        return
    for index, run in enumerate(part.runs):
        step = abs(vector.pick((list(run) * 32)[:32])).view(I32).fold(Value.max).view(F32) / 127.0
        k.store(part.scale(start, index, slot), _to_half(k, step))
        k.store(target + run.start, k.round_to_int(vector.pick(run) / step.max(1e-30)).to(I8))


@Kernel
def append(
    k: Machine, heads: Heads, pairs: int, interleaved: bool, fills: bool, /, first: Value, last: Value, scratch: Value,
    *, q: Value, keys: Value, values: Value, angles: Value, queries: Value, capacity: Value,
    batch: Value, places: Value, layer: Value, scale: Real,
) -> None:  # fmt: skip
    """Tasks are [run of tokens][KV head]. `places` is [token](page, slot); `queries` is [KV head][token][group].

    A layer that reads another's cache only rotates its queries.
    """
    tokens, size, item = k.load_row(batch, 0, 3)[2], heads.keys.size, heads.keys.item
    stored = 1 if heads.latent else heads.kv

    def load(rows: Value, token: Value, head: Value, count: int, size: int) -> Value:
        return k.load(rows + token * row_stride(count * size) + head * (4 * size), F32.of(size))

    with k.loop(first, last) as task:
        head, start = task % heads.kv, task // heads.kv * TOKEN_RUN
        with k.loop(start, tokens.min(start + TOKEN_RUN)) as token:
            table, (page, slot) = angles + token * (8 * pairs), k.load_row(places, token, 2)
            page += layer + head * heads.stride
            if not heads.latent:
                k.prefetch(heads.value(page, 0, slot))
            with k.when(token.equals(start) | (slot % TOKEN_RUN).equals(0)), k.loop(0, size) as dimension:
                k.prefetch(heads.key(page, dimension, slot))  # or each of the stores below would wait for memory
            with k.loop(0, heads.group) as member:
                query = load(q, token, head * heads.group + member, heads.kv * heads.group, size)
                target = queries + ((head * capacity + token) * heads.group + member) * (4 * size)
                k.store(target, _rotate(k, query, table, pairs, interleaved) * scale)
            if not fills:
                return
            with k.when(head < stored):
                key = _rotate(k, load(keys, token, head, stored, size), table, pairs, interleaved)
                _store(k, heads.keys, key, scratch, page, slot)
                if not heads.latent:
                    value = load(values, token, head, stored, heads.values.size)
                    _store(k, heads.values, value, heads.value(page, 0, slot), page + heads.keys.bytes, slot)
                with k.loop(0, size) as dimension:
                    k.store(
                        heads.key(page, dimension, slot), k.load(scratch + dimension * item, I16 if item == 2 else I8)
                    )
