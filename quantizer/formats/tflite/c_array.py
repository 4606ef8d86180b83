"""A model as C source, for firmware that has no file system."""

import re
from pathlib import Path

from quantizer.core.files import replacing

_ROW = 16
_HEADER_SUFFIXES = (".h", ".hh", ".hpp")


def write_c_array(data: bytes, path: Path) -> None:
    """Define `NAME_data` and `NAME_size`, where NAME comes from the file's. It compiles as C11 and as C++11.

    In a header they are static, so that it can be included anywhere. Elsewhere they have C linkage.
    """
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_") or "model"
    name = name if name[0].isalpha() else f"model_{name}"
    if path.suffix.lower() in _HEADER_SUFFIXES:
        opening, storage = "#pragma once\n", "static const"
    else:
        declarations = f"extern const unsigned char {name}_data[];\nextern const unsigned int {name}_size;\n"
        opening = f'#ifdef __cplusplus\nextern "C" {{\n#endif\n{declarations}#ifdef __cplusplus\n}}\n#endif\n'
        opening, storage = (
            opening.replace("extern const unsigned char", "alignas(16) extern const unsigned char"),
            "const",
        )
    with replacing(path) as file:
        file.write(f"/* A .tflite model, written by quantize-model. */\n#include <stdalign.h>\n{opening}\n".encode())
        file.write(f"alignas(16) {storage} unsigned char {name}_data[] = {{\n".encode())
        for start in range(0, len(data), _ROW):
            file.write(f"  0x{data[start : start + _ROW].hex(',').replace(',', ', 0x')},\n".encode())
        file.write(f"}};\n{storage} unsigned int {name}_size = {len(data)};\n".encode())
