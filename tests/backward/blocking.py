"""What the sweep refuses, for tests of its reasons."""

from onnxtrain.backward.sweep import BlockedError, gradients


def blocking_ops(g, outputs, wrt):
    """The operators that the gradient cannot pass, each with the reason."""
    try:
        gradients(g, outputs, [g.like(output) for output in outputs], wrt)
    except BlockedError as error:
        return error.blocking
    return {}
