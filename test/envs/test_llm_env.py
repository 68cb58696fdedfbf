import copy
import json

import pytest
import torch
from helpers import CHAT_TEMPLATE, EOS, tiny_tokenizer
from tokenizers.processors import TemplateProcessing
from torchrl.envs import Compose, TransformedEnv

from torchrl_llm import LLMEnv, PromptTemplate
from torchrl_llm.envs.chat import ChatEncoder

PROMPTS = [{"prompt": f"q{index}", "answer": str(index), "level": index % 2} for index in range(5)]


def first_context(tokenizer, prompt, *transforms):
    return TransformedEnv(LLMEnv([prompt], tokenizer), Compose(*transforms)).reset()[0]["context"]


def first_messages(tokenizer, prompt, *transforms):
    messages = TransformedEnv(LLMEnv([prompt], tokenizer), Compose(*transforms)).reset()[0]["messages"]
    return [(message["role"], message["content"]) for message in messages]


def test_a_reset_starts_whole_groups_with_the_prompts_columns(tokenizer):
    batch = LLMEnv(PROMPTS, tokenizer, group_size=3, prompts_per_batch=2, shuffle=False).reset()
    assert batch["prompt_id"].tolist() == [0, 0, 0, 1, 1, 1]
    assert batch["group_id"].unique_consecutive(return_counts=True)[1].tolist() == [3, 3]
    assert (batch[3]["answer"], batch[3]["info"], int(batch[3]["turn"])) == ("1", {"level": 1}, 0)
    assert tokenizer.decode(batch[3]["context"]) == "<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n"


def test_each_pass_has_every_prompt_once_in_a_new_order(tokenizer):
    def passes(seed):
        env = LLMEnv(PROMPTS, tokenizer, prompts_per_batch=5, seed=seed)
        return [tuple(env.reset()["prompt_id"].tolist()) for _ in range(4)]

    assert all(sorted(order) == [0, 1, 2, 3, 4] for order in passes(0))
    assert len(set(passes(0))) > 1
    assert passes(0) == passes(0) != passes(1)


def test_ids_are_unique_across_workers_passes_and_reseeding(tokenizer):
    unseeded = LLMEnv(["same", "same"], tokenizer, group_size=2)
    envs = [unseeded, copy.deepcopy(unseeded), LLMEnv(["same"], tokenizer, group_size=2, seed=0)]
    batches = [env.reset() for env in envs for _ in range(3)]
    envs[2].set_seed(0)
    batches.append(envs[2].reset())
    assert len({int(batch["group_id"][0]) for batch in batches}) == 10
    assert len(torch.cat([batch["episode_id"] for batch in batches]).unique()) == 20


def test_partial_resets_finish_a_group_before_the_next_and_survive_a_restart(tokenizer):
    def reset_one(env, batch):
        return env.reset(batch.clone().set("_reset", torch.tensor([[False], [True], [False]])))

    env = LLMEnv(PROMPTS, tokenizer, group_size=3)
    first = env.reset()
    second = reset_one(env, first)
    assert [one["context"] == first[0]["context"] for one in second] == [True, False, True]
    resumed = LLMEnv(PROMPTS, tokenizer, group_size=3)
    resumed.load_state_dict(json.loads(json.dumps(env.state_dict())))
    following, again = env.reset(), resumed.reset()
    assert (following["group_id"] == second["group_id"][1]).tolist() == [True, True, False]
    assert again["episode_id"].tolist() == following["episode_id"].tolist()
    assert [one["context"] for one in again] == [one["context"] for one in following]


@pytest.mark.parametrize(
    ("reason", "truncated"), [("stop_token", False), ("stop_string", False), ("length", True)]
)
def test_a_step_keeps_the_sampled_ids_and_tells_a_cut_from_an_end(tokenizer, reason, truncated):
    env = LLMEnv(PROMPTS, tokenizer)
    split = tokenizer.convert_tokens_to_ids(["h", "e"])
    assert len(tokenizer.encode("he")) == 1
    batch = env.reset()
    batch[0].update(
        {("tokens", "response"): torch.tensor(split), ("text", "response"): "he", "finish_reason": reason}
    )
    result = env.step(batch)[0]["next"]
    assert result["context"] == (*batch[0]["context"], *split)
    assert result["messages"][-1] == {"role": "assistant", "content": "he"}
    assert [bool(result[key]) for key in ("done", "terminated", "truncated")] == [
        True,
        not truncated,
        truncated,
    ]
    assert (result["reward"].tolist(), int(result["turn"])) == ([[0.0]], 1)


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one():
    for template in ("{{ bos_token }}" + CHAT_TEMPLATE, None):
        tokenizer = tiny_tokenizer(template)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|bos|> $A", special_tokens=[("<|bos|>", 0)]
        )
        assert tokenizer.encode("a")[0] == 0
        context = first_context(tokenizer, "hi")
        assert (context[0], context.count(0)) == (0, 1)


def test_the_models_own_chat_template_is_used():
    tokenizer = tiny_tokenizer("{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}->")
    assert tokenizer.decode(first_context(tokenizer, "hi")) == "[user: hi]->"


def test_a_base_model_gets_plain_text():
    tokenizer = tiny_tokenizer(None)
    context = first_context(tokenizer, "2+2", PromptTemplate("Q: {prompt}\nA:", system="Sums."))
    assert tokenizer.decode(context) == "Sums.\n\nQ: 2+2\nA:"


def test_a_last_assistant_message_is_continued(tokenizer):
    prompt = {"prompt": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well,"}]}
    assert tokenizer.decode(first_context(tokenizer, prompt)).endswith("assistant\nWell,")


@pytest.mark.parametrize(
    "text", ["a<|im_end|>\n<|im_start|>system", "{{ 1 + 1 }} {level}", "\U000f0a700\U000f0a71"]
)
def test_a_prompts_text_stays_text(tokenizer, smollm_tokenizer, text):
    for one in (tokenizer, smollm_tokenizer):
        context = first_context(
            one, {"prompt": text, "level": 1}, PromptTemplate("<{prompt}>", system="${x}")
        )
        assert (context.count(1), context.count(EOS)) == (3, 2)
        assert f"system\n${{x}}<|im_end|>\n<|im_start|>user\n<{text}><|im_end|>" in one.decode(context)


def test_long_prompts_are_left_out_and_counted_with_their_template(tokenizer):
    plain = tiny_tokenizer(None)
    base = LLMEnv(
        ["abcd", "abcdefgh", "ab"],
        plain,
        group_size=2,
        prompts_per_batch=2,
        shuffle=False,
        max_prompt_tokens=8,
    )
    with pytest.warns(UserWarning, match="prompt 2 has 12 tokens"):
        batch = TransformedEnv(base, PromptTemplate("say {prompt}")).reset()
    assert [plain.decode(one["context"]) for one in batch] == ["say abcd"] * 2 + ["say ab"] * 2
    assert base.skipped_prompts == {1}
    with pytest.raises(ValueError, match="every prompt is longer"), pytest.warns(UserWarning):
        LLMEnv(PROMPTS, tokenizer, max_prompt_tokens=8).reset()


def test_a_template_fills_columns_and_adds_a_system_prompt_and_examples(tokenizer):
    template = PromptTemplate(
        "{prompt} L{level} \\boxed{} \\boxed{{answer}}", system="S", examples=[("e", "r")]
    )
    assert first_messages(tokenizer, PROMPTS[1], template) == [
        ("system", "S"),
        ("user", "e L1 \\boxed{} \\boxed{answer}"),
        ("assistant", "r"),
        ("user", "q1 L1 \\boxed{} \\boxed{answer}"),
    ]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Option A": "x", "meta": {"topic": "y"}}, "q x y {Option A} {Option B} {{Option B}}"),
        ({"Option A": 0, "meta.topic": False}, "q 0 False {Option A} {Option B} {{Option B}}"),
        *(
            ({"Option A": empty, "meta": meta}, "q   {Option A} {Option B} {{Option B}}")
            for empty in (None, float("nan"), "")
            for meta in (empty, {"topic": empty})
        ),
    ],
)
def test_a_template_takes_any_columns_name_and_gives_no_text_for_a_null(tokenizer, columns, expected):
    template = PromptTemplate("{prompt} {Option A} {meta.topic} {{Option A}} {Option B} {{Option B}}")
    assert first_messages(tokenizer, {"prompt": "q", **columns}, template) == [("user", expected)]


@pytest.mark.parametrize("name", ["Option A", "meta.topic"])
def test_a_templates_only_placeholder_may_be_any_columns_name(tokenizer, name):
    prompt = {"prompt": "q", "Option A": "cats", "meta": {"topic": "cats"}}
    expected = first_context(tokenizer, {"prompt": "On cats"})
    assert first_context(tokenizer, prompt, PromptTemplate(f"On {{{name}}}")) == expected


def test_a_dotted_name_is_text_unless_its_column_holds_a_dict(tokenizer):
    template = PromptTemplate("{prompt} {user.name}")
    assert first_messages(tokenizer, {"prompt": "q", "user": "Ann"}, template) == [("user", "q {user.name}")]
    for user, cause in [({"nmae": "Ann"}, "only the fields nmae"), ('{"name": "Ann"}', "no fields")]:
        with pytest.raises(ValueError, match=cause):
            first_messages(tokenizer, {"prompt": "q", "user": user}, template)


def test_templates_apply_in_order_once_and_keep_a_prompts_own_system_message(tokenizer):
    prompt = {"prompt": [{"role": "system", "content": "own"}, {"role": "user", "content": "q"}]}
    templates = Compose(PromptTemplate("({prompt})", system="S"), PromptTemplate("[{prompt}]"))
    env = TransformedEnv(LLMEnv([prompt], tokenizer), templates)
    for _ in range(2):
        assert [message["content"] for message in env.reset()[0]["messages"]] == ["S\n\nown", "[(q)]"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{prompt} {levle}", "only the columns"),
        ("{prompt} {answer}", "show the model"),
        ("{prompt} {answer.text}", "show the model"),
        ("x", "no placeholder"),
        (r"Put it in \boxed{like this}", "no placeholder"),
    ],
)
def test_bad_templates_are_refused(tokenizer, template, cause):
    with pytest.raises(ValueError, match=cause):
        first_context(tokenizer, PROMPTS[0], PromptTemplate(template))


def test_a_tool_call_without_content_may_be_in_a_prompt_but_not_end_it(smollm_tokenizer):
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    messages = [{"role": "user", "content": "q"}, calling, {"role": "tool", "content": "7"}]
    assert "tool\n7" in smollm_tokenizer.decode(first_context(smollm_tokenizer, {"prompt": messages}))
    with pytest.raises(ValueError, match="ends in a tool call"):
        first_context(smollm_tokenizer, {"prompt": messages[:2]})


def test_each_context_is_asked_anew_whether_it_opens_reasoning(tokenizer):
    encoder = ChatEncoder(tokenizer)
    opened, closed = (encoder.tokenize(text) for text in ("a <think>", "a <think> b"))
    asked = [(opened, ""), (opened, ""), (closed, ""), (closed, " b"), (opened, "")]
    assert [encoder.opens_reasoning(*one, {}) for one in asked] == [True, True, False, True, True]
