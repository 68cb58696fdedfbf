"""The KL to a reference, as a part of the reward."""

import threading
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import Composite

from .._checks import check_number
from ..data._rows import LOG_PROBS, is_stepped, read, rows_of
from ..data._turn import Turn
from ..modules._micro_batches import Budget
from ..modules._reference import Frozen, has_adapter
from ._transform import LLMTransform, add_reward_part

_lock = threading.Lock()


class _Reference:
    def __init__(self, model: nn.Module | Callable[[], nn.Module], adapter_off: bool) -> None:
        self._model, self._adapter_off = model, adapter_off

    def loaded(self) -> Frozen:
        with _lock:
            if not isinstance(self._model, nn.Module):
                self._model = self._model()
        return Frozen(self._model, self._adapter_off)


class KLReward(LLMTransform):
    """Takes `coeff` times the response's summed log(sampler / reference) off each turn's reward.

    That sum is also written to `("next", "reward_parts", "kl")`. It is 0 for a turn that is only text.

    Args:
        ref_model: the reference, or a function that loads it at first use, in the process that needs it.
        coeff: the weight of the KL.
        adapter_off: `ref_model` is the PEFT model being trained, and scores with its adapter off.
        micro_batch_size, micro_batch_tokens: the limits of one pass, as in `compute_log_probs`.
    """

    _pays_every_turn = True

    def __init__(
        self,
        ref_model: nn.Module | Callable[[], nn.Module],
        *,
        coeff: float,
        adapter_off: bool = False,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        super().__init__()
        check_number("coeff", coeff)
        if adapter_off and not has_adapter(ref_model):
            raise ValueError(f"adapter_off needs a PEFT model, not {type(ref_model).__name__}")
        self.coeff = coeff
        self._reference = _Reference(ref_model, adapter_off)
        self._budget = Budget.of(micro_batch_size, micro_batch_tokens)

    def transform_reward_spec(self, spec: Composite) -> Composite:
        add_reward_part(spec, "kl")
        return spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        sampled = []
        for row, result in zip(rows_of(tensordict), rows_of(next_tensordict), strict=True):
            result.set(("reward_parts", "kl"), torch.zeros(1, 1))
            if is_stepped(row) and read(row, LOG_PROBS, None) is not None:
                sampled.append((Turn(row), result))
        references = self._reference.loaded().log_probs([turn for turn, _ in sampled], self._budget)
        for (turn, result), reference in zip(sampled, references, strict=True):
            kl = (read(turn.row, LOG_PROBS) - reference).sum().view(1, 1)
            result.set(("reward_parts", "kl"), kl)
            result.set("reward", result.get("reward") - self.coeff * kl)
        return next_tensordict
