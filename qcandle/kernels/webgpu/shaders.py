"""Generates a kernel's WGSL from its template and from the arguments that it is launched with.

Each argument is a field of the struct `a`. That of a pointer is its offset in a bound buffer, and a kernel reaches it
through generated functions, such as `load_x(i)` and `store_out(i, value)`. So pointers into one buffer share a binding.
"""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qcandle.kernels.gpu.source import KernelSource, statements
from qcandle.kernels.gpu.workspace import COLUMNS
from qcandle.kernels.webgpu.formats import slab_layout
from qcandle.program.expression import Primitive

if TYPE_CHECKING:
    import jinja2

FEATURES = ("shader-f16", "subgroup")
OFFSET_BITS = 32

_FORMS: dict[Primitive, str] = {
    "constant": "f32({0!r})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "fma": "fma({0}, {1}, {2})",
    "negate": "-{0}",
    "exp": "exp({0})",
    "log": "log({0})",
    "sqrt": "sqrt({0})",
    "minimum": "select({0}, {1}, {1} < {0})",
    "maximum": "select({0}, {1}, {1} > {0})",
    "if_negative": "select({2}, {1}, {0} < 0.0)",
}


class Source(KernelSource):
    suffix = ".wgsl"


class Binding(NamedTuple):
    """How a kernel sees a buffer."""

    element: str
    size: int
    writable: bool


FLOATS = Binding("f32", 4, True)  # activations and vectors
TABLE = Binding("vec2<i32>", 8, False)
WEIGHTS = Binding("vec4<u32>", 16, False)
WORDS = Binding("u32", 4, False)
WRITTEN_WORDS = Binding("u32", 4, True)
STATE = Binding("State", 1, True)  # the kernel says what that is


class Argument(NamedTuple):
    name: str
    type: str
    bindings: tuple[int, ...] = ()  # one for a pointer, and one for each segment of a pool


class Shader(NamedTuple):
    source: KernelSource
    kernel: str
    threads: int
    arguments: tuple[Argument, ...]
    bindings: tuple[Binding, ...]

    def text(self, features: Collection[str]) -> str:
        source, templates = self.source, _templates()
        constants = {name: int(value) for name, value in source.constants} | {"THREADS": self.threads}
        context = {"half": "shader-f16" in features, "subgroups": "subgroup" in features, "kernel": self.kernel}
        body = templates.get_template(source.file).render(
            formats=list(map(slab_layout, source.formats)), expressions=source.expressions, **context, **constants
        )
        functions = [(each.operands, statements(each, _FORMS, "let")) for each in source.expressions]
        constants |= {name.upper().replace(" ", "_") + "_AT": index for index, name in enumerate(COLUMNS)}
        return templates.get_template("common.wgsl").render(
            shader=self, body=body, constants=constants, functions=functions, STATE=STATE, TABLE=TABLE, **context
        )


@functools.cache
def _templates() -> "jinja2.Environment":
    """A line that starts with `#` is a statement, as in a C preprocessor."""
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, line_statement_prefix="#", undefined=jinja2.StrictUndefined)
