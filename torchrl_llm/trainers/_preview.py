"""Shows the first prompts as the model will see them."""

import warnings
from collections.abc import Iterator

from torchrl.envs import Compose, TransformedEnv

from ..data._rows import read
from ..envs._judge import Judge
from ..envs.llm_env import LLMEnv
from ..tasks._registry import get_task
from ._display import printable
from ._env_setup import dialogue_transforms
from ._model_setup import load_tokenizer
from ._prompt_setup import load_split
from ._score import blank_sample
from ._scoring_setup import reward_options, uses_tasks_reward
from .config import Config


def preview(config: Config, count: int) -> Iterator[str]:
    """Lines to print. The model's weights are not loaded."""
    prompts, limit = load_split(config, "train", checked=False), config.data.max_prompt_tokens
    problem = get_task(config.task)._first_problem(prompts) if uses_tasks_reward(config) else None
    if problem:
        warnings.warn(
            f"training would stop, since the task {config.task} cannot score {problem}", stacklevel=2
        )
    options = reward_options(config, prompts)
    rewards = ["interaction"]
    if options is not None:
        judge = Judge(**options)
        if not problem:
            judge.check(blank_sample(prompts[0]))
        rewards = judge.part_names

    shown = prompts[:count]
    env = LLMEnv(shown, load_tokenizer(config), prompts_per_batch=len(shown), shuffle=False)
    for number, row in enumerate(TransformedEnv(env, Compose(*dialogue_transforms(config))).reset(), 1):
        context, answer = read(row, "context"), read(row, "answer")
        too_long = (
            f", over data.max_prompt_tokens={limit}: left out" if limit and len(context) > limit else ""
        )
        yield f"--- prompt {number} of {len(prompts)} ({len(context)} tokens{too_long})"
        yield from map(printable, env._encoder.decode(context).split("\n"))
        yield "--- no answer" if answer is None else printable(f"--- answer: {answer}")
        yield ""
    yield printable(
        f"Other columns: {', '.join(read(row, 'info')) or 'none'}. Rewards: {', '.join(rewards)}."
    )
