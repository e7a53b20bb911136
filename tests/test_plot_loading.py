"""Reading run directories that were resaved, edited or truncated."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import edit_file, replace_checked
from synthetic_runs import CHEETAH, get_run_counts, get_tables, run_plot, write_run

from dacrl.benchmarks.analysis.run_loading import read_run
from dacrl.common.errors import UserError


def edit_header(text, edit):
    header, _, body = text.partition("\n")
    return f"{edit(header)}\n{body}"


RESAVERS = {
    "bom_crlf": lambda text: "\ufeff" + replace_checked(text, "\n", "\r\n"),
    "decimal_comma": lambda text: replace_checked(replace_checked(text, ",", ";"), ".", ",") + ";;\n",
    "quoted_tabs": lambda text: replace_checked(re.sub(r"[^,\n]+", r'"\g<0>"', text), ",", "\t"),
    "reversed_rows": lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]),
    "trailing_spaces": lambda text: re.sub(r"[,\n]", r" \g<0>", text),
    "uppercase_header": lambda text: edit_header(text, str.upper),
    "no_final_newline": str.rstrip,
}


@pytest.mark.parametrize("resave", RESAVERS.values(), ids=RESAVERS)
def test_resaved_csv_gives_same_curves(resave):
    directory = write_run(level=0.125, slope=1, success=lambda n: n % 3 == 0, **CHEETAH)
    edit_file(directory / "metrics.csv", "kl", "options/beta")
    expected = read_run(directory).curves
    for path in directory.glob("*.csv"):
        text = resave(path.read_text())
        assert text != path.read_text()
        path.write_bytes(text.encode())
    np.testing.assert_equal(read_run(directory).curves, expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n20000,", "\n20.000,", "line 3: global_step cannot be '20.000'"),
        ("\n20000,0.0", "\n20000,#VALUE!", "line 3: episodic_return cannot be '#VALUE!'"),
        ("\n20000,0.0", "\n20000,", "line 3: episodic_return cannot be ''"),
        ("episodic_return", "Return", "no column episodic_return"),
        ("episodic_length", "episodic_return ", "two columns named episodic_return"),
    ],
)
def test_invalid_csv_is_refused_with_cause(old, new, message):
    edit_file(write_run() / "episodes.csv", old, new)
    with pytest.raises(UserError, match=message):
        run_plot("runs")


@pytest.mark.parametrize("filename", ["episodes.csv", "metrics.csv"])
def test_csv_with_fewer_rows_than_checkpoint_is_refused(filename):
    path = write_run() / filename
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:151]))
    with pytest.raises(UserError, match=f"{filename} is truncated: it has 150 rows, but checkpoint.pt counts 200"):
        run_plot("runs")


@pytest.mark.parametrize("success", [None, lambda n: True], ids=["plain", "success"])
def test_truncated_last_line_is_refused_at_every_offset(success):
    directory = write_run(level=123.5, total_timesteps=20_000, success=success)
    (directory / "checkpoint.pt").unlink()
    path = directory / "episodes.csv"
    text = path.read_text().rstrip()
    assert read_run(directory).get_final_return(20_000) == 123.5
    for length in range(text.rindex("\n") + 2, len(text)):
        path.write_text(text[:length])
        with pytest.raises(UserError, match=r"episodes.csv( is truncated|, line 3: env_id cannot be '')"):
            read_run(directory)


def rewrite_integers_as_floats(path):
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert "4096.0" in path.read_text()


def test_integers_written_as_floats_change_nothing():
    settings = CHEETAH | {"num_steps": 4096, "env_kwargs": {"size": 4}, "anneal_lr": True}
    directories = [write_run(seed=seed, level=seed, **settings) for seed in [1, 2]]
    expected = get_tables("runs", "--store")
    rewrite_integers_as_floats(directories[0] / "config.json")
    assert get_tables("runs") == expected
    rewrite_integers_as_floats(next(Path("results").rglob("*.json")))
    assert get_tables("results") == expected
    assert get_run_counts("runs", "results") == [("ppo anneal_lr=True num_steps=4096 total_timesteps=2000000", 2)]
