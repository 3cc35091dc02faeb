"""scikit-learn's support for callbacks, or before its release 1.9 an error in its place."""

from typing import Any, NoReturn

import sklearn

__all__ = ["CallbackSupportMixin", "with_callbacks"]


class _Unsupported:
    def set_callbacks(self, *callbacks: Any) -> Any:
        """Raise ImportError: callbacks need scikit-learn 1.9."""
        return _refuse() if callbacks else self


def _refuse(*_: Any) -> NoReturn:
    raise ImportError(
        f"Callbacks need scikit-learn 1.9 or later, but {sklearn.__version__} is installed. "
        "Upgrade it, or use verbose=1 for a progress bar and scoring for a score in each epoch."
    )


try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:
    CallbackSupportMixin, with_callbacks = _Unsupported, _refuse  # type: ignore[assignment, misc]
