"""Add nodes to a user's model, at that model's own opset."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxtrain.graph import Array
from onnxtrain.graph.importer.trace import default_opset


def claim(name: str, taken: set[str]) -> str:
    """`name`, with a number added if it is `taken`. The result is added there."""
    candidates = (f"{name}_{n}" if n else name for n in itertools.count())
    taken.add(found := next(candidate for candidate in candidates if candidate not in taken))
    return found


class Editor:
    """Adds nodes ahead of `before`, or at the end, with new names that start with `prefix`."""

    def __init__(self, model: ir.Model, prefix: str, before: ir.Node | None = None) -> None:
        self.graph, self.prefix, self.before = model.graph, prefix, before
        self.opset = model.opset_imports.setdefault("", default_opset(model))
        self.values = ir.convenience.create_value_mapping(model.graph)
        self._taken = set(self.values)

    def unique(self, name: str) -> str:
        return claim(name, self._taken)

    def constant(self, array: Array, name: str) -> ir.Value:
        name = self.unique(f"{self.prefix}.{name}")
        tensor = ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array, name))
        value = ir.Value(name=name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = self.unique(f"{self.prefix}/{op_type}")
        node = ir.node(op_type, inputs, attributes, name=name, outputs=[ir.Value(name=name)])
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node.outputs[0]

    def replace(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Remove `node`. `results` take over the names and the readers of its outputs."""
        for old, new in zip(node.outputs, results, strict=False):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name, new.type, new.shape = old.name, old.type, old.shape
        self.graph.remove(node, safe=True)
