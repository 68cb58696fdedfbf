"""One run on GSM8K, of under an hour on one core."""

from pathlib import Path

from _experiment import Experiment, main

# Without examples the model is cut off before any answer, and every group is flat. These are not from GSM8K.
_RECIPE = r"""
task: gsm8k
data: {max_prompt_tokens: 384}
prompt:
  examples:
    - - A tray holds 6 buns. Omar bakes 4 trays and sells 9 buns. How many buns are left?
      - "He bakes 6 * 4 = 24 buns.\nThere are 24 - 9 = 15 left.\n#### 15"
    - - Ida reads 20 pages on Monday and half as many on Tuesday. How many pages does she read in all?
      - "On Tuesday she reads 20 / 2 = 10 pages.\nIn all she reads 20 + 10 = 30.\n#### 30"
rollout: {max_new_tokens: 80}
train: {lr: 5.0e-6}
eval: {prompts: 256}
"""


def write_recipe(folder: Path) -> None:
    (folder / "examples.yaml").write_text(_RECIPE)


EXPERIMENT = Experiment(
    name="gsm8k",
    settings="examples.yaml train.steps=30",
    arms={"GSM8K": ""},
    seeds=(1,),
    panels=[("step", "reward"), ("step", "accuracy"), ("step", "response_length")],
    write_data=write_recipe,
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
