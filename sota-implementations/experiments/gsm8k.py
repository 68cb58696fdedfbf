"""One run on GSM8K, of under an hour on two cores."""

from _experiment import Experiment, main

EXPERIMENT = Experiment(
    name="gsm8k",
    settings="gsm8k rollout.max_new_tokens=128 train.lr=1e-5 train.steps=40 eval.prompts=256",
    arms={"GSM8K": ""},
    seeds=(1,),
    panels=[("step", "reward"), ("step", "accuracy"), ("step", "response_length")],
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
