"""One rank's share of the model and of the optimiser, and all that is done with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from tensordict import TensorDictBase
from torch import Tensor, distributed

from ..data._packed_rows import pack_rows, unpack_rows
from ..data._rows import rows_of, stack_rows
from ..modules._sharding import is_sharded
from ..modules._weights import base_weights, changing_weights, unsharded
from ..objectives.grpo import GRPOLoss
from ._memory import SCORING, TRAINING, UPDATING, advising
from ._shard_files import ShardReader, local, write_shard

# These follow from the config and the device, also after a resume.
_NOT_RESTORED = ("params", "param_names", "lr", "fused", "foreach", "capturable")


class Rows(list[TensorDictBase]):
    """They travel between ranks packed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_rows, (pack_rows(self),)


class Share:
    def __init__(self, loss: GRPOLoss, optimizer: torch.optim.Optimizer) -> None:
        self._loss, self._optimizer = loss, optimizer
        self.is_sharded = is_sharded(loss.model)
        self._rank = distributed.get_rank() if self.is_sharded else 0
        self._full_rates = [group["lr"] for group in optimizer.param_groups]
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.weights = changing_weights(loss.model)
        known = {id(tensor): name for name, tensor in self.weights.items()}
        self._names = [known.get(id(one), f"parameter {index}") for index, one in enumerate(self._parameters)]
        trained = {
            name: one for name, one in zip(self._names, self._parameters, strict=True) if one.requires_grad
        }
        self._saved = self.weights | trained

    @advising(SCORING)
    def prepare(self, rows: Rows) -> Rows:
        return Rows(rows_of(self._loss.prepare(stack_rows(rows))))

    @advising(TRAINING)
    def backward(self, rows: Rows, version: int) -> dict[str, float]:
        self._loss.policy_version = version
        result = {name: float(value) for name, value in self._loss.backward(stack_rows(rows)).items()}
        norm = float(torch.nn.utils.get_total_norm(self._gradients()))
        return result | {"grad_norm": norm, "asked": self._loss._tokens_asked, "run": self._loss._tokens_run}

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]

    @advising(UPDATING)
    @torch.no_grad()
    def apply(self, gradient_scale: float, rate_factor: float) -> None:
        if gradient_scale != 1:
            torch._foreach_mul_(self._gradients(), gradient_scale)
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=True):
            group["lr"] = rate * rate_factor
        self._optimizer.step()
        self.discard_gradient()

    def discard_gradient(self) -> None:
        self._optimizer.zero_grad()

    def gather(self, name: str) -> None:
        whole = unsharded(self.weights[name].detach())
        self.gathered = whole if self._rank == 0 else None

    def fingerprint(self) -> int:
        """Of the base weights. The ranks' values add up to the same number however they are divided."""
        total = 0
        for tensor in {id(one): one for one in base_weights(self._loss.model).values()}.values():
            is_counted = self._rank == 0 or hasattr(tensor, "to_local")
            if is_counted and tensor.is_floating_point() and not hasattr(tensor, "quant_state"):
                total += int(local(tensor.detach()).flatten().view(torch.int16).sum())
        return total

    def optimizer_state(self) -> dict[str, Any]:
        """All but its tensors."""
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_RESTORED}
            for group in self._optimizer.param_groups
        ]
        return {"groups": groups, "values": self._state_by_name(tensors=False)}

    def _state_by_name(self, tensors: bool) -> dict[str, Any]:
        return {
            f"{name}/{key}": value
            for name, parameter in zip(self._names, self._parameters, strict=True)
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if isinstance(value, Tensor) == tensors
        }

    def save(self, folder: Path) -> str | None:
        """Returns why it could not, since the other ranks have to hear of that."""
        tensors = {f"weights/{name}": tensor for name, tensor in self._saved.items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in self._state_by_name(tensors=True).items()}
        try:
            write_shard(tensors, folder, self._rank)
        except (OSError, safetensors.SafetensorError) as error:
            return str(error)
        return None

    def load(self, folder: Path, optimizer_state: Mapping[str, Any]) -> None:
        place = {name: index for index, name in enumerate(self._names)}
        values = dict(optimizer_state["values"])
        with ShardReader(folder) as reader:
            load_weights(reader, self._saved)
            for entry in reader.names("optimizer/"):
                name, parameter = f"optimizer/{entry}", self._parameters[place[entry.rpartition("/")[0]]]
                is_alike = reader.shape(name) == list(parameter.shape)
                values[entry] = (
                    reader.read_into(name, torch.empty_like(parameter)) if is_alike else reader.whole(name)
                )
        state: dict[int, dict[str, Any]] = {}
        for entry, value in values.items():
            name, _, key = entry.rpartition("/")
            state.setdefault(place[name], {})[key] = value
        groups = zip(self._optimizer.state_dict()["param_groups"], optimizer_state["groups"], strict=True)
        self._optimizer.load_state_dict(
            {"state": state, "param_groups": [own | saved for own, saved in groups]}
        )


def load_weights(reader: ShardReader, weights: Mapping[str, Tensor]) -> None:
    if differing := set(reader.names("weights/")) ^ weights.keys():
        raise ValueError(f"the checkpoint is of another model: only one of them has {min(differing)}")
    for name, tensor in weights.items():
        reader.read_into(f"weights/{name}", tensor)
