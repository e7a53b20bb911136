"""The speed benchmark's arithmetic. No test depends on a time."""

import pytest

from dacrl.benchmarks import speed, speed_baselines
from dacrl.benchmarks.breakdown import Timers


def test_steady_speed_excludes_warmup_and_weights_rows_by_time():
    assert speed.compute_steady_speed([(100, 1), (300, 100), (400, 25)]) == pytest.approx(300 / (2 + 4))


def test_ratios_are_taken_within_each_round():
    rounds = {speed.SB3: [100, 200, 50], "script": [300, 400, 250]}
    timings = {name: [speed.Timing(x, 1, 2) for x in speeds] for name, speeds in rounds.items()}
    assert speed.format_table(timings).splitlines()[-1] == "| script | 300 | 3.00 (2.00 to 5.00) | 1.0 | 2 |"


@pytest.mark.slow
def test_script_is_timed_through_its_command_line():
    args = speed.Args(env_id="CartPole-v1", env_kwargs={"sutton_barto_reward": True}, num_envs=40, num_options=2)
    timing = speed.time_script("a2c", "default", 2400, args)
    assert timing.steps_per_second > 0
    assert 50 < timing.peak_megabytes < 5000  # whichever unit the system reports


def test_bare_environment_speed_is_steps_over_time(monkeypatch):
    monkeypatch.setattr(speed_baselines.time, "perf_counter", iter([1, 5]).__next__)
    assert (
        speed_baselines.time_env(speed_baselines.Args(baseline="env", env_id="FourRooms-v0", total_timesteps=400))
        == 100
    )


def test_breakdown_attributes_time_to_innermost_part():
    timers = Timers(iter([0, 1, 3, 7, 15]).__next__)
    timers.wrap_function("outer", timers.wrap_function("inner", lambda: None))()
    assert timers.seconds == {"other": 1, "outer": 2 + 8, "inner": 4}


def test_episodic_script_is_timed_over_two_episodes_of_each_environment(monkeypatch):
    def run_python(*arguments):
        raise InterruptedError(arguments[arguments.index("--total-timesteps") + 1])

    monkeypatch.setattr(speed, "run_python", run_python)
    with pytest.raises(InterruptedError, match="128000"):
        speed.time_script("iopg", "default", 8000, speed.Args(num_envs=64))
