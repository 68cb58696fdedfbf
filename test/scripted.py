"""A policy that says what it is told to, with the log-probs that a model gives to that."""

import torch
from helpers import EOS, plain_log_probs, tiny_model
from torchrl.envs import Compose, TransformedEnv

from torchrl_llm import LLMEnv, SyncLLMCollector

CUT_OFF = "[cut off]"
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    # Like Qwen3's, it removes earlier reasoning.
    "{{ message.content.split('</think>')[-1] if message.role == 'assistant' else message.content }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def scripted_policy(tokenizer, scripts, model=None):
    """`scripts[prompt][turn]` is said. The merged token "he" is spelt with two ids."""
    model = model or tiny_model()

    def policy(batch):
        for row in batch:
            text = scripts[int(row["prompt_id"])][int(row["turn"])]
            cut_off, text = text.endswith(CUT_OFF), text.removesuffix(CUT_OFF)
            ids = [token for char in text for token in tokenizer.encode(char, add_special_tokens=False)]
            row["tokens", "prompt"] = torch.tensor(row["context"])
            row["tokens", "response"] = torch.tensor(ids + [EOS] * (not cut_off))
            row["log_probs", "response"] = plain_log_probs(model, row).float()
            row["text", "response"], row["finish_reason"] = text, "length" if cut_off else "stop_token"
        return batch

    return policy


def play(tokenizer, transforms, *scripts, model=None, **options):
    """Each script's episode, as a list of rows. Every prompt is "Q", with the answer 7."""
    prompts = [{"prompt": "Q", "answer": "7"}] * len(scripts)
    env = LLMEnv(prompts, tokenizer, prompts_per_batch=len(scripts), shuffle=False, seed=0, **options)
    collector = SyncLLMCollector(
        TransformedEnv(env, Compose(*transforms)), scripted_policy(tokenizer, scripts, model)
    )
    batch = collector.next()
    collector.shutdown()
    return [[row for row in batch if row["prompt_id"] == index] for index in range(len(scripts))]


def added_text(tokenizer, before, after):
    """What the next turn sees beyond this turn's own ids, which it must begin with."""
    seen = (*before["context"], *before["tokens", "response"].tolist())
    assert after["context"][: len(seen)] == seen
    return tokenizer.decode(after["context"][len(seen) :])


def rewards(episode):
    return [round(float(row["next", "reward"]), 5) for row in episode]


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'
