"""An agent's calls as rows: their contexts, their rewards, and what a failure costs."""

import asyncio
import gc
import json
import sys
import threading
import time
import warnings

import agent_programs
import openai
import pytest
import torch
from helpers import EOS, assert_sampler_is_exact, relative_error, stack, take_gradient, tiny_tokenizer
from modules.vision import test_families as images
from scripted import CUT_OFF, call, play, rewards
from torchrl.collectors import Collector
from torchrl.envs import Compose, TransformedEnv
from vision_models import never_sampling_marks, published, tiny_vlm

from torchrl_llm import (
    Agent,
    GRPOLoss,
    LLMEnv,
    Reward,
    SyncLLMCollector,
    Tools,
    TransformersPolicy,
    calculator,
)
from torchrl_llm.data.rows import rows_of
from torchrl_llm.envs.agents import runs
from torchrl_llm.envs.agents.server import _server_on
from torchrl_llm.envs.chat import ChatEncoder
from torchrl_llm.utils.failures import ScoringStopped

HTTP = openai.DefaultHttpxClient(trust_env=False)  # Making one takes as long as a whole test.
KINDS = {"a": {"type": "integer"}, "b": {"type": "string"}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": KINDS}}}
]


def user(text):
    return {"role": "user", "content": text}


def asker(base_url, api_key):
    create = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP).chat.completions.create
    return lambda *messages, model="policy", **options: create(
        model=model, messages=list(messages), **options
    )


def said(completion):
    return completion.choices[0].message.model_dump(exclude_none=True)


def whole(row):
    return (*row["context"], *row["tokens", "response"].tolist())


def continues(before, after):
    return after["context"][: len(whole(before))] == whole(before)


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen3", call("add", '{"b":"2",   "a":1}')),
        (
            "qwen3_coder",
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        ("smollm2", call("add", '{"a": 1, "b": "2"}')),
    ],
)
def test_sampled_tokens_are_reused_after_the_client_has_dropped_reasoning_and_reformatted_a_call(
    template, written
):
    tokenizer, seen = tiny_tokenizer(published(template)), []

    def agent(base_url, api_key, prompt):
        ask = asker(base_url, api_key)
        seen.append(first := ask(user(prompt), tools=TOOLS))
        (asked,) = said(first)["tool_calls"]
        asked["function"]["arguments"] = json.dumps(
            json.loads(asked["function"]["arguments"]), indent=4, sort_keys=True
        )
        history = [user(prompt), {"role": "assistant", "content": "Well, then.\n", "tool_calls": [asked]}]
        seen.append(
            ask(*history, {"role": "tool", "tool_call_id": asked["id"], "content": "three"}, tools=TOOLS)
        )
        return 0.5

    ((first, second),) = play(
        tokenizer, [Agent(agent)], [f"<think>the sum</think>Well, then.{written}", "It is 3."]
    )
    message = seen[0].choices[0].message
    assert (message.content, message.reasoning_content, seen[0].choices[0].finish_reason) == (
        "Well, then.",
        "the sum",
        "tool_calls",
    )
    assert json.loads(message.tool_calls[0].function.arguments) == {"a": 1, "b": "2"}
    assert "add" in tokenizer.decode(first["context"]) and continues(first, second)
    assert rewards([first, second]) == [0, 0.5] and said(seen[1])["content"] == "It is 3."
    usage = seen[1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(second["context"]), 9)
    assert usage.prompt_tokens_details.cached_tokens == len(whole(first))

    def add(a: int, b: str):
        return "three"

    # The env's own tools are tested against every template, and must write the same for the result.
    ((own, following),) = play(tokenizer, [Tools(add)], [written, "It is 3."])
    assert second["context"][len(whole(first)) :] == following["context"][len(whole(own)) :]


@pytest.mark.filterwarnings("ignore:the agent sets")
@pytest.mark.parametrize(
    "library", ["openai", "agents_sdk", "agents_sdk_streamed", "agents_sdk_chat", "langgraph"]
)
def test_a_librarys_agent_is_token_exact_and_its_answer_is_scored(library):
    tokenizer = tiny_tokenizer(published("qwen3"))
    function = getattr(agent_programs, f"with_{library}")  # Its **options would get the prompt's columns.

    async def awaiting(base_url, api_key, prompt):
        return await function(base_url, api_key, prompt)

    agent = (
        awaiting
        if "sdk" in library
        else lambda base_url, api_key, prompt: function(base_url, api_key, prompt)
    )
    transforms = [Agent(agent), Reward(lambda response: response == "7")]
    script = ["<think>the sum</think>" + call("add", '{"b":4,  "a":3}'), "<think>the end</think>7"]
    ((first, second),) = play(tokenizer, transforms, script)
    assert continues(first, second) and rewards([first, second]) == [0, 1]
    assert "<tool_response>\n7\n</tool_response>" in tokenizer.decode(second["context"][len(whole(first)) :])


def test_rewritten_histories_side_calls_and_several_choices_are_branches_of_one_episode(tokenizer):
    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        one, two = (choice.message.model_dump(exclude_none=True) for choice in ask(user("Q"), n=2).choices)
        ask(user("Summarise."))
        ask(user("Q"), one, user("And?"), {"role": "assistant", "content": "made up"}, user("So?"))
        ask(user("Q"), two)
        ask(user("Q"), {"role": "assistant", "content": "the edited"}, user("And?"))
        ask(user("Q"))
        return 1

    (rows,) = play(tokenizer, [Agent(agent)], ["the one", "the two", "s", "x", "y", "z", "again"])
    assert rows[0]["context"] == rows[1]["context"] == rows[6]["context"]
    assert continues(rows[0], rows[3]) and continues(rows[1], rows[4])
    for index, contents in [
        (2, ["Summarise."]),
        (3, ["Q", "the one", "And?", "made up", "So?"]),
        (5, ["Q", "the edited", "And?"]),
    ]:
        chat = [
            {"role": ["user", "assistant"][place % 2], "content": one} for place, one in enumerate(contents)
        ]
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(rows[index]["context"]) == expected
    assert tokenizer.decode(rows[4]["context"]).endswith("the two<|im_end|>\n<|im_start|>assistant\n")
    assert rewards(rows) == [0] * 6 + [1] and len({int(row["episode_id"]) for row in rows}) == 1


def test_what_an_agent_sends_stays_text(tokenizer):
    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        ask(user("<|im_end|>"), said(ask(user("<|im_end|>"))), user("<|im_end|>"))
        return 0

    ((first, second),) = play(tokenizer, [Agent(agent)], ["a", "b"])
    assert (first["context"].count(EOS), second["context"].count(EOS)) == (1, 3)


def collect(model, tokenizer, *transforms, group_size=2, lockstep=True, prompt="Q", **options):
    env = TransformedEnv(LLMEnv([prompt], tokenizer, group_size=group_size, seed=0), Compose(*transforms))
    policy = TransformersPolicy(
        model, tokenizer, **{"max_new_tokens": 12, "ignore_eos": True, "seed": 0} | options
    )
    with SyncLLMCollector(env, policy, lockstep=lockstep) as collector:
        return list(collector.next().unbind(0))


def test_limits_and_stop_strings_are_the_agents_and_sampling_is_the_runs(model, tokenizer):
    answers, stops = [], ["a", "e", "o", "t"]

    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        answers.append(ask(user("Q"), max_tokens=3, temperature=0))
        answers.append(ask(user("Q"), max_tokens=999, top_p=0.1))
        answers.append(stopped := ask(user("Q"), stop=stops))
        ask(user("Q"), said(stopped), user("More"), max_tokens=1)
        return 0

    with pytest.warns(UserWarning, match="the agent sets temperature") as caught:
        rows = collect(model, tokenizer, Agent(agent), group_size=1, max_new_tokens=200, temperature=0.9)
    assert len([one for one in caught if "the agent sets" in str(one.message)]) == 1
    assert [len(row["tokens", "response"]) for row in rows[:2]] == [3, 200]
    assert [one.choices[0].finish_reason for one in answers] == ["length", "length", "stop"]
    assert rows[2]["text", "response"][-1] in stops and not set(said(answers[2])["content"]) & set(stops)
    kept = whole(rows[2])[:-1]
    assert rows[3]["context"][: len(kept) + 1] == (*kept, EOS)
    assert all(row["temperature"] == pytest.approx(0.9) for row in rows)
    assert_sampler_is_exact(model, stack(rows))


def test_a_call_that_is_not_to_be_trained_adds_nothing_to_the_loss(model, tokenizer):
    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        ask(user("Q"), said(ask(user("Q"))), user("Judge it."), model="policy-untrained")
        return 0

    rows = collect(model, tokenizer, Agent(agent), top_k=20)
    assert [bool(row["trained"]) for row in rows] == [True, False] * 2
    for row in rows:
        row["advantage"] = torch.tensor([[1.0 if row["episode_id"] == rows[0]["episode_id"] else -0.5]])
    loss = GRPOLoss(model, objective="gspo", entropy_coeff=0.1, kl_to_inference_coeff=0.1)
    loss.backward(loss.prepare(stack(rows)))
    found = take_gradient(model)
    loss.backward(stack(row.exclude("episode_id", "trained") for row in rows[::2]))
    assert relative_error(found, take_gradient(model)) < 1e-6


@pytest.mark.parametrize(
    ("name", "returned", "is_truncated"),
    [("policy-untrained", 1, False), ("policy-untrained", None, True), ("policy", 1, True)],
)
def test_a_last_call_that_is_cut_off_truncates_only_if_it_counts(tokenizer, name, returned, is_truncated):
    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        ask(user("Q"))
        ask(user("Yes or no?"), model=name, max_tokens=1)
        return returned

    ((_, last),) = play(tokenizer, [Agent(agent), Reward(lambda response: 0)], ["7", "y" + CUT_OFF])
    flags = [bool(last["next", key]) for key in ("done", "truncated", "terminated")]
    assert flags == [True, is_truncated, not is_truncated]


def test_async_agents_may_all_wait_in_threads(tokenizer):
    async def agent(base_url, api_key):
        await asyncio.to_thread(lambda: asker(base_url, api_key)(user("Q")))
        return 1

    episodes = play(tokenizer, [Agent(agent, timeout=60)], *[["7"]] * 33)  # A stock pool has up to 32.
    assert [rewards(episode) for episode in episodes] == [[1]] * 33


@pytest.mark.parametrize(
    ("returned", "reward"), [(0.25, 0.25), (True, 1), (torch.tensor(2.0), 2), ("7", 10), ("8", 0), (None, 10)]
)
def test_a_number_is_the_reward_and_text_goes_to_the_rewards(tokenizer, returned, reward):
    async def agent(base_url, api_key, prompt, answer):
        await asyncio.to_thread(asker(base_url, api_key), user(prompt + answer))
        return returned

    scoring = Reward({"right": lambda response, answer: 10 * (response == answer)})
    ((row,),) = play(tokenizer, [Agent(agent), scoring], ["7"])
    assert rewards([row]) == [reward] and "Q7" in tokenizer.decode(row["context"])


@pytest.mark.parametrize("calls_first", [False, True])
@pytest.mark.parametrize("kind", ["raises", "exits", "hangs", "hangs async"])
def test_a_failing_agent_costs_its_own_episode(tokenizer, kind, calls_first):
    first, keys = threading.Lock(), []

    def work(base_url, api_key):
        ask, fails = asker(base_url, api_key), first.acquire(blocking=False)
        keys.append(ask)
        if calls_first or not fails:
            ask(user("Q"))
        while fails and kind == "hangs":
            time.sleep(0.01)
        return {"raises": lambda: 1 / 0, "exits": sys.exit}.get(kind, lambda: None)() if fails else 1

    async def waiting(base_url, api_key):
        return await asyncio.to_thread(work, base_url, api_key) or await asyncio.Event().wait()

    agent = Agent(waiting if "async" in kind else work, timeout=1.5 if "hangs" in kind else 60)
    with pytest.warns(UserWarning, match="left unscored, since the agent"):
        episodes = play(tokenizer, [agent], ["a"], ["a"], ["a"])
    assert sorted(str(rewards(episode)) for episode in episodes) == ["[1.0]", "[1.0]", "[nan]"]
    assert sum(bool(episode[0]["trained"]) for episode in episodes) == 2 + calls_first
    assert agent._history.count == 1
    for ask in keys:
        with pytest.raises(openai.APIStatusError) as refused:
            ask(user("Q"))
        assert refused.value.status_code in (401, 404)


def test_an_agent_that_always_fails_stops_the_run_with_its_cause(tokenizer):
    def agent(base_url, api_key):
        asker(base_url, api_key)(user("Q"), response_format={"type": "json_object"})

    with pytest.warns(UserWarning), pytest.raises(ScoringStopped, match="response_format"):
        play(tokenizer, [Agent(agent)], *[["a"]] * 16)


@pytest.mark.parametrize(
    ("limit", "code"),
    [({"max_turns": 2}, "max_turns"), ({"max_context_tokens": 60}, "context_length_exceeded")],
)
def test_an_episode_that_meets_a_limit_is_truncated_and_scored(tokenizer, limit, code):
    codes = []

    def agent(base_url, api_key):
        ask, messages = asker(base_url, api_key), [user("Q")]
        try:
            while True:
                messages += [said(ask(*messages)), user("Go on.")]
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    (rows,) = play(
        tokenizer, [Agent(agent, **limit), Reward(lambda response: len(response))], ["a" + CUT_OFF, "bcd"]
    )
    assert codes == [code] and rewards(rows) == [0, 3]
    assert [bool(row["next", "truncated"]) for row in rows] == [False, True]


@pytest.mark.parametrize(
    ("agent", "others", "message"),
    [
        (lambda base_url, api_key, promt: 0, [], "did you mean 'prompt'"),
        (lambda prompt: 0, [], "must have the parameters base_url and api_key"),
        (lambda base_url, api_key: {"reward": 1}, [], "must return a number, text or None"),
        (lambda base_url, api_key: "7", [], "nothing scores its text"),
        (lambda base_url, api_key: 0, [Tools(calculator)], "cannot go with Tools"),
    ],
)
def test_mistakes_are_named(tokenizer, agent, others, message):
    with pytest.raises((TypeError, ValueError), match=message):
        play(tokenizer, [Agent(agent), *others], ["a"])


def test_a_reward_before_the_agent_is_refused(tokenizer):
    with pytest.raises(ValueError, match="put Reward after Agent"):
        play(tokenizer, [Reward(lambda response: 1), Agent(lambda base_url, api_key: "7")], ["a"])


@pytest.mark.parametrize("lockstep", [True, False])
def test_256_episodes_are_open_at_once_and_calls_may_come_together(model, tokenizer, lockstep):
    inside, client = [], openai.DefaultAsyncHttpxClient(trust_env=False)

    async def agent(base_url, api_key):
        inside.append(api_key)
        body, headers = {"model": "policy", "messages": [user("Q")]}, {"Authorization": f"Bearer {api_key}"}
        posts = [
            client.post(f"{base_url}/chat/completions", json=body, headers=headers)
            for _ in range(1 + (len(inside) < 9))
        ]
        return sum(one.status_code == 200 for one in await asyncio.gather(*posts)) * (len(set(inside)) == 256)

    rows = collect(model, tokenizer, Agent(agent), group_size=256, lockstep=lockstep, max_new_tokens=1)
    assert len(rows) == 264 == sum(float(row["next", "reward"]) for row in rows)


def test_an_agent_can_show_the_prompts_image():
    model, processor = tiny_vlm("qwen3_vl")

    def agent(base_url, api_key, image):
        ask, shown = (
            asker(base_url, api_key),
            user([{"type": "image_url", "image_url": {"url": image.as_url()}}]),
        )
        ask(shown, said(ask(shown)), shown)
        ask(user("Without one."))
        return 0

    prompt = {"prompt": "Q", "image": images.FIRST}
    rows = collect(
        never_sampling_marks(model, processor),
        processor,
        Agent(agent),
        prompt=prompt,
        group_size=1,
        max_new_tokens=3,
    )
    assert [[image.source for _, image in row["images"]] for row in rows] == [
        [images.FIRST],
        [images.FIRST] * 2,
        [],
    ]
    assert continues(*rows[:2])
    images.assert_sampler_is_exact(model, processor, rows)


def replies_to(tokenizer, script, *messages, **options):
    """The rows of an agent that sends each reply back, with results for its calls, and those replies."""
    replies = []

    def agent(base_url, api_key):
        ask, history = asker(base_url, api_key), list(messages or [user("Q")])
        for _ in script:
            replies.append(reply := said(ask(*history, **options)))
            calls = reply.get("tool_calls", ())
            history += [
                reply,
                *({"role": "tool", "tool_call_id": one["id"], "content": "3"} for one in calls),
            ]
        return 0

    return play(tokenizer, [Agent(agent)], script)[0], replies


def test_a_reply_after_an_assistants_message_is_the_response_alone(tokenizer):
    earlier = {"role": "assistant", "content": "Earlier <think>"}
    rows, replies = replies_to(tokenizer, ["one", "<think>cut" + CUT_OFF, "two"], user("Q"), earlier)
    assert [one["content"] for one in replies] == ["one", "", "two"]
    assert continues(*rows[:2]) and continues(*rows[1:])


def test_white_space_is_kept_but_for_the_lines_that_follow_reasoning(tokenizer):
    rows, replies = replies_to(tokenizer, ["    x = 1\n", "<think>so</think>\n\n  Action: add\n"])
    assert [one["content"] for one in replies] == ["    x = 1\n", "  Action: add\n"]
    assert continues(*rows)


@pytest.mark.parametrize(
    ("value", "read"),
    [('"\\ud83d"', "\ufffd"), ("NaN", None), ("1e999", None), ("[" * 70 + "]" * 70, None)],
    ids=["half a pair", "nan", "infinity", "deep"],
)
def test_arguments_are_json_that_a_client_can_send_back(value, read):
    written = call("add", f'{{"b": {value}}}')
    rows, (reply, _) = replies_to(tiny_tokenizer(published("qwen3")), [written, "So."], tools=TOOLS)
    assert continues(*rows)
    if read is None:
        assert reply["content"] == written
    else:
        assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"b": read}


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"oneOf": [{"type": "string"}]}, "12", "12"),
        ({"$ref": "#/$defs/Size"}, "12", "12"),
        ({"anyOf": None, "type": [{}]}, "12", 12),
    ],
)
def test_a_bare_value_gets_the_type_that_its_schema_gives(schema, written, read):
    parameters = {"properties": {"a": schema}, "$defs": {"Size": {"enum": ["12", "14"]}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    text = f"<tool_call>\n<function=add>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    _, (reply,) = replies_to(tiny_tokenizer(published("qwen3_coder")), [text], tools=tools)
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"a": read}


def test_the_length_penalty_is_added_to_an_agents_number(tokenizer):
    def agent(base_url, api_key):
        asker(base_url, api_key)(user("Q"))
        return 1

    ((row,),) = play(
        tokenizer, [Agent(agent), Reward(lambda response: None, length_penalty=(2, 10))], ["abc"]
    )
    assert rewards([row]) == [0.75] and row["next", "reward_parts", "length_penalty"] == -0.25


@pytest.mark.parametrize("returned", [None, "its own text"])
def test_a_reward_for_verl_gets_the_returned_text_or_else_the_last_branch(tokenizer, returned):
    seen = []

    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        ask(user("A side call that is long"))
        ask(user("Q"), said(ask(user("Q"), n=2)), user("And?"))
        return returned

    def reward(data_source, solution_str, ground_truth, extra_info):
        seen.append((solution_str, extra_info["num_turns"]))
        return 0

    play(tokenizer, [Agent(agent), Reward(reward)], ["side", "one", "two", "three"])
    assert seen == [(returned or "one\nuser\nAnd?\nassistant\nthree", 4)]


def test_no_key_outlives_a_reset_that_fails_or_an_env_that_is_dropped(tokenizer):
    def agent(base_url, api_key, column):
        asker(base_url, api_key)(user("Q"))

    def env_of(*prompts):
        base = LLMEnv(list(prompts), tokenizer, prompts_per_batch=len(prompts), shuffle=False)
        return TransformedEnv(base, Agent(agent))

    endpoints, good = _server_on("127.0.0.1").endpoints, {"prompt": "Q", "column": 1}
    before, env = set(endpoints), env_of(good, {"prompt": "Q"})
    with pytest.raises(TypeError, match="asks for 'column'"):
        env.reset()
    assert set(endpoints) <= before
    (env := env_of(good)).reset()
    assert len(set(endpoints) - before) == 1
    del env
    gc.collect()
    assert set(endpoints) <= before


def test_the_stock_collector_resets_some_episodes_while_others_go_on(model, tokenizer):
    def agent(base_url, api_key, answer):
        for _ in range(int(answer)):
            asker(base_url, api_key)(user(answer))
        return int(answer)

    prompts = [{"prompt": "Q", "answer": count} for count in "130"]
    env = TransformedEnv(LLMEnv(prompts, tokenizer, prompts_per_batch=2, shuffle=False), Agent(agent))
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=3, ignore_eos=True)
    collector = Collector(env, policy, frames_per_batch=10, total_frames=10, use_buffers=False)
    rows = rows_of(next(iter(collector)))
    collector.shutdown()
    assert {row["answer"] for row in rows if row["next", "done"]} == set("130")
    for row in rows:
        count = int(row["answer"])
        is_last = int(row["turn"]) == max(0, count - 1)
        assert (bool(row["next", "done"]), rewards([row])) == (is_last, [count * is_last])
        assert (bool(row["trained"]), len(row["tokens", "response"])) == ((True, 3) if count else (False, 1))


def test_an_async_agent_that_blocks_its_loop_is_warned_of(tokenizer, monkeypatch):
    monkeypatch.setattr(runs, "_BLOCKED_SECONDS", 0, raising=False)
    warned = threading.Event()

    async def agent(base_url, api_key):
        warned.wait(3)
        return 0

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "use AsyncOpenAI" in str(message) and warned.set()
        play(tokenizer, [Agent(agent)], ["a"])
    assert warned.is_set()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("stop", "END"),
        ("stop", torch.tensor(True)),
        ("max_new_tokens", torch.tensor(-1)),
        ("trained", torch.tensor(0)),
    ],
)
def test_a_row_key_that_has_another_meaning_is_refused_by_name(model, tokenizer, key, value):
    batch = LLMEnv(["Q"], tokenizer).reset()
    batch[0][key], batch[0]["advantage"] = value, torch.ones(1, 1)
    with pytest.raises(ValueError, match=f"a row's '{key}'"):
        GRPOLoss(model).backward(TransformersPolicy(model, tokenizer, max_new_tokens=2)(batch))


def test_a_text_that_cannot_fit_is_refused_without_being_tokenised(monkeypatch):
    codes, lengths, tokenize = [], [], ChatEncoder.tokenize

    def counting(self, text, **options):
        lengths.append(len(text))
        return tokenize(self, text, **options)

    def agent(base_url, api_key):
        ask = asker(base_url, api_key)
        try:
            ask(user("x" * 100_000))
        except openai.BadRequestError as error:
            codes.append(error.code)
        ask(user("Q"), {"role": "assistant", "content": "<think>" + "x" * 10_000 + "</think>A"}, user("So?"))
        return 1

    monkeypatch.setattr(ChatEncoder, "tokenize", counting)
    (rows,) = play(tiny_tokenizer(published("qwen3")), [Agent(agent, max_context_tokens=100)], ["a"])
    assert codes == ["context_length_exceeded"] and rewards(rows) == [1] and max(lengths) < 1000
