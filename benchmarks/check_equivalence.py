"""For maintainers: after a refactoring, record that the edited scripts and common/ are still the same methods."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.experiments.equivalence import update_equivalent_digests
from dacrl.common.config import configure_console, parse_command_line
from dacrl.common.errors import UserError


@dataclass(frozen=True)
class Args:
    """Train the working tree and a git revision briefly. If their weights agree, list the new code digests."""

    base: str = "HEAD"  # a revision whose digests are in benchmarks/equivalent_digests.json


def check_equivalence(args: Args, root: Path = ROOT) -> None:
    if not ((root / ".git").exists() and shutil.which("git")):
        raise UserError(f"this command needs git, and {root} must be a clone.")
    if not update_equivalent_digests(root, args.base):
        raise UserError(
            "the refused digests were not added. If only the random stream changed, add the digest to "
            "benchmarks/equivalent_digests.json by hand, with that reason."
        )


if __name__ == "__main__":
    configure_console()
    check_equivalence(parse_command_line(Args))
