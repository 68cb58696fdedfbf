"""`AsyncLLMCollector`: workers in other processes sample the next batches while the learner trains.

The prompts are chosen here, and each worker plays whole groups. staleness.py decides how far ahead they may
go.
"""

import functools
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path
from typing import Any

import cloudpickle
from tensordict import TensorDictBase
from torch import nn
from torchrl._utils import seed_generator
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from ..data.rows import rows_of, stack_rows
from ..envs.independence import layers_of
from ..envs.llm_env import LLMEnv
from ..modules.model.patching import replaced
from ..modules.policies.base import BasePolicy
from ..utils.checks import check_count, check_number, check_staleness
from ..utils.processes import visible_gpus
from .base import GroupCollector
from .buffer_writer import BufferWriter
from .dispatcher import Dispatcher
from .samplers import Policy
from .transfer.publisher import Publisher, check_transfer
from .workers.hosts import Host, Processes
from .workers.messages import GroupRequest, Setup
from .workers.pool import Cores


class AsyncLLMCollector(GroupCollector):
    """Workers sample ahead of the learner, but never so far that a row would be too old to train on.

    A batch is as `SyncLLMCollector`'s: whole groups, as many as the env has prompts in a batch. Call
    `update_policy_weights_` once for each trained batch. Each worker gets a copy of the env and the policy.

    Args:
        env: an `LLMEnv`, usually with transforms, or a function that makes one.
        policy: a `TransformersPolicy`, a `VLLMPolicy` (whose engine moves to the workers), or any function
            from a batch to that batch with responses. A function gets no new weights.
        policy_factory: in place of `policy`, a function that makes it in each worker.
        model: whose weights the workers start with, and get when `update_policy_weights_` is given none.
            By default, the policy's.
        max_staleness: the most versions between a row's first token and its batch. 0 is synchronous.
        update_every: send weights at every so many versions, which must be at most `max_staleness + 1`.
        num_workers: the number of worker processes.
        max_restarts: how often, in total, a failed worker is started again. Its groups are sampled again.
        timeout: a worker that gives no sign of life for so many seconds counts as failed.
        max_groups: the most groups that one worker plays at once. By default, its share of those that
            `max_staleness` allows, up to 256.
        threads: torch's threads in each worker. By default, the learner and the workers share the cores.
        gpus: for each worker, its GPUs, as this process numbers them: `["1", "2,3"]`.
        transfer: how weights reach the workers. `"shared"` leaves them in shared memory. `"nccl"` sends them
            from GPU to GPU, and `"gloo"` between CPUs: an update then returns when the workers have them.
        weights_dir: a folder for shared weights, which then go through a file there instead.
        total_batches, replay_buffer, fail_after_turns: as in `SyncLLMCollector`.

    Example:
        >>> from torchrl_llm import AsyncLLMCollector, LLMEnv, TransformersPolicy
        >>> env = LLMEnv(["What is 3 + 4?"], tokenizer, group_size=2)
        >>> with AsyncLLMCollector(env, TransformersPolicy(model, tokenizer, max_new_tokens=4)) as collector:
        ...     batch = collector.next()
        ...     collector.update_policy_weights_()
        ...     print(batch["policy_version"].tolist(), collector.policy_version)
        [0, 0] 1
    """

    _workers_are_local = True

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Policy | None = None,
        *,
        policy_factory: Callable[[], Policy] | None = None,
        model: nn.Module | None = None,
        max_staleness: int = 1,
        update_every: int = 1,
        num_workers: int = 1,
        max_restarts: int = 3,
        timeout: float = 120.0,
        max_groups: int | None = None,
        threads: int | None = None,
        gpus: Sequence[str] = (),
        weights_dir: str | Path | None = None,
        total_batches: int | None = None,
        replay_buffer: ReplayBuffer | None = None,
        fail_after_turns: int = 1000,
        transfer: str = "shared",
    ) -> None:
        env = env() if callable(env) and not isinstance(env, EnvBase) else env
        super().__init__(env, total_batches, replay_buffer, fail_after_turns)
        if not isinstance(base := layers_of(env)[-1], LLMEnv):
            raise TypeError(f"env must be an LLMEnv, or one with transforms, not {type(base).__name__}")
        if (policy is None) == (policy_factory is None):
            raise TypeError("give either a policy or a policy_factory")
        check_staleness(max_staleness, update_every, "update_every")
        check_count("num_workers", num_workers)
        check_count("max_restarts", max_restarts, minimum=0)
        check_number("timeout", timeout, above=0)
        check_count("max_groups", max_groups, optional=True)
        check_count("threads", threads, optional=True)
        if gpus and (isinstance(gpus, str) or len(gpus) != num_workers):
            raise ValueError(f"gpus must be a list with one entry for each of the {num_workers} workers")
        check_transfer(transfer, weights_dir)
        if num_workers > 1 and getattr(getattr(policy, "engine", None), "_is_exclusive", False):
            raise ValueError(
                "workers cannot share running vLLM servers: one worker drives any number of them"
            )
        self._max_staleness, self._update_every, self._num_workers = max_staleness, update_every, num_workers
        self._weights: Any = _module_of(policy) if model is None else model
        self._model, self._waited = self._weights, 0.0
        self._writer: BufferWriter | None = None

        self._cores = Cores(num_workers, threads, self._workers_are_local)
        # The order of prompts stays in this process, so it need not pickle.
        with replaced(base, "_schedule", None), replaced(base, "_post_step_mdp_hooks", None):
            env_for_workers = _pickled(env, "env")
        setup = Setup(
            env_for_workers, _pickled(policy_factory or _factory_of(policy), "policy"), fail_after_turns
        )
        self._host = self._make_host(
            setup, [visible_gpus(str(entry)) for entry in gpus], weights_dir, timeout
        )
        self._dispatcher = Dispatcher(
            base, self._host, num_workers, max_staleness, max_restarts, max_groups, timeout
        )
        self._scheduler, self._pool = self._dispatcher.scheduler, self._dispatcher.pool
        self._scheduler.wanted, members = total_batches, self._pool.members
        self._cores.computing_workers = lambda: sum(one.is_computing for one in list(members.values()))
        self._publisher = Publisher(self._dispatcher, self._host, transfer, timeout)
        self._close = weakref.finalize(self, self._publisher.close)
        self._pool.start()

    def _make_host(
        self, setup: Setup, gpus: list[str], weights_dir: str | Path | None, timeout: float
    ) -> Host:
        return Processes(setup, gpus, self._cores.each, weights_dir, timeout)

    @property
    def max_staleness(self) -> int:
        return self._max_staleness

    @property
    def num_workers(self) -> int:
        return self._num_workers

    @property
    def policy_version(self) -> int:
        return self._scheduler.version

    def _publish(self) -> None:
        self._cores.follow(self._weights)
        self._publisher.publish(self._weights, self.policy_version)

    def _update(self, weights: Any) -> None:
        weights = weights.model if isinstance(weights, BasePolicy) else weights
        with self._pool.changed:
            self._dispatcher.check()
            self._weights = self._model if weights is None else weights
            self._scheduler.raise_version()
        if self._dispatcher.is_open and self.policy_version % self._update_every == 0:
            self._publish()
        with self._pool.changed:
            self._dispatcher.dispatch()
            self._pool.changed.notify_all()

    @contextmanager
    def _waiting(self, for_current_weights: bool = False) -> Iterator[None]:
        with self._pool.changed:
            self._dispatcher.check()
        if not self._dispatcher.is_open or (
            for_current_weights and self._scheduler.published != self.policy_version
        ):
            self._publish()
        with self._pool.changed, self._publisher.serving_late_workers(self._weights, self.policy_version):
            self._pool.use_threads(self._cores.each_when_alone)
            yield
            self._pool.use_threads(self._cores.each)
        self._cores.adjust()

    def iterator(self) -> Iterator[TensorDictBase | None]:
        if self._writer is not None:
            raise RuntimeError("after start(), batches go to the buffer unasked: call wait() instead")
        return super().iterator()

    def _rows(self) -> list[TensorDictBase]:
        if self._writer is not None:
            return self._writer.take()
        began = time.monotonic()
        with self._waiting():
            self._scheduler.due = self.policy_version
            if self._scheduler.wanted == 0:
                self._scheduler.wanted = 1
            rows = self._dispatcher.wait_for(self._scheduler.take)
        self._waited += time.monotonic() - began
        return rows

    def _expect(self, batches: int) -> None:
        """Begin no groups beyond these batches, unless more are asked for."""
        with self._pool.changed:
            self._scheduler.wanted = batches

    def start(self) -> None:
        """Write batches to `replay_buffer` in the background, up to `max_staleness` versions ahead.

        No row is trained too old if each version trains on at least a batch's groups, the oldest first.
        """
        if self.replay_buffer is None:
            raise RuntimeError("start() feeds a buffer: make the collector with replay_buffer=")
        if self._writer is None:
            with self._waiting():
                self._scheduler.due = self.policy_version
            self._writer = BufferWriter(self._dispatcher, self._batches(), self.replay_buffer)
            self._writer.start()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Write nothing to the buffer meanwhile, as saving its state with this one's requires."""
        with nullcontext() if self._writer is None else self._writer.paused():
            yield

    def wait(self) -> None:
        """After `start()`, wait until the buffer has had the current version's batch, or the last one.

        It raises if the workers have stopped.
        """
        if (writer := self._writer) is None:
            raise RuntimeError("wait() comes after start()")
        began = time.monotonic()
        with self._waiting():
            self._dispatcher.wait_for(lambda: writer.has_fed(self.policy_version) or None)
        self._waited += time.monotonic() - began

    def variant(
        self,
        *,
        temperature: float,
        top_k: int | None = None,
        top_p: float = 1.0,
        max_new_tokens: int | None = None,
        seed: int = 0,
        for_training: bool = True,
    ) -> Policy:
        """A policy for evaluation, which the workers run with the current weights.

        The arguments are those of `TransformersPolicy.variant`.
        """
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "for_training": for_training}
        settings |= {"max_new_tokens": max_new_tokens, "seed": seed}
        return functools.partial(self._ask, settings)

    def _ask(self, settings: dict[str, Any], batch: TensorDictBase) -> TensorDictBase:
        with self._waiting(for_current_weights=True):
            rows = self._dispatcher.ask(rows_of(batch), settings)
        settings["seed"] += 1
        return stack_rows(rows)

    def stats(self, workers: Any = "aggregate") -> dict[str, Any]:
        """TorchRL's statistics, and the queue's. Times and counts are totals since the collector was made."""
        with self._pool.changed:
            self._pool.update_idle_seconds()
            return super().stats(workers) | {
                "queue_depth": self._scheduler.ready,
                "groups_in_flight": self._scheduler.in_flight,
                "dropped_rows": self._scheduler.dropped_rows,
                "failed_groups": self._dispatcher.failed_groups,
                "worker_restarts": self._pool.restarts,
                "seconds/learner_wait": self._waited,
                "seconds/sampler_wait": self._pool.idle_seconds,
            }

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Begin the prompts afresh. Groups in flight are given up."""
        with self._pool.changed:
            self.env.set_seed(seed)
            self._begin_again([], seed)
        return seed if static_seed else seed_generator(seed)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The place in the prompts, and the groups that no batch has had yet, which are sampled again."""
        with self.pause(), self._pool.changed:
            requests = [astuple(request) for request in self._scheduler.requests()]
            own = {"version": self.policy_version, "seed": self._dispatcher.seed, "tickets": requests}
            return OrderedDict(super().state_dict(), **own)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "tickets" not in state_dict:
            raise ValueError("this is not the state of an async collector")
        with self._pool.changed:
            self._begin_again([], None)
            super().load_state_dict(state_dict)
            self._scheduler.version = state_dict["version"]
            self._begin_again(
                [GroupRequest(*request) for request in state_dict["tickets"]], state_dict["seed"]
            )

    def _begin_again(self, requests: list[GroupRequest], seed: int | None) -> None:
        if self._writer is not None:
            raise RuntimeError("a seed or a state has to be set before start()")
        self._scheduler.restart(self.policy_version, requests)
        self._scheduler.wanted = self.total_batches and max(0, self.total_batches - self._iter - 1)
        self._dispatcher.is_open, self._dispatcher.seed = False, seed

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self._close()
        self._cores.give_back()
        if self._writer is not None:
            self._writer.finish(timeout)
        if close_env:
            self.env.close(raise_if_closed=False)


def _module_of(policy: object) -> nn.Module | None:
    return (
        policy.model if isinstance(policy, BasePolicy) else policy if isinstance(policy, nn.Module) else None
    )


def _factory_of(policy: Any) -> Callable[[], Policy]:
    return policy._as_factory() if isinstance(policy, BasePolicy) else lambda: policy


def _pickled(value: object, name: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(f"the {name} cannot be sent to another process: {error}") from error
