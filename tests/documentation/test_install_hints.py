"""The project is not on PyPI, so a hint has to name a dependency, or the clone that the reader is in."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PACKAGES = {re.match(r"[\w-]+", each)[0] for listed in (PROJECT["dependencies"], *EXTRAS.values()) for each in listed}


def test_every_install_hint_names_something_that_pip_can_install():
    sources = [path for folder in ("quantizer", "cli") for path in (ROOT / folder).rglob("*.py")]
    hints = set()
    for path in (*sources, *(ROOT / "docs").glob("*.md"), ROOT / "README.md"):
        text = path.read_text(encoding="utf-8")
        assert "quantize-model[" not in text, path
        for hint in re.findall(r"pip install\s+(?:-\w\s+)*('\.\[[\w,-]+\]'|\.|[\w-]+)", text):
            hints.add(hint)
            if hint.lstrip("'").startswith("."):
                assert path.name == "README.md" and set(re.findall(r"[\w-]+", hint)) <= EXTRAS.keys(), (path, hint)
            else:
                assert hint in PACKAGES, (path, hint)
    assert {"ai-edge-litert", "onnxruntime", "ethos-u-vela"} <= hints
