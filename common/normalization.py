"""Running statistics for normalizing observations and rewards."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
# Arrays, because on inputs this small, converting a Python number costs NumPy as much as the operation.
EPSILON, CLIP_LOW, CLIP_HIGH = np.array(1e-8), np.array(-10.0), np.array(10.0)


class RunningMeanStd:
    """Welford's algorithm, one batch at a time."""

    def __init__(self, *shape: int) -> None:
        # The leading axis avoids a broadcast when there is one environment.
        self.count = 0
        self.mean = np.zeros((1, *shape))
        self.std = np.ones((1, *shape))
        self.squared_deviations = np.zeros((1, *shape))

    def update(self, batch: Array) -> Array:
        """Returns batch - mean, with the updated mean."""
        self.count += len(batch)
        count = np.array(float(self.count))
        old_deviation = batch - self.mean
        self.mean += sum_batch(old_deviation) / count
        deviation: Array = batch - self.mean
        self.squared_deviations += sum_batch(old_deviation * deviation)
        self.std = np.sqrt(self.squared_deviations / count + EPSILON)
        return deviation

    def scale(self, values: Array) -> Array:
        """values / std, clipped to ±10, in float32."""
        clipped: Array = np.minimum(np.maximum(values / self.std, CLIP_LOW), CLIP_HIGH)  # faster than np.clip
        return clipped.astype(np.float32)

    def state_dict(self) -> dict[str, Tensor]:
        state = {"count": self.count, "mean": self.mean, "std": self.std, "squares": self.squared_deviations}
        return {name: torch.tensor(value) for name, value in state.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.count = int(state["count"])
        self.mean, self.std, self.squared_deviations = (state[key].numpy().copy() for key in ["mean", "std", "squares"])


def sum_batch(batch: Array) -> Array:
    return batch if len(batch) == 1 else np.add.reduce(batch)
