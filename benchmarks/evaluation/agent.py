"""A checkpoint's agent, rebuilt on the CPU. Only this module and tabular.py call the stored script's functions."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dacrl.benchmarks.evaluation.stored_run import StoredRun, get_step
from dacrl.benchmarks.evaluation.tabular import TabularAdapter
from dacrl.common.checkpoint import Checkpoint
from dacrl.common.envs import Envs
from dacrl.common.errors import UserError

MAX_BATCH_SIZE = 1024


class Decision(NamedTuple):
    """The result of one step of the policy. Every field is (N, ...)."""

    option: Tensor  # 0 for an agent without options
    action: Tensor
    state: Tensor  # the recurrent state after this observation; (N, 0) for an agent that has none


class StoredAgent:
    """An agent without options has `num_options` 0. Loads the checkpoint's normalizer into `envs`."""

    def __init__(self, run: StoredRun, checkpoint: Checkpoint, envs: Envs) -> None:
        self.run, self.envs, self.step = run, envs, get_step(checkpoint)
        envs.load_statistics(checkpoint["envs"])
        self.network = run.get_definition("Agent")(envs, run.args).eval().requires_grad_(False)
        if "agent" not in checkpoint["carried"]:
            raise UserError(f"the checkpoint of {run.directory} holds no `agent`. Train with Run(..., agent=agent).")
        try:
            self.network.load_state_dict(checkpoint["carried"]["agent"])
        except RuntimeError:
            raise UserError(f"the weights do not match the Agent in {run.script_path}. Undo any edit to it.") from None
        self.num_options = int(getattr(run.args, "num_options", None) or getattr(self.network, "num_options", 0))
        self.is_recurrent = hasattr(run.script, "make_initial_state")
        self.is_tabular = hasattr(run.script, "select_option") and not hasattr(run.script, "act")
        self._checked_functions: set[str] = set()

    def make_initial_state(self, count: int) -> Tensor:
        if not self.is_recurrent:
            return torch.zeros(count, 0)
        state = self._call("make_initial_state", count=count)
        if not isinstance(state, Tensor) or state.shape[:1] != (count,):
            raise UserError(f"make_initial_state in {self.run.script_path} must return one tensor (count, ...).")
        return state

    @torch.no_grad()
    def act(
        self,
        obs: Tensor,
        previous: Tensor,
        state: Tensor,
        first: Tensor,
        *,
        mean_actions: bool = False,
        hold_option: int | None = None,
    ) -> Decision:
        """Where `first` is true, an episode starts, and `previous` and `state` are ignored."""
        state = state.clone()
        if self.is_recurrent:
            state[first] = self.make_initial_state(len(obs))[first]
        option, action, state = self._call_act(obs, previous, state, first)
        if hold_option is not None:
            option = torch.full_like(option, hold_option)
            action = self._get_policy(obs, option, state).sample()
        if mean_actions and self.envs.discrete:
            action = self._get_parameter(obs, option, state, "log_probs").argmax(-1)
        elif mean_actions:
            action = self._get_parameter(obs, option, state, "mean")
        return Decision(option, action, state)

    def compute_option_policies(self, obs: Tensor, state: Tensor, parameter: str) -> Tensor:
        """The `log_probs`, `mean` or `std` of every option's policy: (B, D) -> (O, B, A)."""
        values = [self._get_parameter(obs, option, state, parameter) for option in self._enumerate_options(len(obs))]
        return torch.stack([value.expand(len(obs), self.envs.action_size) for value in values])

    def compute_betas(self, obs: Tensor, state: Tensor) -> Tensor:
        """β_o(s) for every option: (B, D) -> (B, O)."""
        batches = []
        for obs_batch, state_batch in zip(obs.split(MAX_BATCH_SIZE), state.split(MAX_BATCH_SIZE), strict=True):
            logits = [
                self._call("termination_logit", obs=obs_batch, previous=option, state=state_batch)
                for option in self._enumerate_options(len(obs_batch))
            ]
            batches.append(torch.stack(logits, -1))
        return torch.cat(batches).sigmoid()

    def _call_act(self, obs: Tensor, previous: Tensor, state: Tensor, first: Tensor) -> Decision:
        if self.num_options:
            previous = previous.masked_fill(first, self.run.get_definition("NONE"))
            result = self._call("act", obs=obs, previous=previous, state=state)
        else:
            result = self._call("act", obs=obs, state=state)
        outputs = [*result] if isinstance(result, tuple) else [result]
        if self.is_recurrent:
            required_count = 3 if self.num_options else 2
            if len(outputs) < required_count or getattr(outputs[-1], "shape", None) != state.shape:
                raise UserError(f"act in {self.run.script_path} must return the new state last, in the same shape.")
            state = outputs[-1]
        if self.num_options:
            return Decision(option=outputs[0], action=outputs[1], state=state)
        return Decision(option=torch.zeros_like(previous), action=outputs[0], state=state)

    def _get_policy(self, obs: Tensor, option: Tensor, state: Tensor) -> Any:
        if self.num_options:
            return self._call("low_policy", obs=obs, option=option, state=state)
        return self._call("policy", obs=obs, state=state)

    def _get_parameter(self, obs: Tensor, option: Tensor, state: Tensor, name: str) -> Tensor:
        policy = self._get_policy(obs, option, state)
        value = getattr(policy, name, None)
        if not isinstance(value, Tensor):
            raise UserError(f"{type(policy).__name__} in {self.run.script_path} has no tensor `{name}`. Add it.")
        return value

    def _enumerate_options(self, batch_size: int) -> Tensor:
        """(O, B), where row o is filled with o."""
        return torch.arange(self.num_options).unsqueeze(-1).expand(-1, batch_size)

    def _call(self, name: str, **inputs: object) -> Any:
        """Pass the agent and the inputs by position; their names are for the error message."""
        if self.is_tabular:
            function = getattr(TabularAdapter(self.run, self.envs.action_size), name)
        else:
            function = self.run.get_definition(name)
        if not self.is_recurrent:
            del inputs["state"]
        if name not in self._checked_functions:
            try:
                inspect.signature(function).bind(self.network, *inputs)
            except TypeError:
                raise UserError(
                    f"evaluation calls {name}(agent, {', '.join(inputs)}), which does not match {self.run.script_path}."
                    ' See "What a fork must keep" in docs/evaluation.md.'
                ) from None
            self._checked_functions.add(name)
        return function(self.network, *inputs.values())
