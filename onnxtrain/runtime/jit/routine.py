"""Call kernels in order, for many steps and on several threads, without returning to Python."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread

import numpy as np

from onnxtrain.graph import Array
from onnxtrain.runtime.jit.code import Code
from onnxtrain.runtime.jit.machine import Machine

_DRIVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
# A table holds two counters on cache lines of their own, and the number of calls. Then, for each
# call, its kernel, where its arguments begin, and how many calls come before its stage.
_CLAIMED, _DONE, _COUNT, _CALLS = 0, 8, 16, 17
# In x86's control register: read denormal numbers as zero, and never make them. They are slow.
_NO_DENORMALS = 0x8040


class Routine:
    """Stages, each of calls that may run side by side. It holds no state, so fits can share it."""

    def __init__(self, machine: Machine, stages: Sequence[Sequence[Code]], threads: int) -> None:
        calls = [code for stage in stages for code in stage]
        texts = [_driver(machine, shared=threads > 1), *(code.text for code in calls)]
        driver, *kernels = machine.compile(texts)
        self._driver, self._threads = _DRIVER(driver), threads
        head, arguments = [*[0] * _COUNT, len(calls)], list[tuple[int, int]]()
        for stage in stages:
            before = (len(head) - _CALLS) // 3
            for kernel, code in zip(kernels[before:], stage, strict=False):
                head += [kernel, _CALLS + 3 * len(calls) + len(arguments), before]
                arguments += code.arguments
        words = [*((Code.NO_BUFFER, word) for word in head), *arguments]
        self._buffers, self._table = np.array(words, np.int64).T.copy()

    def __call__(self, buffers: Sequence[Array], steps: int = 1) -> None:
        """Make all calls `steps` times. The buffers must be as the kernels were told they are."""
        addresses = np.array([*(array.ctypes.data for array in buffers), 0], np.int64)
        table = self._table + addresses[self._buffers]

        def work(kept_alive: object = buffers) -> None:
            self._driver(table.ctypes.data, steps)

        if steps < 1:
            return
        # Threads claim calls as they come, so the work is done however few of them start.
        with suppress(RuntimeError):
            for _ in range(self._threads - 1):
                Thread(target=work).start()
        work()


@functools.cache
def _driver(machine: Machine, shared: bool) -> str:
    """The function that makes a table's calls. Its ``%step`` is the number of steps."""
    code = Code(np.dtype(np.float32), 1)

    def address(index: str | int, base: str = "%arguments") -> str:
        return code.let(f"getelementptr i64, ptr {base}, i64 {index}")

    def word(kind: str, index: int, base: str = "%arguments") -> str:
        return code.let(f"load {kind}, ptr {address(index, base)}")

    def entry_of(call: str) -> str:
        return address(code.let(f"mul i64 {call}, 3"), address(_CALLS))

    def make(entry: str, step: str) -> None:
        kernel, arguments = word("ptr", 0, entry), address(word("i64", 1, entry))
        code.do(f"call void {kernel}(ptr {arguments}, i64 {step})")

    def wait_for(count: str) -> None:
        with code.repeat() as leave_if:
            done = code.let(f"load atomic i64, ptr {address(_DONE)} acquire, align 8")
            leave_if(code.let(f"icmp sge i64 {done}, {count}"))
            code.do(f"call i32 @{machine.pause}()")

    with _without_denormals(code, machine):
        n_calls = word("i64", _COUNT)
        if not shared:
            with code.loop("%step") as step, code.loop(n_calls) as call:
                make(entry_of(call.index), step.index)
        else:
            total = code.let(f"mul i64 {n_calls}, %step")
            with code.repeat() as leave_if:
                claimed = code.let(f"atomicrmw add ptr {address(_CLAIMED)}, i64 1 monotonic")
                leave_if(code.let(f"icmp sge i64 {claimed}, {total}"))
                number = code.let(f"urem i64 {claimed}, {n_calls}")
                entry, first = entry_of(number), code.let(f"sub i64 {claimed}, {number}")
                wait_for(code.let(f"add i64 {first}, {word('i64', 2, entry)}"))
                make(entry, code.let(f"udiv i64 {claimed}, {n_calls}"))
                code.let(f"atomicrmw add ptr {address(_DONE)}, i64 1 release")
            wait_for(total)
    return code.text


@contextmanager
def _without_denormals(code: Code, machine: Machine) -> Iterator[None]:
    """Other processors than x86 compute with them at full speed."""

    def set_control(value: str) -> None:
        code.do(f"store i32 {value}, ptr {control}")
        code.do(f"call void @llvm.x86.sse.ldmxcsr(ptr {control})")

    if machine.is_x86:
        control = code.let("alloca i32")
        code.do(f"call void @llvm.x86.sse.stmxcsr(ptr {control})")
        before = code.let(f"load i32, ptr {control}")
        set_control(code.let(f"or i32 {before}, {_NO_DENORMALS}"))
    yield
    if machine.is_x86:
        set_control(before)
