"""What the command line tells its user. It all goes to standard error."""

import re
import sys
from collections.abc import Iterable

# The library's advice names Python parameters. Here it must name their flags.
_FLAGS = {
    r"\bOrtClassifier\b": "--task classification",
    r"\bOrtRegressor\b": "--task regression",
    r"\b(head|dtype|learning_rate|learning_loss)='(\w+)'": r"--\1 \2",
    r"\b(max_iter|weights_to_train|validation_fraction)=(?=\d)": r"--\1 ",
    r"\bconstant_inputs=\{'(.*?)': \.\.\.\}": r"--constant \1=VALUE",
    r"\bconstant_inputs\['(.*?)'\]": r"--constant \1",
    r"(?<![\w'])constant_inputs\b": "--constant",
    r"\b(train_mode|train_quantized)=True": r"--\1",
    r"\badapter=LoRA\((\.\.\.)?\)": "--adapter lora",
    r"\btargets=(?=')": "--adapter-targets ",
    r"(?<![\w'])output=": "--output-tensor",
    r"(?<![\w'-])(weights_to_train|learning_loss)\b": r"--\1",
}


def say(message: str) -> None:
    print(f"onnxtrain: {message}", file=sys.stderr)


def with_flags(message: str) -> str:
    """Put a message of the library in the words of the command line."""
    message = re.sub(r"^(\w+) of Ort\w+ must", r"--\1 must", message)
    for parameter, flag in _FLAGS.items():
        message = re.sub(parameter, flag, message)
    return re.sub(r"(?<!\S)--\w+", lambda flag: flag[0].replace("_", "-"), message)


def listed(items: Iterable[object], most: int = 12) -> str:
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
