"""Transforms that word a prompt before it is tokenised.

`PromptTemplate` adds your own wording, a system prompt and few-shot examples. `ThinkingTemplate` asks for
reasoning and a marked answer, in a format that `Reward` then parses. Both act at reset, and change the
observations `messages` and `context`. The observation `prompt` stays as it was loaded.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...data.images.messages import COLUMNS, column_images, mark_of
from ...data.prompts.layouts import check_encodable, is_missing
from ...rewards.answers import FORMATS, ParsedResponse, parse
from ...utils.checks import check_choice
from ..chat import Draft
from .base import LLMTransform

_PLACEHOLDER = re.compile(r"\{\{([^\W\d][^{}\n]*)\}\}|\{([^\W\d][^{}\n]*)\}")
_WORD = re.compile(r"\w+")
_PATH = re.compile(r"\w+(?:\.\w+)+")
_INSTRUCTIONS = {
    "tags": "Reason inside <think> and </think>, then give only the answer inside <answer> and </answer>.",
    "boxed": "Work it out step by step, and put the final answer in \\boxed{}.",
    "hashes": "Work it out step by step, then give the answer on a last line, after ####.",
}


class PromptTemplate(LLMTransform):
    r"""Rewrites the prompt's last user message, and puts a system prompt and examples before it.

    It changes the observations `messages` and `context`, at reset.

    Args:
        template: `{prompt}` is the message's text, and `{name}` is another of the prompt's columns.
            `{name.field}` is a field of a column that holds a dict. A null value gives no text.
            `{{name}}` gives a literal `{name}`. All other braces are text, as in `\boxed{}`.
        system: a system prompt, without placeholders. A prompt's own system message follows it, after a blank
            line.
        examples: `(question, response)` pairs, shown as earlier turns. Questions go through `template`,
            without the prompt's images.
        **chat_options: variables for the chat template. One that the template does not read is an error.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import LLMEnv, PromptTemplate
        >>> prompts = [{"prompt": "Good morning", "language": "French"}]
        >>> template = PromptTemplate("Say in {language}: {prompt}", system="Be brief.")
        >>> row = TransformedEnv(LLMEnv(prompts, tokenizer), template).reset()[0]
        >>> print(tokenizer.decode(row["context"]).strip())
        <|im_start|>system
        Be brief.<|im_end|>
        <|im_start|>user
        Say in French: Good morning<|im_end|>
        <|im_start|>assistant
    """

    def __init__(
        self,
        template: str = "{prompt}",
        *,
        system: str | None = None,
        examples: Sequence[Sequence[str]] = (),
        **chat_options: Any,
    ) -> None:
        super().__init__()
        if "answer" in (name.partition(".")[0] for name in columns_in(template, {"answer": {}})):
            raise ValueError(
                "{answer} would show the model the answer: write {{answer}} for those characters"
            )
        # Only a prompt's columns tell whether `{Option A}` is a placeholder, so `_shape` checks again.
        _require_placeholder(template, {match[2] for match in _PLACEHOLDER.finditer(template) if match[2]})
        if any(isinstance(pair, str | Mapping) or len(pair) != 2 for pair in examples):
            raise ValueError("examples must be (question, response) pairs")
        self.template, self.system, self.examples = template, system, list(examples)
        self.chat_options = chat_options

    def _shape(self, draft: Draft, columns: Mapping[str, Any]) -> None:
        draft.add_chat_options(self.chat_options, self._encoder)
        messages = draft.messages
        asked = [message for message in messages if message["role"] == "user"]
        if asked:
            _require_placeholder(self.template, columns_in(self.template, columns))
            asked[-1]["content"] = fill(self.template, {**columns, "prompt": asked[-1]["content"]})
        elif self.template != "{prompt}":
            raise ValueError("a prompt has no user message for the template to word")

        own_system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        parts = [part for part in (self.system, own_system) if part is not None]
        opening = [{"role": "system", "content": "\n\n".join(parts)}] if parts else []
        for question, response in self.examples:
            text = fill(self.template, {**columns, "prompt": question}, with_images=False)
            opening.append({"role": "user", "content": text})
            opening.append({"role": "assistant", "content": response})
        draft.messages = opening + messages


def _require_placeholder(template: str, names: set[str]) -> None:
    if not names:
        raise ValueError(f"the template {template!r} has no placeholder, such as {{prompt}}")


def _is_placeholder(name: str, values: Mapping[str, Any]) -> bool:
    """One word in braces always is. Other text is only if it names a column, or a field of one."""
    if _WORD.fullmatch(name) or name in values:
        return True
    outer = values.get(name.partition(".")[0], False)
    # A table has a dict as JSON, for which `value_of` gives an error.
    has_fields = isinstance(outer, Mapping) or is_missing(outer) or str(outer).startswith("{")
    return has_fields and bool(_PATH.fullmatch(name))


def columns_in(template: str, values: Mapping[str, Any] | None = None) -> set[str]:
    """The names of the template's placeholders, for a prompt that has these values."""
    names = (match[2] for match in _PLACEHOLDER.finditer(template))
    return {name for name in names if name and _is_placeholder(name, values or {})}


def value_of(name: str, values: Mapping[str, Any]) -> Any:
    """A column's value or, for `a.b`, the field `b` of the column `a`."""
    found: Any = values
    for part in [name] if name in values else name.split("."):
        if is_missing(found):
            break
        known = found if isinstance(found, Mapping) else {}
        if part not in known:
            kind = "the columns" if found is values else "the fields"
            has = f"only {kind} {', '.join(map(str, known))}" if known else "no fields there"
            raise ValueError(
                f"the template has {{{name}}}, but a prompt has {has}: "
                f"write {{{{{name}}}}} for those characters"
            )
        found = found[part]
    return found


def value_or_none(name: str, values: Mapping[str, Any]) -> Any:
    """As `value_of`, but None if the prompt lacks the column."""
    return value_of(name, values) if name in values or name.partition(".")[0] in values else None


def fill(template: str, values: Mapping[str, Any], with_images: bool = True) -> str:
    """The template with each `{name}` replaced by that value."""

    def substitute(match: re.Match[str]) -> str:
        if not _is_placeholder(name := match[1] or match[2], values):
            return match[0]
        if match[1]:
            return f"{{{name}}}"
        if images := column_images({name: (value := value_of(name, values))}):
            return "".join(map(mark_of, images)) if with_images else ""
        if is_missing(value) or (name.lower() in COLUMNS and value in ([], "[]")):
            return ""
        check_encodable(text := str(value), f"the column {name!r}")
        return text

    return _PLACEHOLDER.sub(substitute, template)


def check_columns(template: str, prompts: Sequence[Mapping[str, Any]]) -> None:
    """Refuse at once a prompt whose column the template would fail on, however late that prompt comes up."""
    if template == "{prompt}":
        return
    for number, prompt in enumerate(prompts, 1):
        for name in columns_in(template, prompt) - {"prompt"}:
            try:
                check_encodable(str(value_of(name, prompt)), f"the column {name!r}")
            except ValueError as error:
                raise ValueError(f"prompt {number} ({prompt['prompt']!r:.60}): {error}") from None


class ThinkingTemplate(LLMTransform):
    r"""Appends a request for reasoning and a marked answer to each user message of a prompt.

    It changes the observations `messages` and `context`, at reset. `Reward` then parses responses in this
    format, for functions that ask for `reasoning`, `final_answer` or `well_formed`.

    Args:
        answer_format: `"tags"` (`<think>` and `<answer>`), `"boxed"` (`\boxed{}`) or `"hashes"` (`####`).
        instruction: your own wording of the request. With `""`, nothing is appended.
        prefill: begin the assistant's turn with `<think>`, or the model's own mark for reasoning, unless the
            chat template already does.
        **chat_options: variables for the chat template, such as `enable_thinking`. One that the template does
            not read is an error.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import LLMEnv, ThinkingTemplate
        >>> template = ThinkingTemplate("hashes")
        >>> row = TransformedEnv(LLMEnv(["What is 6 * 7?"], tokenizer), template).reset()[0]
        >>> print(row["messages"][-1]["content"])
        What is 6 * 7?
        <BLANKLINE>
        Work it out step by step, then give the answer on a last line, after ####.
        >>> template.parse("Six sevens are 42.\n#### 42")
        ParsedResponse(reasoning='Six sevens are 42.', final_answer='42', well_formed=True)
    """

    def __init__(
        self,
        answer_format: str = "tags",
        *,
        instruction: str | None = None,
        prefill: bool = False,
        **chat_options: Any,
    ) -> None:
        super().__init__()
        check_choice("answer_format", answer_format, FORMATS)
        if prefill and chat_options.get("enable_thinking") is False:
            raise ValueError("prefill opens the reasoning that enable_thinking=False closes")
        self.answer_format, self.prefill, self.chat_options = answer_format, prefill, chat_options
        self.instruction = _INSTRUCTIONS[answer_format] if instruction is None else instruction

    def parse(self, response: str) -> ParsedResponse:
        """Split a response into `reasoning`, `final_answer` and `well_formed`.

        The opening `<think>` may be missing, since the prompt may have supplied it.
        """
        return parse(response, self.answer_format)

    def _shape(self, draft: Draft, columns: Mapping[str, Any]) -> None:
        draft.add_chat_options(self.chat_options, self._encoder)
        for message in draft.messages:
            if message["role"] == "user" and self.instruction:
                message["content"] += f"\n\n{self.instruction}"
        if self.prefill:
            draft.opening_tag = self._encoder.conventions(draft.chat_options).reasoning.start
