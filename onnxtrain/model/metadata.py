"""Read and write a model's metadata entry ``onnxtrain``, which says how it was trained."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxtrain.graph.io.serialization import Serialized
from onnxtrain.graph.io.skeleton import Skeleton

KEY = "onnxtrain"
#: Raised when an older reader would misread an entry. It skips items that it does not know.
FORMAT = 1


def read_entry(model: onnx.ModelProto) -> dict[str, Any] | None:
    """Give the entry's items: none if there is no entry, and None if it is damaged."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return {}
    try:
        items = json.loads(text)
        return items if isinstance(items["format"], int) else None
    except (ValueError, TypeError, KeyError):
        return None


def write_entry(model: Skeleton, items: Mapping[str, Any]) -> None:
    entries = {entry.key: entry.value for entry in model.proto.metadata_props}
    # Release 0.1.0 left the loss as it was through any training in Python, and wrote no such mark.
    mark = {"loss_is_current": True} if items.get("learning_loss") else {}
    entries[KEY] = json.dumps({"format": FORMAT, "graph": digest(model), **items, **mark})
    onnx.helper.set_model_props(model.proto, entries)


def revise_entry(model: onnx.ModelProto, **changes: Any) -> None:
    """Change those of the items that the entry has, without vouching for the others."""
    items = read_entry(model) or {}
    for entry in model.metadata_props:
        if entry.key == KEY and items:
            entry.value = json.dumps({key: changes.get(key, item) for key, item in items.items()})


def digest(model: Skeleton) -> str:
    """Metadata outlives edits and further training in Python, which may make the entry untrue."""
    found = hashlib.sha256()
    for piece in Serialized.of(model.proto.graph, model.weights):
        found.update(piece)
    return found.hexdigest()


def record_features(model: onnx.ModelProto, names: Sequence[str]) -> None:
    """Note the columns that the model takes, in order, in place of any that it took before."""
    if (items := read_entry(model) or {}) or names:
        write_entry(Skeleton(model), items | {"features": list(names)})


def check_feature_order(model: onnx.ModelProto, names: Sequence[Any] | None) -> None:
    """Refuse a frame that has one of the model's columns in the place of another."""
    known = (read_entry(model) or {}).get("features", [])
    pairs = zip(names or (), known, strict=False)
    if moved := [(name, wanted) for name, wanted in pairs if name != wanted and name in known]:
        raise ValueError(
            f"X has the column {moved[0][0]!r} where the model was trained on {moved[0][1]!r}. "
            "Put the columns in the model's order, or pass an array to feed them as they are."
        )
