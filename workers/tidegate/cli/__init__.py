"""The `tidegate` command."""

import gc
import os
import sys

__all__ = ["main"]

GC_THRESHOLD = 200_000
_STARTS_ROLES = {"up", "run", "demo"}


def main() -> None:
    arguments = sys.argv[1:]
    if _STARTS_ROLES.isdisjoint(arguments):
        # A short command is mostly imports. These make no garbage, and it needs no pydantic
        # plugin, for which every installed package would be searched.
        gc.set_threshold(GC_THRESHOLD)
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    from tidegate.cli.app import run

    code = run(arguments)
    # The collection at exit would walk every imported module.
    gc.freeze()
    sys.exit(code)
