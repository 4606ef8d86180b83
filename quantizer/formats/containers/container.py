"""What a kind of file has to provide."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from quantizer.core.model import Model


class Container(Protocol):
    @property
    def models(self) -> Sequence[Model]: ...

    def save(self, models: Sequence[Model], path: Path) -> None:
        """Write the file again with these in the places of its own models, and all else as it was."""
