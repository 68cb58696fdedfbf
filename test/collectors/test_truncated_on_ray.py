"""Kept sets on their way from a Ray actor, through a buffer in another, to the loss."""

import pytest
from collectors.test_ray import cluster  # noqa: F401
from multi_turn import make_env
from torchrl.data import RayReplayBuffer

from torchrl_llm import GRPOLoss, MCAdvantage, RayLLMCollector, SSRReplayBuffer, TransformersPolicy

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.sweep]


@pytest.mark.usefixtures("cluster")
def test_the_ratio_is_1_on_rows_from_a_ray_buffer(model, tokenizer):
    buffer = RayReplayBuffer(
        replay_buffer_cls=SSRReplayBuffer, transform=MCAdvantage(3), seed=0, remote_config={"num_cpus": 0}
    )
    policy = TransformersPolicy(model, tokenizer, max_new_tokens=4, top_k=20, top_p=0.7, seed=0)
    collector = RayLLMCollector(make_env(tokenizer, 3), policy, max_staleness=0, replay_buffer=buffer)
    collector.start()
    collector.wait()
    batch = buffer.sample(6)
    collector.shutdown()
    buffer.close()
    output = GRPOLoss(model).backward(batch)
    assert all(1 < one["kept", "counts"].max() <= 20 for one in batch)
    assert output["log_prob_gap"] < 1e-5 and output["fresh_tokens"] > 0
