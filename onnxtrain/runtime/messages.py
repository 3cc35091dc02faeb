"""Reduce onnxruntime's error messages to their cause."""

import re

from onnxtrain.errors import shortened

_NOISE = {
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: ": "",
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ": (
        r"\1 node '\2': "
    ),
    r"(?<= node) ''": "",
    # A place in its source, then the signature of the C++ function and its template arguments.
    r"(?<!\S)\S+\.(?:cc|cpp|cu|h):\d+ [\w:<>&*, ]*onnxruntime::\S+?\(.*?\)(?: const)? "
    r"(?:\[with .*?\] )?": "",
    # The Scan that runs several steps at once is none of the user's.
    r"Scan node 'onnxtrain/Scan\w*': ": "",
}


def cause_of(error: object) -> str:
    """Give the message on one short line, without status codes, C++ or a full stop."""
    text = str(error)
    for noise, replacement in _NOISE.items():
        text = re.sub(noise, replacement, text)
    return shortened(text).rstrip(". ")
