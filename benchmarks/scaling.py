"""Time and peak memory of a step, at a batch and at ten times that batch."""

import statistics

from sides.job import Job
from sides.remote import Side, with_texts

with (
    Side("ours", with_texts(Job(2, 8, 128, 64), 4)) as small,
    Side("ours", with_texts(Job(20, 8, 128, 64), 2)) as large,
):
    small.step(), large.step()  # The optimiser makes its state in the first.
    before, tenfold, *after = small.step(), large.step(), small.step(), small.step()

for key in ("sampling", "training", "seconds"):
    base = statistics.median(step[key] for step in (before, *after))
    print(f"{key}: {base:.1f} -> {tenfold[key]:.1f} s, {tenfold[key] / base:.1f} times")
first, second = before["memory"] / 1e9, tenfold["memory"] / 1e9
print(f"peak in the second step: {first:.2f} -> {second:.2f} GB, {second / first - 1:+.1%}")
