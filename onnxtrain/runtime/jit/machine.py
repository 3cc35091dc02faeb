"""Compile kernels for this processor, keep them for the process, and call them in order."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxtrain.graph import Array, DType
from onnxtrain.runtime.forks import opening
from onnxtrain.runtime.jit.code import Code
from onnxtrain.runtime.jit.nodes import NotCompilableError

_INSTALL = "pip install 'onnxtrain[jit]'"
_DRIVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
# In x86's control register: read denormal numbers as zero, and never make them. They are slow.
_NO_DENORMALS = 0x8040


class Machine:
    """This processor, and the kernels that have been compiled for it."""

    def __init__(self, llvm: Any) -> None:
        if llvm.llvm_version_info < (20,):  # An older numba may have brought it.
            raise NotCompilableError(f"llvmlite is older than 0.45 ({_INSTALL})")
        llvm.check_jit_execution()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features, triple = llvm.get_host_cpu_features(), llvm.get_process_triple()
        self.is_x86 = triple.startswith("x86_64")
        self.vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
        self.registers = 16 if self.is_x86 and self.vector_bytes < 64 else 32
        target = llvm.Target.from_triple(triple).create_target_machine(
            llvm.get_host_cpu_name(), features.flatten(), opt=1, jit=True
        )
        # A context of our own, since numba may be using the global one in another thread.
        self._parse = functools.partial(llvm.parse_assembly, context=llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(self._parse(""), target)
        if not all(map(llvm.address_of_symbol, ("pow", "powf"))):  # Linking would abort.
            raise NotCompilableError("llvmlite does not find the C library")
        #: The address of each kernel, by its text.
        self.compiled: dict[str, int] = {}
        self._modules = 0

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def compile(self, texts: Sequence[str]) -> list[int]:
        """Give the address of each kernel. Those that are new are compiled together."""
        with opening:
            if new := [text for text in dict.fromkeys(texts) if text not in self.compiled]:
                self._modules += 1
                names = {f"k{self._modules}_{n}": text for n, text in enumerate(new)}
                source = "\n".join(
                    f"define void @{name}(ptr %arguments, i64 %step) nounwind {{\n{text}\n}}"
                    for name, text in names.items()
                )
                self._engine.add_module(self._parse(source))
                self._engine.finalize_object()
                self.compiled |= {x: self._engine.get_function_address(k) for k, x in names.items()}
        return [self.compiled[text] for text in texts]


def this_machine() -> Machine:
    with opening:
        return _machine()


@functools.cache
def _machine() -> Machine:
    try:
        import llvmlite.binding

        return Machine(llvmlite.binding)
    except ImportError:
        raise NotCompilableError(f"llvmlite is missing ({_INSTALL})") from None
    except (OSError, RuntimeError) as error:
        raise NotCompilableError(f"llvmlite does not work here ({error})") from None


class Routine:
    """Calls of kernels, in order. It holds no memory of its own, so threads can share it."""

    def __init__(self, machine: Machine, calls: Sequence[Code]) -> None:
        driver, *kernels = machine.compile([_driver(machine), *(code.text for code in calls)])
        self._driver = _DRIVER(driver)
        # The number of calls, then each one's kernel and where its arguments begin, then those.
        head: list[tuple[int | None, int]] = [(None, len(calls))]
        arguments: list[tuple[int | None, int]] = []
        for kernel, code in zip(kernels, calls, strict=True):
            head += [(None, kernel), (None, 1 + 2 * len(calls) + len(arguments))]
            arguments += code.arguments
        self._table = np.array([value for _, value in head + arguments], np.int64)
        self._buffers = np.array([-1 if n is None else n for n, _ in head + arguments])

    def __call__(self, buffers: Sequence[Array], steps: int = 1) -> None:
        """Make all calls `steps` times. The buffers must be as the kernels were told they are."""
        addresses = np.array([*(array.ctypes.data for array in buffers), 0], np.int64)
        table = self._table + addresses[self._buffers]
        if steps > 0:
            self._driver(table.ctypes.data, steps)


def _driver(machine: Machine) -> str:
    """The function that makes a table's calls. Its ``%step`` is the number of steps."""
    code = Code(np.dtype(np.float32), 1)

    def word(kind: str, index: str) -> str:
        address = code.let(f"getelementptr i64, ptr %arguments, i64 {index}")
        return address if kind == "address" else code.let(f"load {kind}, ptr {address}")

    def set_control(value: str) -> None:
        code.do(f"store i32 {value}, ptr {control}")
        code.do(f"call void @llvm.x86.sse.ldmxcsr(ptr {control})")

    if machine.is_x86:
        control = code.let("alloca i32")
        code.do(f"call void @llvm.x86.sse.stmxcsr(ptr {control})")
        before = code.let(f"load i32, ptr {control}")
        set_control(code.let(f"or i32 {before}, {_NO_DENORMALS}"))
    end = code.let(f"shl i64 {word('i64', '0')}, 1")
    with code.loop("%step") as step, code.loop(end, 2) as call:
        kernel = word("ptr", code.let(f"add i64 {call.index}, 1"))
        arguments = word("address", word("i64", code.let(f"add i64 {call.index}, 2")))
        code.do(f"call void {kernel}(ptr {arguments}, i64 {step.index})")
    if machine.is_x86:
        set_control(before)
    return code.text
