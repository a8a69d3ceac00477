"""Package exports that are imported on first use, so that `h3gen --help` and bad input never wait for torch."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports each name from the submodule that `modules` gives for it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{modules[name]}", package), name)

    return find
