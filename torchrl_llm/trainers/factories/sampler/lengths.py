"""Works out vLLM's `max_model_len` from the longest context and response that a run can have."""

import warnings
from typing import Any

from torchrl.envs import Compose, TransformedEnv

from ....data.images.messages import images_of
from ....data.prompts.mixed import of_task
from ....data.rows import read
from ....envs.llm_env import LLMEnv
from ....envs.transforms.templates import columns_in, value_or_none
from ....tasks.task import Prompts
from ...config.implied import has_turns
from ...config.mixture import tasks_of
from ...config.schema import Config
from ..env import chat_format_options, dialogue_transforms

WHAT_FITS = -1
"""With this, vLLM takes the model's own limit or, if that is less, what its cache can hold."""
# A higher limit costs no memory, and leaves room for a script's own templates and turns.
_LEAST = 4096
_MEASURED_AT_ONCE = 128
_MEASURED_WITH_IMAGES = 8


def max_model_len(config: Config, model_config: Any, tokenizer: Any, prompts: Prompts | None) -> int:
    """`prompts` are all that will be sampled, for training and evaluation. None if they are not known.

    A `vllm.options.max_model_len` is kept, unless it is too short for one of the prompts.
    """
    if tasks := tasks_of(config).items():
        own = [
            max_model_len(one, model_config, tokenizer, of_task(prompts or [], name)) for name, one in tasks
        ]
        return WHAT_FITS if WHAT_FITS in own else max(own)
    response = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
    if (given := config.vllm.options.get("max_model_len")) is not None:
        check_given_length(config, tokenizer, prompts or [])
        return given
    context = config.data.max_prompt_tokens
    # An image's tokens are known only once it has been processed.
    if context is None and prompts and not any(map(images_of, prompts)):
        context = longest_prompt(config, tokenizer, prompts, _LEAST - response)
    if context is None or (has_turns(config) and config.rollout.max_context_tokens is None):
        return WHAT_FITS
    needed = max(context, config.rollout.max_context_tokens or 0) + response
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return max(needed, _LEAST)
    if needed > positions and needed > _LEAST:
        warnings.warn(
            f"a context and its response may come to {needed:,} tokens, but the model has {positions:,} "
            "positions, and vLLM refuses more: see data.max_prompt_tokens and rollout.max_new_tokens",
            stacklevel=2,
        )
        return WHAT_FITS  # A scaled RoPE may reach further than its config says.
    return min(max(needed, _LEAST), positions)


def check_given_length(config: Config, tokenizer: Any, prompts: Prompts) -> None:
    given = config.vllm.options.get("max_model_len")
    if not isinstance(given, int) or given == WHAT_FITS:  # A server also takes such as "8k".
        return
    # Only the smaller limit on responses is sure to meet the longest prompt.
    limits = config.rollout.max_new_tokens, config.eval.max_new_tokens or config.rollout.max_new_tokens
    prompt = longest_prompt(config, tokenizer, prompts, given - min(limits))
    if (needed := max(prompt + min(limits), 1 + max(limits))) > given:
        raise ValueError(
            f"vllm.options.max_model_len={given} is too short, since a prompt and its response come to "
            f"{needed} tokens: leave it out, or lower data.max_prompt_tokens or rollout.max_new_tokens"
        )


def longest_prompt(config: Config, tokenizer: Any, prompts: Prompts, enough: int = 0) -> int:
    """The tokens of the longest prompt with its templates, of those that `data.max_prompt_tokens` lets in.

    It is exact if it is over `enough`, and else at most that. No text has more tokens than bytes, so prompts
    are measured from the largest down, until the rest are too small to matter. Of prompts with images,
    only a few of those with the most are measured, so a longer one may be missed.
    """
    template, limit = config.prompt.template, config.data.max_prompt_tokens

    def size(prompt: dict[str, Any]) -> int:
        return sum(
            max(1, template.count(f"{{{name}}}"))
            * len(str(value_or_none(name, prompt)).encode(errors="replace"))
            for name in columns_in(template, prompt) | {"prompt"}
        )

    def longest_of(some: Prompts) -> int:
        lengths = _lengths(config, tokenizer, some)
        return max((length for length in lengths if limit is None or length <= limit), default=0)

    shown = sorted(filter(images_of, prompts), key=lambda one: (len(images_of(one)), size(one)), reverse=True)
    ordered = sorted((one for one in prompts if not images_of(one)), key=size, reverse=True)
    longest = longest_of(shown[:_MEASURED_WITH_IMAGES])
    # The smallest prompt's tokens are more than those of the wording that all have in common.
    wording = max(_lengths(config, tokenizer, ordered[-1:]), default=0)
    for start in range(0, len(ordered), _MEASURED_AT_ONCE):
        if wording + size(ordered[start]) <= max(longest, enough):
            break
        longest = max(longest, longest_of(ordered[start : start + _MEASURED_AT_ONCE]))
    return longest


def _lengths(config: Config, tokenizer: Any, prompts: Prompts) -> list[int]:
    if not prompts:
        return []
    env = LLMEnv(
        prompts, tokenizer, prompts_per_batch=len(prompts), shuffle=False, **chat_format_options(config)
    )
    # An interaction would begin a game. The run's own env gives any warnings.
    with warnings.catch_warnings(action="ignore"):
        rows = TransformedEnv(env, Compose(*dialogue_transforms(config, interactive=False))).reset()
    return [len(read(row, "context")) for row in rows]
