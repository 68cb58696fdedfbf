"""One run on IFEval, of under an hour on one core."""

from _experiment import Experiment, main

EXPERIMENT = Experiment(
    name="ifeval",
    settings="ifeval rollout.max_new_tokens=64 train.lr=1e-5 train.steps=50 eval.prompts=109",
    arms={"IFEval": ""},
    seeds=(1,),
    panels=[("step", "reward"), ("step", "accuracy"), ("step", "response_length")],
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
