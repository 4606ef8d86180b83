"""Every error that the library raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantizer.api.result import Result


class QuantizerError(Exception):
    """Something the user can put right. The message names the cause."""


class ModelError(QuantizerError):
    """A model cannot be read, run or rewritten."""


class DataError(QuantizerError):
    """Samples cannot be read, or do not fit the model."""


class OptionError(QuantizerError):
    """An option or a recipe is wrong, or does not apply to this model."""


class OutputError(QuantizerError):
    """A file cannot be written."""


class BudgetError(QuantizerError):
    """No mix of encodings meets the budget. `best` is the closest that was found."""

    def __init__(self, message: str, best: "Result") -> None:
        super().__init__(message)
        self.best = best

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # A result holds open files, so only the message crosses to another process.
        return QuantizerError, (str(self),)
