"""The package name under which algorithms/, benchmarks/ and common/ are imported, in a clone and when installed.

The symbolic links in this directory are only for type checkers and editors.
"""

from pathlib import Path

_root = Path(__file__).resolve().parent.parent
if (_root / "common" / "four_rooms.py").is_file():  # in a clone, the subpackages are one level up
    __path__ = [str(_root)]
