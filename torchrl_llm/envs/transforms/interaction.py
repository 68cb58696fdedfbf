"""Multi-turn environments, such as games, written as a plain class with `reset` and `step`.

The class deals in text and images. `Interaction` batches, tokenises, and sets the done flags.
"""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite

from ...data.images.messages import content_of, joined
from ...data.rows import read, rows_of
from ...utils.background import is_async, run_together
from ...utils.checks import check_count, check_number
from ...utils.deadlines import call_within
from ...utils.failures import FailureHistory
from ...utils.functions import FileFunction, describe_error, gives_verdict, is_failure, unwrapped
from ..threads import Threads, in_threads
from .base import TurnTransform, add_reward_part, set_ending, transforms_of, write_conversation

_METHODS = ("reset", "step", "verdict", "close")
_Arguments = tuple[list[Any], dict[str, Any]]


@dataclass
class _Game:
    """One episode's object, and why it cannot go on, if it cannot."""

    partner: Any = None
    failure: str | None = None
    home: Threads | None = None
    """When episodes are stepped in threads, the one that makes all sync calls of this object."""
    opening: int = 0
    """How many messages there were before the model's first turn."""


class Interaction(TurnTransform):
    """Lets an object of yours reply to the model, turn after turn. Each episode gets a new object.

    The object has two methods, and may have two more. Each can be sync or async:

    - `reset(prompt)` gets the prompt's dict. If it returns text, that is appended to the prompt's last user
      message, after a blank line or the object's `separator`, or becomes the first one.
    - `step(response)` gets the response's text, and returns `(reply, reward)`. The reply becomes a user
      message, and a reply of None ends the episode. With a second parameter named `turns`, it also gets the
      messages since the prompt.
    - `verdict()` says whether the episode that has just ended was a success. That is written to
      `("next", "correct")`, of shape `[1]`, and gives the accuracy.
    - `close()` is called once, however the episode ends.

    In place of text, both can give a Pillow image, or a list of texts and images. Other methods can be
    given to `Tools`, which calls them on the episode's object or, if it has one, on its `tool_owner`.

    Each turn's reward is added to `("next", "reward")` and written to
    `("next", "reward_parts", "interaction")`, both of shape `[1, 1]`. An episode's return sums its turns.
    If a call raises, exits or is late, its episode ends unscored (the reward is NaN). After 16 such episodes
    in a row, an error is raised, as it is for a reward function.

    Args:
        factory: the class, any function without arguments that makes an object, or `"file.py:Class"`.
        max_turns: an episode that has not ended after this many turns is truncated.
        timeout: seconds allowed for one call, or None for no limit.

    Example:
        >>> from torchrl.envs import TransformedEnv
        >>> from torchrl_llm import Interaction, LLMEnv
        >>> class Guess:
        ...     def reset(self, prompt):
        ...         self.secret = prompt["answer"]
        ...     def step(self, response):
        ...         return (None, 1.0) if response == self.secret else ("No, try again.", -0.25)
        >>> prompts = [{"prompt": "Guess my digit.", "answer": "7"}]
        >>> env = TransformedEnv(LLMEnv(prompts, tokenizer), Interaction(Guess))
        >>> batch = env.reset()
        >>> for guess in ("3", "7"):
        ...     batch[0]["text", "response"] = guess
        ...     batch = env.step(batch)
        ...     print(batch["next", "reward"].item(), batch["next", "done"].item())
        ...     batch = env.step_mdp(batch)
        -0.25 False
        1.0 True
    """

    def __init__(
        self, factory: Callable[[], Any] | str, *, max_turns: int = 8, timeout: float | None = 300.0
    ) -> None:
        super().__init__()
        check_count("max_turns", max_turns)
        if timeout is not None:
            check_number("timeout", timeout, above=0)
        self._factory = FileFunction(factory) if isinstance(factory, str) else factory
        if not callable(self._factory):
            raise TypeError(f"Interaction takes the class, not an object of it: {factory!r}")
        self.max_turns, self.timeout = max_turns, timeout
        self._has_verdict = gives_verdict(self._factory)
        self._history = FailureHistory("the interaction")
        self._partners: dict[int, _Game] = {}  # Keyed by batch index, so that a reset frees the old object.

    @property
    def failures(self) -> int:
        """How many episodes were left unscored by an exception or a timeout."""
        return self._history.count

    def transform_reward_spec(self, spec: Composite) -> Composite:
        add_reward_part(spec, "interaction")
        if self._has_verdict:
            spec["correct"] = Categorical(2, (*spec.shape, 1), dtype=torch.bool)
        return spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # Rows that a partial reset did not ask for are blank.
        started = {place: row for place, row in enumerate(rows_of(tensordict_reset)) if read(row, "context")}
        self._close(list(started))
        for place in started:
            self._partners[place] = self._new_game()
        prompts: dict[int, _Arguments] = {
            place: ([copy.deepcopy(self._env.prompts[int(row["prompt_id"])])], {})
            for place, row in started.items()
        }
        for place, opening in self._call("reset", prompts).items():
            if (content := content_of(opening)) is not None:
                messages = [dict(message) for message in read(started[place], "messages")]
                if asked := [one for one in messages if one["role"] == "user"]:
                    before = asked[-1]["content"]
                    separator = getattr(self._partners[place].partner, "separator", "\n\n") if before else ""
                    asked[-1]["content"] = joined(before, separator, content)
                else:
                    messages.append({"role": "user", "content": content})
                messages, context, images = self._env._encode_again(messages)
                write_conversation(started[place], context, messages, images)
            elif opening is not None:
                self._refuse(place, f"reset must return text, an image or None, not {opening!r:.60}")
        for place, row in started.items():
            messages = read(row, "messages")
            self._partners[place].opening = len(messages) - (messages[-1]["role"] == "assistant")
        return super()._reset(tensordict, tensordict_reset)

    def _new_game(self) -> _Game:
        home = Threads(1) if in_threads.get() else None
        ((partner, error),) = _call_all([(functools.partial(self._factory), home)], self.timeout)
        if error is not None:
            return _Game(failure=f"making the interaction {describe_error(error)}")
        if not self._has_verdict and callable(getattr(partner, "verdict", None)):
            warnings.warn(
                "the interaction's verdict is not asked for: give its class, not a function that makes it",
                stacklevel=1,
            )
        methods = filter(callable, (getattr(partner, name, None) for name in _METHODS))
        return _Game(partner, home=None if all(map(is_async, methods)) else home)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for result in rows_of(next_tensordict):
            result.set(("reward_parts", "interaction"), torch.zeros(1, 1))
            if self._has_verdict:
                result.set("correct", torch.tensor([False]))
        turns = {
            place: (row, result) for place, row, result in self._ending_turns(tensordict, next_tensordict)
        }
        outcomes = self._call("step", {place: self._given(place, *turn) for place, turn in turns.items()})
        rewards = {place: self._answer(place, *turns[place], outcome) for place, outcome in outcomes.items()}
        ended = [place for place, (_, result) in turns.items() if result.get("done").item()]
        verdicts = self._call("verdict", {place: ([], {}) for place in ended if self._has_verdict})
        for place, verdict in verdicts.items():
            verdict = verdict.tolist() if hasattr(verdict, "tolist") else verdict
            if verdict in (True, False):
                turns[place][1].set("correct", torch.tensor([bool(verdict)]))
            else:
                self._refuse(place, f"verdict must return True or False, not {verdict!r:.60}")

        for place, (row, result) in turns.items():
            reward = rewards.get(place, math.nan)
            if (failure := self._partners[place].failure) is not None:
                reward = math.nan
                self._note_failure(failure, int(row.get("group_id")))
            elif place in ended:
                self._history.note_success()
            result.set(("reward_parts", "interaction"), torch.tensor([[reward]]))
            result.set("reward", result.get("reward") + reward)
        # A later transform may give the episode another turn. Its object then stays until the next reset.
        if transforms_of(self.container, TurnTransform)[-1] is self:
            self._close(ended)
        return next_tensordict

    def _given(self, place: int, row: TensorDictBase, result: TensorDictBase) -> _Arguments:
        """The arguments of `step`."""
        game, response = self._partners[place], self._response_text(row, result)
        step = getattr(game.partner, "step", None)
        parameters = list(inspect.signature(step).parameters.values()) if inspect.ismethod(step) else []
        if len(parameters) < 2 or parameters[1].name != "turns":
            return [response], {}
        turns = [dict(message) for message in read(result, "messages")[game.opening :]]
        if parameters[1].kind is inspect.Parameter.KEYWORD_ONLY:
            return [response], {"turns": turns}
        return [response, turns], {}

    def _call_tools(
        self, calls: Sequence[tuple[int, str, functools.partial]], timeout: float
    ) -> list[tuple[Any, BaseException | None]]:
        """Call methods of the episodes' objects for `Tools`, and return each one's result or exception.

        A call is `(place, the tool's name, the method with its arguments)`. An episode's calls run in order.
        """
        outcomes: dict[int, tuple[Any, BaseException | None]] = {}
        while len(outcomes) < len(calls):
            first: dict[int, int] = {}
            for index in (index for index in range(len(calls)) if index not in outcomes):
                first.setdefault(calls[index][0], index)
            ready = {}
            for index in first.values():
                place, name, call = calls[index]
                if (game := self._partners[place]).failure is not None:
                    outcomes[index] = None, RuntimeError("the environment has failed")
                    continue
                owner = getattr(game.partner, "tool_owner", game.partner)
                # A dict of tools may have given the method another name.
                own_name = unwrapped(call).__name__
                method = getattr(owner, own_name if hasattr(owner, own_name) else name)
                ready[index] = functools.partial(method, **call.keywords), game.home
            outcomes.update(zip(ready, _call_all(list(ready.values()), timeout), strict=True))
        return [outcomes[index] for index in range(len(calls))]

    def _answer(self, place: int, row: TensorDictBase, result: TensorDictBase, outcome: Any) -> float:
        """Pass on the reply that `step` gave, and return its reward."""
        if isinstance(outcome, tuple | list):  # A reward may be a tensor, or one of NumPy's numbers.
            outcome = tuple(one.tolist() if hasattr(one, "tolist") else one for one in outcome)
        match outcome:
            case (given, Real() as reward) if not math.isinf(reward) and (given is None) == (
                (reply := content_of(given)) is None
            ):
                if reply is not None and result.get("turn") < self.max_turns and self._may_go_on(row, result):
                    self._reply(row, result, [{"role": "user", "content": reply}])
                elif reply is not None:
                    set_ending(result, truncated=True)
                return float(reward)
        self._refuse(place, f"step must return (text, an image or None, a reward), not {outcome!r:.60}")
        return math.nan

    def _call(self, method: str, arguments: Mapping[int, _Arguments]) -> dict[int, Any]:
        """Call a method of each game that has not failed. Return the results of those that don't fail now."""
        games = {place: game for place in arguments if (game := self._partners[place]).failure is None}
        calls = []
        for place, game in games.items():
            if not callable(function := getattr(game.partner, method, None)):
                raise TypeError(f"an interaction needs the method {method}, which {game.partner!r:.60} lacks")
            args, kwargs = arguments[place]
            calls.append((functools.partial(function, *args, **kwargs), game.home))
        results = {}
        for (place, game), (value, error) in zip(games.items(), _call_all(calls, self.timeout), strict=True):
            if error is None:
                results[place] = value
            else:
                game.failure = f"the interaction's {method} {describe_error(error)}"
        return results

    def _refuse(self, place: int, cause: str) -> None:
        """Raise for a result of the wrong type or, if the class has worked before, fail only this episode."""
        if not self._history.has_scored:
            raise TypeError(cause)
        self._partners[place].failure = f"the interaction's {cause}"

    def _note_failure(self, cause: str, group: int) -> None:
        if not self._history.count:
            warnings.warn(f"an episode is left unscored, since {cause}", stacklevel=2)
        self._history.note_failure(cause, group)

    def _close(self, places: list[int]) -> None:
        games = [self._partners.pop(place) for place in places if place in self._partners]
        closable = [game for game in games if callable(getattr(game.partner, "close", None))]
        calls = [(functools.partial(game.partner.close), game.home) for game in closable]
        for _, error in _call_all(calls, self.timeout):
            if error is not None:
                warnings.warn(f"the interaction's close {describe_error(error)}", stacklevel=1)
        for home in filter(None, (game.home for game in games)):
            home.close()

    def close(self) -> None:
        """Close the objects of the episodes that have not ended."""
        self._close(list(self._partners))


def _call_all(
    calls: list[tuple[functools.partial, Threads | None]], timeout: float | None
) -> list[tuple[Any, BaseException | None]]:
    """Each call's result or exception. Async calls run together, and sync ones in turn, in their `home`."""
    together = iter(list(run_together([call for call, _ in calls if is_async(call)], timeout)))
    outcomes = []
    for call, home in calls:
        within = call_within if home is None else home.call
        # The call may run in another thread, which has its own setting for gradients.
        alike = call if torch.is_grad_enabled() else functools.partial(_without_gradients, call)
        try:
            outcomes.append(next(together) if is_async(call) else (within(alike, timeout), None))
        except BaseException as error:
            if not is_failure(error):
                raise
            outcomes.append((None, error))
    return outcomes


@torch.no_grad()
def _without_gradients(call: Callable[[], Any]) -> Any:
    return call()
