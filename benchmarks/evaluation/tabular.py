"""The tensor functions that evaluation calls, for a tabular script, whose own functions take a state's index."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dacrl.benchmarks.evaluation.stored_run import StoredRun


class DeterministicPolicy(NamedTuple):
    log_probs: Tensor  # (B, A)

    def sample(self) -> Tensor:
        return self.log_probs.argmax(-1)


class TabularAdapter:
    """Each `obs` is one-hot, (B, S)."""

    def __init__(self, run: StoredRun, action_count: int) -> None:
        self.sample_termination = run.get_definition("sample_termination")
        self.select_option = run.get_definition("select_option")
        self.action_count = action_count

    def act(self, agent: Any, obs: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        option = previous.clone()
        for index, state in enumerate(obs.argmax(-1).tolist()):
            if self.sample_termination(agent, state, int(previous[index])):
                option[index] = self.select_option(agent, state)
        return option, look_up_entries(agent.policy, obs, option)

    def low_policy(self, agent: Any, obs: Tensor, option: Tensor) -> DeterministicPolicy:
        return DeterministicPolicy(F.one_hot(look_up_entries(agent.policy, obs, option), self.action_count).log())

    def termination_logit(self, agent: Any, obs: Tensor, previous: Tensor) -> Tensor:
        return look_up_entries(agent.beta, obs, previous).float().logit()


def look_up_entries(table: list[list[Any]], obs: Tensor, options: Tensor) -> Tensor:
    """table[s][o] for each sample: (S, O), (B, S), (B,) -> (B,)."""
    pairs = zip(obs.argmax(-1).tolist(), options.tolist(), strict=True)
    return torch.tensor([table[state][option] for state, option in pairs])
