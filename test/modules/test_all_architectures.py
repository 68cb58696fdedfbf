"""Every causal architecture in transformers that can be shrunk by its config is sampled, scored and saved."""

import copy
import random

import pytest
import torch
from helpers import assert_sampler_is_exact, assert_scorer_is_exact, random_tree_rows, row, stack
from modules.decoding.test_decoders import decoder_of, exercise
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torchrl_llm import GRPOLoss, TransformersPolicy, compute_log_probs
from torchrl_llm.modules.capabilities import find_capabilities
from torchrl_llm.modules.decoding.recurrent import RecurrentDecoder
from torchrl_llm.trainers import load_config
from torchrl_llm.trainers.factories.model import load_whole
from torchrl_llm.trainers.runs.export import save_model

SMALL = {
    64: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp d_inner",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_key_value_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads linear_num_key_heads "
    "linear_num_heads linear_num_value_heads num_hidden_layers n_layer n_layers num_layers decoder_layers",
    16: "head_dim moe_intermediate_size shared_expert_intermediate_size kv_lora_rank q_lora_rank v_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size global_head_dim hidden_size_per_layer_input expert_ffn_hidden_size shared_intermediate_size",
    8: "linear_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim",
    11: "sliding_window window_size attention_chunk_size attention_window_size",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts eos_token_id",
    1: "n_group num_expert_group topk_group first_k_dense_replace n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input mamba_d_ssm",
    32: "mamba_d_head",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
OFTEN_UNSET = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts"}


def shrunk(config):
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value is not None:
            settings[name] = {**value, **shrunk(getattr(config, name))}
        elif name in SIZES and (isinstance(value, int) or (value is None and name in OFTEN_UNSET)):
            settings[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = (kinds * 4)[:4]
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = 8
    if "qk_head_dim" in config.to_dict():
        settings["qk_head_dim"] = 16
    hybrids = {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attn_layer_indices": [1],
        "per_layer_config": None,
    }
    settings |= {name: value for name, value in hybrids.items() if name in config.to_dict()}
    if config.model_type in ("lfm2", "lfm2_moe"):  # By default they have only attention, or no layers.
        settings["layer_types"] = ["conv", "full_attention"] * 2
    if config.model_type == "granitemoehybrid":  # By default it has no attention.
        settings["layer_types"] = ["mamba", "attention"] * 2
    if config.model_type == "mamba2":
        settings["head_dim"] = 32
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    return settings


def build(name, as_saved=False):
    config = AutoConfig.for_model(name, **shrunk(AutoConfig.for_model(name)))
    if as_saved:  # What `shrunk` has set to None may come back from a file as its default.
        config = type(config).from_dict(config.to_diff_dict())
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 30e6:
        raise ValueError(f"{size} parameters remain")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    ids = torch.arange(3, 63)[None]
    logits = model(input_ids=ids, use_cache=False).logits
    logits.sum().backward()
    model.zero_grad()
    return model, torch.allclose(
        model(input_ids=ids[:, :5], use_cache=False).logits, logits[:, :5], atol=1e-4
    )


class Digits:
    def decode(self, tokens, **options):
        return str(tokens)


HYBRIDS = {"granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_next"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_architecture_is_exact(name, record_property):
    try:
        model, causal = build(name)
    except Exception as error:
        assert name not in HYBRIDS
        pytest.skip(f"no tiny model runs in plain transformers: {str(error)[:80]}")
    if not causal:
        record_property("path", "refused")
        with pytest.raises(ValueError, match="causal"):
            find_capabilities(model)
        return
    paths = find_capabilities(model)
    record_property("path", "padded" if not paths.packed else "hybrid" if paths.mixers else "shared")
    record_property("decoder", paths.decoder.__name__)
    assert (paths.mixers and paths.decoder is RecurrentDecoder) or name not in HYBRIDS
    record_property("chunked_head", paths.logit_map is not None)
    # With seed 0, one of Gemma 3n's ReLUs gets 3e-8, where rounding decides whether it has a gradient.
    rng = random.Random(int(name == "gemma3n_text"))
    assert_scorer_is_exact(model, random_tree_rows(rng, 8, vocabulary=128), micro_batch_size=5)
    # The prompt is kept, and the last row's pass has a single token.
    prompt = list(range(3, 43))
    assert_scorer_is_exact(
        model, [row(prompt, [50, 51, 52]), row(prompt, [53, 54]), row(prompt, [55])], micro_batch_tokens=2
    )
    model.generation_config.eos_token_id = list(range(120, 128))
    prompts = [list(range(3, 17))] * 3 + [[5, 9, 4]] * 2
    policy = TransformersPolicy(model, Digits(), max_new_tokens=14, temperature=0.7, seed=0)
    assert_sampler_is_exact(model, policy(stack(row(prompt) for prompt in prompts)))
    exercise(model, decoder_of(model), seed=0, steps=14)


# Stacked experts, a vision tower, a text model inside a larger config, and transposed layers.
QUICK = {"mixtral", "gemma3", "qwen3_5", "gpt2"}
IDS = torch.arange(20, 44).view(2, 12)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, attention_mask=torch.ones_like(IDS), use_cache=False).logits


def plain_peft_trains(folder):
    settings = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    try:
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), settings)
        model(input_ids=IDS, use_cache=False).logits.sum().backward()
    except ValueError:
        return False
    return True


def take_a_step(model):
    rows = [row([20, 21, 22], [30 + index, 40, 41], advantage=[[index - 0.5]]) for index in range(2)]
    for one in rows:
        one["log_probs", "response"] = compute_log_probs(model, one)[0].detach()
    GRPOLoss(model).backward(stack(rows))
    torch.optim.Adam([one for one in model.parameters() if one.requires_grad], lr=0.01).step()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep)
        for name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    ],
)
def test_what_is_saved_after_a_lora_step_is_what_was_trained(name, tmp_path, record_property):
    try:
        build(name, as_saved=True)[0].save_pretrained(tmp_path / "base")
        AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    except Exception as error:
        assert name not in QUICK
        pytest.skip(f"no tiny model runs and opens again in plain transformers: {str(error)[:80]}")
    merged = load_config([f"model.name={tmp_path / 'base'}", "lora.enabled=true", "lora.rank=4"])
    try:
        model = load_whole(merged, torch.device("cpu"))
        find_capabilities(model)
    except ValueError as error:
        assert name not in QUICK
        assert "causal" in str(error) or not plain_peft_trains(tmp_path / "base")
        return record_property("saved", f"refused: {error}")
    before = logits_of(model)
    take_a_step(model)
    trained = logits_of(model)
    # An export must be far closer to the trained model than the base is.
    possible = before > -1e4
    moved = (trained - before)[possible].norm()
    assert moved > 0

    save_model(merged, model, tmp_path / "merged")
    opened = {"merged": AutoModelForCausalLM.from_pretrained(tmp_path / "merged")}
    alone = copy.deepcopy(merged)
    alone.lora.export = "adapter"
    try:
        load_whole(alone, torch.device("cpu"))
    except ValueError as error:
        assert name not in QUICK and "lora.export=merged" in str(error)
        with pytest.raises(ValueError, match="not the trained one"):  # The refusal was needed.
            save_model(alone, model, tmp_path / "adapter")
    else:
        save_model(alone, model, tmp_path / "adapter")
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        opened["adapter"] = PeftModel.from_pretrained(base, tmp_path / "adapter")
        continued = load_whole(load_config([f"model.name={tmp_path / 'adapter'}"]), torch.device("cpu"))
        save_model(merged, continued, tmp_path / "whole")
        opened["whole"] = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    for form, saved in opened.items():
        assert (logits_of(saved) - trained)[possible].norm() < 2e-3 * moved, form
    record_property("saved", "exact" if "adapter" in opened else "exact merged, and refused as an adapter")
