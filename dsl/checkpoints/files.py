"""A checkpoint's folder: its settings, and its tensors, each of which is checked by name as it is taken."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

from tilewright.core.formats import one_of
from tilewright.ops.custom import refuse


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError) as error:
        refuse(f"{path} can't be read: {error}.", "Pass the folder of a whole checkpoint.")


class Tensors:
    """They go by the model's names, which `rename` gives. Errors use the checkpoint's own."""

    def __init__(self, folder: Path, rename: Callable[[str], str], device: torch.device) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        self.device = device
        self._left: dict[str, tuple[Any, str]] = {}
        self._stored: dict[str, str] = {}  # the checkpoint's name for each module that has tensors
        for name in sorted(names):
            try:
                file = safetensors.safe_open(folder / name, "pt")
            except (OSError, safetensors.SafetensorError) as error:
                refuse(f"{folder / name} can't be read: {error}.", "Pass the folder of a whole safetensors checkpoint.")
            for key in file.offset_keys():
                if (own := rename(key)) in self._left:
                    refuse(f"The checkpoint has {key} twice, once in {name}.", "Keep one of them.")
                self._left[own] = file, key
                self._stored[own.rpartition(".")[0]] = key.rpartition(".")[0]

    def stored_name(self, module: str) -> str:
        return self._stored.get(module, module)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has_under(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._left)

    def is_float(self, name: str) -> bool:
        """Whether there is such a tensor, with 16 or 32 bits."""
        return name in self and self._left[name][0].get_slice(self._left[name][1]).get_dtype() in ("F32", "F16", "BF16")

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shape: int) -> torch.Tensor:
        """On the device, in `shape`. Writers differ over dimensions of 1, so those may be missing or added."""
        if name not in self:
            module, dot, part = name.rpartition(".")
            fact = f"The checkpoint has no tensor {self.stored_name(module)}{dot}{part}."
            refuse(fact, "Pass a whole checkpoint, and the model that it is for.")
        file, key = self._left.pop(name)
        tensor: torch.Tensor = file.get_tensor(key)
        if tensor.dtype not in dtypes or [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            fact = f"The checkpoint's {key} is {tensor.dtype} of shape {tuple(tensor.shape)}."
            refuse(fact, f"The model and the checkpoint's settings need {one_of(dtypes)} of shape {shape}.")
        return tensor.to(self.device, copy=True).view(shape)  # the file may be overwritten later

    def check_none_left(self, is_spare: Callable[[str], object]) -> None:
        if unknown := [key for name, (_, key) in self._left.items() if not is_spare(name)]:
            fact = f"The model has no place for the checkpoint's {', '.join(unknown[:4])}"
            refuse(fact + (f" and {len(unknown) - 4} more." if unknown[4:] else "."), "Pass the model that it is for.")
