"""`GRPOLoss`: runs the model over a batch in micro-batches, and applies the loss's formula to its scores.

The formula is an objective (objectives.py), an aggregation (aggregation.py) and optional terms (terms.py).
All that depends on the whole batch is worked out first, so the micro-batches' gradients add up to the
batch's. The reference and the teacher are in frozen.py.
"""

import inspect
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, distributed, nn
from torchrl.objectives import LossModule

from ..data.rows import RESCORED, rows_of, stack_rows
from ..modules.attention.passes import input_device
from ..modules.fitting import FittedBudget
from ..modules.log_probs import Frozen
from ..modules.model.limits import check_model, warn_of_router_loss
from ..modules.model.patching import replaced
from ..modules.scorer import LossOf, Scorer
from ..modules.sharding import is_sharded, ranks_that_add_up
from ..modules.teachers.local import Teacher
from ..modules.teachers.server import VLLMTeacher
from .aggregation import Unit, find_aggregation, make_units
from .batch import Keys, TrainingRow
from .deferred import DeferredScores
from .formula import Formula, Sums, sum_of_losses, with_other_ranks
from .frozen import FrozenPolicies
from .inputs import Statistic, Tokens, compute_statistics, from_all_ranks, pin_scores
from .objectives import Aggregation, bind
from .terms import ImportanceCorrection, LossTerm, built_in_terms, distillation_terms, find_terms


@dataclass(frozen=True)
class _Plan:
    """All that is known of a batch before the training pass."""

    rows: list[TrainingRow]
    units: list[Unit]
    """The units that need the model."""
    statistics: dict[Statistic, Any]
    scores: dict[TrainingRow, Tensor]
    """The rows' scores without gradients. It is empty unless a statistic needed them."""


class GRPOLoss(LossModule):
    """A policy-gradient loss over rows with an `advantage`. Batching never changes its gradient.

    `loss(batch)` returns differentiable `loss_*` terms and detached metrics, all scalars.
    `loss.backward(batch)` accumulates the gradient of their sum in bounded memory, and returns the same
    fields, detached. A row needs 1-D `("tokens", "prompt")` and `("tokens", "response")`, the sampler's
    `("log_probs", "response")`, and an `advantage`, which is one number or one for each response token.
    For a row that was sampled with `top_k` or `top_p`, the policy, the reference and the entropy are all
    renormalised over the tokens that the sampler kept. Only terms with a mask take the whole softmax.

    A subclass can override `forward`, and `backward` then gives the gradient of that. It costs one more pass
    without gradients for each call of `super().forward`, and memory stays that of one micro-batch. What the
    override computes with the model directly keeps its activations. Forward hooks count as an override.

    Args:
        model: a causal language model from transformers. Dropout is off while it scores.
        objective: `"grpo"`, `"dapo"`, `"dr_grpo"`, `"gspo"`, `"cispo"`, `"sapo"`, `"dppo"`, a function, an
            `Objective`, or `"file.py:function"`.
        aggregation: `"episode_mean"`, `"token_mean"`, `"fixed_length"`, or a function from the episodes'
            token counts to the weight of a token in each. By default, the objective's own.
        fixed_length: the length of the `"fixed_length"` aggregation: 1,024 unless given.
        kl_to_ref_coeff: the weight of the KL to the reference.
        ref_model: scores rows that lack `("ref_log_probs", "response")`. For a PEFT model the default is the
            model itself, with its adapter off.
        kl_to_inference_coeff: the weight of the KL to the policy that sampled.
        entropy_coeff: the weight of the entropy bonus.
        likelihood_coeff: the weight of the mean negative log-likelihood under `("masks", "likelihood")`.
        teacher: a `Teacher` or a `VLLMTeacher`, for on-policy distillation. It scores rows that lack
            `("teacher_log_probs", "response")`. Rows without rewards then need no `advantage`.
        distill_coeff: the weight of the reverse KL to the teacher: 1 unless given, if there is a teacher.
        distill_estimator: `"sampled"` estimates that KL from the sampled token. `"full"` sums it over the
            vocabulary, and needs a `Teacher`.
        terms: further terms, each a `LossTerm`, a function, or `"file.py:name"`.
        correction: an `ImportanceCorrection`, for rows from other weights or another engine.
        micro_batch_size, micro_batch_tokens: the most rows and tokens in one training pass, as in
            `compute_log_probs`. If a pass runs out of memory, `backward` begins again with fewer, and warns.
        forward_micro_batch_size, forward_micro_batch_tokens: the same for passes without gradients.
            By default, those of the training pass.
        process_group: ranks that each hold part of the batch. The ranks' losses then add up to the whole
            batch's, and so do their gradients. Metrics are the whole batch's. After `shard_model`, all ranks.
        **options: the objective's own, such as `clip_low`, `clip_high` and `dual_clip`.

    Attributes:
        policy_version: the learner's version, from which the input `policy_age` is counted. If it is set,
            `log_prob_gap` counts only rows of this version. It never counts replayed ones.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict, lazy_stack
        >>> from torchrl_llm import GRPOLoss, TransformersPolicy
        >>> rows = [TensorDict(tokens={"prompt": torch.tensor([5, 6])}, advantage=a) for a in (1.0, -1.0)]
        >>> batch = TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)(lazy_stack(rows))
        >>> outputs = GRPOLoss(model, objective="dapo", clip_high=0.3).backward(batch)
        >>> int(outputs["scored_tokens"]), round(float(outputs["ESS"]), 3)
        (8, 1.0)
    """

    _AcceptedKeys = Keys
    default_keys = Keys

    def __init__(
        self,
        model: nn.Module,
        *,
        objective: str | Callable[..., Any] = "grpo",
        aggregation: str | Aggregation | None = None,
        fixed_length: int | None = None,
        kl_to_ref_coeff: float = 0.0,
        ref_model: nn.Module | None = None,
        kl_to_inference_coeff: float = 0.0,
        entropy_coeff: float = 0.0,
        likelihood_coeff: float = 0.0,
        teacher: Teacher | VLLMTeacher | None = None,
        distill_coeff: float | None = None,
        distill_estimator: str = "sampled",
        terms: Sequence[LossTerm | Callable[..., Tensor] | str] = (),
        correction: ImportanceCorrection | None = None,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        forward_micro_batch_size: int | None = None,
        forward_micro_batch_tokens: int | None = None,
        process_group: "distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        super().__init__()
        bound = bind(objective, options, list(inspect.signature(GRPOLoss.__init__).parameters)[2:-1])
        built_in = built_in_terms(kl_to_ref_coeff, kl_to_inference_coeff, entropy_coeff, likelihood_coeff)
        built_in += distillation_terms(distill_coeff, distill_estimator, teacher is not None)
        self._formula = Formula(bound, [*built_in, *find_terms(terms)], correction)
        self._frozen = FrozenPolicies(self._formula, model, ref_model, teacher)
        self._teacher = teacher  # For a run's checkpoints.
        self.model = model
        self._check_model()
        self.policy_version: int | None = None
        self._aggregation = find_aggregation(
            bound.aggregation if aggregation is None else aggregation, fixed_length
        )
        self._process_group = process_group or ranks_that_add_up(model)
        self._tokens_asked = self._tokens_run = 0  # In the last training pass.
        self._deferred: DeferredScores | None = None
        self._on_score: Callable[[TrainingRow, Tensor], None] | None = None  # For a run's transcripts.
        self._hooks_of_torchrl = set(self._forward_pre_hooks)
        self._budget = self._forward_budget = FittedBudget(micro_batch_size, micro_batch_tokens, trains=True)
        if forward_micro_batch_size is not None or forward_micro_batch_tokens is not None:
            self._forward_budget = FittedBudget(
                forward_micro_batch_size, forward_micro_batch_tokens, "forward_micro_batch"
            )
        self._formula.try_out(input_device(model))

    def __setattr__(self, name: str, value: Any) -> None:
        # In TorchRL's losses such attributes are live. A subclass may have its own use for one.
        if type(self) is GRPOLoss and name.endswith(("_coeff", "clip_epsilon")):
            warnings.warn(
                f"setting {name} has no effect on a GRPOLoss that is already made: to change a weight during "
                "a run, have a term read it from the rows",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def _check_model(self) -> None:
        check_model(self.model)
        warn_of_router_loss(self.model)
        if any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in self._trained()):
            warnings.warn(
                "the model's trained weights are in half precision, where most updates round away: load it "
                "with dtype=torch.float32, unless your optimiser keeps fp32 copies",
                stacklevel=3,
            )

    @property
    def in_keys(self) -> list[Any]:
        keys = self.tensor_keys
        return [keys.prompt, keys.response, keys.sample_log_prob, keys.advantage]

    @property
    def out_keys(self) -> list[str]:
        return list(self._formula.report([], 0, torch.zeros(())))

    def _forward_value_estimator_keys(self, **keys: Any) -> None:
        """`set_keys` requires this of every loss. There is no value estimator to tell."""

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """A copy of the batch with the log-probs of the reference, the teacher and the proximal policy.

        Call it once before several optimiser steps on one batch. The buffer's own rows are left as they are.
        """
        keys, rows = self.tensor_keys, self._read([row.copy() for row in rows_of(batch)])
        _, used = self._units(rows)
        of_learner = [row for row in used if self._formula.correction or row.sampler is None]
        log_probs = Frozen(self.model).log_probs([row.turn for row in of_learner], self._forward_budget)
        for row, values in zip(of_learner, log_probs, strict=True):
            if row.sampler is None:
                row.turn.row.set(RESCORED, row.turn.padded_like_response(values))
            if self._formula.correction:
                row.turn.row.set(keys.proximal_log_probs, row.turn.padded_like_response(values))
        for row in used:
            for key, known in ((keys.ref_log_probs, row.reference), (keys.teacher_log_probs, row.teacher)):
                if known is not None:
                    row.turn.row.set(key, row.turn.padded_like_response(known))
        return stack_rows(row.turn.row for row in rows)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """The `loss_*` terms and the metrics. Every micro-batch's activations stay until `backward()`."""
        deferred = self._deferred
        if deferred is not None and not (torch.is_grad_enabled() and deferred.can_repeat()):
            deferred = None
        keeps_activations = torch.is_grad_enabled() and deferred is None
        if keeps_activations and is_sharded(self.model):
            raise ValueError(
                "for a sharded model, call loss.backward(batch), and don't change the model within forward"
            )
        plan = self._plan(batch)
        scored = [row for unit in plan.units for row in unit.rows]
        if deferred is None:
            scores = self._score(scored, self._budget)
        else:
            scores = dict(zip(scored, deferred.score([row.request for row in scored]), strict=True))
        parts = [self._sums(plan.units, scores, plan)] if plan.units else []
        zero = torch.zeros((), device=input_device(self.model))
        # Ties every parameter to the loss, so that one which no row reached gets a gradient of zeros.
        for parameter in self._trained() if keeps_activations else []:
            zero = zero + parameter.flatten()[:0].sum().to(zero)
        outputs = self._report(parts, plan.rows, zero)
        if self._deferred is not None and self._process_group is not None:
            # An override need not be linear, so it gets the whole batch's terms, with this rank's gradient.
            for key, totals in self._on_all_ranks(outputs).items():
                outputs[key] = sum(totals) + (outputs[key] - outputs[key].detach())
        return outputs

    def _on_all_ranks(self, outputs: TensorDictBase) -> dict[str, list[float]]:
        own = {key: float(value.detach()) for key, value in outputs.items() if key.startswith("loss")}
        of_ranks = from_all_ranks(own, self._process_group)
        return {key: [values.get(key, 0.0) for values in of_ranks] for key in own}

    @torch.enable_grad()
    def backward(self, batch: TensorDictBase) -> TensorDictBase:
        """Add the gradient of the summed `loss_*` terms to the model's, one micro-batch at a time."""
        if not self._trained():
            raise ValueError("no parameter of the model requires a gradient")
        scorer = Scorer(self.model)
        # An override may itself call `backward`, and means the plain loss by that.
        if self._deferred is None and self._is_overridden():
            outputs = self._backward_of_override(batch, scorer)
        else:
            outputs = self._backward_by_units(self._plan(batch), scorer)
        self._tokens_asked, self._tokens_run = scorer.tokens_asked, scorer.tokens_run
        for parameter in self._trained():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return outputs

    def _is_overridden(self) -> bool:
        """Whether `self(batch)` runs anything but the `forward` above."""
        # TorchRL wraps `forward` anew in every subclass. Only its own wrappers are looked through.
        forward = inspect.unwrap(
            type(self).forward, stop=lambda one: getattr(one, "__code__", None) is not _TORCHRL_WRAPPER
        )
        has_hooks = bool(self._forward_hooks or self._forward_pre_hooks.keys() - self._hooks_of_torchrl)
        has_own_call = type(self).__call__ is not LossModule.__call__
        return forward is not _PLAIN_FORWARD or "forward" in vars(self) or has_own_call or has_hooks

    def _backward_by_units(self, plan: _Plan, scorer: Scorer) -> TensorDictBase:
        members = [(row, index) for index, unit in enumerate(plan.units) for row in unit.rows]
        zero = torch.zeros((), device=input_device(self.model))
        empty = dict.fromkeys((row for row, _ in members if not row.request.count), zero.new_zeros(2, 0))
        parts: dict[tuple[int, ...], Sums] = {}

        def begin(micro_batches: list[list[int]]) -> LossOf:
            parts.clear()
            # A pass differentiates its units by its own rows only, and takes their other rows as constants.
            pieces = Counter(index for chosen in micro_batches for index in {members[i][1] for i in chosen})
            with torch.no_grad():
                spanning = [row for row, index in members if pieces[index] > 1 and row not in plan.scores]
                constants = empty | plan.scores | self._score(spanning, self._forward_budget)

            def loss_of(chosen: list[int], live: Sequence[Tensor]) -> Tensor:
                scores = ChainMap(
                    {members[i][0]: score for i, score in zip(chosen, live, strict=True)}, constants
                )
                indices = dict.fromkeys(members[i][1] for i in chosen)
                # A unit that other passes have too is summed apart, so that the report counts it once.
                together = [
                    tuple(i for i in indices if pieces[i] == 1),
                    *((i,) for i in indices if pieces[i] > 1),
                ]
                losses = []
                for some in filter(None, together):
                    sums = self._sums([plan.units[index] for index in some], scores, plan)
                    losses.append(sum_of_losses(sums))
                    parts[some] = {name: value.detach() for name, value in sums.items()}
                return torch.stack(losses).sum()

            return loss_of

        scorer.backward([row.request for row, _ in members], self._budget, self.parameters(), begin)
        return self._report(list(parts.values()), plan.rows, zero)

    def _backward_of_override(self, batch: TensorDictBase, scorer: Scorer) -> TensorDictBase:
        with replaced(self, "_deferred", deferred := DeferredScores(self.model, self._budget)):
            outputs = TensorDict(dict(self(batch).items()))
        losses = {key: value for key, value in outputs.items() if key.startswith("loss")}
        if not losses or any(value.numel() != 1 for value in losses.values()):
            shapes = {key: list(value.shape) for key, value in outputs.items()}
            raise ValueError(f"forward must return scalars whose names begin with 'loss', not {shapes}")
        if (total := sum(value.sum() for value in losses.values())).requires_grad:  # type: ignore[union-attr]
            total.backward()  # type: ignore[union-attr]
        constant = [key for key, value in losses.items() if not value.requires_grad]
        for key in sorted({*constant} - {*self.out_keys}) if deferred.has_scored else []:
            warnings.warn(
                f"{key} has no gradient: compute it from the loss_* outputs of super().forward, since the "
                "metrics are detached",
                stacklevel=3,
            )
        deferred.backward(scorer)
        outputs = outputs.detach()
        for key, values in self._on_all_ranks(outputs).items():
            # A value that all ranks have is the whole batch's. The ranks' losses have to add up to that.
            if len(set(values)) == 1:
                outputs[key] = outputs[key] / len(values)
        return outputs

    def _read(self, rows: Sequence[TensorDictBase]) -> list[TrainingRow]:
        formula = self._formula
        return [TrainingRow(row, self.tensor_keys, formula.keys, formula.masks) for row in rows]

    def _plan(self, batch: TensorDictBase) -> _Plan:
        formula, group, device = self._formula, self._process_group, input_device(self.model)
        rows = self._read(rows_of(batch))
        for row in rows:
            for key in formula.stored_keys:
                row.read_input(key, self.policy_version)
        units, used = self._units(rows)
        self._frozen.add_predictions(used, self._forward_budget)
        if not formula.statistics:
            return _Plan(rows, units, {}, {})

        scores = {}
        if formula.statistics_need_model:
            with torch.no_grad():
                pin_scores(scores := self._score(rows, self._forward_budget), group)
        known = [scores.get(row, torch.zeros(2, row.length, device=device)) for row in rows]
        tokens = Tokens(rows, known, bool(formula.correction)) if any(row.length for row in rows) else None
        return _Plan(rows, units, compute_statistics(formula.statistics, tokens, device, group), scores)

    def _units(self, rows: Sequence[TrainingRow]) -> tuple[list[Unit], list[TrainingRow]]:
        """The units that need the model, and the rows that they or a statistic read.

        Those rows are given the log-probs of the reference and the teacher.
        """
        formula = self._formula
        units = make_units(rows, self._aggregation, formula.needs_episodes, self._process_group)
        units = [unit for unit in units if formula.needs_model(unit)]
        scored = {row for unit in units for row in unit.rows}
        used = [row for row in rows if formula.statistics or row in scored]
        self._frozen.add_log_probs(used, self.tensor_keys, self._forward_budget)
        return units, used

    def _score(self, rows: Sequence[TrainingRow], budget: FittedBudget) -> dict[TrainingRow, Tensor]:
        scores = Scorer(self.model).score([row.request for row in rows], budget, entropy=True)
        return dict(zip(rows, scores, strict=True))

    def _sums(self, units: Sequence[Unit], scores: Mapping[TrainingRow, Tensor], plan: _Plan) -> Sums:
        own = [scores[row] for unit in units for row in unit.rows]
        if self._on_score is not None:
            for row in (row for unit in units for row in unit.rows):
                self._on_score(row, scores[row])
        return self._formula.sums(units, own, plan.statistics, self.policy_version)

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _report(self, parts: Sequence[Sums], rows: Sequence[TrainingRow], zero: Tensor) -> TensorDictBase:
        tokens = sum(row.length for row in rows)
        if self._process_group is not None:
            parts, tokens = with_other_ranks(parts, tokens, self._process_group)
        return TensorDict(self._formula.report(parts, tokens, zero))


_TORCHRL_WRAPPER, _PLAIN_FORWARD = GRPOLoss.forward.__code__, inspect.unwrap(GRPOLoss.forward)
