"""Forced rethinking: when the model has answered, append "Wait, let me check..." and let it go on.

The first response and its continuation are separate rows of one episode. The appended text is only in the
second row's prompt, so the policy gradient does not train it. Both rows get the advantage of the final
answer.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, NonTensor, Unbounded

from ...data.rows import LIKELIHOOD_MASK, PROMPT, RESPONSE, read, rows_of, write_object
from ...rewards.answers import answer_start
from ...utils.background import is_async
from ...utils.checks import check_choice, check_count, check_number
from ...utils.functions import FileFunction
from ..chat import Messages
from .base import (
    TurnTransform,
    clear_reward,
    has_stop_token,
    set_ending,
    transforms_of,
    write_conversation,
)
from .interaction import Interaction

# Self-verification, self-questioning and self-correction: said by the model, and said to it.
_EGOCENTRIC_PROMPTS = (
    "Wait, let me check that against the question.",
    "Hold on, is each of those steps really right?",
    "Hmm, I may have slipped somewhere. Let me find the mistake and fix it.",
)
_ADDRESSED_PROMPTS = (
    "Check that against the question, then give your final answer.",
    "Is each of those steps really right? Give your final answer.",
    "You may have slipped somewhere. Find the mistake, fix it, and give your final answer.",
)
_OUTCOME_KEYS = ("reward", "correct", "done", "terminated", "truncated")
_ANSWER_KEYS = ("answer", "info", "reward", "reward_parts", "correct", "logged", "rethinking")


class AddThinkingPrompt(TurnTransform):
    r"""When an episode would end and `cond(row)` holds, appends a prompt to reconsider, and adds a turn.

    The appended text is context in the next row, and the last response alone decides the episode's return.
    Nothing is appended if a `StepCounter` or `max_context_tokens` would not allow another turn.

    Under `"next"`, it rewrites `context`, `messages`, the reward and the done flags. It adds the observation
    `("rethinking", "rounds")`, a scalar that counts the episode's prompts so far.

    Args:
        cond: a function, or `"file.py:function"`, that takes the row with its `"next"`. For it to see the
            reward or the verdict, put this transform after `Reward`.
        prompt: the text to append, or several to draw from. By default, the first of three built-in ones.
        random_prompt: draw from the three built-in prompts, instead of taking the first.
        role: `"assistant"` continues the same message, and `"user"` adds a new message.
        edit_last_turn: first cut the answer off the response, at a token boundary. By default True for the
            assistant's role.
        zero_reward: give the reconsidered turn the reward 0. If False, it keeps its reward, which is
            subtracted from the next turn's. By default, the same as `undo_done`.
        undo_done: if False, the prompt is appended but the episode ends all the same.
        egocentric: word the built-in prompts as the model's own thought. By default True for the assistant's
            role.
        probability: the share of turns that are reconsidered, among those for which `cond` holds.
        max_rounds: the most prompts in one episode.
        blind: hide the answer, the prompt's other columns and the reward from `cond`, as evaluation requires.
        mark_likelihood: write `("masks", "likelihood")`, one boolean for each prompt and response token, for
            the loss's likelihood term. It is True only in the last row of a reconsidered episode that ends
            `correct`: on the responses from the first reconsidered one on, and on the prompts between them.

    Example:
        >>> from torchrl.envs import Compose, TransformedEnv
        >>> from torchrl_llm import AddThinkingPrompt, LLMEnv, Reward
        >>> reward = Reward({"right": lambda final_answer, answer: final_answer == answer})
        >>> rethink = AddThinkingPrompt(lambda row: row["next", "reward"] == 0, prompt="Wait.")
        >>> prompts = [{"prompt": "6 * 7?", "answer": "42"}]
        >>> env = TransformedEnv(LLMEnv(prompts, tokenizer), Compose(reward, rethink))
        >>> batch = env.reset()
        >>> batch[0]["text", "response"] = "Six sevens are 48.\n#### 48"
        >>> result = env.step(batch)[0]["next"]
        >>> result["messages"][-1]["content"], result["done"].item()
        ('Six sevens are 48.\nWait.', False)
    """

    def __init__(
        self,
        cond: Callable[[TensorDictBase], Any] | str,
        prompt: str | Sequence[str] | None = None,
        random_prompt: bool = False,
        role: str = "assistant",
        edit_last_turn: bool | None = None,
        zero_reward: bool | None = None,
        undo_done: bool = True,
        egocentric: bool | None = None,
        *,
        probability: float = 1.0,
        max_rounds: int = 1,
        blind: bool = False,
        mark_likelihood: bool = False,
    ) -> None:
        super().__init__()
        check_choice("role", role, ("assistant", "user"))
        check_count("max_rounds", max_rounds)
        check_number("probability", probability)
        if probability > 1:
            raise ValueError(f"probability must be at most 1, not {probability}")
        if role == "user" and (edit_last_turn or mark_likelihood):
            raise ValueError("edit_last_turn and mark_likelihood need role='assistant'")
        self.cond = FileFunction(cond) if isinstance(cond, str) else cond
        if not callable(self.cond) or is_async(self.cond):
            raise TypeError(f"cond must be a sync function of a row, not {cond!r}")
        self.prompts = _choose_prompts(prompt, random_prompt, egocentric, role)
        self.role, self.undo_done = role, undo_done
        self.edit_last_turn = role == "assistant" if edit_last_turn is None else edit_last_turn
        self.zero_reward = undo_done if zero_reward is None else zero_reward
        self.probability, self.max_rounds = probability, max_rounds
        self.blind, self.mark_likelihood = blind, mark_likelihood

    def transform_observation_spec(self, spec: Composite) -> Composite:
        if spec.get("rethinking", None) is not None:
            raise ValueError("an env takes one AddThinkingPrompt: give it several prompts instead")
        shape = spec.shape
        spec["rethinking"] = Composite(
            rounds=Unbounded(shape, dtype=torch.long),
            owed=Unbounded(shape),
            spans=NonTensor(shape, example_data=()),
            shape=shape,
        )
        return spec

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if transforms_of(self.container, Interaction):
            raise ValueError(
                "AddThinkingPrompt cannot go with an Interaction, which could not take a move back"
            )
        for row in rows_of(tensordict_reset):
            _write_state(row, rounds=0)
        return super()._reset(tensordict, tensordict_reset)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for row, result in zip(rows_of(tensordict), rows_of(next_tensordict), strict=True):
            _write_state(result, int(row["rethinking", "rounds"]), spans=read(row, ("rethinking", "spans")))
        for _, row, result in self._ending_turns(tensordict, next_tensordict):
            # Seeded by the episode, so that there is no generator to save and batching changes nothing.
            rng = random.Random(f"{int(row['episode_id'])}/{int(row['turn'])}")
            allowed = row["rethinking", "rounds"] < self.max_rounds and self._may_go_on(row, result)
            if allowed and rng.random() < self.probability and self._cond_holds(row, result):
                self._reconsider(row, result, rng.choice(self.prompts))
        for row, result in zip(rows_of(tensordict), rows_of(next_tensordict), strict=True):
            result.set("reward", result.get("reward") - row["rethinking", "owed"])
        return next_tensordict

    def _cond_holds(self, row: TensorDictBase, result: TensorDictBase) -> bool:
        hidden = _ANSWER_KEYS if self.blind else ()
        outcome = result.exclude(*hidden)
        # TorchRL gives a condition the outcome at the top level, so it is in both places.
        shown = row.exclude(*hidden).update(outcome.select(*_OUTCOME_KEYS, strict=False)).set("next", outcome)
        try:
            return bool(self.cond(shown))
        except KeyError as error:
            advice = "with blind=True it sees no answer or reward" if self.blind else "put it after Reward"
            raise KeyError(
                f"AddThinkingPrompt's cond reads a key that the row lacks ({advice}): {error}"
            ) from error

    def _reconsider(self, row: TensorDictBase, result: TensorDictBase, prompt: str) -> None:
        """Append the prompt and let the episode go on, unless the context would get too long."""
        spans = read(row, ("rethinking", "spans"))
        if self.role == "user":
            added = [{"role": "user", "content": prompt}]
            context, messages, _ = self._with_messages(row, result, added)
        else:
            context, messages = self._continued(row, result, prompt)
            spans += ((len(read(row, "context")), len(context)),)
        if not self._fits(context):
            return
        write_conversation(result, context, messages)
        kept = torch.zeros(1, 1) if self.zero_reward else result.get("reward").nan_to_num()
        if self.undo_done:
            set_ending(result)
        if self.undo_done or self.zero_reward:
            clear_reward(result)
            result.set("reward", kept)
        _write_state(result, int(row["rethinking", "rounds"]) + 1, float(kept), spans)

    def _continued(
        self, row: TensorDictBase, result: TensorDictBase, prompt: str
    ) -> tuple[tuple[int, ...], Messages]:
        """The context and messages in which the assistant's own message goes on with `prompt`."""
        context, decode = read(row, "context"), self._encoder.decode
        tokens = read(result, "context")[len(context) : -1 if has_stop_token(row) else None]
        text = decode(tokens)
        wanted = self._conventions.without_ending(text)
        if self.edit_last_turn:
            reasoning = self._conventions.reasoning
            reasons = reasoning.end in wanted and reasoning.start.strip() in self._own_text(row, result)
            wanted = (
                wanted.partition(reasoning.end)[0].rstrip() if reasons else wanted[: answer_start(wanted)]
            )
        if wanted != text:
            tokens = self._encoder.tokens_within(tokens, wanted)
        added = prompt if prompt[0].isspace() else f"\n{prompt}"
        before = read(row, "messages")[-1]
        content = (before["content"] if before["role"] == "assistant" else "") + decode(tokens) + added
        messages = [*read(result, "messages")[:-1], {"role": "assistant", "content": content}]
        return context + tokens + self._encoder.encode_text(added), messages

    def _post_step_mdp_hooks(
        self, tensordict: TensorDictBase, tensordict_: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Write the likelihood mask. This is the only hook in which a transform can edit the finished row."""
        for row in rows_of(tensordict) if self.mark_likelihood else []:
            if read(row, RESPONSE, None) is None:
                continue
            if read(row, ("next", "correct"), None) is None:
                raise KeyError("mark_likelihood needs a verdict: give Reward a `correct` function")
            mask = torch.zeros(len(row[PROMPT]) + len(row[RESPONSE]), dtype=torch.bool)
            spans = read(row, ("rethinking", "spans"))
            if spans and row["next", "done"] and row["next", "correct"]:
                for start, end in (*spans, (len(row[PROMPT]), len(mask))):
                    mask[start:end] = True
            row.set(LIKELIHOOD_MASK, mask)
        return tensordict, tensordict_


def _write_state(row: TensorDictBase, rounds: int, owed: float = 0.0, spans: tuple = ()) -> None:
    """Store an episode's state in its row.

    `owed` is the reward to subtract from the next turn. `spans` are the `(start, end)` token ranges of the
    reconsidered responses, each with its appended prompt.
    """
    row.set(("rethinking", "rounds"), torch.tensor(rounds))
    row.set(("rethinking", "owed"), torch.tensor(owed))
    write_object(row, ("rethinking", "spans"), spans)


def _choose_prompts(
    prompt: str | Sequence[str] | None, random_prompt: bool, egocentric: bool | None, role: str
) -> tuple[str, ...]:
    if prompt is None:
        ours = (
            _EGOCENTRIC_PROMPTS
            if (role == "assistant" if egocentric is None else egocentric)
            else _ADDRESSED_PROMPTS
        )
        return ours if random_prompt else ours[:1]
    prompts = (prompt,) if isinstance(prompt, str) else tuple(prompt)
    if not prompts or not all(isinstance(text, str) and text for text in prompts):
        raise ValueError(f"prompt must be text, or a list of texts, not {prompt!r}")
    if egocentric is not None or (random_prompt and len(prompts) == 1):
        raise ValueError(
            "egocentric and random_prompt choose among our prompts, and have no effect on your own"
        )
    return prompts
