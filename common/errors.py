"""Exceptions for invalid input. The command line prints the message and exits with status 1."""


class UserError(Exception):
    """Invalid input. The message names the cause and the fix."""


class DivergenceError(UserError):
    """The simulation or the optimization produced NaN or inf."""

    def __str__(self) -> str:
        return f"the run diverged: {super().__str__()}"
