"""A stand-in for AMX's instructions, in ordinary ones. Like them, it takes every shape from its configuration."""

from qcandle.jit.vector import I8, I16, I32, I64

_CONFIGURATION, _TILE = I8.of(64), 1024


def _address(k, pointer):
    return k.emit(I64, f"ptrtoint {pointer} to i64")


class _Tile:
    def __init__(self, k, state, number):
        number = number.to(I64)
        self.data = state + 64 + number * _TILE
        self.width, self.rows = k.load(state + 16 + 2 * number, I16).to(I64), k.load(state + 48 + number, I8).to(I64)


def _zero(k, start, size):
    with k.loop(0, size, 64) as offset:
        k.store(start + offset, k.constant(_CONFIGURATION, 0))


def _copy(k, tile, source, source_stride, target, target_stride):
    with k.loop(0, tile.rows) as row, k.loop(0, tile.width, 4) as byte:
        k.store(target + row * target_stride + byte, k.load(source + row * source_stride + byte, I32))


def _multiply(k, sums, signed, unsigned):
    """Shapes on which the processor would fault give no product."""
    fits = sums.rows.equals(signed.rows) & signed.width.equals(4 * unsigned.rows) & sums.width.equals(unsigned.width)
    with k.when(fits), k.loop(0, sums.rows) as m, k.loop(0, unsigned.rows) as depth, k.loop(0, sums.width, 4) as n:
        a = k.load(signed.data + 64 * m + 4 * depth, I8.of(4)).to(I32)
        b = k.load(unsigned.data + 64 * depth + n, I8.of(4)).to(I32, unsigned=True)
        k.store(sums.data + 64 * m + n, k.load(sums.data + 64 * m + n, I32) + (a * b).fold())


def emulate(k, name, *operands):
    if name == "ldtilecfg":
        k.variables.append(f"%tiles = alloca [{64 + 8 * _TILE} x i8]")
    state = _address(k, "ptr %tiles")
    if name in ("ldtilecfg", "tilerelease"):
        _zero(k, state, 64 + 8 * _TILE)
        for source in (_address(k, pointer) for pointer in operands):
            with k.when(k.load(source, I16).equals(1)):  # the palette, and no row to resume from
                k.store(state, k.load(source, _CONFIGURATION))
        return
    tile = _Tile(k, state, operands[0])
    if name == "tdpbsud":
        _multiply(k, tile, *(_Tile(k, state, number) for number in operands[1:]))
    elif name == "tilestored64":
        _copy(k, tile, tile.data, 64, _address(k, operands[1]), operands[2])
    else:
        _zero(k, tile.data, _TILE)
        if name == "tileloadd64":
            _copy(k, tile, _address(k, operands[1]), operands[2], tile.data, 64)
