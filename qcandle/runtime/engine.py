"""Tokens in, outputs out: steps of sequences on a backend."""

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qcandle.base import system
from qcandle.base.errors import ContextError, NonFiniteError, QcandleError
from qcandle.kernels.backend import NO_BLOCK, Backend, Batch, Span
from qcandle.program.node import check_equal
from qcandle.program.ops import Activations, Attention, Embed
from qcandle.program.program import ENCODED, Program
from qcandle.program.state import FIXED, PAGE, RECURRENT, ROLLBACK
from qcandle.runtime import embedded
from qcandle.runtime.encoder_input import EncoderInput
from qcandle.runtime.sequence import Block, FixedState, Sequence, thinned
from qcandle.runtime.store import StateStore

COORDINATES = "coordinates"
"""An input that any program takes: integers [tokens, 3] for its RoPE, in place of the positions."""

Outputs = dict[str, np.ndarray]
"""float32 [rows, width] for each of a program's outputs."""


@dataclass
class Feed:
    """Tokens to append to a sequence. The last `outputs` of them get outputs."""

    sequence: Sequence
    tokens: list[int]
    outputs: int = 1
    rollback: int = 0  # afterwards the sequence can be cut back by up to this many tokens at no cost
    checkpoints: Collection[int] = ()  # lengths to which it may be cut back much later
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # [tokens, width] for each of the program's
    source: EncoderInput | None = None  # for an encoder-decoder model; read only if the sequence has no fixed state
    extra: int = 0  # so many tokens before those also get the outputs that are not limited to `MAIN_ROWS`
    shortlist: int = 0  # as for a `Span`, whose logits it may then get

    def rows(self, value: Activations) -> int:
        return (len(self.tokens), self.outputs + self.extra, self.outputs)[value.selected]

    def part(self, start: int, stop: int) -> "Feed":
        if stop - start == len(self.tokens):
            return self
        later, inputs = len(self.tokens) - stop, {name: rows[start:stop] for name, rows in self.inputs.items()}
        outputs, rollback = min(stop - start, max(0, self.outputs - later)), max(0, self.rollback - later)
        extra = min(stop - start, max(0, self.outputs + self.extra - later)) - outputs
        tokens = self.tokens[start:stop]
        part = replace(self, tokens=tokens, outputs=outputs, rollback=rollback, inputs=inputs, extra=extra)
        return part if self.outputs == 1 else replace(part, shortlist=0)


Step = tuple[list[tuple[int, int, int]], list[Feed], Mapping[str, np.ndarray]]
"""One of `Engine._batches`, its parts as feeds, and its outputs."""


class Engine:
    """Thread-safe, but each sequence belongs to one caller at a time. `lock` also guards `store`."""

    stages = 1  # steps that can run at once

    def __init__(self, program: Program, backend: Backend, context: int) -> None:
        tables = [op for op in program.ops if isinstance(op, Embed)]
        self.backend, self.store = backend, StateStore(backend.blocks, backend.layout)
        self.context = min([context] + [op.table.rows for op in tables if op.index == "position"])
        self.inputs, self.outputs = program.inputs, program.outputs
        self.vocabulary = program.result.width  # of a decoder
        self.token_rows = min((op.table.rows for op in tables if op.index == "token"), default=1 << 31)
        self._paged = [group for group in backend.layout.block_bytes if group.paged and not group.fixed]
        self.encoder: Engine | None = None  # whoever loads an encoder-decoder model sets it
        self.encoded_width = program.fill.inputs[ENCODED].width if program.fill else 0
        self._fixed = weakref.WeakValueDictionary[Hashable, FixedState]()
        self._recurrent, self.causal = RECURRENT in backend.layout.block_bytes, program.causal
        assert self.causal or self.context <= backend.max_tokens
        self._lookahead = program.lookahead
        self._mrope = any(op.rope and op.rope.axes is not None for op in program.ops if isinstance(op, Attention))
        self._lock, self._closed = threading.RLock(), False
        system.renew_lock_after_fork(self, threading.RLock)

    @property
    def program(self) -> Program:
        """Until it is closed, since the program keeps the model's file open."""
        return self.backend.program

    @property
    def lock(self) -> threading.RLock:
        return self._lock

    def run(self, feeds: list[Feed], progress: Callable[[float], None] | None = None) -> list[Outputs]:
        """The outputs for each feed. Any number of tokens is run in batches that the backend holds.

        After an error or interruption each sequence holds the batches that finished, as far as it has their state. If
        the main output is not finite, the sequences that it belongs to are emptied, and `NonFiniteError` is raised.
        """
        feeds = self._prepared(feeds)
        return self._results(feeds, self._steps(feeds), progress)

    def _prepared(self, feeds: list[Feed]) -> list[Feed]:
        feeds = [self._checked(feed) for feed in feeds]
        if self.encoded_width:
            self._give_fixed_state([feed for feed in feeds if not feed.sequence.fixed])
        return feeds

    def _steps(self, feeds: list[Feed]) -> Iterator[Step]:
        for batch in self._batches(feeds):
            parts = [feeds[index].part(start, stop) for index, start, stop in batch]
            yield batch, parts, self._run(parts)

    def _results(
        self, feeds: list[Feed], steps: Iterable[Step], progress: Callable[[float], None] | None
    ) -> list[Outputs]:
        results, broken = self._outputs(feeds, steps, progress)
        for index in broken:
            feeds[index].sequence.clear()
        if broken:
            raise NonFiniteError
        return [each or {n: np.empty((0, v.width), np.float32) for n, v in self.outputs.items()} for each in results]

    def _outputs(
        self, feeds: list[Feed], steps: Iterable[Step], progress: Callable[[float], None] | None
    ) -> tuple[list[Outputs], set[int]]:
        """Also the indices of the feeds whose main output is not finite."""
        declared = self.outputs
        results: list[Outputs] = [{} for _ in feeds]
        broken, main = set(), next(iter(declared))
        for batch, parts, outputs in steps:
            for name, rows in outputs.items():
                for (index, _, stop), part in zip(batch, parts, strict=True):
                    whole = feeds[index]
                    count, total = part.rows(declared[name]), whole.rows(declared[name])
                    own, rows = rows[:count], rows[count:]
                    _place(results[index], name, own, total, total - (len(whole.tokens) - stop))
                    if name == main and not np.isfinite(own).all():
                        broken.add(index)
            del outputs  # or two batches of logits would be held at once
            if progress:
                progress(sum(len(part.tokens) for part in parts))
        return results, broken

    def step(self, feeds: list[Feed], progress: Callable[[float], None] | None = None) -> list[np.ndarray]:
        """`run`, for the main output alone: float32 [outputs, vocabulary] for each feed."""
        main, results = next(iter(self.outputs)), self.run(feeds, progress)
        for feed, outputs in zip(feeds, results, strict=True):
            if state := feed.sequence.draft:
                state.unread.update(enumerate(outputs["hidden"], len(feed.sequence.tokens) - len(outputs["hidden"])))
        return [outputs[main] for outputs in results]

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """float32 [tokens, vocabulary], from position 0."""
        tokens = _token_ids(tokens)
        try:
            return self.step([Feed(Sequence(), tokens, len(tokens))])[0]
        finally:
            self.trim()

    def encode(self, sources: list[EncoderInput]) -> list[FixedState]:
        """Runs the encoder for the inputs that have no fixed state. Each lasts while anything refers to it."""
        encoder = self.encoder
        assert encoder and next(iter(encoder.outputs.values())).width == self.encoded_width
        feeds = {each.key: Feed(Sequence(), each.tokens, len(each.tokens), inputs=each.inputs) for each in sources}
        if not all(feed.tokens for feed in feeds.values()):
            raise QcandleError("The encoder's input is empty.")
        with self._lock:
            self._check_open()
            states = {key: state for key in feeds if (state := self._fixed.get(key))}
            feeds = {key: encoder._checked(feed) for key, feed in feeds.items() if key not in states}
            try:
                self.store.begin_step()
                for key, feed in feeds.items():
                    states[key] = FixedState(key, len(feed.tokens), [])
                    states[key].pages += (self.store.allocate(FIXED) for _ in range(0, len(feed.tokens), PAGE))
                new = list(feeds.values())
                outputs = encoder._outputs(new, encoder._steps(new), None)[0]  # a NaN shows in its sequence's logits
                rows = [next(iter(each.values())) for each in outputs]
                self._fill([states[key] for key in feeds], new, rows)
            except BaseException:
                for key in feeds.keys() & states.keys():  # a traceback must not hold the blocks
                    states[key].pages.clear()
                raise
            self._fixed.update(states)
        return [states[source.key] for source in sources]

    def encode_images(self, feed: Feed) -> None:
        """A step would do this. Doing it first tells whose image failed."""
        for run in embedded.runs(feed.tokens, self):
            run.source.rows()

    def inseparable(self, tokens: list[int], stop: int) -> range:
        """The places of the tokens that see each other across a cut at `stop`, and so must be in one step."""
        last = next(embedded.runs(tokens[stop - 1 : stop], self), None) if self._lookahead else None
        return range(stop - last.part.stop, stop + last.unfinished) if last and last.unfinished else range(stop, stop)

    def trim(self, states: int = 0) -> bool:
        """Gives back the memory of the sequences that are gone, but for some recurrent `states`. True if any was."""
        if self.encoder:
            self.encoder.trim()
        with self._lock:
            return self.store.trim(states)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.store.close()
                self.backend.close()

    def _check_open(self) -> None:
        if self._closed:
            raise QcandleError("The model is closed. Load it again.")

    def _give_fixed_state(self, feeds: list[Feed]) -> None:
        sources = [feed.source for feed in feeds if feed.source]
        if len(sources) < len(feeds):
            raise QcandleError("This is an encoder-decoder model: it predicts tokens only from an encoder's input.")
        for feed, state in zip(feeds, self.encode(sources) if sources else [], strict=True):
            feed.sequence.fixed = state

    def _fill(self, states: list[FixedState], feeds: list[Feed], rows: list[np.ndarray]) -> None:
        """`rows` are the encoder's outputs for `feeds`."""
        pages = [{FIXED: [page.id for page in state.pages]} for state in states]
        for batch in self._batches(feeds):
            spans = [Span([0] * (stop - start), start, 0, pages[index]) for index, start, stop in batch]
            encoded = np.concatenate([rows[index][start:stop] for index, start, stop in batch])
            for filler in self.backend.fillers:
                filler.run(Batch(spans, {ENCODED: encoded}))

    def _checked(self, feed: Feed) -> Feed:
        tokens, length = _token_ids(feed.tokens), len(feed.sequence.tokens) + len(feed.tokens)
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.token_rows:
                raise QcandleError(f"Token id {token} is out of range: this model has ids 0 to {self.token_rows - 1}.")
        if length > self.context:
            raise ContextError(length, self.context)
        for name, value in self.inputs.items():
            if np.shape(feed.inputs.get(name, ())) != (len(tokens), value.width):
                raise QcandleError(f"The input {name} must have the shape {(len(tokens), value.width)}.")
        for run in embedded.runs(tokens, self) if self._lookahead else ():
            if len(run.part) < len(run.source) or len(run.part) > self._lookahead:
                raise QcandleError(f"This model reads an image at once: all its tokens, and at most {self._lookahead}.")
        if feed.sequence.tokens and tokens and not self.causal:
            raise QcandleError("This model is bidirectional: it reads a whole text at once, and does not decode.")
        outputs = min(feed.outputs, len(tokens))
        checked = Feed(**vars(feed))  # `replace` would take a hundredth of a small model's decode step
        checked.tokens, checked.outputs, checked.extra = tokens, outputs, min(feed.extra, len(tokens) - outputs)
        return checked

    def _batches(self, feeds: list[Feed]) -> list[list[tuple[int, int, int]]]:
        """The feeds cut to fit the backend's batches: each part is a feed's index and a range of its tokens."""
        batches: list[list[tuple[int, int, int]]] = []
        room = 0
        for index, feed in enumerate(feeds):
            start = 0
            while start < len(feed.tokens):
                if room < (1 if self.causal else len(feed.tokens)):
                    batches.append([])
                    room = self.backend.max_tokens
                stop = self.inseparable(feed.tokens, min(start + room, len(feed.tokens))).start
                if stop == start:
                    room = 0
                    continue
                batches[-1].append((index, start, stop))
                start, room = stop, room - (stop - start)
        return batches

    def _run(self, feeds: list[Feed]) -> Mapping[str, np.ndarray]:
        inputs = {name: np.concatenate([feed.inputs[name] for feed in feeds]) for name in self.inputs}
        for feed in feeds:
            self.encode_images(feed)
        with self._lock:
            self._check_open()
            try:
                self.store.begin_step()
                states = [self._reserve(feed) for feed in feeds]
                outputs = self.backend.run(Batch(list(map(self._span, feeds, states)), inputs))
                for feed, written in zip(feeds, states, strict=True):
                    self._commit(feed, written)
            except BaseException:
                for feed in feeds:
                    feed.sequence.truncate(len(feed.sequence.tokens))
                raise
        return outputs

    def _reserve(self, feed: Feed) -> list[Block]:
        """Gives the sequence pages of its own for the new tokens, and returns where each writes its recurrent state."""
        sequence, start = feed.sequence, len(feed.sequence.tokens)
        first, end = start // PAGE, start + len(feed.tokens)
        for group in self._paged:
            pages = sequence.pages.setdefault(group, [])
            if first < min(sequence.shared, len(pages)):
                pages[first] = self.store.allocate(group, pages[first])
            pages += [self.store.allocate(group) for _ in range(-(-end // PAGE) - len(pages))]
        sequence.shared = min(sequence.shared, first)
        if not self._recurrent:
            return []
        sequence.recurrent, targets = True, list[Block]()
        oldest = min(start, end - feed.rollback)  # what this step will let go can serve it
        sequence.recent = {length: block for length, block in sequence.recent.items() if length >= oldest}
        block = sequence.recent.get(start)
        for length in range(start, end):  # a state that is kept is not written over
            if block is None or length >= end - feed.rollback or (length > start and length in feed.checkpoints):
                block = self.store.allocate(RECURRENT)
            targets.append(block)
        return targets

    def _span(self, feed: Feed, targets: list[Block]) -> Span:
        sequence, start, states = feed.sequence, len(feed.sequence.tokens), []
        if targets:
            source = (sequence.recent.get(start) or sequence.checkpoints[start]).id if start else NO_BLOCK
            states = [source, *(block.id for block in targets)]
            if source == states[1]:  # it is about to be written over, and an interruption would leave it half done
                del sequence.recent[start]
        pages = {group: [page.id if page else NO_BLOCK for page in each] for group, each in sequence.pages.items()}
        if fixed := sequence.fixed:
            pages[FIXED] = [page.id for page in fixed.pages]
        outputs = feed.outputs + feed.extra
        span = Span(feed.tokens, start, outputs, pages, states, encoded=fixed.length if fixed else 0, extra=feed.extra)
        span.shortlist = feed.shortlist if outputs == 1 else 0
        images = list(embedded.runs(feed.tokens, self))
        for run in images:
            rows = run.source.rows()[run.part.start : run.part.stop]
            check_equal("the embeddings of an image", rows.shape[1], self.program.token_embeds[0].table.columns)
            span.images += [(start + run.place, rows)]
        span.coordinates = feed.inputs.get(COORDINATES)
        if self._mrope and (images or sequence.shifts):
            span.coordinates = embedded.coordinates(start, len(feed.tokens), images, sequence.shifts)
        return span

    def _commit(self, feed: Feed, targets: list[Block]) -> None:
        sequence, start = feed.sequence, len(feed.sequence.tokens)
        sequence.tokens += embedded.detached(feed.tokens)
        end = len(sequence.tokens)
        for group, pages in sequence.pages.items():
            expired = max(0, end - group.window - ROLLBACK) // PAGE if group.window else 0
            pages[:expired] = [None] * expired
        if targets:
            written = dict(enumerate(targets, start + 1))
            kept = sequence.checkpoints | {length: written.pop(length) for length in written.keys() & feed.checkpoints}
            oldest = end - feed.rollback
            sequence.recent = {
                length: block for length, block in (sequence.recent | written).items() if length >= oldest
            }
            older = thinned((length for length in kept if length < oldest), end, self.store.most_checkpoints)
            sequence.checkpoints = {
                length: block for length, block in kept.items() if length >= oldest or length in older
            }


def _token_ids(tokens: Iterable[int]) -> list[int]:
    try:
        return [token if type(token) is embedded.EmbeddedToken else operator.index(token) for token in tokens]
    except TypeError:
        raise QcandleError("Token ids must be a list of integers. Use the tokenizer's encode() to get them.") from None


def _place(outputs: Outputs, name: str, rows: np.ndarray, total: int, stop: int) -> None:
    """Puts rows that end at `stop` into an output of `total` rows, with no copy if they are all of it."""
    if len(rows) == total:
        outputs[name] = rows
    elif len(rows):
        if name not in outputs:
            outputs[name] = np.empty((total, rows.shape[1]), np.float32)
        outputs[name][stop - len(rows) : stop] = rows
