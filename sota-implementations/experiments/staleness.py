"""The demo in async mode, with rows up to 0, 1 and 4 versions old."""

from _experiment import Experiment, main

EXPERIMENT = Experiment(
    name="staleness",
    settings="demo mode=async train.steps=30 eval.every=10",
    arms={f"Staleness {bound}": f"max_staleness={bound}" for bound in (0, 1, 4)},
    panels=[("step", "eval/accuracy"), ("step", "accuracy"), ("step", "policy_age")],
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
