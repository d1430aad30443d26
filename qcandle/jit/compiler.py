"""Turns kernel functions into machine code, which is cached on disk."""

import ctypes
import functools
import inspect
import os
import struct
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from qcandle.base import cache, sources
from qcandle.base.report import log
from qcandle.jit.isa import Isa, Machine
from qcandle.jit.vector import F32, Value

Real = Annotated[Value, "float32"]

_lock = threading.Lock()  # LLVM's context is not thread-safe
_loaded: dict[tuple, "Compiled"] = {}


class Compiled:
    """Machine code. Calling it releases the GIL."""

    def __init__(self, kernel: "Kernel", address: int) -> None:
        self.kernel, self.address = kernel, address
        self._function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(kernel.direct) + 1))(address)

    def table(self, **arguments: Any) -> np.ndarray:
        """The keyword arguments as the kernel reads them. The caller keeps the arrays among them alive."""
        assert arguments.keys() == set(self.kernel.keywords), (
            self.kernel.name,
            set(self.kernel.keywords) ^ set(arguments),
        )
        return np.array([_word(arguments[name]) for name in self.kernel.keywords], np.int64)

    def __call__(self, *direct: Any, **arguments: Any) -> None:
        table = self.table(**arguments)
        self._function(*map(_word, direct), table.ctypes.data)

    def call_with_addresses(self, *direct: int) -> None:
        """For a kernel without keyword arguments, at the least cost."""
        self._function(*direct, 0)


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, Compiled):
        return argument.address
    if isinstance(argument, float):
        return struct.unpack("i", struct.pack("f", argument))[0]
    return argument or 0


class Kernel:
    """Decorates `def name(k: Machine, <settings>, /, <direct>, *, <keywords>)`.

    Settings are Python values that the code is specialized for; their `repr` must identify them. The others are
    integers or addresses, known when the code runs: direct ones arrive in registers, and keywords in a table whose
    address is the last parameter. A keyword annotated `Real` is a float32.
    """

    def __init__(self, build: Callable[..., None]) -> None:
        parameters = inspect.signature(build).parameters.values()
        self.build, self.name = build, build.__name__
        self.direct = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.keywords = {p.name: p.annotation == Real for p in parameters if p.kind is p.KEYWORD_ONLY}

    def __call__(self, isa: Isa, *settings: Hashable) -> Compiled:
        key = (self, isa, settings)
        with _lock:
            if key not in _loaded:
                source = _source_digest(self.build.__code__.co_filename)
                symbol = f"{self.name}_{cache.digest(source, repr((self.name, isa, settings)))}"
                code = cache.cached("kernels", symbol, lambda: self._compile(isa, settings, symbol))
                _loaded[key] = Compiled(self, _link(code, symbol))
            return _loaded[key]

    def module(self, isa: Isa, settings: tuple, symbol: str = "kernel") -> tuple[Any, Any]:
        """LLVM's module and target machine, from which object code or assembly can be emitted."""
        k = Machine(isa, len(self.direct) + 1)
        *direct, table = k.parameters
        keywords = {
            name: k.load(table + 8 * index, F32) if real else k.load(table + 8 * index)
            for index, (name, real) in enumerate(self.keywords.items())
        }
        self.build(k, *settings, *direct, **keywords)
        llvm = _llvm()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(isa.cpu, ",".join("+" + name for name in isa.features), opt=3, jit=True)
        module = llvm.parse_assembly(k.text(symbol))
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # variables to registers; the full pipeline reorders the tuned loops and is slow
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module, machine

    def _compile(self, isa: Isa, settings: tuple, symbol: str) -> bytes:
        _announce()
        module, machine = self.module(isa, settings, symbol)
        return machine.emit_object(module)


@functools.cache
def _announce() -> None:
    log.info("Compiling kernels for this processor; later runs reuse them.")


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm


@functools.cache
def _source_digest(own_file: str) -> str:
    """Covers LLVM, the platform, and all the code that a kernel in that file can be built from."""
    files = sorted(sources.imported_files(Path(own_file), Path(__file__)))
    return cache.digest(repr(_llvm().llvm_version_info), _llvm().get_process_triple(), *map(sources.digest, files))


@functools.cache
def _linker() -> Any:
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    linker.close = lambda: None  # workers may still be running its code while the interpreter exits
    return linker


def _link(code: bytes, symbol: str) -> int:
    _linker().add_object_file(_llvm().ObjectFileRef.from_data(code))
    _linker().finalize_object()
    return _linker().get_function_address(symbol)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
