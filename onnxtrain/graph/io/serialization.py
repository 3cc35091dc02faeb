"""Serialize a model in pieces. All at once, that takes several times the memory of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxtrain.graph.values import Array, Arrays

_Piece: TypeAlias = bytes | Array
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


@dataclass(frozen=True)
class Serialized:
    """Yields pieces that join into the bytes that protobuf would write."""

    pieces: list[_Piece]

    @classmethod
    def of(cls, message: Message, weights: Arrays) -> Self:
        """`weights` has the content of the main graph's hollow initializers."""
        return cls([*_pieces(message, weights)])

    @property
    def n_bytes(self) -> int:
        return sum(len(x) if isinstance(x, bytes) else x.nbytes for x in self.pieces)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return (x if isinstance(x, bytes) else raw_bytes(x) for x in self.pieces)


def raw_bytes(array: Array) -> memoryview:
    """View an array as ONNX stores it."""
    array = np.asarray(array)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data


def _pieces(message: Any, weights: Arrays) -> Iterator[_Piece]:
    fields = dict(message.ListFields())
    if isinstance(message, onnx.TensorProto) and message.name in weights:
        fields.setdefault(_RAW_DATA, weights[message.name])
    for part, value in sorted(fields.items(), key=lambda item: item[0].number):
        if part.name == "raw_data":
            yield from _delimited(part.number, Serialized([value]))
        elif part.name in ("graph", "initializer"):
            for inner in [value] if part.name == "graph" else value:
                yield from _delimited(part.number, Serialized.of(inner, weights))
        else:
            yield type(message)(**{part.name: value}).SerializeToString(deterministic=True)
    if len(UnknownFieldSet(message)):  # Those of a newer ONNX, which protobuf writes last.
        (rest := type(message)()).CopyFrom(message)
        for part in fields:
            rest.ClearField(part.name)
        yield rest.SerializeToString()


def _delimited(number: int, content: Serialized) -> list[_Piece]:
    """Write a field as protobuf does: its number, and its length at seven bits to the byte."""
    header, length = [number << 3 | 2], content.n_bytes
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return [bytes([*header, length]), *content.pieces]
