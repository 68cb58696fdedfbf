"""Each option for memory and precision, together with shared prefixes."""

import copy
import random
import weakref

import pytest
import torch
from helpers import (
    TokenCounter,
    assert_sampler_is_exact,
    assert_scorer_is_exact,
    random_tree_rows,
    relative_error,
    row,
    stack,
    take_gradient,
    tiny_model,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from torchrl_llm import TransformersPolicy, compute_log_probs, use_cpu_kernels, use_mixed_precision
from torchrl_llm.modules.capabilities import find_capabilities
from torchrl_llm.modules.model.casting import autocast_weights
from torchrl_llm.modules.model.weights import checkpoint_weights, write_checkpoint
from torchrl_llm.trainers import load_config, parts
from torchrl_llm.trainers.runs.export import save_model

LORA = "lora.enabled=true lora.rank=4"
FOUR_BIT = f"{LORA} model.load_in_4bit=true"
GROUP = [row(list(range(3, 23)), [30 + sample, 40, 41]) for sample in range(4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    # Weights that bf16 holds exactly, so that both precisions quantise them alike.
    tiny_model(hidden_size=64, intermediate_size=128).bfloat16().float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, settings):
    config = load_config([f"model.name={folder}", *settings.split()])
    model = parts.load_model(config)[0].eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # It starts at zero, where an adapter could be lost unnoticed.
                parameter.normal_(std=0.02)
    return config, model


def gradient_of(model, rows):
    torch.cat(compute_log_probs(model, stack(rows))).sum().backward()
    return take_gradient(model)


@pytest.mark.parametrize("checkpointing", ["false", "true"])
@pytest.mark.parametrize("settings", ["", LORA, f"{LORA} lora.targets=[q_proj]", FOUR_BIT])
def test_fp32_options_are_exact_on_the_shared_path(folder, tokenizer, settings, checkpointing):
    _, model = load(folder, f"{settings} model.activation_checkpointing={checkpointing}")
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=6, seed=0)
    assert_sampler_is_exact(model, policy(stack([row([5, 6, 7]), row([5, 6, 7]), row([8])])))
    assert_scorer_is_exact(model, random_tree_rows(random.Random(0), 8))

    counter, calls = TokenCounter(model), []
    next(
        module for name, module in model.named_modules() if name.endswith("1.input_layernorm")
    ).register_forward_hook(lambda *_: calls.append(1))
    gradient_of(model, GROUP)
    assert (counter.passes, len(calls)) == ([20 + 4 * 2], 2 if checkpointing == "true" else 1)


@pytest.mark.parametrize("settings", ["", "model.activation_checkpointing=true", LORA, FOUR_BIT])
def test_bf16_computes_in_bf16_and_trains_fp32_weights(folder, tokenizer, settings):
    (_, exact), (_, model) = (load(folder, f"{settings} model.precision={name}") for name in ("fp32", "bf16"))
    counter, dtypes = TokenCounter(model), set()
    next(module for name, module in model.named_modules() if name.endswith("0.mlp")).register_forward_hook(
        lambda module, inputs, output: dtypes.add(output.dtype)
    )
    assert 1e-4 < relative_error(gradient_of(model, GROUP), gradient_of(exact, GROUP)) < 0.15
    assert counter.passes == [20 + 4 * 2]
    batch = TransformersPolicy(model, tokenizer, max_new_tokens=8, seed=0)(stack([row([5, 6, 7])]))
    (scored,) = compute_log_probs(model, batch)
    assert (scored - batch[0]["log_probs", "response"]).abs().mean() < 0.1
    assert (dtypes, scored.dtype) == ({torch.bfloat16}, torch.float32)
    assert {parameter.dtype for parameter in model.parameters() if parameter.requires_grad} == {torch.float32}


def test_in_mixed_precision_small_updates_and_small_gaps_survive():
    model = use_mixed_precision(tiny_model("phi"))
    with torch.no_grad():
        model.lm_head.weight[3:5] = 0
        model.lm_head.bias[3:5] = torch.tensor([20.0, 20.05])
    low, high = compute_log_probs(copy.deepcopy(model), stack([row([9], [3]), row([9], [4])]))
    assert (high - low).item() == pytest.approx(0.05, abs=1e-4)

    weight = model.model.final_layernorm.weight
    optimizer = torch.optim.SGD([weight], lr=1e-4)
    for _ in range(100):
        compute_log_probs(model, row([9], [3]))[0].sum().backward()
        weight.grad.fill_(1)
        optimizer.step()
    assert weight[0].item() == pytest.approx(0.99, abs=1e-4)


class Watch(TorchDispatchMode):
    """Notes the dtypes of grouped products, and the bf16 casts of a model's weights."""

    def __init__(self, model):
        super().__init__()
        self.weights = {one.data_ptr() for one in model.parameters()}
        self.grouped, self.casts, self.most_alive = [], [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if "grouped_mm" in str(operation):
            self.grouped.append(result.dtype)
        if operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in self.weights:
            self.casts.append(weakref.ref(result.untyped_storage()))
            self.most_alive = max(self.most_alive, sum(one() is not None for one in self.casts))
        return result


@pytest.mark.parametrize("checkpointing", [False, True])
def test_experts_multiply_in_bf16_in_the_sampler_and_the_learner(tokenizer, checkpointing):
    # Every token goes to every expert, so that rounding cannot change a route.
    exact = tiny_model("qwen3_moe", initializer_range=0.05, num_experts=4, num_experts_per_tok=4)
    model = use_mixed_precision(copy.deepcopy(exact))
    if checkpointing:
        model.gradient_checkpointing_enable()
    with Watch(model) as sampling:
        batch = TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)(stack([row([5, 6, 7])]))
    with Watch(model) as training:
        (scored,) = compute_log_probs(model, batch)
        scored.sum().backward()
    assert set(sampling.grouped) == set(training.grouped) == {torch.bfloat16}
    assert (scored - batch[0]["log_probs", "response"]).abs().max() < 0.02
    compute_log_probs(exact, batch)[0].sum().backward()
    ours, expected = (one.model.layers[0].mlp.experts.gate_up_proj for one in (model, exact))
    assert ours.dtype == ours.grad.dtype == torch.float32
    assert 1e-4 < relative_error(ours.grad, expected.grad) < 0.05


@pytest.mark.parametrize(("route", "heads"), [("torch", 0), ("native", 1)])
def test_a_checkpointed_learner_keeps_no_bf16_copy_and_a_sampler_casts_once(tokenizer, route, heads):
    model = use_mixed_precision(tiny_model("qwen3_moe", num_hidden_layers=4))
    use_cpu_kernels(model, f"auto/bf16_decode:{route}")
    model.gradient_checkpointing_enable()
    find_capabilities(model), autocast_weights(model)  # Both try the model once.
    matrices = sum(one.ndim > 1 for one in model.model.layers.parameters())
    with Watch(model) as training:
        gradient_of(model, GROUP)
    assert 0 < training.most_alive <= matrices / 4
    with Watch(model) as sampling:
        TransformersPolicy(model, tokenizer, max_new_tokens=4, ignore_eos=True)(stack([row([5, 6, 7])]))
    assert len(sampling.casts) == matrices + heads


def test_compiled_layers_are_exact_and_compile_for_no_further_batch(folder, tokenizer, monkeypatch):
    # Finding the CPU's vector instructions, and compiling for them, would take most of the time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    torch.compiler.reset()
    (_, plain), (_, model) = load(folder, ""), load(folder, "model.compile=true")
    assert find_capabilities(model).packed
    graphs = torch._dynamo.utils.counters["stats"]
    for seed in range(3):
        compiled_before = graphs["unique_graphs"]
        rows = random_tree_rows(random.Random(seed), 8)
        assert relative_error(gradient_of(model, rows), gradient_of(plain, rows)) < 1e-4
        assert (graphs["unique_graphs"] > compiled_before) == (seed == 0)
    assert_sampler_is_exact(
        plain, TransformersPolicy(model, tokenizer, max_new_tokens=4, seed=0)(stack([row([5, 6]), row([7])]))
    )


def test_layers_are_compiled_under_activation_checkpointing_too(folder, monkeypatch):
    torch.compiler.reset()
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=backend, **options)
    )
    (_, plain), (_, model) = (
        load(folder, ""),
        load(folder, "model.compile=true model.activation_checkpointing=true"),
    )
    counts = []
    for seed in range(3):
        rows = random_tree_rows(random.Random(seed), 8)
        assert relative_error(gradient_of(model, rows), gradient_of(plain, rows)) < 1e-4
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[2]


def test_a_model_that_the_user_compiled_whole_is_exact(model):
    compiled, rows = torch.compile(model, backend="aot_eager"), random_tree_rows(random.Random(0), 8)
    assert find_capabilities(compiled).packed
    assert relative_error(gradient_of(compiled, rows), gradient_of(model, rows)) < 1e-5


@pytest.mark.parametrize("settings", [LORA, f"{LORA} lora.export=adapter", FOUR_BIT])
def test_an_exported_lora_model_opens_with_the_trained_outputs(folder, tmp_path, settings):
    config, model = load(folder, settings)
    before = copy.deepcopy(model.state_dict())
    save_model(config, model, tmp_path / "model")
    assert (tmp_path / "model/adapter_config.json").exists() == ("adapter" in settings)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    ids = torch.tensor([[5, 6, 7]])
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(opened(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())


def test_a_misspelt_lora_target_is_refused(folder):
    with pytest.raises(ValueError, match="'v_prj', but the model has no such layer"):
        load(folder, f"{LORA} lora.targets=[q_proj,v_prj]")


def test_wrapped_models_export_the_names_of_a_plain_checkpoint(folder):
    expected = load_file(folder / "model.safetensors")
    expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    _, adapted = load(folder, f"{LORA} lora.targets=[q_proj,lm_head]")
    _, by_layer = load(folder, "")
    by_layer.model.layers[0] = torch.compile(by_layer.model.layers[0])
    for model in (adapted, torch.compile(adapted), by_layer):
        torch.testing.assert_close(dict(checkpoint_weights(model, torch.float32)), expected, atol=0, rtol=0)


def test_a_mixture_of_experts_is_written_in_shards_as_its_checkpoint_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl_llm.modules.model.tensor_files._SHARD_BYTES", 20_000)
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "theirs")
    write_checkpoint(model, torch.float32, tmp_path / "ours")
    shards = [load_file(path) for path in (tmp_path / "ours").glob("*.safetensors")]
    assert len(shards) > 1
    ours = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(ours, load_file(tmp_path / "theirs/model.safetensors"), atol=0, rtol=0)
