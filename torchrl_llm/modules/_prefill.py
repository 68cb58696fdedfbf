"""The pass over a set of prompts, and the keys and values that it leaves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ._attention import Mask, Scores
from ._head import Head
from ._passes import TreePass, input_device
from ._tree import PrefixTree, longest_matches
from ._tree_attention import pad_with_last


class Prefill:
    """Runs prompts as one prefix tree. An `earlier` prefill of the same weights is used up for what it holds.

    Attributes:
        layers: each attention call's keys and values, as [prompts, heads, length, width].
        logits: of each prompt's next token.
    """

    def __init__(
        self, model: nn.Module, head: Head, prompts: Sequence[np.ndarray], earlier: "Prefill | None" = None
    ) -> None:
        tree, device = PrefixTree(prompts), input_device(model)
        self.prompts = prompts
        self.layers: list[list[Tensor]] = []
        self._earlier_layers: list[list[Tensor]] = []
        if earlier is not None:
            lengths, matches = np.array(longest_matches(prompts, earlier.prompts)).T
            prompt, position = tree.skip(lengths)
            self._earlier_layers = earlier.layers
            self._origins = torch.as_tensor(np.stack([matches[prompt], position]), device=device)
        forward = TreePass(model, tree)
        self._nodes = torch.as_tensor(pad_with_last(tree.paths), device=device)
        self._layout, forward.layout = forward.layout, self
        self.logits = forward.run(head, lambda states: head.logits(states[self._nodes[:, -1]]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scores: Scores) -> Tensor:
        if self._earlier_layers:
            prompt, position = self._origins
            old_key, old_value = (states[prompt, :, position] for states in self._earlier_layers.pop(0))
            key, value = torch.cat([key, old_key]), torch.cat([value, old_value])
        self.layers.append([states[self._nodes].transpose(1, 2).contiguous() for states in (key, value)])
        return self._layout.attend(query, key, value, mask, scores)
