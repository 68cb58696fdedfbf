"""Truncated rows, and their distribution in float64 from a plain forward pass."""

import helpers
import torch
from helpers import VOCABULARY, plain_distribution
from loss_cases import flat, make_episodes


def sets_of(row):
    return [one.tolist() for one in row["kept", "tokens"].split(row["kept", "counts"].tolist())]


def with_sets(row, sets):
    row["kept", "tokens"] = torch.tensor([token for one in sets for token in one], dtype=torch.int32)
    row["kept", "counts"] = torch.tensor(list(map(len, sets)), dtype=torch.int32)
    return row.update({"top_k": torch.tensor(max(map(len, sets))), "top_p": torch.tensor(0.9)})


def truncate(rows, rng, sizes=(1, 2, 3, 9), vocabulary=VOCABULARY):
    """Give the first row, and two thirds of the others, random sets that hold their response's tokens."""
    for row in (one for index, one in enumerate(rows) if not index or rng.random() < 2 / 3):
        sets = []
        for token in row["tokens", "response"].tolist():
            others = rng.sample(range(1, vocabulary), rng.choice(sizes) - 1)
            sets.append([(token + offset) % vocabulary for offset in (0, *others)])
            rng.shuffle(sets[-1])
        with_sets(row, sets)
    return rows


def kept_distribution(model, row):
    """Tokens outside a set get a log-prob whose exp is 0, and not -inf, which would make the entropy NaN."""
    log_probs = plain_distribution(model, row)
    if "kept" not in row.keys():  # noqa: SIM118
        return log_probs
    cut = torch.full(log_probs.shape, -1e5, dtype=torch.float64)
    for place, ids in enumerate(sets_of(row)):
        cut[place, ids] = 0
    return (log_probs + cut.to(log_probs.device)).log_softmax(-1)


def use_kept_sets(monkeypatch):
    """Have the references of helpers.py and loss_cases.py renormalise over a row's sets."""
    monkeypatch.setattr(helpers, "plain_distribution", kept_distribution)


@torch.no_grad()
def truncated_episodes(model, rng, count):
    """Those of `make_episodes`, with the stored log-probs as far from the model's as they were."""
    episodes = make_episodes(model, rng, count)
    for row in truncate(flat(episodes), rng):
        shifts = kept_distribution(model, row) - plain_distribution(model, row)
        shift = shifts.cpu().gather(1, row["tokens", "response"][:, None]).squeeze(1).float()
        for name in ("log_probs", "ref_log_probs", "proximal_log_probs"):
            row[name, "response"] += shift
    return episodes
