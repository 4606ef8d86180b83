"""What has to run the quantized model."""

from dataclasses import dataclass
from typing import Literal

Version = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Target:
    """What has to load the file, and the types that it takes and gives."""

    runtime: Literal["litert", "micro"] = "litert"
    runtime_version: Version | None = None
    input_type: str = "float32"
    output_type: str = "float32"

    @property
    def has_integer_ends(self) -> bool:
        return self.input_type != "float32" or self.output_type != "float32"
