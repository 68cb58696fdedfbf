"""Inputs, statistics, terms and subclasses, against float64 formulas on plain forward passes."""

import contextlib
import copy
import functools
import random

import pytest
import torch
from helpers import (
    TokenCounter,
    plain_entropy,
    plain_log_probs,
    relative_error,
    row,
    stack,
    take_gradient,
    tiny_model,
)
from loss_cases import Squared, expected_terms, flat, make_episodes, total, uncertain_only
from peft import LoraConfig, get_peft_model
from tensordict import NonTensorData

from torchrl_llm import (
    GRPOLoss,
    ImportanceCorrection,
    LossTerm,
    compute_log_probs,
    policy_objective,
    use_cpu_kernels,
    use_mixed_precision,
)

LIMITS = [{}, {"micro_batch_size": 1}, {"micro_batch_tokens": 40, "forward_micro_batch_size": 3}]


@pytest.fixture
def episodes(model):
    return make_episodes(model, random.Random(5), 6)


def assert_gradient(model, loss, rows, expected):
    """Both ways to a gradient give that of the reference, and its value."""
    expected.backward()
    reference = take_gradient(model)
    outputs = loss.backward(stack(rows))
    assert relative_error(take_gradient(model), reference) < 1e-5
    assert total(outputs).item() == pytest.approx(expected.item(), rel=1e-4)
    assert not total(outputs).requires_grad
    total(loss(stack(rows))).backward()
    assert relative_error(take_gradient(model), reference) < 1e-5
    return outputs


def joined(rows, function):
    return torch.cat(
        [torch.as_tensor(function(one)).flatten().expand(len(one["tokens", "response"])) for one in rows]
    )


def seen_inputs(model, rows, inputs, version=None, **options):
    seen = []

    @policy_objective(inputs=inputs, per_token=True)
    def watch(log_prob, old_log_prob, advantage, **further):
        seen.append(further)
        return log_prob

    loss = GRPOLoss(model, objective=watch, **options)
    loss.policy_version = version
    seen.clear()
    loss(stack(rows))
    return {name: torch.cat([one[name] for one in seen]) for name in inputs}


def test_an_objective_gets_each_input_that_it_names(model, episodes):
    rows, reference = flat(episodes), copy.deepcopy(model)
    reference.model.norm.weight.data *= 0.5
    for number, one in enumerate(rows):
        prompt, response = (len(one["tokens", part]) for part in ("prompt", "response"))
        del one["ref_log_probs"]
        one["policy_version"], one["weight"] = torch.tensor(number % 3), torch.tensor([[number / 2]])
        one["teacher", "response"], one["marks"] = torch.rand(response), torch.rand(prompt + response) < 0.5
        one["truncated"], one["next", "truncated"] = torch.tensor([False]), torch.tensor([number % 2 == 0])
        one["deep", "down"], one["info"] = torch.arange(response) * 2, NonTensorData({"level": number})
    expected = {
        "entropy": functools.partial(plain_entropy, model),
        "ref_log_prob": functools.partial(plain_log_probs, reference),
        "sampler_log_prob": lambda one: one["log_probs", "response"],
        "position": lambda one: torch.arange(len(one["tokens", "response"])),
        "turn": lambda one: one["turn"],
        "policy_age": lambda one: 5 - one["policy_version"],
        "weight": lambda one: one["weight"],
        "teacher": lambda one: one["teacher", "response"],
        "marks": lambda one: one["marks"][len(one["tokens", "prompt"]) :],
        "truncated": lambda one: one["next", "truncated"],
        "level": lambda one: one["info"]["level"],
        "nested": lambda one: one["deep", "down"],
    }
    inputs = {name: name for name in expected} | {"nested": ("deep", "down")}
    seen = seen_inputs(model, rows, inputs, version=5, ref_model=reference)
    for name, function in expected.items():
        values = joined(rows, function)
        values = values.float() if values.is_floating_point() else values
        torch.testing.assert_close(seen[name], values, atol=1e-4, rtol=0, msg=name)
    assert [name for name in seen if seen[name].requires_grad] == ["entropy"]


def test_inputs_leave_out_the_padding_of_torchrls_layout(model):
    padded = row([0, 3, 4], [5, 6, 0], log_probs=[-1.0, -1.0, 0.0], advantage=1.0, of_response=[7, 8, 0])
    padded["masks", "all_attention_mask"] = torch.tensor([0, 1, 1, 1, 1, 0]).bool()
    padded["of_all"] = torch.arange(6)
    seen = seen_inputs(model, [padded], ("of_response", "of_all"))
    assert (seen["of_response"].tolist(), seen["of_all"].tolist()) == ([7, 8], [3, 4])


@pytest.mark.parametrize(
    ("name", "stored", "cause"),
    [
        ("entrpy", {}, "the input 'entrpy', but a row has no such key"),
        ("weight", {"weight": torch.ones(4)}, "4 values, but an input has one for the row"),
        ("level", {"info": NonTensorData({"level": "hard"})}, "must hold numbers, not 'hard'"),
        ("policy_age", {}, "set loss.policy_version"),
        ("ref_log_prob", {}, "needs a ref_model"),
    ],
)
def test_an_input_that_a_row_cannot_give_is_refused_by_name(model, name, stored, cause):
    one = row([3], [4, 5], log_probs=[-1.0, -1.0], advantage=1.0).update(stored)
    with pytest.raises((KeyError, TypeError, ValueError), match=cause):
        seen_inputs(model, [one], (name,))


@pytest.mark.parametrize("limits", LIMITS)
def test_entropy_and_advantages_for_each_token_give_the_gradient_of_the_formula(model, episodes, limits):
    @policy_objective(aggregation="token_mean", inputs=("entropy", "position"))
    def shaped(log_prob, old_log_prob, advantage, entropy, position):
        return -advantage * log_prob * entropy * 0.9**position

    rows = flat(episodes)
    for one in rows:
        one["advantage"] = torch.randn(len(one["tokens", "response"]))
    losses = [
        -one["advantage"]
        * plain_log_probs(model, one)
        * plain_entropy(model, one)
        * 0.9 ** torch.arange(len(one["advantage"]))
        for one in rows
    ]
    assert_gradient(model, GRPOLoss(model, objective=shaped, **limits), rows, torch.cat(losses).mean())


@pytest.mark.parametrize("limits", LIMITS)
def test_a_percentile_is_that_of_the_whole_batch_zero_advantages_included(model, episodes, limits):
    rows = flat(episodes)
    assert any(not one["advantage"] for one in rows)
    entropy = joined(rows, functools.partial(plain_entropy, model)).detach()
    kept = entropy >= entropy.quantile(0.7) - 1e-9
    log_prob, advantage = (
        joined(rows, functools.partial(plain_log_probs, model)),
        joined(rows, lambda one: one["advantage"]),
    )
    loss = GRPOLoss(model, objective=uncertain_only, share=0.3, **limits)
    assert_gradient(model, loss, rows, (-advantage * log_prob * kept).mean())


def test_tokens_that_tie_at_a_threshold_fall_on_one_side_in_any_micro_batch(model):
    """A group's first tokens have one context, and so one entropy, but for rounding."""
    rng = random.Random(0)
    prompt = [rng.randrange(3, 260) for _ in range(30)]
    responses = [[rng.randrange(3, 260) for _ in range(length)] for length in range(1, 13)]
    rows = [row(prompt, one, log_probs=[-1.0] * len(one), advantage=1.0) for one in responses]

    def median_of_first(entropy, position):
        return entropy[position == 0].median()

    @policy_objective(inputs=("entropy",), batch_statistics={"cut": median_of_first}, per_token=True)
    def ties(log_prob, old_log_prob, advantage, entropy, cut):
        return log_prob, {"tied": entropy == cut}

    for limits in [*LIMITS, {"micro_batch_size": 5, "forward_micro_batch_size": 1}]:
        tied = GRPOLoss(model, objective=ties, **limits).backward(stack(rows))["tied"]
        assert round(tied.item() * 78) == 12, limits


@pytest.mark.parametrize("declared", ["partial", "function"])
def test_a_partial_follows_its_own_declaration_or_else_its_functions(model, episodes, declared):
    def scaled(log_prob, old_log_prob, advantage, scale):
        return -scale * log_prob

    declare, rows = policy_objective(aggregation="token_mean"), flat(episodes)
    if declared == "partial":
        objective = declare(functools.partial(scaled, scale=2))
    else:
        objective = functools.partial(declare(scaled), scale=2)
    expected = -2 * joined(rows, functools.partial(plain_log_probs, model)).mean()
    assert_gradient(model, GRPOLoss(model, objective=objective), rows, expected)


def test_a_statistic_gets_an_input_whose_parameter_has_a_default(model, episodes):
    @policy_objective(inputs=("position",), batch_statistics={"last": lambda position: position.max()})
    def watch(log_prob, old_log_prob, advantage, position=None, last=None):
        return log_prob, {"last": last.expand_as(log_prob).float()}

    rows = flat(episodes)
    found = GRPOLoss(model, objective=watch)(stack(rows))["last"]
    assert found.item() == pytest.approx(max(len(one["tokens", "response"]) for one in rows) - 1)


def test_prepare_also_scores_the_rows_that_only_a_statistic_reads(model):
    @policy_objective(
        batch_statistics={"gap": lambda old_log_prob, ref_log_prob: (old_log_prob - ref_log_prob).mean()},
        per_token=True,
        skip_zero_advantage=True,
    )
    def shifted(log_prob, old_log_prob, advantage, gap):
        return -advantage * (log_prob - gap)

    rows = [row([3, 4], [5 + a, 7], log_probs=[-5.0, -5.0], advantage=float(a)) for a in (0, 1)]
    reference = copy.deepcopy(model)
    loss = GRPOLoss(model, objective=shifted, ref_model=reference, correction=ImportanceCorrection())
    for one in loss.prepare(stack(rows)):
        for key in ("proximal_log_probs", "ref_log_probs"):
            expected = plain_log_probs(model, one).float()
            torch.testing.assert_close(one[key, "response"], expected, atol=1e-4, rtol=0)


def test_only_a_statistic_of_the_model_costs_a_pass(model, episodes):
    def passes(statistic):
        @policy_objective(batch_statistics={"scale": statistic}, per_token=True)
        def scaled(log_prob, old_log_prob, advantage, scale):
            return -advantage * log_prob / scale

        counter.passes.clear()
        GRPOLoss(model, objective=scaled).backward(stack(flat(episodes)))
        return len(counter.passes)

    counter = TokenCounter(model)
    assert passes(lambda advantage: advantage.abs().max()) == 1
    assert passes(lambda log_prob: log_prob.abs().max()) == 2


@pytest.mark.parametrize("limits", LIMITS)
def test_terms_are_aggregated_like_the_objective_and_reported(model, episodes, limits):
    def variance(log_prob):
        return (log_prob - log_prob.mean()).square()

    def late(position, longest):
        return position == longest

    terms = [
        LossTerm(variance, coeff=-0.3),
        LossTerm(late, coeff=0, batch_statistics={"longest": lambda position: position.max()}),
        LossTerm(lambda entropy: entropy, coeff=0.2, name="marked", mask="marks"),
    ]
    rows, marked = flat(episodes), []
    for one in rows:
        ids = one["tokens", "prompt"].tolist() + one["tokens", "response"].tolist()
        one["marks"] = torch.arange(len(ids)) % 5 == 3
        marked += plain_entropy(model, row(ids[:1], ids[1:], temperature=0.9))[one["marks"][1:]]
    variances = [variance(joined(one, functools.partial(plain_log_probs, model))) for one in episodes]
    expected = total(expected_terms(model, episodes, likelihood_coeff=0.5)) + 0.2 * torch.stack(marked).mean()
    expected = expected - 0.3 * torch.stack([one.mean() for one in variances]).mean()

    loss = GRPOLoss(model, terms=terms, likelihood_coeff=0.5, **limits)
    outputs = assert_gradient(model, loss, rows, expected)
    assert set(outputs.keys()) == set(loss.out_keys) >= {"loss_variance", "loss_marked", "late"}
    assert "loss_late" not in loss.out_keys
    assert outputs["variance"].item() == pytest.approx(torch.cat(variances).mean().item(), rel=1e-4)
    lengths = [len(one["tokens", "response"]) for one in rows]
    assert outputs["late"].item() == pytest.approx(lengths.count(max(lengths)) / sum(lengths))


def test_a_users_term_can_be_a_built_in_one(model, episodes, tmp_path):
    (tmp_path / "own.py").write_text(
        "def own_kl(log_prob, ref_log_prob):\n"
        "    return (ref_log_prob - log_prob).expm1() - ref_log_prob + log_prob"
    )
    expected = total(expected_terms(model, episodes, kl_to_ref_coeff=1.0))
    assert_gradient(model, GRPOLoss(model, terms=[f"{tmp_path}/own.py:own_kl"]), flat(episodes), expected)


def declared(**declarations):
    return policy_objective(**declarations)(lambda log_prob, old_log_prob, advantage: log_prob)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"objective": lambda new, old, advantage, entropy: new}, r"inputs=.*'entropy'"),
        (lambda: {"objective": declared(inputs=("entropy",))}, "unexpected keyword argument 'entropy'"),
        (lambda: {"objective": declared(inputs="entropy")}, r"write \('entropy',\)"),
        (lambda: {"objective": declared(inputs=[("a", "b")])}, "as a dict"),
        (lambda: {"objective": declared(batch_statistics={"cut": 0.8})}, "names to functions"),
        (lambda: {"objective": uncertain_only, "cut": 1}, "not an option"),
        (lambda: {"terms": [lambda log_prob: log_prob]}, "give LossTerm a name"),
        (lambda: {"terms": [LossTerm(lambda log_prob: log_prob.mean(), name="a")]}, "one value a token"),
        (lambda: {"terms": [LossTerm(lambda log_prob: log_prob, name="entropy")]}, "cannot be named"),
        (lambda: {"terms": [LossTerm(lambda turn: turn, name="a", mask="marks")]}, "only for log_prob"),
        (lambda: {"terms": [LossTerm(lambda turn: turn, name="a", coeff=torch.nan)]}, "finite"),
        (lambda: {"terms": "own.py:term"}, "must be a list"),
        (lambda: {"terms": [declared(per_token=True)]}, "not as an objective is"),
        (lambda: {"terms": [0.1]}, "a function or a LossTerm"),
    ],
)
def test_a_wrong_declaration_is_refused_when_the_loss_is_built(model, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        GRPOLoss(model, **options())


@pytest.mark.parametrize("limits", LIMITS)
def test_backward_gives_the_gradient_of_a_subclasss_forward(model, episodes, limits):
    terms = expected_terms(model, episodes, entropy_coeff=0.1)
    expected = (terms["loss_objective"] + 1).square() + terms["loss_entropy"]
    assert_gradient(model, Squared(model, entropy_coeff=0.1, **limits), flat(episodes), expected)


def test_a_subclass_may_score_twice_use_the_model_itself_and_have_parameters(model, episodes):
    class Several(GRPOLoss):
        def __init__(self, model):
            super().__init__(model, micro_batch_size=2)
            self.scale = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, batch):
            whole, first = super().forward(batch), super().forward(batch[:1])
            own = compute_log_probs(self.model, batch[-1:])[0].sum()
            return {"loss": self.scale * whole["loss_objective"] * first["loss_objective"] + own}

    rows, loss = flat(episodes), Several(model)
    product = total(expected_terms(model, episodes)) * total(expected_terms(model, [rows[:1]]))
    expected = 2 * product + plain_log_probs(model, rows[-1]).sum()
    assert_gradient(model, loss, rows, expected)
    assert loss.scale.grad.item() == pytest.approx(2 * product.item(), rel=1e-4)


def doubled(outputs):
    return outputs.set("loss_objective", 2 * outputs["loss_objective"])


class Mixin:
    def forward(self, batch):
        return doubled(super().forward(batch))


class Mixed(Mixin, GRPOLoss):
    pass


class Wrapped(GRPOLoss):
    @functools.wraps(GRPOLoss.forward)
    def forward(self, batch):
        return doubled(super().forward(batch))


class Called(GRPOLoss):
    def __call__(self, batch):
        return doubled(super().__call__(batch))


def hooked(model):
    (loss := GRPOLoss(model)).register_forward_hook(lambda module, batch, outputs: doubled(outputs))
    return loss


def assigned(model):
    plain = (loss := GRPOLoss(model)).forward
    loss.forward = lambda batch: doubled(plain(batch))
    return loss


@pytest.mark.parametrize("make", [Mixed, Wrapped, Called, hooked, assigned])
def test_every_way_to_change_forward_reaches_backward(model, episodes, make):
    assert_gradient(model, make(model), flat(episodes), 2 * total(expected_terms(model, episodes)))


def test_an_override_costs_one_pass_without_gradients_and_keeps_no_activations(model, episodes):
    class Renamed(GRPOLoss):
        pass

    def events(kind):
        log.clear()
        kind(model, micro_batch_size=4, entropy_coeff=0.1).backward(stack(flat(episodes)))
        return "".join(log)

    log = []
    TokenCounter(model)
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda *_: log.append("F" if torch.is_grad_enabled() else "f"))
    model.model.norm.weight.register_hook(lambda _: log.append("B"))
    passes = -(-len(flat(episodes)) // 4)
    assert events(Renamed) == "FB" * passes
    assert events(Squared) == "f" * passes + "FB" * passes


def test_an_override_under_bf16_repeats_its_pass_in_bf16(model, episodes):
    class Autocast(GRPOLoss):
        def forward(self, batch):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(batch)

    use_cpu_kernels(model, "auto/bf16_decode:torch")  # The head then has fp32 factors on both sides.
    Autocast(model).backward(stack(flat(episodes)))
    gradient = take_gradient(model)
    GRPOLoss(use_mixed_precision(model)).backward(stack(flat(episodes)))
    assert relative_error(gradient, take_gradient(model)) < 1e-3


def test_an_override_that_calls_backward_adds_the_gradient_once(model, episodes):
    class Eager(GRPOLoss):
        def forward(self, batch):
            return self.backward(batch)

    Eager(model)(stack(flat(episodes)))
    gradient = take_gradient(model)
    total(expected_terms(model, episodes)).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-5


@pytest.mark.parametrize("change", ["adapter", "freeze", "hook"])
def test_an_override_may_switch_the_model_around_a_pass(episodes, change):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["v_proj"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-3)  # As early in a run: the scores hardly differ.
    first = next(parameter for name, parameter in model.named_parameters() if "lora_B" in name)

    @contextlib.contextmanager
    def frozen():
        first.requires_grad_(False)
        yield
        first.requires_grad_(True)

    changes = {
        "adapter": model.disable_adapter,
        "freeze": frozen,
        "hook": lambda: model.get_decoder().norm.register_forward_hook(lambda *given: -given[-1]),
    }

    class Contrast(GRPOLoss):
        def forward(self, batch):
            with changes[change]():
                other = super().forward(batch)["loss_objective"]
            return {"loss": super().forward(batch)["loss_objective"] - other}

    assert_gradient(model, Contrast(model), flat(episodes), Contrast(model)(stack(flat(episodes)))["loss"])


def test_a_loss_without_a_gradient_and_a_missing_mask_are_named(model, episodes):
    class Detached(GRPOLoss):
        def forward(self, batch):
            return {"loss_target": (super().forward(batch)["entropy"] - 1).square()}

    with pytest.warns(UserWarning, match="loss_target has no gradient"):
        Detached(model).backward(stack(flat(episodes)))
    with pytest.raises(KeyError, match="no 'marks', which a term has as its mask"):
        GRPOLoss(model, terms=[LossTerm(lambda log_prob: log_prob, name="a", mask="marks")])(
            stack(flat(episodes))
        )


def test_an_override_that_backward_cannot_follow_is_refused(model, episodes):
    class Perturbed(GRPOLoss):
        def forward(self, batch):
            self.model.model.norm.weight.data.neg_()
            outputs = super().forward(batch)
            self.model.model.norm.weight.data.neg_()
            return outputs

    class Unnamed(GRPOLoss):
        def forward(self, batch):
            return {"objective": super().forward(batch)["loss_objective"]}

    with pytest.raises(RuntimeError, match="changes the model's weights"):
        Perturbed(model).backward(stack(flat(episodes)))
    with pytest.raises(ValueError, match="names begin with 'loss'"):
        Unnamed(model).backward(stack(flat(episodes)))
