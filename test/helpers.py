"""Tiny models, rows, and the plain references that results are checked against."""

import json
import random
from pathlib import Path

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|bos|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
VOCABULARY = 260
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_WINDOWED = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {**_SIZES, "tie_word_embeddings": True},
    "qwen3": {**_SIZES, "head_dim": 16},
    "gemma2": {**_SIZES, **_WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    # The window is longer than the probe's rows.
    "gemma3_text": {**_SIZES, **_WINDOWED, "sliding_window": 11},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "qwen3_moe": {**_SIZES, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {**_SIZES, **_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {**_SIZES, "logits_scaling": 3.0},
    "phi": _SIZES,
    "lfm2": {**_SIZES, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        **_SIZES,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        "layer_types": ["linear_attention", "full_attention"],
    },
    "granitemoehybrid": {
        **_SIZES,
        **dict.fromkeys(["mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_chunk_size"], 8),
        **{"num_local_experts": 4, "shared_intermediate_size": 16, "layer_types": ["mamba", "attention"]},
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "openai-gpt": {"n_embd": 32, "n_layer": 2, "n_head": 4},
}
PADDED = {"bloom", "openai-gpt"}
HYBRIDS = {"lfm2", "qwen3_5_text", "granitemoehybrid"}


def tiny_model(name="llama", seed=0, **overrides):
    """Large initial weights make the output depend strongly on the context."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": EOS, "pad_token_id": EOS}
    settings = {**ARCHITECTURES.get(name, _SIZES), **tokens, "initializer_range": 0.2, **overrides}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(name, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token a byte, and one merge: "he". The pad token is the stop token."""
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "he"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("h", "e")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    specials = {"bos_token": "<|bos|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **specials)


def fixed_logits_model(logits):
    """A model that gives these logits, from token 3 on, whatever the context. Other tokens are ruled out."""
    model = tiny_model("phi")
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.lm_head.bias.fill_(-1e4)
        model.lm_head.bias[3 : 3 + len(logits)] = torch.tensor(logits)
    return model


def row(prompt, response=None, **others):
    result = TensorDict({("tokens", "prompt"): torch.tensor(prompt, dtype=torch.long)})
    if response is not None:
        result["tokens", "response"] = torch.tensor(response, dtype=torch.long)
    for key, value in others.items():
        if key in ("log_probs", "ref_log_probs"):
            result[key, "response"] = torch.as_tensor(value)
        elif key in ("reward", "done", "truncated"):
            result["next", key] = torch.tensor([[float(value)]] if key == "reward" else [value])
        else:
            result[key] = torch.as_tensor(value)
    return result


def stack(rows):
    return LazyStackedTensorDict(*rows)


def random_tree_rows(rng, count, vocabulary=VOCABULARY):
    """Each row branches off an earlier one at any point, repeats it, continues it, or starts afresh."""
    sequences, rows = [[]], []
    for _ in range(count):
        parent = rng.choice(sequences)
        kept = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        fresh = rng.randint(0 if len(kept) > 1 else 2, 14)
        sequence = (kept + [rng.randrange(3, vocabulary) for _ in range(fresh)])[:60]
        cut = rng.randint(1, len(sequence) - 1)
        sequences.append(sequence)
        rows.append(row(sequence[:cut], sequence[cut:], temperature=rng.choice([1.0, 0.7])))
    return rows


def plain_distribution(model, row):
    """[response tokens, vocabulary] log-probs, from an ordinary forward pass over this row alone."""
    prompt, response = row["tokens", "prompt"], row["tokens", "response"]
    ids = torch.cat([prompt, response])[None].to(model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.double() / (float(row.get("temperature", 1.0)) or 1.0)).log_softmax(-1)


def plain_log_probs(model, row):
    response = row["tokens", "response"].to(model.device)
    return plain_distribution(model, row).gather(1, response[:, None]).squeeze(1)


def plain_entropy(model, row):
    log_probs = plain_distribution(model, row)
    return -(log_probs.exp() * log_probs).sum(-1)


def take_gradient(model):
    """The accumulated gradient as one vector, which is then cleared."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts]).double()


def relative_error(value, expected):
    assert expected.norm() > 0
    return float((value - expected).norm() / expected.norm())


def assert_sampler_is_exact(model, batch):
    with torch.no_grad():
        for sampled in batch.unbind(0):
            expected = plain_log_probs(model, sampled).float().cpu()
            torch.testing.assert_close(sampled["log_probs", "response"], expected, atol=1e-4, rtol=0)


def assert_scorer_is_exact(model, rows, **limits):
    from torchrl_llm import compute_log_probs

    scores = torch.cat(compute_log_probs(model, stack(rows), **limits))
    weights = torch.randn(len(scores), generator=torch.Generator().manual_seed(0)).to(scores.device)
    (scores * weights).sum().backward()
    gradient = take_gradient(model)
    expected = torch.cat([plain_log_probs(model, one) for one in rows])
    (expected * weights).sum().backward()
    torch.testing.assert_close(scores, expected.float(), atol=1e-4, rtol=0)
    assert relative_error(gradient, take_gradient(model)) < 1e-4


class TokenCounter:
    """Records how many tokens enter the model in each pass, after the one-off probe."""

    def __init__(self, model):
        from torchrl_llm import compute_log_probs

        with torch.no_grad():
            compute_log_probs(model, row([3], [4]))
        self.passes = []
        model.get_input_embeddings().register_forward_pre_hook(
            lambda module, inputs: self.passes.append(inputs[0].numel())
        )


class TensorSizes(TorchDispatchMode):
    """The sizes of all tensors that operations create, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.sizes += [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


def groups(count, size=4, prompt=20, response=6):
    def tokens(length):
        return [rng.randrange(3, 260) for _ in range(length)]

    rng = random.Random(0)
    prompts = [[3 + group, *tokens(prompt - 1)] for group in range(count)]
    return [row(one, [3 + sample, *tokens(response - 1)]) for one in prompts for sample in range(size)]


def limit_memory(model, tokens, where):
    """Passes of more tokens than this run out of memory, between the model's first two layers."""

    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    def check(module, inputs, states):
        if states[..., 0].numel() > tokens:
            fail() if where == "forward" else states.requires_grad and states.register_hook(fail)

    layers = next(one for one in model.modules() if isinstance(one, torch.nn.ModuleList))
    return layers[0].mlp.register_forward_hook(check)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is not beside the checkout")
    return path


def read_lines(file):
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
