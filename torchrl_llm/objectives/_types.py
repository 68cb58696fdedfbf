"""What users' objectives and aggregations take and return."""

from collections.abc import Callable, Mapping

from torch import Tensor

Aggregation = Callable[[Tensor], Tensor]
"""From the episodes' token counts to the weight of a token in each."""

Result = Tensor | tuple[Tensor, Mapping[str, Tensor]]
"""Each token's loss, alone or with metrics."""
