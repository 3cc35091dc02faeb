"""Compile kernels for this processor, and keep them for the process."""

import functools
from collections.abc import Sequence
from typing import Any

from onnxtrain.graph import DType
from onnxtrain.runtime.forks import opening
from onnxtrain.runtime.jit.nodes import NotCompilableError

_INSTALL = "pip install 'onnxtrain[jit]'"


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
        #: The function by which a thread lets others run.
        self.pause = "SwitchToThread" if "windows" in triple else "sched_yield"
        # To link code that calls a missing function would abort the process.
        if not all(map(llvm.address_of_symbol, ("memcpy", "pow", "powf", self.pause))):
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
                self._engine.add_module(self._parse(f"declare i32 @{self.pause}()\n{source}"))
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
