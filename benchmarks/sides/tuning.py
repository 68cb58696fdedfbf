"""Finds a peer's fastest settings for a job, one setting at a time."""

from dataclasses import replace
from typing import Any

from .job import Job
from .remote import NAMES, Side, with_texts

Settings = dict[str, Any]

# Candidates come in order of size, and those after one that is this much slower are not tried.
_PAST_THE_BEST = 1.15


def _fastest(name: str, job: Job, phase: str, candidates: list[Settings]) -> Settings:
    """By the second step: the first pays for fresh memory, which favours small micro-batches."""
    if len(candidates) == 1:
        return candidates[0]
    timed = []
    for settings in candidates:
        try:
            with Side(name, with_texts(replace(job, settings=settings, only=phase), 2)) as side:
                side.step()
                seconds = side.step()[phase]
        except ChildProcessError:
            print(f"  {NAMES[name]} cannot run with {settings}", flush=True)
            continue
        print(f"  {NAMES[name]} with {settings}: {phase} takes {seconds:.1f} s", flush=True)
        timed.append((seconds, settings))
        if seconds > _PAST_THE_BEST * min(one for one, _ in timed):
            break
    if not timed:
        raise ChildProcessError(f"{NAMES[name]} has failed with every setting")
    return min(timed, key=lambda result: result[0])[1]


def fastest_settings(name: str, job: Job, micro_batches: list[int], try_continuous: bool) -> Settings:
    if name == "ours":
        return {}
    if name == "vllm":
        return _fastest(name, job, "sampling", [{"enforce_eager": eager} for eager in (True, False)])
    # A micro-batch takes the same time however many follow it, so the groups that fill the largest will do.
    few = replace(job, prompts=min(job.prompts, -(-max(micro_batches) // job.samples)))
    sizes = [size for size in sorted(micro_batches) if few.rows % size == 0 and job.rows % size == 0] or [1]
    best = _fastest(name, few, "training", [{"micro_batch": size} for size in sizes])
    # Continuous batching takes no length for each row.
    if name == "trl" and try_continuous and not job.uneven:
        return _fastest(name, job, "sampling", [best | {"continuous": value} for value in (False, True)])
    return best
