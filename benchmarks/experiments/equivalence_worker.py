"""Trains the jobs in ./jobs.json with the common/ in the working directory, which may be that of any revision.

Each job is a script's command line. Its result.json has the outcome, and the defaults of the script's flags.
"""

import json
import runpy
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any


def run_job(argv: list[str], run_directory: Path) -> dict[str, Any]:
    sys.argv = [*argv, f"--run-dir={run_directory}"]
    try:
        namespace = runpy.run_path(argv[0], run_name="__main__")
    except (Exception, SystemExit) as error:  # at commit 2086f25, UserError is a SystemExit
        is_rejected = type(error).__name__ == "UserError" and not (run_directory / "checkpoint.pt").exists()
        return {"error": traceback.format_exception_only(error)[-1].strip(), "is_rejected": is_rejected}
    return {"defaults": asdict(namespace["Args"]())}


def run_jobs() -> None:
    sys.path.insert(0, str(Path.cwd()))
    for name, argv in json.loads(Path("jobs.json").read_bytes()).items():
        result = run_job(argv, Path(name))
        Path(name).mkdir(parents=True, exist_ok=True)
        Path(name, "result.json").write_text(json.dumps(result, default=repr))


if __name__ == "__main__":
    run_jobs()
