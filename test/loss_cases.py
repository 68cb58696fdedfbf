"""Batches for the loss, and its formulas in float64 on plain forward passes."""

import torch
from helpers import plain_entropy, plain_log_probs, row

from torchrl_llm import GRPOLoss, policy_objective

OBJECTIVES = ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo"]


def make_episodes(model, rng, count, most_turns=3, drift=0.4):
    """Episodes on two prompts, each a list of rows whose old log-probs lie around the model's."""

    def tokens(most):
        return [rng.randrange(3, 260) for _ in range(rng.randint(1, most))]

    def around(values, spread):
        return (values + torch.tensor([rng.gauss(0, spread) for _ in values])).float()

    prompts, episodes = [[3, *tokens(8)], [4, *tokens(8)]], []
    for episode in range(count):
        context, turns = rng.choice(prompts), rng.randint(1, most_turns)
        advantage = rng.choice([0.0, rng.gauss(0, 1), rng.gauss(0, 1)]) if episode else 1.0
        # Some episodes are close enough to stay inside GSPO's narrow bounds. The first always is.
        spread = rng.choice([drift, 3 * drift, 1e-5]) if episode else 1e-5
        rows = []
        for turn in range(turns):
            response = tokens(7)
            one = row(
                context, response, episode_id=episode, turn=turn, done=turn == turns - 1, temperature=0.9
            )
            with torch.no_grad():
                current = plain_log_probs(model, one).cpu()
            one["log_probs", "response"] = around(current, spread)
            one["ref_log_probs", "response"] = around(current, drift)
            one["proximal_log_probs", "response"] = around(current, spread / 2)
            one["advantage"] = torch.tensor([[advantage]])
            if rng.random() < 0.4:
                marks = [rng.random() < 0.5 for _ in context[1:] + response]
                one["masks", "likelihood"] = torch.tensor([False, *marks])
            rows.append(one)
            context = context + response + tokens(3)
        episodes.append(rows)
    return episodes


def token_losses(objective, log_prob, old, advantage, dual_clip):
    ratio = (log_prob - old).exp()
    if objective == "cispo":
        return -ratio.detach().clamp(max=5) * advantage * log_prob
    if objective == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return -(4 / tau) * torch.sigmoid(tau * (ratio - 1)) * advantage
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(objective, (0.2, 0.2))
    if objective == "gspo":
        ratio = (log_prob - old).mean().exp().expand_as(log_prob)
    losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    return losses.clamp(max=-dual_clip * advantage) if dual_clip and advantage < 0 else losses


def expected_terms(
    model, episodes, objective="grpo", dual_clip=None, correction=None, fixed_length=1024, **coeffs
):
    by_episode = {name: [] for name in ("objective", "kl_to_ref", "kl_to_inference", "entropy")}
    marked = []
    for rows in episodes:
        log_prob = torch.cat([plain_log_probs(model, one) for one in rows])
        sampler, reference, proximal = (
            torch.cat([one[key, "response"] for one in rows]).to(log_prob)
            for key in ("log_probs", "ref_log_probs", "proximal_log_probs")
        )
        old, weight = sampler, 1
        if correction:
            old, weight = proximal, (proximal - sampler).exp()
            weight = weight.prod() if correction.level == "episode" else weight
            bounded = weight.clamp(correction.low, correction.high)
            weight = bounded if correction.mode == "truncate" else weight * (weight == bounded)
        advantage = float(rows[0]["advantage"])
        by_episode["objective"].append(weight * token_losses(objective, log_prob, old, advantage, dual_clip))
        by_episode["kl_to_ref"].append((reference - log_prob).exp() - (reference - log_prob) - 1)
        by_episode["kl_to_inference"].append((log_prob - sampler).exp() - (log_prob - sampler) - 1)
        by_episode["entropy"].append(-torch.cat([plain_entropy(model, one) for one in rows]))
        for one in rows:
            if (mask := one.get(("masks", "likelihood"), None)) is not None:
                ids = one["tokens", "prompt"].tolist() + one["tokens", "response"].tolist()
                marked += plain_log_probs(model, row(ids[:1], ids[1:], temperature=one["temperature"]))[
                    mask[1:]
                ]

    def aggregate(values):
        if objective in ("dapo", "cispo"):
            return torch.cat(values).mean()
        if objective == "dr_grpo":
            return torch.cat(values).sum() / (len(values) * fixed_length)
        return torch.stack([value.mean() for value in values]).mean()

    totals = {name: aggregate(values) for name, values in by_episode.items()}
    totals["likelihood"] = -torch.stack(marked).mean() if marked else totals["objective"] * 0
    weights = {"objective": 1} | {name.removesuffix("_coeff"): value for name, value in coeffs.items()}
    return {f"loss_{name}": weight * totals[name] for name, weight in weights.items()}


def total(output):
    return sum(value for name, value in output.items() if name.startswith("loss"))


def flat(episodes):
    return [one for rows in episodes for one in rows]


@policy_objective(
    aggregation="token_mean",
    inputs=("entropy",),
    batch_statistics={"cut": lambda entropy, share: entropy.quantile(1 - share)},
    per_token=True,
    skip_zero_advantage=True,
)
def uncertain_only(log_prob, old_log_prob, advantage, *, entropy, cut, share=0.2):
    return -advantage * log_prob * (entropy >= cut), {"clip_fraction": (entropy < cut) & (advantage != 0)}


class Squared(GRPOLoss):
    """No sum over micro-batches gives this loss."""

    shift = 1

    def forward(self, batch):
        outputs = super().forward(batch)
        return outputs.set("loss_objective", (outputs["loss_objective"] + self.shift).square())
