"""Between protobuf and onnx-ir, which has no map types and so cannot read ZipMap's output."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """The model, without the types of its maps. It may share its tensors with `proto`."""
    if any(_holds_map(info.type) for info in _declarations(proto)):
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
        for info in _declarations(proto):
            if _holds_map(info.type):
                info.ClearField("type")
    try:
        return ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        # The outer messages print whole nodes, weights and all.
        reason: BaseException = error
        while reason.__cause__ is not None:
            reason = reason.__cause__
        raise UnsupportedModelError(f"The model is not valid: {reason}") from None


def from_ir(model: ir.Model, original: onnx.ModelProto) -> onnx.ModelProto:
    """The model, with the types of its maps put back from the one that it was read from."""
    proto = ir.to_proto(model)
    maps = {info.name: info.type for info in _declarations(original) if _holds_map(info.type)}
    for info in _declarations(proto):
        if info.name in maps:
            info.type.CopyFrom(maps[info.name])
    return proto


def _declarations(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*proto.graph.input, *proto.graph.output, *proto.graph.value_info)


def _holds_map(declared: onnx.TypeProto) -> bool:
    return declared.HasField("map_type") or declared.sequence_type.elem_type.HasField("map_type")
