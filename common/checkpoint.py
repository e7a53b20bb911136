"""Saves and restores the objects that a script passes to Run, and the random generators."""

import io
import random
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dacrl.common.config import Settings, format_flag
from dacrl.common.envs import Envs
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_code_digest
from dacrl.common.run_directory import read_config

Checkpoint = dict[str, Any]


def serialize_checkpoint(header: Checkpoint, objects: dict[str, Any], device: str) -> bytes:
    states = {name: x.state_dict() if hasattr(x, "state_dict") else x for name, x in objects.items()}
    numpy_rng: Any = np.random.get_state()  # noqa: NPY002
    checkpoint = (
        header
        | {
            "carried": tree_map_only(np.generic, np.generic.item, states),  # such as a learning rate from np.cos
            "python_rng": random.getstate(),
            "numpy_rng": (numpy_rng[0], numpy_rng[1].tolist(), *numpy_rng[2:]),
            "torch_rng": torch.get_rng_state(),
            "cuda_rng": None if device == "cpu" else torch.cuda.get_rng_state(device),
        }
    )
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    if unsafe_types := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue())):
        raise UserError(f"a checkpoint that holds {min(unsafe_types)} would not load. Pass Run tensors and numbers.")
    return buffer.getvalue()


def restore_checkpoint(checkpoint: Checkpoint, objects: dict[str, Any], device: str) -> None:
    """In place, because the script keeps its own references to the objects."""
    for name, target in objects.items():
        state = checkpoint["carried"][name]
        if hasattr(target, "load_state_dict"):
            target.load_state_dict(state)
        elif isinstance(target, Tensor):
            target.detach().copy_(state)
        else:
            target.clear()
            insert_items = target.update if isinstance(target, dict) else target.extend
            insert_items(tree_map_only(Tensor, lambda tensor: tensor.to(device), state))
    random.setstate(checkpoint["python_rng"])
    np.random.set_state(checkpoint["numpy_rng"])  # noqa: NPY002
    torch.set_rng_state(checkpoint["torch_rng"])
    if device != "cpu" and checkpoint["cuda_rng"] is not None:
        torch.cuda.set_rng_state(checkpoint["cuda_rng"], device)


def resolve_checkpoint_path(path: Path) -> Path:
    """A checkpoint file, or the last checkpoint of a run directory."""
    return path if path.suffix == ".pt" and not path.is_dir() else path / "checkpoint.pt"


def read_checkpoint(path: Path) -> Checkpoint:
    """Loads to the CPU, and verifies the checksums and that the checkpoint belongs to its directory's run."""
    run_id = read_config(path.parent)["run_id"]
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore it from a backup, or start a new run.")
    try:
        data = path.read_bytes()
        if zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load ignores the checksums
            raise zipfile.BadZipFile
        checkpoint: Checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        algorithm, is_same_run = checkpoint["algorithm"], checkpoint["run_id"] == run_id
    except Exception:  # a corrupt file can fail anywhere in the zip and pickle readers
        raise UserError(
            f"{path} is corrupt or is not a checkpoint. Restore it from a backup, or start a new run."
        ) from None
    if not is_same_run:
        raise UserError(f"{path} comes from another run, of {algorithm}.py. Restore this run's own checkpoint.")
    return checkpoint


def initialize_from(path: Path, settings: Settings, envs: Envs, networks: dict[str, nn.Module]) -> dict[str, Any]:
    """--init-from: load another run's weights and normalizer. Returns the description of that run for config.json."""
    path = resolve_checkpoint_path(path)
    config, checkpoint = read_config(path.parent), read_checkpoint(path)
    envs.load_statistics(checkpoint["envs"])
    # A function that a module holds, such as its activation, is not in the weights. Compare the flag of that name.
    modules = [module for network in networks.values() for module in network.modules()]
    function_names = {name for module in modules for name, x in [*vars(module).items()] if callable(x)}
    stored_settings = {"norm_obs": True} | config["args"]
    for name in sorted((function_names | {"norm_obs"}) & stored_settings.keys() & settings.keys()):
        if stored_settings[name] != settings[name]:
            raise UserError(f"{path} has {name}={stored_settings[name]}. Give {format_flag(name)} the same value.")
    if not (shared_names := networks.keys() & checkpoint["carried"].keys()):
        raise UserError(f"{path} holds no network named {' or '.join(networks)}.")
    for name in sorted(shared_names):
        load_matching_weights(networks[name], checkpoint["carried"][name], path)
    script = path.with_name("script.py")
    code = compute_code_digest(script.read_bytes()) if script.is_file() else None
    return {"config": config, "code": code, "step": checkpoint["envs"]["steps"]}


def load_matching_weights(network: nn.Module, stored: dict[str, Tensor], path: Path) -> None:
    """One side may have parameters that the other lacks. If both have, one was probably renamed, which is an error."""
    current = network.state_dict()
    added, unused = sorted(current.keys() - stored.keys()), sorted(stored.keys() - current.keys())
    differences = [
        f"{name} has shape {tuple(stored[name].shape)} in the checkpoint and {tuple(weight.shape)} in this run"
        for name, weight in current.items()
        if name in stored and stored[name].shape != weight.shape
    ]
    if added and unused:
        differences += [f"only in the checkpoint: {', '.join(unused)}", f"only in this run: {', '.join(added)}"]
    if differences:
        raise UserError(f"the networks of {path} do not match this run's: {'; '.join(differences)}.")
    if added or unused:
        print(f"Not loaded from {path}, because only one of the two runs has them: {', '.join(added + unused)}")
    network.load_state_dict(stored, strict=False)
