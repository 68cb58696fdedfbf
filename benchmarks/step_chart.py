"""Draws the output of `step.py --output`: each side's seconds a step, by phase, and its peak memory."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from step import median

PHASES = {"sampling": "#0072b2", "training": "#e69f00", "update": "#555555"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path, nargs="+")
parser.add_argument("--output", type=Path, default=Path("step.png"))
options = parser.parse_args()
cases = {case: one for path in options.results for case, one in json.loads(path.read_text()).items()}

figure = Figure(figsize=(9, 1.3 + 0.8 * len(cases)), layout="constrained")
seconds, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
labels, place = {}, 0.0
for case, result in cases.items():
    for name, side in result["sides"].items():
        steps, start = side["steps"], 0.0
        trains = "training" in steps[0]
        for phase in PHASES if trains else ["sampling"]:
            label = None if labels else phase
            seconds.barh(place, median(steps, phase), left=start, color=PHASES[phase], label=label)
            start += median(steps, phase)
        totals = [step["seconds"] for step in steps]
        seconds.plot([min(totals), max(totals)], [place, place], color="black", linewidth=1, marker="|")
        if trains:
            memory.barh(place, steps[-1]["memory"] / 1e9, color="#999999")
        labels[place] = f"{case}: {name}"
        place += 1
    place += 0.6
seconds.set_yticks(list(labels), list(labels.values()))
seconds.invert_yaxis()
seconds.set_xlabel("Seconds a step: medians of the phases, and the range of the totals")
figure.legend(frameon=False, loc="outside upper center", ncols=len(PHASES))
memory.set_xlabel("Peak memory (GB)")
for axes in (seconds, memory):
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(options.output, dpi=110)
