"""A flat list of ops, with its named inputs and outputs and the state that it keeps."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from qcandle.program.ops import Activations, Attention, Embed, Experts, Lookup, Op
from qcandle.program.state import State, StateLayout
from qcandle.quant.tensor import FirstRows, Tensor

ENCODED = "encoded"


@dataclass(frozen=True, eq=False)
class Program:
    """Every step also supplies each row's token and position."""

    ops: tuple[Op, ...]
    outputs: Mapping[str, Activations]  # such as "logits". The first is the main one
    inputs: Mapping[str, Activations] = field(default_factory=dict)
    fill: "Program | None" = None  # writes the fixed state, from rows of the encoder's output in its input `ENCODED`

    @staticmethod
    def of(*ops: Op) -> "Program":
        """Some ops on their own. What they read from elsewhere and what the last one makes are named by number."""
        made = {value for op in ops for value in op.outs}
        inputs = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        return Program(ops, _numbered(list(ops[-1].outs)), _numbered(list(inputs)))

    @property
    def result(self) -> Activations:
        return next(iter(self.outputs.values()))

    @property
    def layers(self) -> int:
        return 1 + max((op.layer for op in self.ops if op.states), default=-1)

    @property
    def causal(self) -> bool:
        """Whether a sequence may be fed in pieces."""
        return all(op.causal or op.cache.fixed for op in self.ops if isinstance(op, Attention))

    @property
    def lookahead(self) -> int:
        """If the tokens of an image see each other, the most that one may have. Otherwise 0."""
        return max((op.lookahead for op in self.ops if isinstance(op, Attention)), default=0)

    @property
    def token_embeds(self) -> list[Embed]:
        """The model's own table first, then any of adapters. They come before all other ops."""
        return [op for op in self.ops if isinstance(op, Embed) and op.index == "token"]

    @property
    def states(self) -> list[State]:
        return list(dict.fromkeys(state for op in self.ops for state in op.states))

    @property
    def lookups(self) -> list[Lookup]:
        return [op for op in self.ops if isinstance(op, Lookup)]

    @property
    def matrices(self) -> list[Tensor]:
        """Each once, so a tied embedding counts once."""
        used = (matrix for op in self.ops for matrix in op.matrices)
        return list(dict.fromkeys(matrix.whole if isinstance(matrix, FirstRows) else matrix for matrix in used))

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices) + (self.fill.weight_bytes if self.fill else 0)

    def weight_bytes_per_token(self) -> int:
        """What a decode step reads of the weights."""
        return round(sum(share_read(op) * matrix.nbytes for op in self.ops for matrix in op.matrices))

    def state_bytes_per_token(self, layout: StateLayout, depth: float) -> int:
        return round(sum(layout.read_bytes(state, depth) for op in self.ops for state in op.states))

    def live_values(self) -> Iterator[tuple[Op, list[Activations]]]:
        """Each op, with the values that are still needed once it has run."""
        last_use: dict[Activations, Op | None] = {value: op for op in self.ops for value in op.inputs}
        last_use |= dict.fromkeys(self.outputs.values())
        live = list(self.inputs.values())
        for op in self.ops:
            live = [value for value in (*live, *op.outs) if last_use.get(value, op) is not op]
            yield op, live

    def plan_buffers(self, overwrites: Callable[[Op], bool] = lambda op: False) -> dict[Activations, int]:
        """A buffer number for each value. Values share one only if they have one width and are never live together.

        An op that `overwrites` takes the buffer of an input that nothing else needs.
        """
        early = [op.outs[0] for op in self.lookups]  # written before the first op runs
        plan = {value: number for number, value in enumerate([*self.inputs.values(), *early])}
        widths, busy = [value.width for value in plan], set(plan.values())
        for op, live in self.live_values():
            spent = [plan[value] for value in op.inputs if value not in live and value not in early and overwrites(op)]
            for value in (value for value in op.outs if value not in plan):
                unused = (number for number in range(len(widths)) if number not in busy)
                free = (number for number in itertools.chain(spent, unused) if widths[number] == value.width)
                plan[value] = next(free, len(widths))
                if plan[value] == len(widths):
                    widths.append(value.width)
                busy.add(plan[value])
            busy = {plan[value] for value in (*live, *early)}
        return plan

    def split_points(self) -> list[int]:
        """The layers, but the first, before which it can be split: those that share no state with earlier ones."""
        first: dict[State, int] = {}
        spans = []
        for op in self.ops:
            first |= {op.cache: op.layer} if isinstance(op, Attention) and op.k else {}  # it is filled anew
            spans += [(first.setdefault(state, op.layer), op.layer) for state in op.states]
        later = range(max(self.ops[0].layer, 0) + 1, self.layers)  # it may be a later part of a model
        return [layer for layer in later if not any(start < layer <= stop for start, stop in spans)]

    def split(self, layers: int) -> tuple["Program", "Program"]:
        """The first `layers` layers, and the rest. The outputs of the one are the inputs of the other."""
        cut = next(index for index, op in enumerate(self.ops) if op.layer >= layers)
        passed = _numbered(list(self.live_values())[cut - 1][1])
        head = Program(self.ops[:cut], passed, self.inputs, self._fill_of(range(layers)))
        return head, Program(self.ops[cut:], self.outputs, passed, self._fill_of(range(layers, self.layers)))

    def _fill_of(self, layers: range) -> "Program | None":
        return self.fill and replace(self.fill, ops=tuple(op for op in self.fill.ops if op.layer in layers))


def share_read(op: Op) -> float:
    """The share of an op's matrices that one token uses."""
    if isinstance(op, Experts):
        return op.used / op.experts
    return 0 if isinstance(op, Embed) else 1


def _numbered(values: list[Activations]) -> dict[str, Activations]:
    return {str(number): value for number, value in enumerate(values)}
