"""What is public must keep working in later releases, so public_api.txt may only grow.

After adding to the API, run `python -m tests.test_public_api >> tests/public_api.txt`.
"""

import argparse
import enum
import inspect
from pathlib import Path

import onnxtrain
import onnxtrain.autodiff
import onnxtrain.compat
import onnxtrain.utils
from onnxtrain.cli.arguments import build_parser
from onnxtrain.estimator.base.attributes import FittedAttributes
from onnxtrain.estimator.base.protocols import Protocols

# The members that the manual and the docstrings offer, of classes that have internal ones too.
OFFERED = {
    "Builder": {"op", "multi", "constant", "cast", "dim", "sizes", "reshape",
                "reshape_like", "full_like", "sum", "step"},
    "Value": {"dims", "rank", "static_shape"},
    "Op": {"input", "output", "optional", "get"},
}  # fmt: skip

PINNED = (Path(__file__).parent / "public_api.txt").read_text().splitlines()


def call(name, function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, thing):
    if not inspect.isclass(thing):
        yield call(name, thing)
        return
    made_for_you = thing.__name__ in (*OFFERED, "Step") or issubclass(thing, Exception | enum.Enum)
    yield name if made_for_you else call(name, thing)
    own = (thing, FittedAttributes) if Protocols in thing.__bases__ else (thing,)
    for key, member in (item for cls in own for item in vars(cls).items()):
        if key.startswith(("_", "set_")) or key not in OFFERED.get(thing.__name__, [key]):
            continue
        member = getattr(member, "fn", getattr(member, "__func__", member))
        if inspect.isfunction(member):
            yield call(f"{name}.{key}", member)
        elif isinstance(member, property | enum.Enum):
            yield f"{name}.{key}"


def public_api():
    for module in (onnxtrain, onnxtrain.autodiff, onnxtrain.utils):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in onnxtrain.compat.__all__:
        thing, label = getattr(onnxtrain.compat, name), f"onnxtrain.compat.{name}"
        if not thing.__module__.startswith("onnxtrain.compat"):
            yield label  # It is described where it comes from.
            continue
        yield from describe(label, thing)
        for key in ("get_trained_onnx", "save_onnx_graph", "set_state"):  # `describe` skips them.
            if hasattr(thing, key):
                yield call(f"{label}.{key}", getattr(thing, key))
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield f"onnxtrain {command} {' '.join(action.option_strings) or action.dest}"


def test_the_public_api_is_pinned():
    assert [line for line in public_api() if line not in PINNED] == []


def test_what_was_pinned_is_still_there():
    """A signature may gain parameters at its end, if they have defaults, and y may gain one."""

    def covers(now, then):
        if "y=None" not in then and (now := now.replace("(X, y=None", "(X, y")) == then:
            return True
        added = now.removeprefix(then.removesuffix(")") + ", ")
        return added != now and all("=" in each or each == "*" for each in added.split(", "))

    current = set(public_api())
    changed = [line for line in PINNED if line not in current]
    assert [then for then in changed if not any(covers(now, then) for now in current)] == []


def test_every_public_name_is_documented():
    for module in (onnxtrain, onnxtrain.autodiff, onnxtrain.utils, onnxtrain.compat):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


if __name__ == "__main__":
    print("".join(f"{line}\n" for line in public_api() if line not in PINNED), end="")
