"""The errors that the library raises on purpose. BudgetError is beside the Result that it carries."""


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
