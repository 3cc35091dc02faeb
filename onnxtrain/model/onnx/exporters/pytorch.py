"""Read what PyTorch's exporters record of the module that a graph came from.

The TorchScript exporter names each node after its submodule. The dynamo exporter notes on each node
the call that it stands for, and on each tensor what it was made from.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import onnx

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

#: What `Provenance.argument` gives for a tensor that the exporter made up.
FILLER = "filler"


class Provenance:
    """It knows nothing about a file from another exporter."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.graph = proto.graph
        self.from_pytorch = proto.producer_name == "pytorch"
        signature = _notes(proto.graph.metadata_props).get(_SIGNATURE, "")
        stored = re.findall(r"(\w+): (PARAMETER|BUFFER) target='([^']+)'", signature)
        self._targets = {placeholder: target for placeholder, _, target in stored}
        self._parameters = {target for _, kind, target in stored if kind == "PARAMETER"}

    def argument(self, node: onnx.NodeProto, index: int) -> str | None:
        """Find the parameter or buffer behind an input of `node`, if the dynamo exporter tells."""
        function, _, listed = _notes(node.metadata_props).get(_CALL, "").partition("(args = (")
        arguments = re.findall(r"%(\w+)|\bNone\b", listed)
        if node.op_type.endswith("Normalization") and 0 < index < len(arguments):
            # GroupNorm is an InstanceNormalization by ones and zeros, then a Mul and an Add.
            grouped = node.op_type == "InstanceNormalization" and "aten.group_norm" in function
            made_up = grouped or not arguments[index]
            return FILLER if made_up else self._targets.get(arguments[index])
        stored = [self._targets[name] for name in arguments if name in self._targets]
        return stored[-1 if _is_bias(node, index) else 0] if stored else None

    def parameter_names(self) -> dict[str, list[str]]:
        """List the module's names for the initializers. Exporters rename what they rearrange."""
        names = defaultdict(list)
        for node, index, tensor in self.uses():
            if (argument := self.argument(node, index)) not in (None, FILLER):
                names[tensor].append(str(argument))
            elif module := module_of(node):
                names[tensor].append(f"{module}.{'bias' if _is_bias(node, index) else 'weight'}")
        return dict(names)

    def non_parameters(self) -> set[str]:
        """Find the initializers that are known to be buffers or constants."""
        found = {name for node, i, name in self.uses() if self.argument(node, i) == FILLER}
        for info in self.graph.value_info if self._parameters else ():
            notes = _notes(info.metadata_props)
            sources = set(re.findall(r"'([^']+)'", notes.get(_FOLDED_FROM, "")))
            folded = bool(sources) and not sources & self._parameters
            if folded or notes.get(_KIND) in ("BUFFER", "CONSTANT_TENSOR"):
                found.add(info.name)
        return found

    def uses(self) -> Iterator[tuple[onnx.NodeProto, int, str]]:
        """Yield each node that reads an initializer, with the index and the name of that input."""
        stored = {tensor.name for tensor in self.graph.initializer}
        for node in self.graph.node if self.from_pytorch else ():
            yield from ((node, i, name) for i, name in enumerate(node.input) if name in stored)


def module_of(node: onnx.NodeProto) -> str:
    """Name a node's module: ``encoder.0.dense`` for ``/encoder/encoder.0/dense/MatMul``."""
    scopes = [*node.name.split("/")[1:-1], ""] if node.name.startswith("/") else []
    return ".".join(outer for outer, inner in pairwise(scopes) if not inner.startswith(f"{outer}."))


def _is_bias(node: onnx.NodeProto, index: int) -> bool:
    return node.op_type == "Add" or index >= 2


def _notes(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}
