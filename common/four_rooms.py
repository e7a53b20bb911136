"""Four Rooms (Sutton, Precup and Singh, 1999), with that paper's two goals and eight hallway options."""

import functools
import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

LAYOUT = """\
#############
#     #     #
#     #     #
#           #
#     #     #
#     #     #
## ####     #
#     ### ###
#     #     #
#     #     #
#           #
#     #     #
#############""".splitlines()
CELLS = [(row, column) for row, line in enumerate(LAYOUT) for column, symbol in enumerate(line) if symbol == " "]
INDEX = {cell: index for index, cell in enumerate(CELLS)}
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]  # up, right, down, left
SLIP_PROBABILITY = 1 / 3  # of moving in one of the three other directions
NORTH, WEST, EAST, SOUTH = (3, 6), (6, 2), (7, 9), (10, 6)  # the hallways
ROOMS = [  # the rows, the columns and the two hallways of each
    (range(1, 6), range(1, 6), (NORTH, WEST)),
    (range(1, 7), range(7, 12), (NORTH, EAST)),
    (range(7, 12), range(1, 6), (WEST, SOUTH)),
    (range(8, 12), range(7, 12), (EAST, SOUTH)),
]


def compute_transition_probs() -> NDArray[np.float64]:
    """P(s'|s,a), as (S, A, S)."""
    probs = np.zeros((len(CELLS), len(MOVES), len(CELLS)))
    for state, (row, column) in enumerate(CELLS):
        for move, (down, right) in enumerate(MOVES):
            next_state = INDEX.get((row + down, column + right), state)
            is_chosen_move = np.arange(len(MOVES)) == move
            probs[state, :, next_state] += np.where(is_chosen_move, 1 - SLIP_PROBABILITY, SLIP_PROBABILITY / 3)
    return probs


def compute_shortest_path_policy(target: tuple[int, int]) -> NDArray[np.int64]:
    """For each cell, the action that minimizes the expected number of steps to `target`, by value iteration."""
    probs, steps = compute_transition_probs(), np.zeros(len(CELLS))
    for _ in range(200):  # converges to float64 precision
        steps = 1 + (probs @ steps).min(-1)
        steps[INDEX[target]] = 0
    return np.asarray((probs @ steps).round(9).argmin(-1))  # rounded, so that ties do not depend on the platform


def make_hallway_options() -> tuple[NDArray[Any], ...]:
    """The initiation sets, policies and β, each (S, 8). Each room has an option for each of its hallways."""
    policies = {hallway: compute_shortest_path_policy(hallway) for hallway in [NORTH, WEST, EAST, SOUTH]}
    options = []
    for rows, columns, hallways in ROOMS:
        is_in_room = np.array([row in rows and column in columns for row, column in CELLS])
        for target, other_hallway in itertools.permutations(hallways):
            initiation = is_in_room | (np.arange(len(CELLS)) == INDEX[other_hallway])
            options.append((initiation, policies[target], np.where(is_in_room, 0.0, 1.0)))
    return tuple(np.stack(table, axis=1) for table in zip(*options, strict=True))


class FourRooms(gym.Env[int, int]):
    """The observation is the cell's index. Reaching the goal gives a reward of 1 and ends the episode."""

    def __init__(self, goal: tuple[int, int]) -> None:
        self.observation_space = gym.spaces.Discrete(len(CELLS))  # type: ignore[assignment]
        self.action_space = gym.spaces.Discrete(len(MOVES))  # type: ignore[assignment]
        self.goal = self.state = INDEX[goal[0], goal[1]]

    @functools.cached_property
    def option_tables(self) -> tuple[NDArray[Any], ...]:
        """The fixed options that the tabular scripts read."""
        return make_hallway_options()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = (self.goal + int(self.np_random.integers(1, len(CELLS)))) % len(CELLS)  # any cell but the goal
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        slip = self.np_random.integers(1, 4) if self.np_random.random() < SLIP_PROBABILITY else 0
        (row, column), (down, right) = CELLS[self.state], MOVES[(action + slip) % 4]
        self.state = INDEX.get((row + down, column + right), self.state)
        return self.state, float(self.state == self.goal), self.state == self.goal, False, {}


# G1 is the east hallway, and G2 lies two cells below it.
for name, goal in {"FourRooms-v0": (7, 9), "FourRoomsG2-v0": (9, 9)}.items():
    gym.register(name, f"{__name__}:FourRooms", max_episode_steps=100, kwargs={"goal": goal})
