"""One KV head's part of a cache page, and the kernel that rotates queries and keys and fills it.

Keys are [dimension][position], so a vector holds the scores of several positions and nothing is summed across lanes.
Values are [position][dimension]. In q8_0 each is followed by float16 scales, one per position and 32 dimensions.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qcandle.jit.compiler import Kernel, Real
from qcandle.jit.isa import Machine
from qcandle.jit.vector import F32, I8, I16, I32, Value
from qcandle.kernels.backend import PAGE, KVType
from qcandle.kernels.cpu.rows import row_stride

TOKEN_RUN = 32  # tokens per task of `append`: one cache line of a dimension's keys


@dataclass(frozen=True)
class Heads:
    size: int
    kv: int
    group: int  # query heads per KV head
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
    def scales(self) -> int:
        """Offset within the keys or the values."""
        return PAGE * self.padded * self.item

    @property
    def values(self) -> int:
        return self.scales + (0 if self.kv_type == "f16" else 2 * PAGE * len(self.runs))

    @property
    def bytes(self) -> int:
        return 2 * self.values

    def key(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        return page + (slot + dimension * PAGE) * self.item

    def value(self, page: Value, dimension: Value | int, slot: Value) -> Value:
        return page + (slot * self.padded + dimension) * self.item + self.values

    def scale(self, page: Value, run: Value | int, slot: Value, of_values: bool) -> Value:
        return page + (slot + run * PAGE) * 2 + (self.scales + of_values * self.values)

    def load(self, k: Machine, address: Value, scale: Callable[[], Value]) -> Value:
        if self.kv_type == "f16":
            return k.from_half(k.load(address, I16.of(k.lanes)))
        return k.load(address, I8.of(k.lanes)).to(F32) * scale()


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


@Kernel
def append(
    k: Machine, heads: Heads, pairs: int, interleaved: bool, /, first: Value, last: Value, scratch: Value, *,
    q: Value, keys: Value, values: Value, angles: Value, queries: Value, capacity: Value,
    batch: Value, places: Value, layer: Value, scale: Real,
) -> None:  # fmt: skip
    """Tasks are [run of tokens][KV head]. `places` is [token](page, slot); `queries` is [KV head][token][group]."""
    tokens, head_bytes, whole = k.load_row(batch, 0, 3)[2], 4 * heads.size, F32.of(heads.size)
    with k.loop(first, last) as task:
        head, start = task % heads.kv, task // heads.kv * TOKEN_RUN
        with k.loop(start, tokens.min(start + TOKEN_RUN)) as token:
            table, (page, slot) = angles + token * (8 * pairs), k.load_row(places, token, 2)
            page += layer + head * heads.bytes
            k.prefetch(heads.value(page, 0, slot))
            with k.when(token.equals(start) | (slot % TOKEN_RUN).equals(0)), k.loop(0, heads.size) as dimension:
                k.prefetch(heads.key(page, dimension, slot))  # or each of the stores below would wait for memory
            with k.loop(0, heads.group) as member:
                source = (
                    q
                    + token * row_stride(heads.kv * heads.group * heads.size)
                    + (head * heads.group + member) * head_bytes
                )
                target = queries + ((head * capacity + token) * heads.group + member) * head_bytes
                k.store(target, _rotate(k, k.load(source, whole), table, pairs, interleaved) * scale)
            offset = token * row_stride(heads.kv * heads.size) + head * head_bytes
            key, value = (
                _rotate(k, k.load(keys + offset, whole), table, pairs, interleaved),
                k.load(values + offset, whole),
            )
            for of_values, vector, target in ((False, key, scratch), (True, value, heads.value(page, 0, slot))):
                for index, run in enumerate(heads.runs):
                    part = vector.pick(run)
                    if heads.kv_type == "f16":
                        k.store(target, _to_half(k, part))
                        continue
                    step = abs(vector.pick((list(run) * 32)[:32])).view(I32).fold(Value.max).view(F32) / 127.0
                    k.store(heads.scale(page, index, slot, of_values), _to_half(k, step))
                    k.store(target + run.start, k.round_to_int(part / step.max(1e-30)).to(I8))
            with k.loop(0, heads.size) as dimension:
                k.store(
                    heads.key(page, dimension, slot),
                    k.load(scratch + dimension * heads.item, I16 if heads.item == 2 else I8),
                )
