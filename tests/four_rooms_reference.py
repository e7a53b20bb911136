"""Four Rooms and its options from their definitions: the rooms' coordinates, and not the layout."""

import itertools

import numpy as np

ROOMS = [(range(1, 6), range(1, 6)), (range(1, 7), range(7, 12)), (range(7, 12), range(1, 6))]
ROOMS += [(range(8, 12), range(7, 12))]
HALLWAYS = [(3, 6), (6, 2), (7, 9), (10, 6)]
CELLS = sorted([cell for room in ROOMS for cell in itertools.product(*room)] + HALLWAYS)
GOALS = {"FourRooms-v0": CELLS.index((7, 9)), "FourRoomsG2-v0": CELLS.index((9, 9))}


def make_transition_probs():
    """P[s, a, s']: the chosen move with probability 2/3, each other with 1/9, and no move into a wall."""
    p = np.zeros((104, 4, 104))
    for s, (row, column) in enumerate(CELLS):
        for move, cell in enumerate([(row - 1, column), (row, column + 1), (row + 1, column), (row, column - 1)]):
            p[s, :, CELLS.index(cell) if cell in CELLS else s] += np.where(np.arange(4) == move, 2 / 3, 1 / 9)
    return p


def add_primitive_options(tables, action_count=4):
    """The tables of each --option-set."""
    shape = len(tables[0]), action_count
    primitive = np.ones(shape, bool), np.tile(np.arange(action_count), (shape[0], 1)), np.ones(shape)
    both = [np.concatenate(pair, axis=1) for pair in zip(primitive, tables, strict=True)]
    return {"primitive": primitive, "hallway": tables, "both": both}
