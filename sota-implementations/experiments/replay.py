"""Plain GRPO and Selective Sample Replay, late in training, when most groups have no variance."""

from _experiment import Experiment, main
from _number_lists import SETTINGS, write_data

# The demo's run leaves a model that is sure of its answers. Longer lists leave it something to learn.
EXPERIMENT = Experiment(
    name="replay",
    warm_start="train smallest model.precision=bf16 seed=0",
    settings=f"{SETTINGS} rollout.group_size=4 rollout.temperature=0.7 train.steps=32 eval.every=16",
    arms={"Plain GRPO": "", "SSR": "replay.enabled=true", "Plain GRPO at 1e-5": "train.lr=1e-5"},
    rates=(3e-6, 1e-5),
    tuning_seeds=(0, 10),
    panels=[("step", "eval/accuracy"), ("step", "accuracy"), ("step", "flat_share")],
    write_data=write_data,
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
