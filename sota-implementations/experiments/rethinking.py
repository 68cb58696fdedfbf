"""Forced Rethinking on and off, for a model that a warm start has taught to check its answer."""

from _digit_sums import RETHINK_PROMPT, SETTINGS, write_data
from _experiment import Experiment, main

RETHINK = f"""rethink.enabled=true 'rethink.prompts=["{RETHINK_PROMPT}"]'"""

EXPERIMENT = Experiment(
    name="rethinking",
    warm_start=f"sft {SETTINGS} sft.data=warm.jsonl sft.batch_size=8 sft.lr=1e-4",
    settings=f"{SETTINGS} train.steps=10 eval.every=5 eval.prompts=128",
    arms={
        "Off": "",
        "Forced Rethinking": f"{RETHINK} rethink.probability=0.25 loss.likelihood_coeff=0.1",
    },
    rates=(3e-6, 1e-5),
    tuning_seeds=(0, 10),
    evaluations={"After, always asked to rethink": f"{RETHINK} eval.rethink=blind"},
    panels=[("step", "eval/accuracy"), ("step", "accuracy"), ("step", "response_length")],
    write_data=write_data,
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
