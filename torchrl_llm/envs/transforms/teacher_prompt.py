"""`TeacherPrompt`: gives the teacher of on-policy distillation a prompt of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Composite, NonTensor

from ...data.images.messages import as_parts, as_text, images_in
from ...data.prompts.layouts import is_missing
from ...data.rows import TEACHER_CONTEXT, read, rows_of, write_object
from ...modules.attention.tree import common_length
from .base import LLMTransform, TurnTransform, transforms_of
from .templates import columns_in, fill, value_or_none


class TeacherPrompt(LLMTransform):
    r"""Rewrites the prompt's last user message for the teacher alone, for instance to show it the solution.

    It writes the observation `teacher_context`, a tuple of ids that a teacher reads in place of `context`.
    Later turns are appended to both, token for token. Put it after any transform that adds turns.

    Args:
        template: `{prompt}` is the message as the student sees it, `{answer}` is the reference answer, and
            `{name}` is another of the prompt's columns. `{{name}}` gives a literal `{name}`.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import LLMEnv, TeacherPrompt
        >>> env = LLMEnv([{"prompt": "3 + 4?", "answer": "7"}], tokenizer)
        >>> row = TransformedEnv(env, TeacherPrompt("{prompt} It is {answer}.")).reset()[0]
        >>> tokenizer.decode(row["teacher_context"])
        '<|im_start|>user\n3 + 4? It is 7.<|im_end|>\n<|im_start|>assistant\n'
    """

    def __init__(self, template: str) -> None:
        super().__init__()
        if template == "{prompt}" or not columns_in(template):
            raise ValueError(
                f"the teacher's template must have a placeholder, such as {{prompt}}, and more than that, "
                f"not {template!r}"
            )
        self.template = template

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[TEACHER_CONTEXT] = NonTensor(spec.shape, example_data=(0,))
        return spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        transforms = transforms_of(self.container, LLMTransform)
        for later in (one for one in transforms[transforms.index(self) :] if isinstance(one, TurnTransform)):
            raise ValueError(f"put TeacherPrompt after {type(later).__name__}, which adds turns")
        known: dict[tuple[int, tuple[int, ...]], tuple[int, ...]] = {}
        for row in rows_of(tensordict_reset):
            if (key := (int(read(row, "group_id")), read(row, "context"))) not in known:
                known[key] = self._opening(row) if key[1] else ()  # A row that is not reset is blank.
            write_object(row, TEACHER_CONTEXT, known[key])
        return tensordict_reset

    def _opening(self, row: TensorDictBase) -> tuple[int, ...]:
        env, index, messages = self._env, int(read(row, "prompt_id")), list(read(row, "messages"))
        check_teachers_columns(self.template, [env.prompts[index]], first=index + 1)
        asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if not asked or env._encode_again(messages)[1] != read(row, "context"):
            raise ValueError(
                "the teacher's template needs a prompt that has a user message and that no agent has changed"
            )
        message = messages[asked[-1]]
        text = fill(self.template, {**env.prompts[index], "prompt": as_text(message["content"])})
        messages[asked[-1]] = message | {"content": as_parts(text, images_in([message]))}
        return env._encode_again(messages)[1]

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for row, result in zip(rows_of(tensordict), rows_of(next_tensordict), strict=True):
            before, after, own = read(row, "context"), read(result, "context"), read(row, TEACHER_CONTEXT)
            shared = common_length(before, after)  # A transform may have taken back the context's end.
            end = len(own) - (len(before) - shared)
            if end < 0 or own[end:] != before[shared:]:
                raise ValueError("TeacherPrompt cannot follow an episode whose opening is rewritten")
            write_object(result, TEACHER_CONTEXT, own[:end] + after[shared:])
        return next_tensordict


def check_teachers_columns(template: str, prompts: Sequence[Mapping[str, Any]], first: int = 1) -> None:
    """Refuse a prompt for which the teacher would be shown nothing."""
    for number, prompt in enumerate(prompts, first):
        for name in sorted(columns_in(template, prompt)):
            if is_missing(value_or_none(name, prompt)):
                raise ValueError(
                    f"the teacher's template has {{{name}}}, but prompt {number} has no such value"
                )
