"""The commands and their flags. The command NAME runs ``commands/NAME.py``.

A flag that sets a parameter of the estimator has that parameter's name, and no default of its own.
"""

import ast
import json
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from onnxtrain import __version__

_DATA = "a CSV, TSV, .csv.gz, .xlsx, Parquet, Feather or .npz file, or a folder of Parquet files"


class Component(NamedTuple):
    """A loss, penalty, rate or adapter, from ``NAME`` or ``NAME:KEY=VALUE,...``."""

    name: Any
    parameters: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, settings = text.partition(":")
        pairs = [setting.split("=") for setting in settings.split(",") if settings]
        if any(len(pair) != 2 for pair in pairs):
            raise ArgumentTypeError(f"expected NAME or NAME:KEY=VALUE,..., not {text!r}")
        return cls(_literal(name), {key.strip(): _literal(value) for key, value in pairs})


def parse(argv: Sequence[str] | None) -> Namespace:
    arguments = build_parser().parse_args(argv)
    if arguments.command == "fit" and arguments.data is None:
        arguments.model, arguments.data = None, arguments.model
    return arguments


def build_parser() -> ArgumentParser:
    # With abbreviations, each new flag could break somebody's script.
    parser = ArgumentParser(
        "onnxtrain", description="Train an ONNX model on a table.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"onnxtrain {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, usage, add_flags) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"onnxtrain {name} {usage} [options]",
            prog=f"onnxtrain {name}",
            allow_abbrev=False,
        )
        command.add_argument("model", metavar="MODEL", help="an .onnx file")
        add_flags(command)
    return parser


def _fit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_target(parser)
    add("-o", "--output", metavar="FILE", required=True, help="where to save the trained model")
    _add_overwrite(parser)
    add(
        "--save-adapter",
        metavar="FILE",
        help="save what --adapter learns as an .onnx_adapter file, and leave it out of the model",
    )
    add("--plot", metavar="FILE", help="save the loss curve as .png, .svg or .pdf")
    add("--sample-weight", metavar="COLUMN", help="the column with each row's weight")
    held_out = parser.add_mutually_exclusive_group().add_argument
    held_out(
        "--validation-fraction",
        metavar="SHARE",
        type=_fraction,
        default=0.1,
        help="the share of rows to hold out; 0 trains on all (default: 0.1)",
    )
    held_out("--validation-data", metavar="FILE", help="a table of held-out rows")
    add("--validation-sheet", metavar="NAME", help="the sheet of held-out rows in a workbook")
    # With nargs="?" for MODEL, Python 3.11 would take no flag between MODEL and DATA.
    _add_data(parser).required = False
    _add_new_model(
        parser.add_argument_group("a new model, made from the table if MODEL is left out")
    )
    _add_adaptation(_add_model(parser))
    _add_training(parser.add_argument_group("training", argument_default=SUPPRESS))
    _add_device(parser)


def _add_new_model(group: Any) -> None:
    add = group.add_argument
    add("--architecture", choices=["linear", "mlp"], help="(default: linear)")
    add(
        "--hidden-layer-sizes",
        metavar="N,...",
        type=_sizes,
        help="the layers of an MLP, such as 64,32; implies mlp (default: 100)",
    )
    _add_columns(group, "--categorical", "take this column's values as categories")


def _add_model(parser: ArgumentParser) -> Any:
    model = parser.add_argument_group("model", argument_default=SUPPRESS)
    _add_task(model)
    _add_weights(model)
    add = model.add_argument
    add(
        "--head",
        choices=["replace", "append", "extend"],
        help="fit a new last layer to the target, or extend the old one by new labels",
    )
    add("--reinitialize", action="store_true", help="start from random weights")
    add("--train-mode", action="store_true", help="let Dropout and BatchNormalization train")
    add("--dtype", choices=["float32", "float64"], help="the precision (default: the model's)")
    return model


def _add_adaptation(group: Any) -> None:
    add = group.add_argument
    add(
        "--adapter",
        type=Component.parse,
        default=None,
        help="train low-rank updates only: lora, or for example lora:rank=4,alpha=8",
    )
    add(
        "--adapter-targets",
        metavar="LAYERS",
        action="append",
        default=None,
        help="a name or glob pattern, repeated for more (default: every linear layer)",
    )
    add(
        "--train-quantized",
        action="store_true",
        default=False,
        help="train quantized weights too, and save them as integers again",
    )


def _add_components(group: Any, rules: str) -> None:
    add = group.add_argument
    for name, examples in {
        "rate": f"{rules}, sgd, nesterov, adam:eta0=1e-4, or a number for SGD's step",
        "loss": "auto (default), log_loss, squared_error, hinge, huber:delta=2, gamma, "
        "quantile:quantile=0.9, tweedie:power=1.5, next_token, ...",
        "penalty": "none (default), or for example elastic:l1=0,l2=1e-4",
    }.items():
        add(f"--learning-{name}", metavar=name.upper(), type=Component.parse, help=examples)


def _add_training(group: Any) -> None:
    _add_components(group, "auto (default), adam")
    add = group.add_argument
    add("--max-iter", metavar="N", type=int, help="the most epochs (default: 100)")
    add("--batch-size", metavar="N", type=_literal, help="rows in a step (default: auto, 200)")
    add("--shuffle", action=BooleanOptionalAction, help="reorder the rows each epoch (default)")
    add("--tol", type=_literal, help="the least gain in loss that counts, or none (default: 1e-4)")
    add("--n-iter-no-change", metavar="N", type=int, help="epochs without gain (default: 10)")
    add("--early-stopping", action="store_true", help="keep the best epoch on the held-out rows")
    add("--scoring", metavar="NAME", help="the scikit-learn scorer that early stopping follows")
    add("--accumulate-steps", metavar="N", type=int, help="batches for one update (default: 1)")
    add("--class-weight", choices=["balanced"], help="let rare classes count as much as others")
    add("--random-state", metavar="SEED", type=_natural, default=0, help="(default: 0)")
    add("--checkpoint", metavar="FOLDER", help="save progress there, and resume from it")
    add("--jit", action=BooleanOptionalAction, help="compile the steps (default: where possible)")
    add("--verbose", action=BooleanOptionalAction, help="show progress (default: on a terminal)")


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    endings = ".csv, .tsv, .csv.gz, .xlsx, .parquet, .feather or .npz"
    add("-o", "--output", metavar="FILE", help=f"{endings} (default: print CSV)")
    _add_overwrite(parser)
    add("--probabilities", action="store_true", help="add the probability of each class")
    _add_columns(parser, "--keep", "copy this column, such as an id, to the result")
    _add_use(parser, "next_token, for a language model that does not record it")


def _score(parser: ArgumentParser) -> None:
    _add_target(parser)
    _add_use(parser, "the loss to measure, such as next_token (default: as in the last fit)")


def _inspect(parser: ArgumentParser) -> None:
    _add_weights(parser)
    _add_adaptation(parser)
    _add_tensors(parser)


def _export_step(parser: ArgumentParser) -> None:
    _add_target(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="where to save it")
    _add_overwrite(parser)
    _add_data(parser)
    _add_model(parser)
    step = parser.add_argument_group("step", argument_default=SUPPRESS)
    _add_components(step, "adam (default)")
    add = step.add_argument
    add("--batch-size", metavar="N", type=int, help="fix the rows in a batch (default: any number)")
    add("--weighted", action="store_true", default=False, help="take a weight for each row")
    add("--random-state", metavar="SEED", type=_natural, default=0, help="(default: 0)")
    parser.set_defaults(learning_rate=Component("adam", {}))


_COMMANDS: dict[str, tuple[str, str, Callable[[ArgumentParser], None]]] = {
    "fit": ("train a model, and save the result", "[MODEL] DATA -o FILE", _fit),
    "predict": ("write a model's prediction for each row", "MODEL DATA", _predict),
    "score": ("measure a model's accuracy or R2, and its loss", "MODEL DATA", _score),
    "inspect": ("show which weights would train, and what stands in the way", "MODEL", _inspect),
    "export-step": (
        "write one training step as an ONNX file, to train from another language",
        "MODEL DATA -o FILE",
        _export_step,
    ),
}


def _add_use(parser: ArgumentParser, loss: str) -> None:
    _add_data(parser)
    _add_task(model := parser.add_argument_group("model"))
    model.add_argument("--learning-loss", metavar="LOSS", type=Component.parse, help=loss)
    _add_device(parser)


def _add_data(parser: ArgumentParser) -> Action:
    data = parser.add_argument("data", metavar="DATA", help=_DATA)
    columns = parser.add_argument_group("columns (names or glob patterns; repeat a flag for more)")
    _add_columns(columns, "--features", "feed these to the model, in this order")
    _add_columns(columns, "--ignore", "do not feed these to the model")
    add = parser.add_argument_group("text files and workbooks (found unless given)").add_argument
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--separator", metavar="CHARACTER", type=_separator, help="such as ';' or tab")
    add("--decimal", choices=["point", "comma"], help="the decimal mark")
    add("--encoding", metavar="NAME", help="such as cp1252")
    add("--header-line", metavar="N", type=_natural, help="the line with the names, or 0 for none")
    return data


def _add_columns(group: Any, flag: str, summary: str) -> None:
    group.add_argument(flag, metavar="COLUMN", action="append", default=[], help=summary)


def _add_target(parser: ArgumentParser) -> None:
    summary = "the column to predict; repeat it for several (default: as in the model's last fit)"
    _add_columns(parser, "--target", summary)


def _add_overwrite(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite-input", action="store_true", help="allow a result to replace an input file"
    )


def _add_task(group: Any) -> None:
    group.add_argument(
        "--task",
        choices=["classification", "regression"],
        default=None,
        help="needed only if neither the model nor the target tells",
    )
    _add_tensors(group)


def _add_tensors(group: Any) -> None:
    group.add_argument(
        "--output-tensor", metavar="NAME", default=None, help="the tensor that the loss reads"
    )
    group.add_argument(
        "--constant",
        "--constant-inputs",
        dest="constant_inputs",
        metavar="NAME=VALUE",
        type=_constant,
        action="append",
        default=[],
        help="the value of an input that has no rows, such as sr=16000; repeat it for more",
    )


def _add_weights(group: Any) -> None:
    group.add_argument(
        "--weights-to-train",
        metavar="WEIGHTS",
        action="append",
        default=None,
        help="a name or glob pattern, repeated for more; or the number of last layers",
    )


def _add_device(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", default="cpu", help="cpu (default), cuda, cuda:N or webgpu")
    add("--n-threads", metavar="N", type=int, help="-1 uses every core (default: as many as help)")


def selection(given: list[str] | None) -> list[str] | int | None:
    """Find the ``weights_to_train`` that the values of its flag stand for."""
    return int(given[0]) if given and len(given) == 1 and given[0].isdecimal() else given


def _literal(text: str) -> Any:
    """Parse a number, a truth value or None where the text spells one, else keep the text."""
    try:
        return ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError):
        return text.strip()


def _constant(text: str) -> tuple[str, Any]:
    """Parse a name and its value, which is JSON or else plain text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        if value.startswith("["):
            raise ArgumentTypeError(f"expected a list such as [1,2.5], not {value!r}") from None
        return name, value


def _fraction(text: str) -> float:
    if not isinstance(value := _literal(text), int | float) or not 0 <= value < 1:
        raise ArgumentTypeError(f"expected a number from 0 to below 1, not {text!r}")
    return value


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ArgumentTypeError(f"expected whole numbers above 0, such as 64,32, not {text!r}")
    return tuple(map(int, sizes))


def _separator(text: str) -> str:
    if text in ("tab", r"\t"):
        return "\t"
    if len(text) != 1 or text in '"\r\n':
        raise ArgumentTypeError(f"expected one character or 'tab', not {text!r}")
    return text
