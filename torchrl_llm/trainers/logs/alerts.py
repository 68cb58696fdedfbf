"""Warns when a run's metrics show that it has stopped learning, and says what to change.

`Alerts` watches for failing rewards, truncated responses, collapsed entropy, an auxiliary reward that has
taken over, and zero-variance groups. Those are groups whose episodes all got the same reward, so that they
give no gradient, and the metric `flat_share` counts them. `GapGuard` watches for a sampler that differs from
the model being trained. docs/runs.md lists the rules.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ...modules.model.unwrapping import compute_dtype
from ..config.schema import Config
from .advantage_shares import PREFIX, reward_weights

_FAILING_STEPS = 5
_AUXILIARY_STEPS = 10
_PENALTIES = {"length_penalty": "scoring.length_penalty", "kl": "scoring.kl_coeff"}
_STEPS = 15
# Success also brings zero-variance groups and low entropy, so a run whose reward has risen is given longer.
_STEPS_AFTER_LEARNING = 50
_STEPS_BEFORE_REPEATING = 100
_FIRST_STEPS = 3
_WATCHED = ("reward", "accuracy", "entropy", "flat_share", "truncated_share", "unscored_share", "turns")
# Well above the log-prob gaps that rounding gives: about 1e-6 in fp32, and 1e-2 in bf16.
_FP32_GAP, _HALF_GAP = 1e-3, 0.15

Line = dict[str, float]


class Alert(NamedTuple):
    """A warning, with the metric that shows its cause, and how many of the last steps it rests on."""

    metric: str | None
    steps: int
    text: str


class Alerts:
    """Checks recent steps against the rules. A warning repeats only after 100 steps without its cause."""

    def __init__(self, config: Config) -> None:
        self._config, self._weights = config, reward_weights(config)
        self._lines: deque[Line] = deque(maxlen=_STEPS_AFTER_LEARNING)
        self._first: dict[str, list[float]] = {"reward": [], "entropy": []}
        self._count = 0
        self._last_seen: dict[str, int] = {}

    def check(self, metrics: Mapping[str, float | None]) -> list[Alert]:
        """Return the new warnings after this step. Call it with every training step's metrics, in order."""
        if not {"reward", "kl_to_teacher"} & metrics.keys():  # A supervised run samples nothing.
            return []
        watched = [name for name in metrics if name in _WATCHED or name.startswith((PREFIX, "reward/"))]
        line = {name: one for name in watched if (one := metrics[name]) is not None and math.isfinite(one)}
        if metrics.get("scored_tokens") == 0:  # The loss then reports an entropy of 0.
            line.pop("entropy", None)
        self._lines.append(line)
        self._count += 1
        for name, values in self._first.items():
            if name in line and len(values) < _FIRST_STEPS:
                values.append(line[name])

        patience = _STEPS_AFTER_LEARNING if self._has_learnt() else _STEPS
        of_flat_groups = {
            "all wrong": _alert("flat_share", _STEPS, self._all_wrong()),
            "all right": _alert("flat_share", patience, self._all_right(patience)),
            "flat": _alert("flat_share", patience, self._zero_variance(patience)),
        }
        # A teacher gives a gradient whatever the rewards are, and also without any.
        config = self._config
        distills = config.teacher.name or config.loss.distill_coeff or "loss_kl_to_teacher" in metrics
        troubles = {
            "failing rewards": _alert("unscored_share", _FAILING_STEPS, self._failing_rewards()),
            **({} if distills else of_flat_groups),
            "cut off": _alert("truncated_share", _STEPS, self._cut_off()),
            "collapse": _alert("entropy", patience, self._collapse(patience)),
            "auxiliary": self._auxiliary(),
        }
        alerts = []
        for kind, alert in troubles.items():
            if alert:
                if self._count - self._last_seen.get(kind, -math.inf) > _STEPS_BEFORE_REPEATING:
                    alerts.append(alert)
                self._last_seen[kind] = self._count
        return alerts

    def _recent(self, name: str, steps: int) -> list[float]:
        """A metric's values in the last `steps` steps. It is empty until there have been that many."""
        lines = list(self._lines)[-steps:] if len(self._lines) >= steps else []
        return [line[name] for line in lines if name in line]

    def _mean(self, name: str, steps: int) -> float:
        """The mean of `_recent`, or NaN without values, so that any comparison with it is false."""
        values = self._recent(name, steps)
        return math.fsum(values) / len(values) if values else math.nan

    def _has_learnt(self) -> bool:
        """Whether the recent reward is more than two standard errors above that of the first steps."""
        first, recent = self._first["reward"], self._recent("reward", _STEPS)
        if len(recent) < 2:
            return False
        standard_error = statistics.stdev(recent) * math.sqrt(1 / len(first) + 1 / len(recent))
        return statistics.fmean(recent) - statistics.fmean(first) > max(2 * standard_error, 1e-6)

    def _failing_rewards(self) -> str | None:
        shares = self._recent("unscored_share", _FAILING_STEPS)
        if not shares or min(shares) == 0 or (share := statistics.fmean(shares)) < 0.1:
            return None
        timeout = self._config.scoring.timeout
        return (
            f"The reward failed, or returned None, on {share:.0%} of samples in the last "
            f"{_FAILING_STEPS} steps, and those teach nothing. Mend the function that `reward` names"
            + (f", or raise scoring.timeout (now {timeout:g}) if it is slow." if timeout else ".")
        )

    def _cut_off(self) -> str | None:
        shares = self._recent("truncated_share", _STEPS)
        if not shares or (share := statistics.fmean(shares)) <= 0.5:
            return None
        earlier, lately = statistics.fmean(shares[:5]), statistics.fmean(shares[-5:])
        if lately <= 0.5 or lately < earlier - 0.1:
            return None
        has_turns = self._mean("turns", _STEPS) > 1
        return (
            f"{share:.0%} of responses were cut off in the last {_STEPS} steps, and that is not falling. "
            f"Raise rollout.max_new_tokens (now {self._config.rollout.max_new_tokens})"
            + (", rollout.max_turns or rollout.max_context_tokens." if has_turns else ".")
        )

    def _zero_variance_message(self, steps: int) -> str | None:
        # A group without any reward counts as zero-variance too, but has its own warning.
        if not (share := self._mean("flat_share", steps)) >= 0.9 or self._mean("unscored_share", steps) > 0.5:
            return None
        return f"In the last {steps} steps, {share:.0%} of groups had equal rewards, which teach nothing"

    def _all_wrong(self) -> str | None:
        if not (message := self._zero_variance_message(_STEPS)) or not self._mean("accuracy", _STEPS) <= 0.1:
            return None
        return (
            f"{message}: nearly every answer is wrong. Check the prompts and answers in the report, then "
            "use easier prompts (data.train), a stronger model (model.name), or a larger rollout.group_size "
            f"(now {self._config.rollout.group_size})."
        )

    def _all_right(self, steps: int) -> str | None:
        if not (message := self._zero_variance_message(steps)) or not self._mean("accuracy", steps) >= 0.9:
            return None
        advice = "Use harder prompts (data.train), or fewer train.steps."
        return f"{message}: nearly every answer is right. {advice}"

    def _zero_variance(self, steps: int) -> str | None:
        is_explained = self._mean("accuracy", _STEPS) <= 0.1 or self._mean("accuracy", steps) >= 0.9
        if not (message := self._zero_variance_message(steps)) or is_explained:
            return None
        rollout = self._config.rollout
        return (
            f"{message} (the mean reward is {self._mean('reward', steps):.3g}). Check in the report that "
            "`reward` tells samples apart. If the samples are alike, raise rollout.temperature "
            f"(now {rollout.temperature:g}) or rollout.group_size (now {rollout.group_size})."
        )

    def _collapse(self, steps: int) -> str | None:
        recent = self._recent("entropy", steps)
        if len(recent) < _FIRST_STEPS or self._mean("accuracy", steps) >= 0.9:
            return None
        first, now = statistics.fmean(self._first["entropy"]), statistics.fmean(recent)
        if now >= min(first / 10, 0.1):
            return None
        return (
            f"Entropy has collapsed from {first:.2g} to {now:.2g} over the last {steps} steps: the model "
            f"hardly tries anything new. Lower train.lr (now {self._config.train.lr:g}), or raise "
            "loss.entropy_coeff or loss.kl_to_ref_coeff."
        )

    def _auxiliary(self) -> Alert | None:
        names = [name.removeprefix(PREFIX) for name in self._lines[-1] if name.startswith(PREFIX)]
        # Once nearly every answer is right, the other rewards are all that is left to learn from.
        if not names or self._mean("accuracy", _AUXILIARY_STEPS) >= 0.9:
            return None
        main = max(names, key=self._precedence)
        for name in names:
            shares = self._recent(PREFIX + name, _AUXILIARY_STEPS)
            if name != main and 2 * len(shares) >= _AUXILIARY_STEPS and statistics.fmean(shares) > 0.5:
                key = _PENALTIES.get(name, f"scoring.weights.{name}")
                text = (
                    f"The auxiliary reward {name!r} supplied {statistics.fmean(shares):.0%} of the advantage "
                    f"in the last {_AUXILIARY_STEPS} steps, so the model learns that more than {main!r}. A "
                    "small weight does not prevent this in groups where nothing else differs. Pay it only "
                    f"beside a right answer, turn it off with {key}, or use easier prompts (data.train)."
                )
                return Alert(PREFIX + name, _AUXILIARY_STEPS, text)
        return None

    def _precedence(self, name: str) -> tuple[bool, bool, float, bool]:
        """The main reward is the one named `correct`, or else the heaviest, or else the first.

        Among a user's rewards of equal weight, one whose mean is the accuracy goes before the first.
        """
        gap = self._mean(f"reward/{name}", _AUXILIARY_STEPS) - self._mean("accuracy", _AUXILIARY_STEPS)
        is_verdict = abs(gap) < 1e-6 and (self._config.reward is not None or ":" in self._config.task)
        return name == "correct", name not in _PENALTIES, abs(self._weights.get(name, 1.0)), is_verdict


def _alert(metric: str, steps: int, text: str | None) -> Alert | None:
    return Alert(metric, steps, text) if text else None


class GapGuard:
    """Watches `log_prob_gap`: how far the sampler's log-probs are from the learner's, on the same weights."""

    def __init__(self, model: nn.Module) -> None:
        self._dtype = str(compute_dtype(model)).removeprefix("torch.")
        self._limit = _FP32_GAP if compute_dtype(model) in (torch.float32, torch.float64) else _HALF_GAP

    def warning(self, gap: float | None) -> Alert | None:
        """A warning at the first gap that rounding can't explain, and again whenever the gap has doubled."""
        if gap is None or not gap > self._limit:
            return None
        self._limit = 2 * gap
        text = (
            f"log_prob_gap is {gap:.2g}, far above what {self._dtype} explains, so the sampler is "
            "not the policy being trained. Likely causes: the sampler missed a weight update, or its server "
            "was restarted; a server runs without --logprobs-mode processed_logprobs, in another dtype, or "
            "quantised; or it implements this architecture differently."
        )
        return Alert("log_prob_gap", 1, text)
