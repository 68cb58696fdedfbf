"""The loss as a formula: the objective and the terms, applied to scores that the model has already given.

Any units of a batch yield sums: their share of every `loss_*` output, and their metrics summed over tokens.
Sums add up across units, micro-batches and ranks, and only the report divides them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ..data.rows import Key
from .aggregation import Unit
from .batch import OF_THE_TEACHER
from .inputs import (
    COMPUTED,
    OF_THE_MODEL,
    STORED_LOG_PROBS,
    Statistic,
    Tokens,
    compute_statistics,
    from_all_ranks,
)
from .objectives import BoundObjective, bounded_exp
from .terms import ImportanceCorrection, LossTerm

Sums = dict[str, Tensor]

_OWN_METRICS = ("ESS", "log_prob_gap", "scored_tokens", "fresh_tokens")
_OF_CORRECTION = ("importance_weight", "importance_clip_fraction")
_NAME_RULE = "the name must not begin with 'loss', or be that of another output of the loss"


class Formula:
    """An objective, its terms and its correction, and what they need between them.

    Attributes:
        keys: every input that one of the functions asks for.
        stored_keys: those of them that are read from the rows.
    """

    def __init__(
        self, objective: BoundObjective, terms: Sequence[LossTerm], correction: ImportanceCorrection | None
    ) -> None:
        if correction is not None and not isinstance(correction, ImportanceCorrection):
            raise TypeError(f"correction must be an ImportanceCorrection, not {correction!r}")
        self.objective, self.terms, self.correction = objective, terms, correction
        self._taken = {*_OWN_METRICS, *_OF_CORRECTION, *(term.name for term in terms if term.mask is None)}
        names = Counter(["objective", *_OWN_METRICS, *_OF_CORRECTION, *(term.name for term in terms)])
        for term in terms:
            if names[term.name] > 1 or term.name.startswith("loss"):
                raise ValueError(f"a term cannot be named {term.name!r}: {_NAME_RULE}")
        needs = [objective.needs, *(term._needs for term in terms)]
        self.keys: set[Key] = set().union(*(one.keys for one in needs))
        self.stored_keys = self.keys - {*OF_THE_MODEL, *STORED_LOG_PROBS, "advantage"}
        self.statistics = [statistic for one in needs for statistic in one.statistics.values()]
        self.masks = [term.mask for term in terms if term.mask is not None]
        self._objective_metrics: list[str] = []

    @property
    def needs_reference(self) -> bool:
        return "ref_log_prob" in self.keys

    @property
    def needs_teacher(self) -> bool:
        return not self.keys.isdisjoint(OF_THE_TEACHER)

    @property
    def needs_episodes(self) -> bool:
        by_token = self.objective.per_token and all(one.per_token or one.mask for one in self.terms)
        return not by_token or (self.correction is not None and self.correction.level == "episode")

    @property
    def statistics_need_model(self) -> bool:
        return any(key in OF_THE_MODEL for one in self.statistics for key in one.inputs.values())

    def needs_model(self, unit: Unit) -> bool:
        if any(row.masks for row in unit.rows):
            return True
        if not self.objective.skip_zero_advantage or any(one.coeff and not one.mask for one in self.terms):
            return any(row.length for row in unit.rows)
        return any(row.advantage.any() for row in unit.rows)

    def try_out(self, device: torch.device) -> None:
        """Call every function on made-up tokens, to find mistakes and the names of the metrics."""
        made_up = torch.tensor([[-1.0, -2.0], [-1.5, -1.0], [1.0, 1.0]], device=device)
        log_prob, old, ones = made_up.repeat(1, 32)
        tokens: dict[Key, Tensor] = dict.fromkeys([*COMPUTED, *self.keys], ones)
        tokens |= dict.fromkeys(("old_log_prob", *STORED_LOG_PROBS), old)
        tokens |= dict.fromkeys(("position", "turn", "policy_age"), torch.zeros_like(ones, dtype=torch.long))
        tokens["log_prob"] = log_prob
        try:
            values = compute_statistics(self.statistics, tokens, device, None)
            self._objective_metrics = list(self._objective(tokens, values)[1])
            for term in self.terms:
                _term(term, tokens, values)
        except (RuntimeError, IndexError) as error:
            # Inputs from the rows are made up as floats. If there are any, an error may be due to that.
            if not self.keys - {*COMPUTED}:
                error.add_note(f"The loss tried its functions on {len(ones)} made-up tokens, to check them.")
                raise

    def sums(
        self,
        units: Sequence[Unit],
        scores: Sequence[Tensor],
        statistics: Mapping[Statistic, Any],
        version: int | None,
    ) -> Sums:
        """The units' share of each `loss_*` output, and their metrics summed over tokens.

        `scores` has an entry for each of their rows. A function that is `per_token` is called once for all of
        them, since on a GPU each call costs far more than its arithmetic. Any other is called for each unit.
        """
        rows = [row for unit in units for row in unit.rows]
        tokens = Tokens(rows, scores, self.correction is not None)
        now, sampler = tokens["log_prob"].detach(), tokens["sampler_log_prob"]
        of_rows = [[unit.weight, row.was_sampled_by(version)] for unit in units for row in unit.rows]
        weight, fresh = torch.from_numpy(np.repeat(of_rows, [row.length for row in rows], 0).T).to(now)
        pieces = tokens.split([sum(row.length for row in unit.rows) for unit in units])

        def shown(per_token: bool) -> Sequence[Mapping[Key, Tensor]]:
            return [tokens] if per_token else pieces

        results = [self._objective(one, statistics) for one in shown(self.objective.per_token)]
        losses, sums = torch.cat([one for one, _ in results]), {}
        for name in dict.fromkeys(name for _, metrics in results for name in metrics):
            sums[name] = torch.cat([metrics[name] for _, metrics in results if name in metrics]).sum()
        if self.correction:
            gaps = [
                one["old_log_prob"] - one["sampler_log_prob"]
                for one in shown(self.correction.level != "episode")
            ]
            weights, outside = (
                torch.cat(one) for one in zip(*map(self.correction._weights, gaps), strict=True)
            )
            losses = losses * weights
            sums |= {"importance_weight": weights.sum(), "importance_clip_fraction": outside.sum()}
        sums["loss_objective"] = (weight * losses).sum()

        for term in self.terms:
            if term.mask is None:
                values = torch.cat([_term(term, one, statistics) for one in shown(term.per_token)])
                sums[term.name] = values.sum()
                if term.coeff:
                    sums[f"loss_{term.name}"] = term.coeff * (weight * values).sum()
            elif marked := [
                (row.masks[term.mask], one)
                for row, one in zip(rows, scores, strict=True)
                if term.mask in row.masks
            ]:
                places = torch.cat([mask for mask, _ in marked]).nonzero().flatten().to(now.device)
                chosen = torch.cat([one for _, one in marked], 1).index_select(1, places)
                parts = (
                    [chosen] if term.per_token else chosen.split([int(mask.sum()) for mask, _ in marked], 1)
                )
                values = torch.cat(
                    [_term(term, {"log_prob": one[0], "entropy": one[1]}, statistics) for one in parts]
                )
                sums[f"loss_{term.name}"] = term.coeff * units[0].mask_weights[term.mask] * values.sum()

        ratio = bounded_exp(now - sampler)
        return sums | {
            "sum/ratio": ratio.sum(),
            "sum/squared_ratio": ratio.square().sum(),
            "scored_tokens": now.new_full((), len(now)),
            "log_prob_gap": ((now - sampler).abs() * fresh).sum(),
            "fresh_tokens": fresh.sum(),
        }

    def _objective(
        self, tokens: Mapping[Key, Tensor], values: Mapping[Statistic, Any]
    ) -> tuple[Tensor, Sums]:
        if not len(log_prob := tokens["log_prob"]):
            return log_prob, {}
        further = self.objective.needs.arguments(tokens, values)
        result = self.objective.function(log_prob, tokens["old_log_prob"], tokens["advantage"], **further)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        for name, value in {"its loss": losses, **metrics}.items():
            _check_shape("an objective", name, value, log_prob)
            if name.startswith("loss") or name in self._taken:
                raise ValueError(f"an objective's metric cannot be named {name!r}: {_NAME_RULE}")
        return losses, {f"objective/{name}": value.detach() for name, value in metrics.items()}

    @property
    def objective_metrics(self) -> list[str]:
        """The names of the objective's own metrics, which are means over all tokens, scored or not."""
        return [name.removeprefix("objective/") for name in self._objective_metrics]

    def report(self, parts: Sequence[Sums], tokens: int, zero: Tensor) -> Sums:
        """Add up the units. The fields are the same for every batch, also for one that skipped the model."""

        def total(name: str) -> Tensor:
            values = [part[name].to(zero.device) for part in parts if name in part]
            return torch.stack(values).sum() if values else zero.detach()

        def mean(name: str, count: Tensor | int) -> Tensor:
            return total(name).detach() / torch.as_tensor(count).clamp_min(1)

        losses = ["objective", *(term.name for term in self.terms if term.coeff)]
        result = {f"loss_{name}": total(f"loss_{name}") + zero for name in losses}
        scored, fresh = total("scored_tokens"), total("fresh_tokens")
        averaged = [term.name for term in self.terms if term.mask is None]
        result |= {name: mean(name, scored) for name in [*averaged, *_OF_CORRECTION * bool(self.correction)]}
        names = [*self._objective_metrics, *(one for part in parts for one in part if "objective/" in one)]
        result |= {name.removeprefix("objective/"): mean(name, tokens) for name in dict.fromkeys(names)}
        squares = mean("sum/squared_ratio", scored).clamp_min(torch.finfo(torch.float32).tiny)
        return result | {
            "ESS": mean("sum/ratio", scored).square() / squares,
            "log_prob_gap": mean("log_prob_gap", fresh),
            "scored_tokens": scored,
            "fresh_tokens": fresh,
        }


def _term(term: LossTerm, tokens: Mapping[Key, Tensor], values: Mapping[Statistic, Any]) -> Tensor:
    if not len(log_prob := tokens["log_prob"]):
        return log_prob
    result = term.function(**term._needs.arguments(tokens, values))
    _check_shape("a term", term.name, result, log_prob)
    return result.to(log_prob.dtype)


def _check_shape(kind: str, name: str, value: object, log_prob: Tensor) -> None:
    if not isinstance(value, Tensor) or value.shape != log_prob.shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{kind} gives one value a token, but {name} is {found} for {len(log_prob)}")


def sum_of_losses(sums: Mapping[str, Tensor]) -> Tensor:
    return torch.stack([value for name, value in sums.items() if name.startswith("loss")]).sum()


def with_other_ranks(
    parts: Sequence[Sums], tokens: int, process_group: "distributed.ProcessGroup"
) -> tuple[list[Sums], int]:
    """Add the sums behind the other ranks' metrics, and their tokens. Their losses stay theirs."""
    totals: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            if not name.startswith("loss"):
                totals[name] += float(value.detach())
    of_ranks = from_all_ranks((totals, tokens), process_group)
    del of_ranks[distributed.get_rank(process_group)]
    others = [{name: torch.tensor(value) for name, value in sums.items()} for sums, _ in of_ranks]
    return [*parts, *others], tokens + sum(count for _, count in of_ranks)
