"""torch's fused Adam with less Python overhead, which for networks this small is most of a step's time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

ONE = torch.ones(())  # a Python number would be converted to a tensor for each weight


class FusedAdam(torch.optim.Adam):
    """torch.optim.Adam(fused=True): the same kernel, state and results, with a shorter path on the CPU."""

    def __init__(self, params: Iterable[Any], lr: float, **options: Any) -> None:
        super().__init__(params, lr, fused=True, **options)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if not self.param_groups[0]["params"][0].is_cpu:
            super().step()
            return
        for group in self.param_groups:
            # Filled with the weights that have gradients, those gradients, and four kinds of state.
            tensor_lists: list[list[Tensor]] = [[] for _ in range(6)]
            self._init_group(group, *tensor_lists)  # type: ignore[no-untyped-call]
            step_counts = tensor_lists[-1]
            if step_counts:
                torch._foreach_add_(step_counts, [ONE] * len(step_counts))
                options = {name: group[name] for name in ["lr", "weight_decay", "eps", "amsgrad", "maximize"]}
                kernel = torch._fused_adamw_ if group.get("decoupled_weight_decay") else torch._fused_adam_
                kernel(*tensor_lists, beta1=group["betas"][0], beta2=group["betas"][1], **options)
