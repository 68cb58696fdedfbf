"""Rows join and leave at random, and every step's logits are compared with a plain forward pass."""

import copy
import random

import pytest
import torch
from helpers import ARCHITECTURES, HYBRIDS, PADDED, tiny_model

from torchrl_llm import use_mixed_precision
from torchrl_llm.modules.attention.tree import DistinctTokens
from torchrl_llm.modules.capabilities import compare_logits, find_capabilities
from torchrl_llm.modules.decoding import paged, pages, pool, prefill, steps
from torchrl_llm.modules.decoding.decoder import Row
from torchrl_llm.modules.decoding.plain import CacheDecoder, cache_in
from torchrl_llm.modules.decoding.recurrent import RecurrentDecoder, RestartingDecoder
from torchrl_llm.modules.model.head import Head
from torchrl_llm.modules.model.patching import patched


@pytest.fixture
def small_pages(monkeypatch):
    for module in (paged, pages, pool, prefill, steps):
        monkeypatch.setattr(module, "PAGE", 4)


def random_context(rng, earlier):
    """It repeats an earlier sequence, branches off it, continues it, or is new. Few ids make many ties."""
    parent = rng.choice(earlier[-8:])
    kept = parent[: rng.choice([len(parent), len(parent), rng.randint(0, len(parent))])][:30]
    return (*kept, *rng.choices([3, 4, 99], k=rng.choice([0, 1, 2, 9]) if kept else rng.randint(1, 9)))


@torch.no_grad()
def exercise(model, decoder, seed, steps=30, joins=0.3, lengths=(1, 11)):
    rng, earlier, plain = random.Random(seed), [()], copy.deepcopy(model).cpu()
    for _ in range(steps):
        joining = []
        while not (decoder.rows or joining) or (
            len(decoder.rows) + len(joining) < 9 and rng.random() < joins
        ):
            earlier.append(context := random_context(rng, earlier))
            joining += [Row(context, rng.randint(*lengths)) for _ in range(rng.choice([1, 1, 2, 5]))]
        for row in joining:
            row.may_go_on = seed != 3
        if rng.random() < joins / 6:
            decoder.forget()
        tokens = torch.tensor([row.tokens[-1] for row in decoder.rows], dtype=torch.long)
        with patched(model, packed=decoder.is_packed):
            logits = decoder.advance(tokens.to(decoder.device), joining).cpu()
        sequences = [(*row.context, *row.tokens) for row in decoder.rows]
        longest = max(map(len, sequences))
        expected = plain(
            torch.tensor([one + (3,) * (longest - len(one)) for one in sequences]), use_cache=False
        ).logits
        expected = torch.stack([own[len(one) - 1] for own, one in zip(expected, sequences, strict=True)])
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        for row in decoder.rows:
            row.tokens.append(rng.choice([3, 4, 99]))
        if ended := [
            row for row in decoder.rows if len(row.tokens) == row.max_new_tokens or rng.random() < joins / 10
        ]:
            earlier += [(*row.context, *row.tokens) for row in ended]
            decoder.leave(ended)


def decoder_of(model, kind=None, most_tokens=None):
    found = find_capabilities(model)
    return (kind or found.decoder)(model, Head(model, found.logit_map), most_tokens)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_schedule_is_exact_on_the_decoder_that_is_meant_for_the_model(name, small_pages):
    decoder = decoder_of(model := tiny_model(name))
    assert decoder.is_packed == (name not in PADDED)
    assert (type(decoder) is RecurrentDecoder) == (name in HYBRIDS)
    exercise(model, decoder, name, steps=16)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.sweep)], ids=str)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize(("name", "kind"), [("gemma2", None), ("lfm2", None), ("lfm2", RestartingDecoder)])
def test_eviction_and_rounded_shapes_are_exact(name, kind, is_static, seeds, small_pages):
    model = tiny_model(name)
    for seed in seeds:
        decoder = decoder_of(model, kind, most_tokens=[1, None, 60][seed % 3])
        decoder._is_static, decoder._idle_bytes = is_static, [1 << 30, 2000][seed % 2]
        exercise(model, decoder, seed)
        decoder.leave(decoder.rows)
        assert decoder._tree.idle.keys() == decoder._tree.pages.keys()
        decoder.forget()
        assert not decoder._tree.pages


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_model_that_cannot_go_on_from_a_state_is_found_out_in_bf16_too(is_mixed):
    """Small weights hide the fault from a comparison of logits. Large ones show whether it is there."""
    subtle, model = tiny_model("mamba", initializer_range=0.02), tiny_model("mamba", initializer_range=1.0)
    decoder = decoder_of(use_mixed_precision(subtle) if is_mixed else subtle)
    with torch.no_grad():
        tokens = torch.arange(3, 11)[None]
        continued = model(tokens[:, 4:], **dict([cache_in(model(tokens[:, :4], use_cache=True))])).logits
        goes_on = torch.allclose(continued, model(tokens).logits[:, 4:], atol=1e-3)
    assert type(decoder) is (RecurrentDecoder if goes_on else RestartingDecoder)


@pytest.mark.parametrize("error", [0.0, 0.01])
def test_the_probe_ignores_a_shift_of_all_logits_and_warns_of_any_other_error(
    model, error, monkeypatch, caplog
):
    advance = paged.PagedDecoder.advance
    monkeypatch.setattr(
        paged.PagedDecoder, "advance", lambda *arguments: advance(*arguments) * (1 + error) + 0.5
    )
    assert find_capabilities(model).decoder is (CacheDecoder if error else paged.PagedDecoder)
    assert ("each prompt in a batch of its own" in caplog.text) == bool(error)


def test_a_shift_of_many_tokens_logits_still_counts_as_an_error():
    logits = torch.randn(8, 260, generator=torch.Generator().manual_seed(0))
    with pytest.raises(Exception, match=r"differ by 0\.5"):
        compare_logits(logits + 0.5, logits, 0.1)


def test_distinct_tokens_are_the_distinct_prefixes():
    rng, counter, held = random.Random(0), DistinctTokens(), []
    for _ in range(300):
        if held and rng.random() < 0.4:
            counter.remove(held.pop(rng.randrange(len(held))))
        else:
            held.append(random_context(rng, held or [()]))
            counter.add(held[-1])
        assert counter.total == len({one[: end + 1] for one in held for end in range(len(one))})
