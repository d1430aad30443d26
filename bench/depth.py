"""Decoding deep in a context, against llama.cpp, without the many minutes that it takes to fill its cache.

python bench/depth.py smol.gguf -d 16384

Each engine reads 64 tokens, and its cache is filled with copies of their keys and values. A decode step then reads and
multiplies as much as after a real prompt. For models with plain attention in every layer. Needs llama-cpp-python.
"""

import argparse
import ctypes
import struct
import time
from collections.abc import Callable
from statistics import median

import llama_cpp
import numpy as np

from qcandle.api.loaded import load_model
from qcandle.base import system
from qcandle.program.state import PAGE
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence

TOKENS, STEPS = list(range(1000, 1000 + PAGE)), 4


def ours(path: str, copies: int, context: int) -> Callable[[], object]:
    model, sequence = load_model(path, "cpu", context=context), Sequence()
    model.engine.step([Feed(sequence, TOKENS)])
    for group, pages in sequence.pages.items():
        pages += [model.engine.store.allocate(group, pages[0]) for _ in range(copies - 1)]
    sequence.tokens *= copies
    return lambda: model.engine.step([Feed(sequence, TOKENS[:1])])


def repeated(state: bytes, copies: int) -> bytes:
    """A saved sequence is its cells, four integers, and then each layer's keys and each layer's values."""
    start = state.index(struct.pack("<IiI", PAGE, 0, 1))
    cells = (struct.pack("<iIi", position, 1, 0) for position in range(PAGE * copies))
    parts, start = [state[:start], struct.pack("<I", PAGE * copies), *cells], start + 4 + 12 * PAGE
    transposed, layers = struct.unpack_from("<II", state, start)
    parts.append(state[start : start + 16])
    for index, part in enumerate(np.frombuffer(state, np.uint8, offset=start + 16).reshape(2 * layers, -1)):
        rows = part[12:].reshape(-1, 2 * PAGE) if transposed and index >= layers else part[12:]
        parts += [part[:12].tobytes(), np.tile(rows, copies).tobytes()]
    return b"".join(parts)


def theirs(path: str, copies: int, context: int, flash: bool) -> Callable[[], object]:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), system.default_threads())
    model = llama_cpp.Llama(path, n_ctx=context, flash_attn=flash, verbose=False, **threads)
    model.eval(TOKENS)
    saved = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(model.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(model.ctx, saved, len(saved), 0)
    state = repeated(bytes(saved), copies)
    given = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
    assert llama_cpp.llama_state_seq_set_data(model.ctx, given, len(state), 0) == len(state)
    model.n_tokens = PAGE * copies
    return lambda: model.eval(TOKENS[:1])


def rate(step: Callable[[], object]) -> float:
    time.sleep(0.03)  # for the other's threads to go to sleep
    step()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return STEPS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-d", type=int, default=16384, help="context depth")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    settings = args.model, args.d // PAGE, args.d + args.rounds * (STEPS + 1)
    steps = ours(*settings), theirs(*settings, flash=True), theirs(*settings, flash=False)
    rounds = [list(map(rate, steps)) for _ in range(args.rounds)]
    own, flash, plain = map(median, zip(*rounds, strict=True))
    ratio = median(each[0] / each[1 if flash > plain else 2] for each in rounds)
    print(f"{system.cpu_name()}, depth {args.d}, tokens/s. Medians of {args.rounds} rounds.")
    print(f"qcandle {own:.1f}; llama.cpp {flash:.1f} with flash attention and {plain:.1f} without; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
