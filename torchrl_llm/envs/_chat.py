"""Turns a conversation into the ids that the model continues."""

import re
from typing import Any

Messages = list[dict[str, Any]]

# Private-use characters around a number stand in for a special token's text while the template runs.
_OPEN, _CLOSE = "\U000f0a70", "\U000f0a71"
_STAND_IN = re.compile(f"{_OPEN}(\\d+){_CLOSE}")


class ChatEncoder:
    """Only the chat template can write special tokens: the same characters in a message stay text."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise TypeError(f"expected a tokenizer from transformers, not {type(tokenizer).__name__}")
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        self._hidden = [*sorted(self._special_ids, key=len, reverse=True), _OPEN]
        self._special = re.compile("(" + "|".join(map(re.escape, self._hidden[:-1] or ["(?!)"])) + ")")
        self._to_hide = re.compile("|".join(map(re.escape, self._hidden)))

    def encode(self, messages: Messages) -> tuple[int, ...]:
        if not self._tokenizer.chat_template:
            text = "\n\n".join(message["content"] for message in messages)
            return tuple(self._tokenizer.encode(text, split_special_tokens=True))
        hidden = self._hide(messages)
        prefilled = messages[-1]["role"] == "assistant"
        text = self._tokenizer.apply_chat_template(
            hidden, tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
        )
        if hidden == messages:
            return tuple(self._tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = []
        for piece in self._special.split(text):
            if piece in self._special_ids:
                ids.append(self._special_ids[piece])
            else:
                ids += self.encode_text(_STAND_IN.sub(lambda match: self._hidden[int(match[1])], piece))
        return tuple(ids)

    def encode_text(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._to_hide.sub(lambda match: f"{_OPEN}{self._hidden.index(match[0])}{_CLOSE}", value)
        if isinstance(value, dict):
            return {key: self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list) else value
