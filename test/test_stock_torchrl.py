"""Each part on its own, among TorchRL's stock classes."""

import copy

import pytest
import torch
from helpers import (
    EOS,
    assert_sampler_is_exact,
    plain_log_probs,
    relative_error,
    stack,
    take_gradient,
    tiny_model,
)
from helpers import row as make_row
from multi_turn import make_env
from torchrl.collectors import Collector
from torchrl.collectors.llm import LLMCollector
from torchrl.data import LazyStackStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import Compose, check_env_specs
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss as StockLoss
from torchrl.trainers import Trainer

from torchrl_llm import (
    FullSequences,
    GRPOLoss,
    ImportanceCorrection,
    LLMEnv,
    MCAdvantage,
    SyncLLMCollector,
    TransformersPolicy,
)


def make_policy(model, tokenizer):
    model.generation_config.eos_token_id = list(range(2, 260, 7))
    return TransformersPolicy(model, tokenizer, max_new_tokens=6, seed=0)


def stock_collector(kind, env, policy, rows, batches, **options):
    if kind == "Collector":
        return Collector(
            env, policy, frames_per_batch=rows, total_frames=rows * batches, use_buffers=False, **options
        )
    return LLMCollector(
        env, policy=policy, dialog_turns_per_batch=rows, total_dialog_turns=rows * batches, **options
    )


@pytest.mark.parametrize("turns", [1, 3])
def test_the_specs_hold(tokenizer, turns):
    check_env_specs(LLMEnv(["a", "b"], tokenizer, group_size=2))
    check_env_specs(make_env(tokenizer, turns))


def test_a_rollout_goes_on_through_resets(model, tokenizer):
    batch = make_env(tokenizer, 3).rollout(4, make_policy(model, tokenizer), break_when_any_done=False)
    assert batch.shape == (6, 4)
    assert torch.equal(batch["step_count"].squeeze(-1), batch["turn"])
    assert_sampler_is_exact(model, stack(row for lane in batch for row in lane))


@pytest.mark.parametrize("kind", ["Collector", "LLMCollector"])
def test_stock_collectors_drive_the_env_and_the_policy(kind, model, tokenizer):
    batches = list(stock_collector(kind, make_env(tokenizer, 3), make_policy(model, tokenizer), 12, 3))
    rows = [row for batch in batches for lane in batch for row in lane]
    assert len({(int(row["episode_id"]), int(row["turn"])) for row in rows}) == 36
    assert {int(row["turn"]) for row in rows} == {0, 1, 2}
    for row in rows:
        assert row["context"] == tuple(row["tokens", "prompt"].tolist())
        assert row["messages"][1]["content"] == row["prompt"] == f"q{int(row['prompt_id'])}"
        begun = row["messages"][-1]["content"] if row["turn"] else ""
        assert row["next", "messages"][-1]["content"] == begun + row["text", "response"]
    assert_sampler_is_exact(model, stack(rows))


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("kind", ["Collector", "LLMCollector"])
def test_stock_collectors_fill_a_buffer_that_our_loss_trains_from(kind, buffer_class, model, tokenizer):
    buffer = buffer_class(storage=LazyStackStorage(100), transform=MCAdvantage(3, estimator="centered"))
    env = make_env(tokenizer, 3)
    for _ in stock_collector(kind, env, make_policy(model, tokenizer), 12, 4, replay_buffer=buffer):
        pass
    groups = {}
    for row in buffer[:]:
        if row["next", "done"]:
            groups.setdefault(int(row["group_id"]), []).append(
                (float(row["next", "reward"]), float(row["advantage"]))
            )
    assert len(groups) >= 4
    for episodes in groups.values():
        rewards, advantages = torch.tensor(episodes).T
        assert len(episodes) == 3
        torch.testing.assert_close(advantages, rewards - rewards.mean())
    assert GRPOLoss(model).backward(buffer.sample(8))["log_prob_gap"] < 1e-4
    assert take_gradient(model).norm() > 0


@pytest.mark.parametrize("kind", ["Collector", "ours"])
def test_the_stock_trainer_takes_the_same_steps_as_a_plain_loop(kind, model, tokenizer):
    def parts(model):
        env, policy = make_env(tokenizer), make_policy(model, tokenizer)
        collector = (
            SyncLLMCollector(env, policy) if kind == "ours" else stock_collector(kind, env, policy, 6, 3)
        )
        return collector, GRPOLoss(model, entropy_coeff=0.01), torch.optim.SGD(model.parameters(), lr=0.1)

    start, twin = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), copy.deepcopy(model)
    collector, loss, optimizer = parts(model)
    trainer = Trainer(
        collector=collector,
        total_frames=18,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=optimizer,
        progress_bar=False,
    )
    trainer.register_op("batch_process", MCAdvantage(3).inv)
    trainer.train()

    collector, loss, optimizer = parts(twin)
    for _, batch in zip(range(3), collector, strict=False):
        for _ in range(2):
            loss.backward(MCAdvantage(3).inv(batch))
            optimizer.step()
            optimizer.zero_grad()
    changes = [
        torch.nn.utils.parameters_to_vector(one.parameters()).detach() - start for one in (model, twin)
    ]
    assert relative_error(*changes) < 1e-4


def stock_wrapper(model, tokenizer, **options):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = "<|bos|>"
    return TransformersWrapper(
        model, tokenizer=tokenizer, input_mode="tokens", return_log_probs=True, **options
    )


@pytest.mark.parametrize("masking", ["sft", "rlhf"])
@pytest.mark.parametrize("dense", [False, True])
def test_the_stock_loss_gives_our_gradient_on_our_rows(model, tokenizer, dense, masking):
    widths = {"prompt_width": 60, "response_width": 8} if dense else {}
    storage = LazyTensorStorage(64) if dense else LazyStackStorage(64)
    buffer = ReplayBuffer(storage=storage, transform=Compose(FullSequences(**widths), MCAdvantage(3)))
    batch = SyncLLMCollector(make_env(tokenizer, 3), make_policy(model, tokenizer)).next()
    for part in (batch[:1], batch[1:]):
        buffer.extend(part)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.1)

    ours = GRPOLoss(model, aggregation="token_mean")
    expected = ours.backward(MCAdvantage(3).inv(batch))
    gradient = take_gradient(model)
    ours.backward(buffer[:])
    assert relative_error(take_gradient(model), gradient) < 1e-5
    wrapper = stock_wrapper(model, tokenizer, generate=False, pad_output=dense)
    theirs = StockLoss(wrapper, entropy_bonus=False, masking_strategy=masking)(buffer[:]).loss_objective
    theirs.backward()
    assert theirs.item() == pytest.approx(expected["loss_objective"].item(), abs=1e-5)
    assert relative_error(take_gradient(model), gradient) < 1e-4


def test_a_row_wider_than_the_storage_is_refused(model, tokenizer):
    batch = SyncLLMCollector(make_env(tokenizer), make_policy(model, tokenizer)).next()
    with pytest.raises(ValueError, match="prompt_width is 5"):
        FullSequences(prompt_width=5, response_width=8)(batch)


@pytest.mark.parametrize("padded", [False, True])
def test_our_loss_rescores_the_stock_wrappers_rollouts(tokenizer, padded):
    model = tiny_model(pad_token_id=0)
    settings = {"max_new_tokens": 5, "do_sample": True, "suppress_tokens": [0]}
    wrapper = stock_wrapper(model, tokenizer, generate=True, pad_output=padded, generate_kwargs=settings)
    prompts = [[5, 6, 7], [8, 9], [5, 6, 7]]
    with torch.no_grad():
        rollout = wrapper(stack(make_row([0] * (3 - len(p)) * padded + p) for p in prompts))
    rollout["advantage"] = torch.tensor([1.0, -2.0, 0.5]).view(3, 1, 1)
    assert rollout[0]["log_probs"].response[0] == 0

    loss = GRPOLoss(model)
    assert loss.backward(rollout)["clip_fraction"] == 0
    gradient = take_gradient(model)
    for prompt, one in zip(prompts, rollout, strict=True):
        response = [token for token in one["tokens"].response.tolist() if token]
        (-one["advantage"].item() * plain_log_probs(model, make_row(prompt, response)).mean() / 3).backward()
    assert relative_error(gradient, take_gradient(model)) < 1e-4

    prepared = loss.prepare(rollout)
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    assert loss(prepared)["clip_fraction"] > 0


@pytest.mark.parametrize("padded", [False, True])
def test_rollouts_that_lost_their_stop_tokens_as_padding_are_refused(model, tokenizer, padded):
    settings = {"generate_kwargs": {"max_new_tokens": 3}, "pad_output": padded}
    wrapper = TransformersWrapper(model, tokenizer=tokenizer, input_mode="tokens", generate=True, **settings)
    chat = make_row([5, EOS, 7]).set(("masks", "all_attention_mask"), torch.ones(3, dtype=torch.bool))
    with torch.no_grad():
        rollout = wrapper(stack([chat]))
    rollout["advantage"] = torch.ones(1, 1, 1)
    with pytest.raises(ValueError, match="tokens don't add up"):
        GRPOLoss(model)(rollout)


def test_a_resumed_stock_collector_repeats_no_id(model, tokenizer):
    first, resumed = (
        stock_collector("Collector", make_env(tokenizer), make_policy(model, tokenizer), 6, 9) for _ in "ab"
    )
    before = {int(one) for _ in range(3) for one in first.next()["episode_id"].flatten()}
    resumed.load_state_dict(first.state_dict())
    resumed.reset()
    assert not before & set(resumed.next()["episode_id"].flatten().tolist())


def test_prepared_rows_can_be_padded_and_padded_again(model, tokenizer):
    loss = GRPOLoss(model, correction=ImportanceCorrection())
    batch = loss.prepare(
        MCAdvantage(3).inv(SyncLLMCollector(make_env(tokenizer), make_policy(model, tokenizer)).next())
    )
    loss.backward(batch)
    expected = take_gradient(model)
    padded = FullSequences(prompt_width=50, response_width=7)(FullSequences()(batch))
    assert padded["tokens", "full"].shape == (6, 57)
    loss.backward(padded)
    assert relative_error(take_gradient(model), expected) < 1e-5
    with pytest.raises(ValueError, match="may be padded"):
        make_policy(model, tokenizer)(padded)
