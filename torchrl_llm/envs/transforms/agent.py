"""Trains an agent that is written against the OpenAI API: each of its calls is one turn of an episode.

The agent runs beside the env. A step hands it the response, and waits for its next call, whose context the
policy is then given as any other. So every collector serves an agent, and none knows of HTTP.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, NonTensor, Unbounded

from ...data.entries import tensor_of
from ...data.images.messages import as_text
from ...data.rows import IMAGES, MAX_NEW_TOKENS, STOP, TRAINED, read, rows_of, write_object
from ...utils.checks import check_count, check_number
from ...utils.failures import FailureHistory
from ...utils.functions import FileFunction, Function
from ..agents.calls import Call, Refusal, Reply
from ..agents.conversation import Context, Conversation
from ..agents.runs import AgentRun
from .base import (
    RETURNED,
    LLMTransform,
    TurnTransform,
    add_reward_part,
    set_ending,
    transforms_of,
    write_conversation,
)
from .reward import Reward

_MOST_REFUSALS = 16


@dataclass
class _Episode:
    """An agent, and the call that is being answered.

    Attributes:
        met_limit: its last call was refused for its length, or for the number of calls.
    """

    run: AgentRun
    conversation: Conversation
    call: Call | None = None
    context: Context | None = None
    replies: list[Reply] = field(default_factory=list)
    met_limit: bool = False


class Agent(TurnTransform):
    """Runs a function of yours for each episode, and answers its calls to the OpenAI API with the policy.

    The function, sync or async, asks by name for `base_url` and `api_key`, and for any of `prompt`, `answer`,
    `messages` (the prompt after the templates), `info` and the prompt's other columns. A number that it
    returns is the episode's reward. Text goes to a `Reward` after this transform, as does the last response
    if it returns None. If it raises, exits or is late, its episode ends unscored. After 16 such episodes in a
    row, an error is raised.

    Each response is a row, with the observations `max_new_tokens`, `stop` and `trained` from its call. The
    last row has the number under `("next", "reward_parts", "agent")`, of shape `[1, 1]`.

    Args:
        function: the agent, or `"file.py:function"`.
        max_turns: the most responses in an episode. A further call gets an error, and truncates the episode.
        timeout: seconds that the agent may take before each call and after the last, or None for no limit.
        max_context_tokens: a call with a longer context gets an error. The env's own limit applies too.
        host: the address on which the calls are served.

    Example:
        >>> import json, urllib.request
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import Agent, LLMEnv
        >>> def ask(base_url, api_key, prompt, answer):
        ...     body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": prompt}]})
        ...     headers = {"Authorization": f"Bearer {api_key}"}
        ...     request = urllib.request.Request(f"{base_url}/chat/completions", body.encode(), headers)
        ...     (choice,) = json.load(urllib.request.urlopen(request))["choices"]
        ...     return choice["message"]["content"] == answer
        >>> env = TransformedEnv(LLMEnv([{"prompt": "6 * 7?", "answer": "42"}], tokenizer), Agent(ask))
        >>> batch = env.reset()
        >>> batch[0]["text", "response"] = "42"
        >>> env.step(batch)["next", "reward"].item()
        1.0
    """

    def __init__(
        self,
        function: Function,
        *,
        max_turns: int = 8,
        timeout: float | None = 300.0,
        max_context_tokens: int | None = None,
        host: str = "127.0.0.1",
    ) -> None:
        super().__init__()
        check_count("max_turns", max_turns)
        check_count("max_context_tokens", max_context_tokens, optional=True)
        if timeout is not None:
            check_number("timeout", timeout, above=0)
        self._function: Callable[..., Any] = FileFunction(function) if isinstance(function, str) else function
        if not callable(self._function):
            raise TypeError(f"an agent must be a function, not {function!r:.60}")
        self.max_turns, self.timeout, self.host = max_turns, timeout, host
        self.max_context_tokens = max_context_tokens
        self._history, self._overridden = FailureHistory("the agent"), set[str]()
        self._episodes: dict[int, _Episode] = {}  # By batch index, so that a reset ends the old agent.

    @property
    def failures(self) -> int:
        """How many episodes were left unscored by an exception or a timeout."""
        return self._history.count

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[MAX_NEW_TOKENS] = Unbounded(spec.shape, dtype=torch.long)
        spec[TRAINED] = Categorical(2, spec.shape, dtype=torch.bool)
        spec[STOP] = NonTensor(spec.shape, example_data=())
        spec[RETURNED] = NonTensor(spec.shape, example_data=None)
        return spec

    def transform_reward_spec(self, spec: Composite) -> Composite:
        add_reward_part(spec, "agent")
        return spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for other in transforms_of(self.container, TurnTransform):
            if other is not self:
                raise ValueError(
                    f"an Agent makes all turns itself, and cannot go with {type(other).__name__}"
                )
        transforms = transforms_of(self.container, LLMTransform)
        if any(isinstance(one, Reward) for one in transforms[: transforms.index(self)]):
            raise ValueError("put Reward after Agent, so that it scores what the agent returns")
        if self._env._opening_tag:
            raise ValueError(
                "prefill has no effect on an Agent, whose own messages are all that the model sees"
            )
        rows = dict(enumerate(rows_of(tensordict_reset)))
        started = {place: row for place, row in rows.items() if read(row, "context")}  # Others are blank.
        self._close(list(started))
        try:
            for place, row in started.items():
                self._episodes[place] = self._start(row)
            for place, row in rows.items():
                # An episode needs a row. If its agent makes no call, that is one token, not to be trained.
                _write_request(row, Call([], max_tokens=1, is_trained=False))
                if place in started:
                    self._next_turn(self._episodes[place], row, self.max_turns)
            return super()._reset(tensordict, tensordict_reset)
        except BaseException:
            self._close(list(started))
            raise

    def _start(self, row: TensorDictBase) -> _Episode:
        own = {name: read(row, name) for name in ("prompt", "answer", "messages", "info")}
        columns = copy.deepcopy({**own["info"], **own})
        conversation = Conversation(self._encoder, self._env._chat_options, int(row["episode_id"]))
        return _Episode(AgentRun(self._function, columns, self.host, self.timeout), conversation)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for result in rows_of(next_tensordict):
            result.set(("reward_parts", "agent"), torch.zeros(1, 1))
            _write_request(result, Call([]))
        turns = list(self._ending_turns(tensordict, next_tensordict))
        for place, row, result in turns:  # All agents go on before any is waited for.
            self._hand_over(self._episodes[place], row, result)
        for place, row, result in turns:
            room = (self.max_turns - int(result.get("turn"))) * self._may_go_on(row, result)
            if self._next_turn(self._episodes[place], result, room):
                set_ending(result)
            else:
                self._finish(self._episodes.pop(place), row, result)
        return next_tensordict

    def _hand_over(self, episode: _Episode, row: TensorDictBase, result: TensorDictBase) -> None:
        if (call := episode.call) is None or (context := episode.context) is None:
            return
        tokens, text = read(result, "context")[len(context.ids) :], self._own_text(row, result)
        reply = episode.conversation.reply(call, context, tokens, text, read(row, "finish_reason", None))
        episode.replies.append(reply)
        if len(episode.replies) == call.count:
            episode.run.answer(call, episode.replies)
            episode.call, episode.replies = None, []

    def _next_turn(self, episode: _Episode, row: TensorDictBase, room: int) -> bool:
        """Write the next turn into the row, if there is one. `room` is how many more there may be."""
        if episode.call is not None and not room:
            self._refuse(episode, episode.call, self._too_many())
        for _ in range(_MOST_REFUSALS):
            if episode.call is None and (call := episode.run.next_call()) is not None:
                try:
                    episode.context, episode.call = self._context_for(episode, call, room), call
                except Refusal as refusal:
                    self._refuse(episode, call, refusal)
                    continue
            if episode.call is None or (context := episode.context) is None:
                return False
            episode.met_limit = False
            # The env would take a last message of the assistant's for the beginning of the response.
            begun = [{"role": "assistant", "content": ""}] * (context.messages[-1]["role"] == "assistant")
            write_conversation(row, context.ids, context.messages + begun)
            if self._env._has_images:
                write_object(row, IMAGES, context.images)
            _write_request(row, episode.call)
            return True
        episode.run.close(f"made {_MOST_REFUSALS} calls in a row that were refused")
        return False

    def _context_for(self, episode: _Episode, call: Call, room: int) -> Context:
        if call.count > room:
            raise self._too_many()
        limit = min(self.max_context_tokens or math.inf, self._env.max_context_tokens or math.inf)
        try:
            if _cannot_fit(call, limit, self._env.tokenizer):
                raise _too_long(limit, "far more")
            context = episode.conversation.context_for(call)
        except ValueError as error:
            raise Refusal(str(error), "invalid_value", "messages") from None
        if len(context.ids) > limit:
            raise _too_long(limit, len(context.ids))
        if call.overridden and not self._overridden:
            self._overridden.update(call.overridden)
            warnings.warn(
                f"the agent sets {', '.join(call.overridden)}: the run's own sampling settings are used "
                "in place of any that it gives",
                stacklevel=1,
            )
        return context

    def _too_many(self) -> Refusal:
        return Refusal(f"the episode may have no more responses (max_turns is {self.max_turns})", "max_turns")

    def _refuse(self, episode: _Episode, call: Call, refusal: Refusal) -> None:
        episode.call, episode.replies = None, []
        episode.met_limit = refusal.code in ("max_turns", "context_length_exceeded")
        episode.run.answer(call, refusal)

    def _finish(self, episode: _Episode, row: TensorDictBase, result: TensorDictBase) -> None:
        value, failure = episode.run.value, episode.run.failure
        value = value.tolist() if hasattr(value, "tolist") else value
        is_number = isinstance(value, Real) and not math.isinf(value)
        if episode.met_limit:
            set_ending(result, truncated=True)
        elif episode.context and value is not None and not row.get(TRAINED) and self._may_go_on(row, result):
            # This response is neither trained nor scored, so it may be cut off without harm.
            result.update({"truncated": torch.tensor([False]), "terminated": torch.tensor([True])})
        if episode.met_limit and episode.context is not None:
            failure = None  # The policy ran into the limit, so its last response is scored.
        elif failure is None and not is_number:
            failure = self._why_unscored(value, episode.context is not None)
            if failure is not None and not self._history.has_scored:
                raise TypeError(f"the agent {failure}")
        if failure is None:
            self._history.note_success()
        else:
            if not self._history.count:
                warnings.warn(f"an episode is left unscored, since the agent {failure}", stacklevel=2)
            self._history.note_failure(f"the agent {failure}", int(result.get("group_id")))
        reward = math.nan if failure else float(value) if is_number else 0.0
        write_object(
            result,
            RETURNED,
            reward if failure or is_number else str(value) if isinstance(value, str) else None,
        )
        result.set(("reward_parts", "agent"), torch.tensor([[reward]]))
        result.set("reward", result.get("reward") + reward)

    def _why_unscored(self, value: Any, has_called: bool) -> str | None:
        if not isinstance(value, str | None):
            return f"must return a number, text or None, not {value!r:.60}"
        if value is None and not has_called:
            return "made no call and returned nothing"
        if not transforms_of(self.container, Reward):
            return (
                "returned no number, and nothing scores its text: give the prompts answers, or add a reward"
            )
        return None

    def _close(self, places: list[int]) -> None:
        for episode in filter(None, [self._episodes.pop(place, None) for place in places]):
            episode.run.close()

    def close(self) -> None:
        """End the agents of the episodes that are under way."""
        self._close(list(self._episodes))


def _cannot_fit(call: Call, limit: float, tokenizer: Any) -> bool:
    """Whether a call's characters alone prove it too long. Tokenising megabytes would hold up every episode.

    The assistant's messages are not counted, since a template may drop them.
    """
    size = sum(len(as_text(one["content"])) for one in call.messages if one["role"] != "assistant")
    # The first test spares ordinary calls the pass over the vocabulary.
    return size > 16 * limit and size > limit * max(map(len, tokenizer.get_vocab()))


def _too_long(limit: float, found: object) -> Refusal:
    message = f"the maximum context length is {limit} tokens, and the messages have {found}"
    return Refusal(message, "context_length_exceeded", "messages")


def _write_request(row: TensorDictBase, call: Call) -> None:
    row.set(MAX_NEW_TOKENS, tensor_of(min(call.max_tokens or 0, 1 << 62)))
    row.set(TRAINED, tensor_of(call.is_trained))
    write_object(row, STOP, call.stop)
    write_object(row, RETURNED, None)
