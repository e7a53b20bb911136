"""A run's output: episodes.csv, metrics.csv, TensorBoard, Weights & Biases and the progress display."""

import csv
import io
import math
import os
import statistics
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor
from tqdm import tqdm

from dacrl.common.config import Settings
from dacrl.common.errors import DivergenceError, UserError
from dacrl.common.run_directory import write_atomically

METRICS_INTERVAL_STEPS = 2000
PROGRESS_INTERVAL_SECONDS = 15  # when the output is not a terminal
RETURN_WINDOW = 20  # episodes

Metrics = Mapping[str, Tensor | float | tuple[Tensor | float, Tensor | float]]


def format_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class CsvLog:
    """An append-only CSV file that can be truncated to the row count that a checkpoint recorded."""

    def __init__(self, path: Path, columns: list[str], row_count: int, fill_value: str) -> None:
        self.path, self.columns, self.row_count, self.fill_value = path, columns, row_count, fill_value
        lines = self.read_lines()
        if row_count and (len(lines) <= row_count or not lines[0].startswith(format_csv([columns]).strip())):
            raise UserError(f"{path} lacks rows or columns that the checkpoint recorded. Restore it from a backup.")

    def read_lines(self) -> list[bytes]:
        return self.path.read_bytes().splitlines() if self.path.exists() else []

    def rewrite(self) -> None:
        """Truncate or pad the file to `row_count` and `columns`."""
        width = len(self.columns)
        rows = csv.reader(line.decode() for line in self.read_lines()[1 : self.row_count + 1])
        padded_rows = ((row + [self.fill_value] * width)[:width] for row in rows)
        write_atomically(self.path, format_csv([self.columns, *padded_rows]))

    def append(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if new_columns := {name: None for row in rows for name in row if name not in self.columns}:
            self.columns = [*self.columns, *new_columns]
            self.rewrite()
        with self.path.open("ab") as file:
            file.write(format_csv([row.get(name, self.fill_value) for name in self.columns] for row in rows))
        self.row_count += len(rows)

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


class Logger:
    def __init__(self, directory: Path, settings: Settings, step: int, state: dict[str, Any] | None) -> None:
        from torch.utils.tensorboard import SummaryWriter, summary  # slow to import, and only training needs it

        columns = ["global_step", "episodic_return", "episodic_length", "env_id"]
        state = state or {"tables": [[columns, 0], [columns[:1], 0]], "sums": {}, "recent": [], "row_step": 0}
        (episode_columns, episode_count), (metric_columns, metric_count) = state["tables"]
        self.episodes = CsvLog(directory / "episodes.csv", episode_columns, episode_count, fill_value="0")
        self.metrics = CsvLog(directory / "metrics.csv", metric_columns, metric_count, fill_value="")
        self.episodes.rewrite()  # only after both files have passed the check
        self.metrics.rewrite()
        self.metric_sums: dict[str, list[float]] = state["sums"]
        self.recent_returns: list[float] = state["recent"]
        self.last_row_step: int = state["row_step"]

        self.writer: Any = SummaryWriter(str(directory), purge_step=step + 1, flush_secs=10)
        scalars = {name: x if isinstance(x, int | float) else str(x) for name, x in settings.items()}
        for record in summary.hparams(scalars, {"charts/episodic_return": 0}):
            self.writer.file_writer.add_summary(record)  # type: ignore[attr-defined]
        self.wandb_run: Any = None
        self.wandb_queue: list[dict[str, float]] = []

        self.total_steps: int = settings["total_timesteps"]
        self.start_step = self.timing_step = step
        self.start_time = self.timing_time = time.perf_counter()
        self.next_progress_time = 0.0
        self.bar = tqdm(
            total=self.total_steps, initial=step, unit="step", unit_scale=True, smoothing=0.05, disable=None
        )

    def add_metrics(self, metrics: Metrics) -> None:
        """A row holds each metric's mean since the previous row. A pair's two parts are summed, then divided."""
        for tag, value in metrics.items():
            total, count = value if isinstance(value, tuple) else (value, 1)
            total = total.item() if isinstance(total, Tensor) else float(total)
            if not math.isfinite(total):
                raise DivergenceError(f"{tag} is {total}. Check its inputs, the reward scale and the learning rate.")
            sums = self.metric_sums.setdefault(tag, [0.0, 0.0])
            sums[0] += total
            sums[1] += float(count)

    def write(self, step: int, episodes: list[dict[str, Any]], is_last: bool) -> None:
        if episodes:
            self.episodes.append(episodes)
            self.recent_returns = [*self.recent_returns, *(x["episodic_return"] for x in episodes)][-RETURN_WINDOW:]
        for row in episodes:
            scalars = {f"charts/{name}": row[name] for name in ["episodic_return", "episodic_length"]}
            self._write_scalars(row["global_step"], scalars)
            self.add_metrics({"charts/success_rate": row.get("success", 0)})
        is_due = step // METRICS_INTERVAL_STEPS > self.last_row_step // METRICS_INTERVAL_STEPS
        if is_due or (is_last and step > self.last_row_step):
            if "success" not in self.episodes.columns:  # no info has reported it so far
                self.metric_sums.pop("charts/success_rate", None)
            now = time.perf_counter()
            scalars = {"charts/SPS": (step - self.timing_step) / (now - self.timing_time)}
            scalars |= {tag: total / count for tag, (total, count) in self.metric_sums.items() if count}
            self.metrics.append([{"global_step": step} | {tag: f"{value:.6g}" for tag, value in scalars.items()}])
            self._write_scalars(step, scalars)
            self.metric_sums, self.last_row_step = {}, step
            self.timing_step, self.timing_time = step, now
            self._show_progress(step, now, is_last)

    def publish_to_wandb(self, checkpoint_step: int) -> None:
        """W&B cannot delete rows, so it gets only those that a checkpoint covers, which --resume does not repeat."""
        for row in self.wandb_queue:
            if row["global_step"] <= checkpoint_step:
                self.wandb_run.log(row)
        self.wandb_queue = [row for row in self.wandb_queue if row["global_step"] > checkpoint_step]

    def get_recent_return(self) -> float:
        return statistics.fmean(self.recent_returns or [math.nan])

    def state_dict(self) -> dict[str, Any]:
        tables = [[table.columns, table.row_count] for table in [self.episodes, self.metrics]]
        return {
            "tables": tables,
            "sums": self.metric_sums,
            "recent": self.recent_returns,
            "row_step": self.last_row_step,
        }

    def close(self) -> None:
        self.bar.close()
        self.writer.close()

    def _write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.writer.file_writer.add_summary(Summary(value=values), step)  # one event, since each costs about 60 µs
        if self.wandb_run:
            self.wandb_queue.append({"global_step": step} | scalars)

    def _show_progress(self, step: int, now: float, is_last: bool) -> None:
        status = f"return {self.get_recent_return():,.2f}" if self.recent_returns else "no episode finished yet"
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(min(step, self.total_steps) - self.bar.n)
        elif step > self.start_step and (now >= self.next_progress_time or is_last):
            speed = (step - self.start_step) / (now - self.start_time)
            remaining = tqdm.format_interval(max(self.total_steps - step, 0) / speed)
            progress = f"step {step:,} of {self.total_steps:,}"
            print(f"{progress}, {status}, {speed:,.0f} steps/s, {remaining} left", file=sys.stderr)
            self.next_progress_time = now + PROGRESS_INTERVAL_SECONDS
