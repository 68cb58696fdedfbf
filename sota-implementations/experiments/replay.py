"""Plain GRPO, dynamic sampling and Selective Sample Replay, on word problems."""

from _experiment import Experiment, main
from _word_problems import SETTINGS, write_data

# A step of dynamic sampling takes up to four rollouts, so it gets fewer steps.
EXPERIMENT = Experiment(
    name="replay",
    settings=f"{SETTINGS} train.steps=48 eval.every=12",
    arms={
        "Plain GRPO": "",
        "Dynamic sampling": "advantage.drop_flat_groups=true train.steps=20 eval.every=5",
        "SSR": "replay.enabled=true",
        "SSR at 3e-6": "replay.enabled=true train.lr=3e-6",
    },
    rates=(3e-6, 1e-5),
    panels=[("sampled_tokens", "eval/accuracy"), ("seconds", "eval/accuracy"), ("step", "flat_share")],
    write_data=write_data,
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
