"""The returns of the DAC authors' code that docs/results.md shows next to ours.

They are from the logs of Chang Li's rerun (spacegoing/oc_hrl_pytorch, branch DAC_PLOT, commit 98bbcf4). Each is the
mean and standard error, over 10 runs (6 for oc on Walker2d), of the mean return of the last 20 episodes.
"""

# By step, task and script.
REFERENCE_RETURNS: dict[int, dict[str, dict[str, tuple[int, int]]]] = {
    1_000_000: {
        "HalfCheetah": {
            "dac_ppo": (1828, 186),
            "ahp_ppo": (1697, 212),
            "ppo": (2858, 232),
            "ppoc": (1439, 189),
            "dac_a2c": (1143, 86),
            "oc": (835, 51),
            "iopg": (-81, 8),
        },
        "Walker2d": {
            "dac_ppo": (1941, 159),
            "ahp_ppo": (1507, 187),
            "ppo": (2269, 195),
            "ppoc": (751, 69),
            "dac_a2c": (503, 61),
            "oc": (393, 42),
            "iopg": (373, 14),
        },
        "Hopper": {
            "dac_ppo": (1714, 200),
            "ahp_ppo": (1972, 231),
            "ppo": (1665, 203),
            "ppoc": (1305, 129),
            "dac_a2c": (616, 74),
            "oc": (490, 35),
            "iopg": (453, 22),
        },
        "Swimmer": {
            "dac_ppo": (85, 7),
            "ahp_ppo": (87, 7),
            "ppo": (76, 7),
            "ppoc": (44, 2),
            "dac_a2c": (26, 2),
            "oc": (33, 1),
            "iopg": (22, 0),
        },
        "CartPole": {"dac_ppo": (900, 17), "ahp_ppo": (801, 44), "ppo": (869, 40)},
        "Reacher": {"dac_ppo": (653, 27), "ahp_ppo": (550, 29), "ppo": (529, 44), "oc": (454, 69)},
        "Cheetah": {
            "dac_ppo": (265, 12),
            "ahp_ppo": (277, 13),
            "ppo": (290, 16),
            "ppoc": (288, 25),
            "oc": (124, 9),
            "iopg": (105, 5),
        },
        "Fish": {"dac_ppo": (670, 17), "ahp_ppo": (493, 37), "ppo": (434, 44)},
        "Walker1": {"dac_ppo": (918, 9), "ahp_ppo": (864, 22), "ppo": (744, 67)},
        "Walker2": {
            "dac_ppo": (266, 25),
            "ahp_ppo": (291, 45),
            "ppo": (208, 25),
            "ppoc": (234, 38),
            "oc": (158, 4),
            "iopg": (110, 3),
        },
    },
    2_000_000: {
        "Swimmer": {"dac_ppo": (106, 3), "ppo": (91, 8)},
        "CartPole": {"dac_ppo": (974, 8), "ahp_ppo": (967, 15), "ppo": (826, 68)},
        "Reacher": {"dac_ppo": (519, 30), "ahp_ppo": (391, 38), "ppo": (331, 42), "oc": (666, 44)},
        "Cheetah": {
            "dac_ppo": (211, 20),
            "ahp_ppo": (167, 25),
            "ppo": (73, 28),
            "ppoc": (73, 28),
            "oc": (129, 9),
            "iopg": (99, 17),
        },
        "Fish": {"dac_ppo": (504, 44), "ahp_ppo": (365, 27), "ppo": (287, 31)},
        "Walker1": {"dac_ppo": (587, 62), "ahp_ppo": (362, 21), "ppo": (235, 22)},
        "Walker2": {
            "dac_ppo": (361, 31),
            "ahp_ppo": (143, 18),
            "ppo": (73, 10),
            "ppoc": (81, 12),
            "oc": (203, 15),
            "iopg": (239, 12),
        },
    },
}
