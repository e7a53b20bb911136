"""The infrastructure that the scripts share. The public API is these names, `control` and `wrappers`."""

import sys

from dacrl.common.compilation import compilable
from dacrl.common.config import RunArgs
from dacrl.common.envs import Envs
from dacrl.common.errors import DivergenceError, UserError
from dacrl.common.optimizer import FusedAdam
from dacrl.common.run import Run, RunResult, parse

__all__ = ["DivergenceError", "Envs", "FusedAdam", "Run", "RunArgs", "RunResult", "UserError", "compilable", "parse"]

if __name__ == "common":  # both import names refer to the same modules
    sys.modules |= {
        name.removeprefix("dacrl."): x for name, x in sys.modules.items() if name.startswith("dacrl.common")
    }
