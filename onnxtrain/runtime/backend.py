"""Choose where graphs run, and compile them there."""

from dataclasses import dataclass

from onnxtrain.graph import Builder, Tensors
from onnxtrain.runtime.devices import CPU, Device
from onnxtrain.runtime.ort.program import compile_step
from onnxtrain.runtime.ort.session import Session
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.step import StepGraph
from onnxtrain.runtime.threads import choose_threads


@dataclass(frozen=True)
class Backend:
    """Compiles plain graphs for onnxruntime on one device. Every pass for speed lies behind it."""

    device: Device = CPU
    #: None chooses from the cost of each graph, and -1 uses every core.
    n_threads: int | None = None
    #: Whether steps must be compiled to machine code. None does so where it can be done and pays.
    jit: bool | None = None

    def compile_step(self, step: StepGraph) -> Program:
        return compile_step(step, self.device, self.n_threads)

    def compile(self, g: Builder, inputs: Tensors, outputs: Tensors, seconds: float) -> Session:
        """Compile a graph without a state, whose run takes about `seconds` on one thread."""
        threads = choose_threads(self.n_threads, seconds)
        return Session.compile(g, inputs, outputs, self.device, threads)
