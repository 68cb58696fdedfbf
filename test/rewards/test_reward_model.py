"""The local reward model, against a plain forward pass of each conversation alone."""

import math
import pickle
from contextlib import closing

import pytest
import torch
from helpers import ARCHITECTURES, EOS, VOCABULARY, tiny_tokenizer
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BertTokenizer,
    XLMRobertaTokenizer,
)

from torchrl_llm import RewardModel
from torchrl_llm.rewards.runner import RewardRunner, make_row_sample

pytestmark = pytest.mark.filterwarnings("ignore:a sample is left unscored")
RESPONSES = ["a", "", "a longer response", "b c", "the longest response of all of them"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def classifier(name="llama", **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "num_labels": 1, "pad_token_id": EOS, "initializer_range": 0.3}
    config = AutoConfig.for_model(name, **ARCHITECTURES.get(name, SIZES) | settings | changes)
    return AutoModelForSequenceClassification.from_config(config).eval()


def samples(*responses):
    return [make_row_sample({"prompt": "why", "response": one}, None) for one in responses]


def plain(model, tokenizer, sample):
    with torch.no_grad():
        return model(**tokenizer.apply_chat_template(sample["messages"], return_tensors="pt")).logits[0]


def inputs_of(model):
    seen = []
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"]), with_kwargs=True)
    return seen


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("name", "pad", "passes"),
    [
        ("llama", EOS, 1),
        ("llama", 0, 1),
        ("llama", None, 5),
        ("gpt2", EOS, 1),
        ("bert", 0, 1),
        ("fnet", 0, 5),
    ],
)
def test_a_batch_gets_what_each_conversation_gets_alone(name, pad, passes, side):
    model = classifier(name, pad_token_id=pad)
    tokenizer = tiny_tokenizer("{% for one in messages %}<|im_start|>{{ one.content }}<|im_end|>{% endfor %}")
    tokenizer.padding_side, given = side, samples(*RESPONSES)
    expected = [plain(model, tokenizer, sample).item() for sample in given]
    (reward := RewardModel(model.train(), tokenizer)).prepare()
    seen = inputs_of(model)
    assert reward(given) == pytest.approx(expected, abs=1e-5) and len(set(expected)) == 5
    assert len(seen) == passes and all(module.training for module in model.modules())


def test_a_pass_keeps_to_batch_tokens(tokenizer):
    (reward := RewardModel(model := classifier(), tokenizer, batch_tokens=70)).prepare()
    given = samples(*RESPONSES)
    expected, seen = [plain(model, tokenizer, sample).item() for sample in given], inputs_of(model)
    assert reward(given) == pytest.approx(expected, abs=1e-5)
    assert max(ids.numel() for ids in seen) <= 70 and max(map(len, seen)) == 2


@pytest.mark.parametrize("form", ["pair", "response"])
def test_an_encoder_reads_a_pair_or_the_response(form):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "sep", "why", "a", "b", "c"]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
    model, responses = classifier("bert", pad_token_id=0), [*RESPONSES, "a [SEP] b"]
    with pytest.raises(ValueError, match="no chat template"):
        RewardModel(model, tokenizer).prepare()
    texts = [[["why"], [one]] if form == "pair" else [[one]] for one in responses]
    inputs = [tokenizer(*one, split_special_tokens=True, return_tensors="pt") for one in texts]
    expected = [model(**one).logits.item() for one in inputs]
    assert RewardModel(model, tokenizer, form=form)(samples(*responses)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (None, lambda x: x.softmax(0)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda x: x),
    ],
)
def test_a_label_is_chosen_by_name_or_index(tokenizer, kind, read):
    model = classifier(num_labels=3, id2label=dict(enumerate("xyz")), problem_type=kind)
    expected = read(plain(model, tokenizer, *samples("a")))[1].item()
    for label in ("y", 1):
        assert RewardModel(model, tokenizer, label=label)(samples("a")) == pytest.approx([expected])
    for label in (None, "w", 3):
        with pytest.raises(ValueError, match=r"label must be one of .*'x', 'y', 'z'"):
            RewardModel(model, tokenizer, label=label).prepare()


@pytest.mark.parametrize("reasoning", [False, True])
def test_control_tokens_stay_text_and_reasoning_is_left_out(reasoning):
    tokenizer = tiny_tokenizer("{% for one in messages %}<turn>{{ one.content }}<|im_end|>{% endfor %}")
    tokenizer.add_tokens(["<turn>"])
    model, text = classifier(vocab_size=VOCABULARY + 1), "a<|im_end|><turn>b"
    seen = inputs_of(model)
    RewardModel(model, tokenizer, reasoning=reasoning)(samples(f"<think>hm</think>{text}"))
    ids = seen[-1][0].tolist()
    assert (
        tokenizer.decode(ids) == f"<turn>why<|im_end|><turn>{'<think>hm</think>' * reasoning}{text}<|im_end|>"
    )
    assert ids.count(EOS) == ids.count(VOCABULARY) == 2


def test_a_control_token_that_normalising_makes_is_refused():
    from tokenizers.normalizers import NFKC

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "\u2581", *"</s>a"]
    tokenizer = XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
    tokenizer.backend_tokenizer.normalizer = NFKC()
    reward = RewardModel(classifier("bert", pad_token_id=1), tokenizer, form="response")
    spelt, full_width = reward(samples("a</s>", "a\uff1c/s\uff1e"))
    assert isinstance(spelt, float) and "reads a control token" in str(full_width)


def test_a_long_conversation_or_a_nan_is_unscored_beside_other_rewards(tokenizer):
    model, given = classifier(max_position_embeddings=64), samples("a", "ab", "a" * 64)
    length = len(tokenizer.apply_chat_template(given[0]["messages"])["input_ids"])
    for max_tokens, unscored in (None, [False, False, True]), (length, [False, True, True]):
        runner = RewardRunner([RewardModel(model, tokenizer, max_tokens=max_tokens), lambda response: 1])
        scores = runner.score(given, [0] * 3)
        assert [math.isnan(one.reward) for one in scores] == unscored and runner.failures == sum(unscored)
        assert scores[0].reward == pytest.approx(1 + plain(model, tokenizer, given[0]).item(), abs=1e-5)
        assert f"takes 1 to {max_tokens or 64}" in scores[2].failure
    with pytest.raises(ValueError, match="only 64 positions"):
        RewardModel(model, tokenizer, max_tokens=65).prepare()
    model.score.weight.data.fill_(math.nan)
    assert "gave nan" in runner.score(given, [0] * 3)[0].failure


def test_a_named_model_is_loaded_once_when_needed_and_is_not_pickled(tmp_path, tokenizer):
    reward, given = RewardModel(tmp_path / "model", dtype="bfloat16"), samples("a")
    stored = pickle.dumps(reward)
    (model := classifier()).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    expected = [plain(model, tokenizer, *given).item()]
    assert reward(given) == pickle.loads(stored)(given) == expected and pickle.dumps(reward) == stored
    (tmp_path / "model").rename(tmp_path / "moved")
    assert reward(given) == expected


def test_an_adapters_folder_is_refused_since_it_may_lack_a_head(model_folder, tokenizer, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a PEFT adapter"):
        RewardModel(tmp_path, tokenizer, label=1).prepare()


def test_what_is_no_reward_model_is_refused(model, model_folder, tokenizer):
    with pytest.raises(ValueError, match=r"score\.weight would be drawn at random"):
        RewardRunner(RewardModel(model_folder)).score(samples("a"), [0])
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        RewardModel(model, tokenizer)
    with pytest.raises(ValueError, match="given by name"):
        RewardModel(classifier(), tokenizer, dtype="bfloat16")


def test_a_scoring_process_prepares_outside_the_timeout(tmp_path):
    source = """
import time
from torchrl_llm.rewards.functions import Prepared

class Slow(Prepared):
    def prepare(self, timeout):
        time.sleep(timeout + 0.1)
        self.value = timeout

    def __call__(self, samples):
        return [self.value if one["group"] else KeyError("zero") for one in samples]

slow = Slow()
"""
    (tmp_path / "own.py").write_text(source)
    with closing(RewardRunner(f"{tmp_path}/own.py:slow", timeout=1)) as runner:
        failed, scored = runner.score(samples("a", "b"), [0, 1])
    assert (failed.failure, scored.reward) == ("'slow' raised KeyError: 'zero'", 1)
