"""A graph, compiled for a device."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Op, Tensors, Value, ops_behind, to_model
from onnxtrain.graph.io.protos import opsets_of, set_opsets
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.runtime.cost import size_of
from onnxtrain.runtime.devices import CPU, Device, DeviceValue
from onnxtrain.runtime.forks import holders, opening
from onnxtrain.runtime.messages import cause_of
from onnxtrain.runtime.ort.bounds import Check, guard_lookups
from onnxtrain.runtime.ort.constants import TOO_MANY_BYTES, constants_to_feed
from onnxtrain.runtime.ort.cuda import for_cuda
from onnxtrain.runtime.ort.python_ops import link, raise_held_error
from onnxtrain.runtime.ort.substitutes import SUBSTITUTES

#: onnxruntime's errors have no common base class.
NATIVE_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(c for c in vars(native).values() if isinstance(c, type) and issubclass(c, Exception)),
)


class ExecutionError(ValueError):
    """A graph failed on the data that it was given."""


class Session:
    """An onnxruntime session that never falls back from the device asked for to the CPU.

    Parameters
    ----------
    model : bytes
        A serialized model.
    external : mapping
        The content of the tensors that the model declares as external.
    fed : mapping
        The content of the inputs that are the same in every run.
    optimize : bool
        Whether onnxruntime may rewrite the graph.
    plan_memory : bool
        Whether later runs get one planned block of memory, beside what the first one took. That
        saves time on small graphs, and doubles the memory of large ones.
    checks : mapping
        The model's last outputs, by name. They are no results, but may fail a run.
    """

    def __init__(
        self,
        model: bytes,
        device: Device = CPU,
        threads: int = 1,
        *,
        external: Arrays | None = None,
        fed: Arrays | None = None,
        optimize: bool = True,
        plan_memory: bool = True,
        checks: Mapping[str, Check] | None = None,
    ) -> None:
        self.device = device
        self._model, self._external, self._checks = model, external or {}, checks or {}
        self._threads, self._optimize, self._plan_memory = threads, optimize, plan_memory
        self._fed_bytes = sum(array.nbytes for array in (fed or {}).values())
        self._fed = {name: CPU.upload(array) for name, array in (fed or {}).items()}
        self._native: ort.InferenceSession | None = None
        names = (output.name for output in self.native.get_outputs())
        self.output_names: list[str] = [name for name in names if name not in self._checks]
        names = (each.name for each in self.native.get_inputs())
        self.input_names: list[str] = [name for name in names if name not in self._fed]

    @property
    def native(self) -> ort.InferenceSession:
        """onnxruntime's session. A forked child opens one of its own."""
        if self._native is None:
            with opening:
                self._native = self._native or self._open()
                holders.add(self)
        return self._native

    def disown(self) -> object:
        """Give up onnxruntime's session and its memory. The next run opens another."""
        inherited, self._native = self._native, None
        return inherited

    def _open(self) -> ort.InferenceSession:
        model, device, options = self._model, self.device, ort.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 4  # Whatever matters is raised.
        # Idle threads that go on spinning slow down whatever runs between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = self._plan_memory
        # From its second run on, the arena holds up to half as much again as a run needs.
        options.enable_cpu_mem_arena = self._fed_bytes < TOO_MANY_BYTES
        if not self._optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._uploaded = [CPU.upload(array) for array in self._external.values()]
        if self._external:
            options.add_external_initializers(list(self._external), self._uploaded)
        providers = device.configure(options)
        linked = link(model, options)
        try:
            session = ort.InferenceSession(linked, options, providers, enable_fallback=0)
        except native.NotImplemented as error:
            hint = (
                " Try dtype='float32'." if "Could not find an implementation" in str(error) else ""
            )
            raise UnsupportedModelError(
                f"onnxruntime cannot run the model: {cause_of(error)}.{hint}"
            ) from None
        except NATIVE_ERRORS as error:
            if not device.is_cpu:
                # This raises if the model is at fault.
                Session(model, external=self._external, optimize=False)
                raise device.unusable(error) from error
            raise UnsupportedModelError(
                f"onnxruntime cannot load the model: {cause_of(error)}."
            ) from None
        # Without a usable GPU, onnxruntime only logs a line and runs on the CPU.
        if device.provider not in session.get_providers():
            raise device.unusable("onnxruntime could not start it")
        session.disable_fallback()  # Older builds ignore the argument above.
        return session

    @classmethod
    def compile(
        cls,
        g: Builder,
        inputs: Tensors,
        outputs: Tensors,
        device: Device = CPU,
        threads: int = 1,
        *,
        optimize: bool = True,
        as_file: bool = False,
    ) -> Self:
        """Open a session for built values. `as_file` puts a saved file's results before memory."""
        device.require(value.dtype for value in outputs.values())
        values, guarded = list(outputs.values()), dict[Value, Check]()
        if not device.is_cpu:
            values, guarded = guard_lookups(g, values)
        checks = {f"onnxtrain.check.{n}": check for n, check in enumerate(guarded.values())}
        values, opset = for_device(g, [*values, *guarded], device)
        external: dict[str, Array] = {}
        ops = ops_behind(values)
        if g.varying:
            read = (*values, *(x for op in ops for x in op.operands))
            inputs = {**inputs, **g.varying.inputs_among(read)}
        results = dict(zip([*outputs, *checks], values, strict=True))
        shared = constants_to_feed(ops, optimize, as_file) if device.is_cpu else {}
        fed = {f"onnxtrain.stored.{n}": value for n, value in enumerate(shared)}
        model = to_model(g, {**inputs, **fed}, results, external=external)
        set_opsets(model, (opsets_of(model) | {"": opset}).items())
        elements = sum(size_of(y) for op in ops for y in op.outputs)
        return cls(
            model.SerializeToString(),
            device,
            threads,
            external=external,
            fed={name: shared[value] for name, value in fed.items()},
            optimize=optimize,
            # onnxruntime would keep a plan for every shape that it has seen.
            plan_memory=elements < 2**26 and not g.varying,
            checks=checks,
        )

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        """Run on host arrays. It is safe to call from several threads."""
        names = outputs or self.output_names
        feeds = {**feeds, **self._fed} if self._fed else feeds
        try:
            results: list[Any] = self.native.run([*names, *self._checks], feeds)
        except NATIVE_ERRORS as error:
            raise failed(error) from None
        finally:
            raise_held_error()
        if self._checks:
            self._check(results[len(names) :])
        return results[: len(names)]

    def binding(self) -> ort.IOBinding:
        bind_inputs(binding := self.native.io_binding(), self._fed)
        return binding

    def run_on_device(self, feeds: Mapping[str, Array | DeviceValue]) -> list[DeviceValue]:
        """Run, and leave the results in the device's memory."""
        binding = self.binding()
        bind_inputs(binding, feeds)
        for name in self.output_names:
            binding.bind_output(name, self.device.kind, self.device.index)
        self.run_bound(binding)
        results: list[DeviceValue] = binding.get_outputs()
        return results[: len(self.output_names)]

    def run_bound(self, binding: ort.IOBinding) -> None:
        for name in self._checks:
            binding.bind_output(name, "cpu")
        try:
            self.native.run_with_iobinding(binding)
        except NATIVE_ERRORS as error:
            raise failed(error) from None
        finally:
            raise_held_error()
        if self._checks:
            self._check([report.numpy() for report in binding.get_outputs()[-len(self._checks) :]])

    def _check(self, reports: Sequence[Array]) -> None:
        for check, report in zip(self._checks.values(), reports, strict=True):
            if fault := check.fault(report):
                raise failed(fault)


def bind_inputs(binding: ort.IOBinding, feeds: Mapping[str, Array | DeviceValue]) -> None:
    for name, value in feeds.items():
        if isinstance(value, ort.OrtValue):
            binding.bind_ortvalue_input(name, value)
        else:
            binding.bind_cpu_input(name, value)


def failed(error: object) -> ExecutionError:
    return ExecutionError(f"The model cannot be run on this data: {cause_of(error)}.")


def for_device(g: Builder, outputs: Sequence[Value], device: Device) -> tuple[list[Value], int]:
    """Rewrite `outputs` without the operators that `device` lacks, and choose their opset."""

    def substitute(op: Op, inputs: tuple[Value, ...]) -> list[Value] | None:
        if op.kind not in SUBSTITUTES:
            return None
        # ReduceLogSumExp's kernels are slow on the CPU, and overflow on some GPUs.
        has_kernel = device.has_kernel(op.kind, op.input.dtype, g.opsets[""])
        if has_kernel and op.kind != "ReduceLogSumExp":
            return None
        return [SUBSTITUTES[op.kind](g, op, *inputs)]

    results = rewrite(g, outputs, replace=substitute)
    return for_cuda(g, results) if device.kind == "cuda" else (results, g.opsets[""])
