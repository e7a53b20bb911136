import shutil

import pytest
import torch
from hypothesis import settings

from dacrl.common import compilation
from dacrl.common.logger import Logger

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Every test starts in an empty directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_tensorboard_scalars(monkeypatch):
    """For runs of many short episodes, each of which writes two events. test_run_directory.py covers the events."""
    monkeypatch.setattr(Logger, "_write_scalars", lambda *_: None)


@pytest.fixture
def traced_graphs(monkeypatch):
    """The graphs that --compile traces. They run in Python, because compiling each to C++ takes about 10 seconds."""
    if not (shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("no C++ compiler")
    graphs = []

    def load_graph(graph, *_):
        graphs.append(graph)
        return torch.no_grad()(lambda tensors: graph(*tensors))

    monkeypatch.setattr(compilation, "compile_to_cpp", load_graph)
    return graphs
