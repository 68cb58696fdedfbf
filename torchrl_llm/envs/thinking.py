"""Asks for reasoning and then an answer, and reads them back."""

from collections.abc import Mapping
from typing import Any

from .._checks import check_choice
from ..data._answers import FORMATS, OPEN, ParsedResponse, parse
from ._chat import Draft
from ._transform import LLMTransform

_INSTRUCTIONS = {
    "tags": "Reason inside <think> and </think>, then give only the answer inside <answer> and </answer>.",
    "boxed": "Work it out step by step, and put the final answer in \\boxed{}.",
    "hashes": "Work it out step by step, then give the answer on a last line, after ####.",
}


class ThinkingTemplate(LLMTransform):
    """Ends each user message of a prompt with a request for reasoning and an answer.

    Reward functions can then ask for `reasoning`, `final_answer` and `well_formed`, as read in this format.

    Args:
        answer_format: `"tags"` (`<think>` and `<answer>`), `"boxed"` (`\\boxed{}`) or `"hashes"` (`####`).
        instruction: your own wording of the request. With `""`, nothing is added.
        prefill: begin the assistant's turn with `<think>`, unless the chat template already does.
        **chat_options: switches of the chat template, such as `enable_thinking`. One that the template
            does not read is an error.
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
        """`reasoning`, `final_answer` and `well_formed`. The prompt may have opened the reasoning."""
        return parse(response, self.answer_format)

    def _shape(self, draft: Draft, columns: Mapping[str, Any]) -> None:
        draft.add_chat_options(self.chat_options, self._encoder)
        for message in draft.messages:
            if message["role"] == "user" and self.instruction:
                message["content"] += f"\n\n{self.instruction}"
        if self.prefill:
            draft.opening_tag = OPEN
