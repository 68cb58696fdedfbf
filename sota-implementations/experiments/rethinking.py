"""Forced Rethinking on and off, on word problems. No evaluation sees the answer."""

from _experiment import Experiment, main
from _word_problems import SETTINGS, write_data

RETHINK = "rethink.enabled=true rethink.probability=0.25"

EXPERIMENT = Experiment(
    name="rethinking",
    settings=f"{SETTINGS} rollout.max_new_tokens=24 train.lr=3e-6 train.steps=32 eval.every=16",
    arms={
        "Off": "",
        "Forced Rethinking": f"{RETHINK} loss.likelihood_coeff=0.1",
        "Asked by the user": f"{RETHINK} rethink.role=user",
    },
    evaluations={"After, always asked to rethink": "rethink.enabled=true eval.rethink=blind"},
    panels=[("step", "eval/accuracy"), ("step", "accuracy"), ("step", "response_length")],
    write_data=write_data,
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
