"""`Checkpointer`: keeps a run's place, so that it can stop at any moment and resume exactly.

After each step it takes a cheap snapshot of all state but the weights. A checkpoint is that snapshot and the
weights, and can be written for as long as the weights have not changed again: when one is due, after an
evaluation, or when the run is interrupted.
"""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import safetensors
from torchrl.data import ReplayBuffer

from ..collectors.base import check_buffer
from ..collectors.sync import SyncLLMCollector
from ..data.images.processing import save_tokenizer
from ..data.serialization import read_plain, write_plain
from ..modules.attention.passes import input_device
from ..modules.cpu.choice import choice_of
from ..modules.log_probs import has_adapter
from ..modules.teachers.local import Teacher
from .collecting import Collector
from .config.implied import compares_rewards
from .evaluation import Evaluation, evaluate, sees_answer
from .learner import Learner
from .logs.run_logger import RunLogger
from .runs.callbacks import Callbacks, Run
from .runs.checkpoints import Checkpoints
from .runs.export import save_model
from .runs.folder import prompts_digest
from .runs.record import recorded_kernels
from .runs.snapshots import BufferSnapshot, generators, load_buffer, set_generators

_MOST_EMPTY_STEPS = 10


class Checkpointer:
    """Counts a run's steps, saves it as `config.checkpoint` says, and brings it back.

    Use it in a `with` block, inside those of the learner and the logger. With `run.resume`, entering the
    block loads the newest whole checkpoint into all the parts. Leaving it, also by an error or a signal,
    saves the last whole step and `model/`.

    Args:
        learner: has the config, the model, the optimiser and the scheduler.
        logger: has the run's folder.
        collector: its place in the prompts and its random state are saved. It must not have a
            `replay_buffer`.
        buffer: its rows and its sampler are saved.
        eval_collector: for `evaluate_if_due`. Each of its batches is the held-out set.
        callbacks: their states are saved, and they are told of evaluations.

    Attributes:
        step: the last whole step.

    Example:
        >>> import torch
        >>> from torchrl_llm import GRPOLoss, LLMEnv, MCAdvantage, SyncLLMCollector, TransformersPolicy
        >>> from torchrl_llm.trainers import Checkpointer, Learner, RunLogger, collect, load_config, parts
        >>> config = load_config(["run.dir=saved", "train.steps=2"])
        >>> env = LLMEnv(["3 + 4?"], tokenizer, group_size=2)
        >>> buffer = parts.make_buffer(config, MCAdvantage(2))
        >>> with (  # doctest: +ELLIPSIS
        ...     SyncLLMCollector(env, TransformersPolicy(model, tokenizer, max_new_tokens=4)) as collector,
        ...     Learner(config, GRPOLoss(model), torch.optim.AdamW(model.parameters())) as learner,
        ...     RunLogger(config, model, tokenizer) as logger,
        ...     Checkpointer(learner, logger, collector, buffer) as checkpointer,
        ... ):
        ...     for step in checkpointer.steps():
        ...         logger.log_rollout(step, rollout := collect(config, collector, buffer, step))
        ...         logger.log(learner.update(rollout.batch, step, collector.policy_version))
        ...         with checkpointer.end_step():
        ...             collector.update_policy_weights_(learner.weights)
        Training ...
        >>> [path.name for path in logger.path.glob("checkpoints/*")]
        ['step-000002']
    """

    _command = "train"

    def __init__(
        self,
        learner: Learner,
        logger: RunLogger,
        collector: Collector,
        buffer: ReplayBuffer,
        eval_collector: SyncLLMCollector | None = None,
        callbacks: Callbacks | None = None,
    ) -> None:
        self._config = config = learner._config
        self._collector, self._buffer, self._eval_collector = collector, buffer, eval_collector
        self._check_collector()
        if (
            eval_collector is not None
            and sees_answer(eval_collector)
            and config.eval.rethink != "with_answer"
        ):
            raise ValueError(
                "the evaluation's AddThinkingPrompt can see the answer: give it blind=True, or ask for that "
                "with eval.rethink=with_answer"
            )
        if callbacks is None and config.callbacks:
            raise ValueError("the config names callbacks, but this loop has none: pass it Callbacks(config)")
        self._learner, self._logger, self._folder = learner, logger, logger._folder
        learner._token_scores = logger._token_scores
        self._callbacks, self._checkpoints = callbacks or Callbacks(config), Checkpoints(logger.path)
        self.step = self._trained_steps = self._empty_steps = 0
        self._state: dict[str, Any] | None = None

    def _check_collector(self) -> None:
        collector, mode = self._collector, self._config.mode
        if collector.replay_buffer is not None:
            raise ValueError("the loop writes to the buffer itself: make the collector without replay_buffer")
        if isinstance(collector, SyncLLMCollector) != (mode == "sync"):
            raise ValueError(f"mode={mode} does not go with this script's {type(collector).__name__}")
        check_buffer(self._buffer, collector.env.group_size)

    def __enter__(self) -> Self:
        """Load the newest checkpoint, if there is one. Nothing in the folder changes unless that succeeds."""
        config, learner, path = self._config, self._learner, self._folder.path
        self._folder.claim(self._command, config.train.steps)
        learner._decay_steps, learner._holds_signals = self._folder.record["decay_steps"], True
        self._folder.check_fingerprints(fingerprints := self._fingerprints())
        self._callbacks._start(
            Run(config, path, learner._loss, learner._optimizer, self._collector, self._buffer)
        )
        if (step := self._checkpoints.newest_whole()) is not None:
            if step > config.train.steps:
                key = f"{self._command}.steps"
                raise ValueError(f"{key} is {config.train.steps}, but the run is already at step {step}")
            self._load(self._checkpoints.path(step))
        elif (path / "model").exists():
            raise FileExistsError(
                f"{path} has no checkpoint, and starting over would replace its model. {self._ways_on()}"
            )
        elif learner.weights is not learner._loss.model:
            self._restore_collector(self._collector.state_dict(), owes_update=False)
        self._batches = learner._batches
        if config.checkpoint.every:  # A state that cannot be saved raises now, before anything is trained.
            self._snapshot(owes_update=False)
        self._checkpoints.clear_after(self.step)
        self._record_kernels()
        self._logger._begin(self.step, fingerprints)
        self._announce()
        # The callbacks' states were saved before this step's evaluation, so they get its logged result again.
        for line in self._folder.history:
            if line["step"] == self.step and line.keys() & {"eval/reward", "eval/loss"}:
                metrics = {
                    name: math.nan if value is None else value
                    for name, value in line.items()
                    if name != "step"
                }
                self._callbacks.after_evaluation(self.step, metrics)
        return self

    def _record_kernels(self) -> None:
        if (choice := choice_of(self._learner._loss.model)) is None:
            return
        if (before := recorded_kernels(self._config)) not in (None, str(choice)):
            warnings.warn(
                f"the run goes on with other CPU kernels than {before}, which may change the last bits of "
                "its results. Either this machine lacks them, or a script's own model needs use_cpu_kernels",
                stacklevel=3,
            )
        self._folder.record["cpu_kernels"] = {"asked": self._config.model.cpu_kernels, "chosen": str(choice)}

    def _fingerprints(self) -> dict[str, str | None]:
        """Hashes of the prompts and frozen weights, which a checkpoint lacks and a resume must not change."""
        held_out = None if self._eval_collector is None else self._eval_collector.env.prompts
        fingerprints = self._training_data() | {"data.eval": prompts_digest(held_out)}
        loss = self._learner._loss
        if has_adapter(loss.model) or loss._formula.needs_reference or self._config.scoring.kl_coeff:
            fingerprints["model.name"] = str(sum(self._learner._ranks.call("fingerprint")))
        if isinstance(loss._teacher, Teacher):
            fingerprints["teacher.name"] = str(sum(self._learner._ranks.call("fingerprint", True)))
        return fingerprints

    def _training_data(self) -> dict[str, str | None]:
        return {"data.train": prompts_digest(self._collector.env.prompts)}

    def _announce(self) -> None:
        train, say, count = self._config.train, self._logger.say, self._learner._ranks.count
        devices = f"{count} ranks of " * (count > 1) + input_device(self._learner._loss.model).type
        say(f"Training {self._config.model.name} on {devices}. The run is in {self._folder.path}")
        if not self._folder.is_new:
            say(
                f"Resuming after step {self.step}"
                if self.step
                else "There is no checkpoint yet, so the run starts over"
            )
        horizon = self._learner._decay_steps
        if self._learner._scheduler is not None and train.steps != horizon:
            say(
                f"warning: the scheduler began in a run of {horizon} steps: "
                "if it reads train.steps, the rate jumps"
            )
        if train.decay != "constant" and train.steps > horizon:
            say(
                f"warning: {self._command}.decay ends at step {horizon}, as first planned, "
                "and keeps its last rate after"
            )

    def steps(self) -> Iterator[int]:
        """The steps that are left up to `train.steps`, or until a callback stops the run."""
        while (step := self.step + 1) <= self._config.train.steps and not self._callbacks.should_stop:
            yield step
            if self.step != step:
                raise RuntimeError(f"step {step} must have one `with checkpointer.end_step():` block")
            is_last = step == self._config.train.steps
            if self._empty_steps == _MOST_EMPTY_STEPS or (is_last and not self._trained_steps):
                raise RuntimeError(self._why_nothing_is_trained())

    def _why_nothing_is_trained(self) -> str:
        metrics = self._logger.metrics
        is_compared = compares_rewards(self._config) and "flat_share" in metrics
        flat = f"{metrics['flat_share']:.0%} of groups were flat and " if is_compared else ""
        return (
            f"every episode was dropped for {self._empty_steps} steps in a row: in the last, "
            f"{flat}{metrics['truncated_share']:.0%} of episodes truncated "
            "(see advantage.drop_flat_groups and advantage.drop_truncated)"
        )

    @contextmanager
    def end_step(self) -> Iterator[None]:
        """End a step, around the call that gives the sampler the new weights.

        The step counts, is logged and can be saved, even if that call fails. A checkpoint is written if one
        is due, and then a signal that has waited stops the run.
        """
        learner, began = self._learner, time.perf_counter()
        learner._interruptions.hold()
        self._count_step()
        try:
            yield
        finally:
            self._logger.log({"seconds/sync": time.perf_counter() - began})
            self._logger.end_step()
        self._save_if_due()
        learner._interruptions.release()

    def _count_step(self) -> None:
        learner = self._learner
        has_trained, self._batches = learner._batches > self._batches, learner._batches
        self.step, self._trained_steps = self.step + 1, self._trained_steps + has_trained
        self._empty_steps = 0 if has_trained else self._empty_steps + 1
        if self._config.checkpoint.every:
            self._state, self._buffer_snapshot = self._snapshot(has_trained), BufferSnapshot(self._buffer)
            self._optimizer_steps = learner._optimizer_steps

    def evaluate_if_due(self) -> None:
        """Evaluate as `eval.every` says, log the result, tell the callbacks, and keep the best checkpoint."""
        step, every, display = self.step, self._config.eval.every, self._logger._display
        is_first_or_last = step in (0, self._config.train.steps) or self._callbacks.should_stop
        is_due = every != 0 and (is_first_or_last or (every and step % every == 0))
        if (evaluator := self._evaluator()) is not None and is_due and step not in self._folder.scores:
            display.doing("evaluating")
            evaluation = evaluator()
            with self._learner._interruptions.held():
                self._logger.log_evaluation(step, evaluation)
                self._save_if_due()
            self._callbacks.after_evaluation(step, evaluation.metrics)
            display.doing("")

    def _evaluator(self) -> Callable[[], Evaluation] | None:
        return None if self._eval_collector is None else functools.partial(evaluate, self._eval_collector)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        learner, logger = self._learner, self._logger
        learner._interruptions.hold()
        logger._is_aborted = learner._interruptions.is_aborted
        if logger._is_aborted or not learner._ranks.are_in_step:
            return
        if learner._batches > self._batches:  # The update is whole, but the loop left before the step's end.
            with suppress(Exception):  # The error that stopped the loop is the one to raise.
                self._count_step()
                logger.end_step()
        if not self._trained_steps:
            return
        # Weights that have diverged must not push good ones out.
        has_diverged = isinstance(error, FloatingPointError)
        failure = None
        try:
            if not has_diverged:
                logger._save("checkpoint", self.save, error)
        except (OSError, ValueError) as caught:  # The model is smaller, and may still fit on the disk.
            error = failure = caught
        if not (has_diverged and (self._folder.path / "model").exists()):
            logger._save("model", self._save_model, error)
        if error is not None and not self._checkpoints.steps():
            logger._news.append(f"There is no checkpoint. {self._ways_on()}")
        if failure is not None:
            raise failure

    def _ways_on(self) -> str:
        """Advice on how to go on with a run that has no checkpoint."""
        path = self._folder.path
        if not (path / "model").exists():
            return f"To start over: torchrl-llm resume {path}"
        return (
            f"To train on from its weights: torchrl-llm {self._command} {path / 'config.yaml'} "
            f"model.name={path / 'model'} run.dir=NEW_FOLDER. To start over, move model/ away, and resume"
        )

    def _snapshot(self, owes_update: bool) -> dict[str, Any]:
        """All state but the weights and the buffer. `owes_update`: the sampler lacks this step's weights."""
        return {
            "step": self.step,
            "trained_steps": self._trained_steps,
            "owes_update": owes_update,
            "learner": self._learner._state(),
            "collector": self._collector.state_dict(),
            "callbacks": self._callbacks._state(),
            "generators": generators(),
        }

    def _load(self, path: Path) -> None:
        state = read_plain(path, "state")
        self._learner._load(path, state["learner"], state["optimizer"])
        load_buffer(self._buffer, state["buffer"])
        self._restore_collector(state["collector"], state["owes_update"])
        self._callbacks._load(state.get("callbacks", []))  # Format 1 has none.
        set_generators(state["generators"])
        self.step, self._trained_steps = state["step"], state["trained_steps"]

    def _restore_collector(self, state: Mapping[str, Any], owes_update: bool) -> None:
        """Give the sampler the weights. That raises its version, which stays only if the step had trained."""
        self._collector.load_state_dict(state)
        self._collector.update_policy_weights_(self._learner.weights)
        if not owes_update:
            self._collector.load_state_dict(state)

    def _save_if_due(self) -> None:
        every = self._config.checkpoint.every
        if every and (
            self.step % every == 0 or self._best([*self._checkpoints.steps(), self.step]) == [self.step]
        ):
            self.save()

    def save(self) -> Path | None:
        """Write the checkpoint of the last whole step now, unless the weights have changed since."""
        if self._state is not None and self._optimizer_steps == self._learner._optimizer_steps:
            if self.step not in self._checkpoints.steps():
                self._folder.flush()
                self._checkpoints.save(self.step, functools.partial(self._write, self._state))
            steps = self._checkpoints.steps()
            self._checkpoints.keep(steps[-self._config.checkpoint.keep :] + self._best(steps))
        return self._checkpoints.path(self.step) if self.step in self._checkpoints.steps() else None

    def _write(self, state: dict[str, Any], folder: Path) -> None:
        state = state | {"optimizer": self._learner._save(folder), "buffer": self._buffer_snapshot.state()}
        try:
            write_plain(state, folder, "state")
        except safetensors.SafetensorError as error:
            raise OSError(error) from None

    def _best(self, steps: list[int]) -> list[int]:
        """A list of the step with the best evaluation. It is empty without one, or without `keep_best`."""
        scores = self._folder.scores
        if self._config.teacher.name is not None and not any(scores.values()):
            return []  # Nothing may reward such a run, and then each evaluation would be the best so far.
        scored = [
            step for step in steps if scores.get(step) is not None and self._config.checkpoint.keep_best
        ]
        return sorted(scored, key=lambda step: (scores[step], step))[-1:]

    @property
    def _tokenizer(self) -> Any:
        return self._collector.env.tokenizer

    def _save_model(self) -> Path:
        def write(folder: Path) -> None:
            try:
                save_model(self._config, self._learner.weights, folder)
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write {folder}: {error}") from None
            save_tokenizer(self._tokenizer, folder)

        return self._folder.save_model(write, self.step)
