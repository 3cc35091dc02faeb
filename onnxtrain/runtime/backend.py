"""Choose where graphs run, and compile them there."""

from dataclasses import dataclass, replace

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, Tensors
from onnxtrain.runtime.devices import CPU, Device
from onnxtrain.runtime.jit.nodes import NotCompilableError
from onnxtrain.runtime.jit.program import compile_what_pays, compile_whole
from onnxtrain.runtime.ort.program import compile_step, tune
from onnxtrain.runtime.ort.session import Session
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.step import StepGraph
from onnxtrain.runtime.threads import choose_threads


@dataclass(frozen=True)
class Backend:
    """Compiles plain graphs for one device. Every pass for speed lies behind it."""

    device: Device = CPU
    #: None chooses from the cost of each graph, and -1 uses every core.
    n_threads: int | None = None
    #: Whether steps must be compiled to machine code. None does so where it can be done and pays.
    jit: bool | None = None

    def compile_step(self, step: StepGraph) -> Program:
        tuned = tune(step, self.device)
        if self.jit:
            try:
                if not self.device.is_cpu:
                    raise NotCompilableError("only steps on the CPU can be")
                return compile_whole(tuned, self.n_threads)
            except NotCompilableError as error:
                raise UnsupportedModelError(
                    f"jit=True, but the step cannot be compiled: {error}. With jit='auto', "
                    "such a step runs on onnxruntime."
                ) from None
        may_compile = self.jit is None and self.device.is_cpu
        compiled = compile_what_pays(tuned, self.n_threads) if may_compile else None
        program = compiled or compile_step(tuned, self.device, self.n_threads)
        return replace(program, assumptions=step.g.assumptions)

    def compile(
        self, g: Builder, inputs: Tensors, outputs: Tensors, seconds: float, as_file: bool = False
    ) -> Session:
        """Compile a graph without a state, whose run takes about `seconds` on one thread."""
        threads = choose_threads(self.n_threads, seconds)
        return Session.compile(g, inputs, outputs, self.device, threads, as_file=as_file)
