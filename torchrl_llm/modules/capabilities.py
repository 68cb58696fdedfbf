"""Finds out which fast paths are exact for a model, by trying each on a few tokens.

There is no list of supported architectures. At a model's first use, a probe runs three short rows through its
ordinary forward pass, and compares the logits with those of each fast path:

1. on a CPU, fused kernels in place of the modules that they match;
2. the output head computed in chunks, with the model's own logit scale and soft cap;
3. rows packed into a prefix tree, with whole rows for any layers that mix tokens outside attention;
4. decoding on shared pages of keys and values or, if that fails, on the model's own cache;
5. a decode step that is replayed, from a graph on CUDA and from a tape on a CPU.

A path that raises or gives other logits is not used, so an unknown architecture is slower but not wrong.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.memory import is_out_of_memory
from .attention.kept import Carry, KeptPrefix
from .attention.mixers import finding_mixers
from .attention.passes import PaddedPass, Pass, TreePass, input_device
from .attention.tree import PrefixTree
from .cpu.choice import choice_of, stop_fusing
from .cpu.tapes import Tapes, is_watched
from .decoding.decoder import Decoder, Row
from .decoding.graphs import Graphs
from .decoding.paged import PagedDecoder
from .decoding.plain import CacheDecoder, RecomputingDecoder
from .decoding.recurrent import RecurrentDecoder, RestartingDecoder
from .lockstep import mesh_of
from .model.head import Head, LogitMap, linear_head
from .model.limits import check_model, depends_on_packed_index
from .model.patching import patched, replaced
from .model.unwrapping import is_mixed

logger = logging.getLogger("torchrl_llm")

_PROMPT_TOKENS = 5
_NEW_TOKENS = 3


@dataclass(frozen=True)
class ModelCapabilities:
    """The fastest paths on which a model gave the same logits as its ordinary forward pass.

    Attributes:
        logit_map: how the head's output becomes logits. None if the head cannot be computed in chunks, so
            that the model's own logits are used.
        packed: whether rows can share prefixes in a tree. If not, they are padded.
        decoder: the class to sample with.
        mixers: the names of the recurrent and convolutional modules, which need whole rows in a tree.
        keeps_prefixes: whether a tree can continue a prefix that an earlier pass has computed.
    """

    logit_map: LogitMap | None
    packed: bool
    decoder: type[Decoder]
    mixers: tuple[str, ...] = ()
    keeps_prefixes: bool = True


_probed: "weakref.WeakKeyDictionary[nn.Module, tuple[list[int], bool, ModelCapabilities]]" = (
    weakref.WeakKeyDictionary()
)


def find_capabilities(model: nn.Module) -> ModelCapabilities:
    """Probe the model, or return the result of its earlier probe. A model that is not causal is refused.

    Example:
        >>> from torchrl_llm.modules.capabilities import find_capabilities
        >>> capabilities = find_capabilities(model)
        >>> capabilities.packed, capabilities.decoder.__name__
        (True, 'PagedDecoder')
    """
    check_model(model)
    # A hook on the head may change the logits, so a new one calls for a new probe.
    hooks = list(head._forward_hooks) if (head := linear_head(model)) else []
    if model not in _probed or _probed[model][0] != hooks or _is_fused(model) > _probed[model][1]:
        with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            found = _Probe(model).capabilities()
        _probed[model] = hooks, _is_fused(model), found
    return _probed[model][2]


def _is_fused(model: nn.Module) -> bool:
    return (choice := choice_of(model)) is not None and choice.is_fused


_replays: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()


def can_replay(model: nn.Module) -> bool:
    """Whether the model runs on our CPU kernels, and a tape of its decode step gives the right logits."""
    if not _is_fused(model) or mesh_of(model) is not None or is_watched(model):
        return False
    if model not in _replays:
        found = find_capabilities(model)
        with torch.inference_mode(False), torch.no_grad():
            reason = _why_it_fails(
                _Probe(model).check_decoder, found.decoder, found.logit_map, Tapes(is_trial=True)
            )
        if reason:
            logger.info("%s samples without replaying its steps: %s", type(model).__name__, reason)
        _replays[model] = not reason
    return _replays[model]


_captures: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()


def can_capture(model: nn.Module) -> bool:
    """Whether the model is on CUDA, and its decode step gives the right logits when replayed as a graph."""
    if input_device(model).type != "cuda" or mesh_of(model) is not None:
        return False
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return False  # A replay would not call them.
    if model not in _captures:
        found, trial = find_capabilities(model), Graphs(input_device(model), is_trial=True)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            reason = _why_it_fails(_Probe(model).check_decoder, found.decoder, found.logit_map, trial)
        if reason:
            logger.warning(
                "%s samples without CUDA graphs, which is slower: %s", type(model).__name__, reason
            )
        _captures[model] = not reason
    return _captures[model]


class _Mismatch(Exception):
    pass


def _why_it_fails(check: Callable[..., None], *arguments: Any) -> str | None:
    """The reason why a check fails, or None if it passes. An unknown architecture may raise anything."""
    try:
        check(*arguments)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return str(error) or type(error).__name__
    return None


class _Probe:
    """Holds a few rows with their plain logits, and checks each fast path against them."""

    def __init__(self, model: Any) -> None:
        self._model, self._device = model, input_device(model)
        self._mixers: list[str] = []
        self._tolerance = tolerance_of(model)

        # Two rows that share a prompt, and one on its own. Low ids are often special, so they are avoided.
        vocabulary = model.config.get_text_config().vocab_size
        length = _PROMPT_TOKENS + _NEW_TOKENS
        rows = np.random.default_rng(0).integers(max(1, vocabulary // 8), vocabulary // 2 + 1, (3, length))
        rows[1, :_PROMPT_TOKENS] = rows[0, :_PROMPT_TOKENS]
        self._rows = [rows[0], rows[1], rows[2, :-1]]
        with patched(model, packed=False, kernels=False):
            self._expected = [self._plain_logits(row) for row in self._rows]
        if any(logits.isnan().any() for logits in self._expected):
            raise ValueError(f"{type(model).__name__} gives NaN logits: its weights are damaged or overflow")

    def capabilities(self) -> ModelCapabilities:
        name = type(self._model).__name__
        reason = _why_it_fails(self._check_padding, None)
        if (with_kernels := reason) and _is_fused(self._model):
            stop_fusing(self._model)
            if not (reason := _why_it_fails(self._check_padding, None)):
                logger.warning("%s runs without fused kernels, which is slower: %s", name, with_kernels)
        if reason:
            raise ValueError(f"{name} does not behave as a causal language model in a batch: {reason}")
        logit_map = self._fit_logit_map()
        if logit_map and _why_it_fails(self._check_padding, logit_map):
            logit_map = None
        if reason := _why_it_fails(self._check_packing, logit_map):
            logger.warning("%s takes the slower padded path, without shared prefixes: %s", name, reason)
            self._mixers = []
        decoder = self._fastest_decoder(logit_map, is_packed=not reason)
        keeps = not reason and not _why_it_fails(self._check_keeping, logit_map)
        return ModelCapabilities(logit_map, not reason, decoder, tuple(self._mixers), keeps)

    def _fastest_decoder(self, logit_map: LogitMap | None, is_packed: bool) -> type[Decoder]:
        name, reason = type(self._model).__name__, None
        paged: list[type[Decoder]] = [RecurrentDecoder, RestartingDecoder] if self._mixers else [PagedDecoder]
        for kind in paged if is_packed else []:
            if not (reason := _why_it_fails(self.check_decoder, kind, logit_map)):
                return kind
        if without_cache := _why_it_fails(self.check_decoder, CacheDecoder, logit_map):
            logger.warning("%s samples without a cache, which is much slower: %s", name, without_cache)
            return RecomputingDecoder
        if reason:
            logger.warning("%s samples each prompt in a batch of its own, which is slower: %s", name, reason)
        return CacheDecoder

    def _plain_logits(self, row: np.ndarray) -> Tensor:
        tokens = torch.as_tensor(row, device=self._device)[None]
        output = self._model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        return output.logits[0]

    def _compare(self, logits: Tensor, expected: Tensor) -> None:
        compare_logits(logits, expected, self._tolerance)

    def _fit_logit_map(self) -> LogitMap | None:
        """Make the head return known values, and infer the logit scale and soft cap from the result."""
        layer = linear_head(self._model)
        if layer is None:
            return None
        # The tiny value shows the scale, the huge one shows the cap, and the others test the fit.
        known = torch.tensor([2.0**-20, 2.0**40, -50, -10, -1, 0, 1, 10, 50], device=self._device)
        fitted = []

        def fit() -> None:
            with torch.enable_grad(), patched(self._model, packed=False, kernels=False):
                logits = self._plain_logits(self._rows[0])[0]
            scale, top = (logits[0] / known[0]).item(), logits[1].item()
            logit_map = LogitMap(scale, top if top < 2.0**20 else None)
            # Logits that need a gradient went through trained parameters after the head.
            if not logits.requires_grad and torch.allclose(logit_map.apply_(known.clone()), logits.float()):
                fitted.append(logit_map)

        with replaced(layer, "forward", lambda states: known.repeat(*states.shape[:2], 1)):
            _why_it_fails(fit)
        return fitted[0] if fitted else None

    def _tree(self, rows: Sequence[np.ndarray], carry: Carry | None = None) -> TreePass:
        return TreePass(self._model, rows, [self._model.get_submodule(name) for name in self._mixers], carry)

    def _logits(self, forward: Pass, logit_map: LogitMap | None) -> Tensor:
        """The logits of the probe's rows, which come first in the pass, at the tokens that it computes."""
        nodes = np.concatenate(forward.paths[: len(self._rows)])
        with patched(self._model, packed=isinstance(forward, TreePass)):
            nodes = nodes[nodes < forward.size] if isinstance(forward, TreePass) else nodes
            head = Head(self._model, logit_map)
            return forward.run(head, lambda states: head.logits(states[nodes]))

    def _check_padding(self, logit_map: LogitMap | None) -> None:
        self._compare(self._logits(PaddedPass(self._model, self._rows), logit_map), torch.cat(self._expected))

    def _check_packing(self, logit_map: LogitMap | None) -> None:
        if depends_on_packed_index(self._model):
            raise _Mismatch("its attention depends on a token's index in the input")

        # An unrelated row of NaNs goes first. Any leak from it shows, however weak and in any precision.
        def poison(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(-2, torch.arange(2, device=self._device), torch.nan)

        rows = [*self._rows, np.zeros(2, dtype=np.int64)]
        with self._model.get_input_embeddings().register_forward_hook(poison):
            if (logits := self._logits(self._tree(rows), logit_map)).isnan().any():
                with finding_mixers(self._model, len(PrefixTree(rows).tokens), 2) as found:
                    self._logits(self._tree(rows), logit_map)
                self._mixers = list(dict.fromkeys(found))
                logits = self._logits(self._tree(rows), logit_map)
        if logits.isnan().any():
            raise _Mismatch("it mixes tokens outside attention, in a way that no module of its own contains")
        self._compare(logits, torch.cat(self._expected))

    def _check_keeping(self, logit_map: LogitMap | None) -> None:
        kept = KeptPrefix(0, _PROMPT_TOKENS - 1)
        self._logits(self._tree([self._rows[0][: kept.end]], Carry(own=kept)), logit_map)
        logits = self._logits(self._tree(self._rows[:2], Carry([kept], [kept.end] * 2)), logit_map)
        self._compare(logits, torch.cat([one[kept.end :] for one in self._expected[:2]]))

    def check_decoder(
        self, kind: type[Decoder], logit_map: LogitMap | None, replays: Graphs | Tapes | None = None
    ) -> None:
        """Rows of different lengths join and leave, and one goes on from where an earlier one has ended."""
        decoder = kind(self._model, Head(self._model, logit_map))
        if isinstance(decoder, PagedDecoder) and isinstance(replays, Tapes):
            decoder.tapes = replays
        elif isinstance(decoder, PagedDecoder) and isinstance(replays, Graphs):
            decoder.graphs = replays
        # Which of the probe's rows each follows, at which step it joins, and its first and last lengths.
        cases = [(0, 0, _PROMPT_TOKENS, 6), (1, 0, _PROMPT_TOKENS, 8), (2, 1, 2, 7), (0, 2, 8, 8)]
        rows = {
            Row(tuple(self._rows[source][:length].tolist()), last - length + 1): (source, step)
            for source, step, length, last in cases
        }
        for row in rows:
            row.may_go_on = True
        with patched(self._model, packed=kind.is_packed):
            for step in range(7):
                tokens = torch.tensor([row.tokens[-1] for row in decoder.rows], dtype=torch.long)
                logits = decoder.advance(
                    tokens.to(self._device), [row for row in rows if rows[row][1] == step]
                )
                for row, own in zip(decoder.rows, logits, strict=True):
                    source = rows[row][0]
                    self._compare(own[None], self._expected[source][row.position, None])
                    row.tokens.append(int(self._rows[source].take(row.position + 1, mode="clip")))
                if ended := [row for row in decoder.rows if len(row.tokens) == row.max_new_tokens]:
                    decoder.leave(ended)
            if kind is RecurrentDecoder:
                fresh = RecurrentDecoder(self._model, Head(self._model, logit_map))
                if not fresh.goes_on_from_its_states(tuple(self._rows[0].tolist())):
                    raise _Mismatch("a pass over several tokens ignores the states before it")


def compare_logits(logits: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise if two `[tokens, vocabulary]` tensors differ by more than this share of their spread."""
    # Some models rule tokens out with a huge negative logit, which would hide every other difference.
    possible = (expected > -1e4).all(0)
    logits, expected = logits[:, possible].float(), expected[:, possible].float()
    # Rounding grows with the logits' size, but only their spread says what a difference means.
    spread = expected.std(-1).mean() + 0.1 * expected.mean(-1).abs().mean()
    # Rounding can shift all the logits of one token a long way, which changes no probability.
    error = (logits - expected).std() if len(logits) == 1 else (logits - expected).square().mean().sqrt()
    if not error <= tolerance * spread:
        raise _Mismatch(f"its logits differ by {float(error):.2g} from those of a plain forward pass")


def tolerance_of(model: nn.Module) -> float:
    """The tolerance for `compare_logits` that suits the precision in which the model computes."""
    device = input_device(model).type
    reduced_products = device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    narrow = any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in model.parameters())
    return 0.1 if narrow or reduced_products or is_mixed(model) or torch.is_autocast_enabled(device) else 1e-4
