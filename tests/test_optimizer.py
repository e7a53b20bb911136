"""FusedAdam is torch's fused Adam, bit for bit."""

import pytest
import torch

from dacrl.common import FusedAdam


def run_optimizer_steps(make_optimizer, split_groups):
    """Each step gives gradients to a random subset of the weights, as DAC's two levels do."""
    torch.manual_seed(0)
    weights = [torch.randn(size, requires_grad=True) for size in [(3, 2), (5,), ()]]
    optimizer = make_optimizer([{"params": [weight]} for weight in weights] if split_groups else weights)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    hook_calls = []
    for step in range(30):
        if step == 25:
            optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
        for weight in weights:
            weight.grad = torch.randn_like(weight) if torch.rand(()) < 0.6 else None
        optimizer.step()
        scheduler.step()
    return weights, optimizer.state_dict()["state"], len(hook_calls)


@pytest.mark.parametrize("split_groups", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eps": 0.1, "betas": (0.5, 0.7), "maximize": True},
        {"amsgrad": True},
        {"weight_decay": 0.3},
        {"weight_decay": 0.3, "decoupled_weight_decay": True},
    ],
)
def test_matches_torch_adam(options, split_groups):
    expected = run_optimizer_steps(lambda params: torch.optim.Adam(params, 0.1, fused=True, **options), split_groups)
    actual = run_optimizer_steps(lambda params: FusedAdam(params, 0.1, **options), split_groups)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
