"""The report's words and tables: what went wrong in a run, where its time went, and how each task did."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..runs.record import check_run
from .curves import OF_TASK, Series, finite
from .files import read_alerts
from .groups import shorten

_PHASES = ("rollout", "update", "sync")
_OF_REWARDS = ("reward", "sampled_reward", "flat_share", "flat_token_share", "unscored_share")
_CHARACTERS_IN_AN_ALERT = 2000

Alert = dict[str, Any]


def has_rewards(series: Series, held_out: bool = False) -> bool:
    """False if only a teacher trains the run. Its held-out prompts may have answers all the same."""
    if "kl_to_teacher" not in series or any(name.startswith("reward/") for name in series):
        return True
    names = ("reward", "eval/reward") if held_out else ("reward",)
    return (held_out and "eval/accuracy" in series) or any(finite(series, one)[:, 1].any() for one in names)


def without_idle_metrics(series: Series) -> Series:
    """Leave out the metrics of rewards, where the run has none."""
    is_rewarded = {held_out: has_rewards(series, held_out) for held_out in (False, True)}

    def is_idle(name: str) -> bool:
        own = match[3] if (match := OF_TASK.fullmatch(name)) else name.removeprefix("eval/")
        return own in _OF_REWARDS and not is_rewarded[name.startswith("eval/")]

    return {name: pairs for name, pairs in series.items() if not is_idle(name)}


def find_alerts(run: Path, series: Series) -> tuple[list[Alert], bool]:
    """The run's own warnings, what its metrics show, and its resumes. Also whether it recorded warnings."""
    try:
        stored, has_recorded = read_alerts(run), True
    except FileNotFoundError:
        stored, has_recorded = [], False
    alerts = [one | {"kind": "warning" if one["metric"] else "error"} for one in stored]
    alerts += [*_not_finite(series), *_held_out_got_worse(series), *_resumes(run)]
    alerts = [one | {"text": shorten(one["text"], _CHARACTERS_IN_AN_ALERT)} for one in alerts]
    return sorted(alerts, key=lambda alert: alert["step"]), has_recorded


def _alert(step: float, metric: str | None, text: str, kind: str = "warning") -> Alert:
    return {"step": int(step), "metric": metric, "steps": 1, "text": text, "kind": kind}


def _not_finite(series: Series) -> Iterator[Alert]:
    """Alerts for a reward, loss or gradient that is not finite. Other metrics can be NaN in a healthy run."""
    for name, pairs in series.items():
        is_watched = name in ("reward", "grad_norm", "eval/loss") or name.startswith("loss")
        if is_watched and len(steps := pairs[np.isnan(pairs[:, 1]), 0]):
            later = f", and at {len(steps) - 1:,} later step{'s' * (len(steps) > 2)}" * (len(steps) > 1)
            meaning = {
                "reward": " No sample could be scored then.",
                "grad_norm": " Such a gradient is skipped. Try a lower train.lr, or model.precision=fp32.",
            }
            yield _alert(steps[0], name, f"{name} is NaN or infinite here{later}.{meaning.get(name, '')}")


def _held_out_got_worse(series: Series) -> Iterator[Alert]:
    for name in series:
        if name.startswith("eval/") and name.endswith("/accuracy") and len(points := finite(series, name)):
            (step, best), (end, last) = points[points[:, 1].argmax()], points[-1]
            if last < dict(finite(series, f"{name}_low").tolist()).get(step, 0):
                text = f"{name} has fallen to {last:.1%}, below the 95% interval of its {best:.1%} at step"
                yield _alert(end, name, f"{text} {step:.0f}.")
    if len(points := finite(series, "eval/loss")) and points[-1, 1] > points[0, 1]:
        (start, first), (end, last) = points[0], points[-1]
        yield _alert(
            end, "eval/loss", f"eval/loss has risen to {last:.4g}, from {first:.4g} at step {start:.0f}."
        )


def _resumes(run: Path) -> Iterator[Alert]:
    resumes = check_run(run).get("resumes")
    for resume in resumes if isinstance(resumes, list) else ():
        if isinstance(resume, dict) and type(resume.get("step")) is int:
            keys = ", ".join(changes) if isinstance(changes := resume.get("changes"), dict) else ""
            yield _alert(resume["step"], None, f"Resumed{f', with a new {keys}' * bool(keys)}.", "resume")


def time_by_phase(series: Series) -> dict[str, float]:
    """The seconds of each phase, over all steps. What the phases leave of the steps' time is `other`."""
    totals = {phase: float(finite(series, f"seconds/{phase}")[:, 1].sum()) for phase in _PHASES}
    whole = float(finite(series, "seconds")[:, 1].sum())
    if (rest := whole - sum(totals.values())) > whole / 1000:
        totals["other"] = rest
    return {phase: seconds for phase, seconds in totals.items() if 0 < seconds < np.inf}


def task_results(series: Series) -> list[dict[str, Any]]:
    """For each task of a mixture, its share of the episodes, and some metrics at the run's start and end."""
    results = []
    for task in dict.fromkeys(match[2] for match in map(OF_TASK.fullmatch, series) if match):
        own, shares = f"task/{task}/", finite(series, f"task/{task}/share")[:, 1]
        metric = "accuracy" if f"eval/{own}accuracy" in series else "reward"
        held_out = finite(series, name := f"eval/{own}{metric}")
        low, high = (dict(finite(series, f"{name}_{end}").tolist()) for end in ("low", "high"))
        ends = dict(held_out[[0, -1]].tolist()) if len(held_out) else {}
        results.append(
            {
                "name": task,
                "share": float(shares.mean()) if len(shares) else None,
                "held_out_metric": metric,
                "held_out": [[int(step), one, low.get(step), high.get(step)] for step, one in ends.items()],
            }
            | {name: _ends(finite(series, own + name)[:, 1]) for name in ("reward", "truncated_share")}
        )
    return results


def _ends(values: np.ndarray) -> list[float]:
    """The means of the first and the last tenth of the values."""
    count = max(len(values) // 10, 1)
    return [float(part.mean()) for part in (values[:count], values[-count:]) if len(part)]
