"""From a config to the keywords of its loss."""

from dataclasses import asdict
from typing import Any

from torch import nn

from ..objectives._binding import bind
from ..objectives.correction import ImportanceCorrection
from ._config_files import without
from .config import Config


def loss_options(config: Config, reference: nn.Module | None) -> dict[str, Any]:
    """The keywords of `GRPOLoss`."""
    loss = config.loss
    options = without(loss, "options", "correction")
    options |= {name: value for name, value in asdict(config.train).items() if "micro_batch" in name}
    if loss.correction.enabled:
        options["correction"] = ImportanceCorrection(**without(loss.correction, "enabled"))
    if clashes := options.keys() & loss.options.keys():
        raise ValueError(f"loss.options is for the objective's own options, and {min(clashes)!r} is not one")
    aggregation = loss.aggregation or bind(loss.objective, loss.options, list(options)).aggregation
    if loss.fixed_length is None and aggregation == "fixed_length":
        options["fixed_length"] = config.rollout.max_new_tokens
    return options | loss.options | {"ref_model": reference if loss.kl_to_ref_coeff else None}
