"""Every setting of a run, as a tree of dataclasses. This module loads without torch.

docs/config.md is generated from the docstrings here, and from those of the sections that it imports.
"""

from dataclasses import dataclass, field
from typing import Any

from ..distillation.settings import TeacherConfig
from .hardware import LoraConfig, ModelConfig, RayConfig, VLLMConfig, WorkersConfig
from .sft import SampleConfig, SFTConfig
from .task import DataConfig, ImagesConfig, JudgeConfig, PromptConfig, RethinkConfig, ScoringConfig


@dataclass
class RolloutConfig:
    """Sampling. See docs/sampling.md."""

    backend: str = "transformers"
    """What samples the responses: `transformers` or `vllm`."""
    device: str | None = None
    """The device of a copy of the model that samples, with transformers. In async mode, the workers'."""
    prompts: int = 4
    """How many prompts a step has."""
    group_size: int = 8
    """How many episodes each prompt gets: at least 2, unless there is a teacher."""
    max_new_tokens: int = 256
    """The most tokens in one response."""
    temperature: float = 1.0
    """The sampling temperature, which must be above 0."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a response."""
    max_turns: int = 8
    """The most turns in an episode."""
    max_context_tokens: int | None = None
    """No turn is added to an episode whose context would then be longer."""
    tool_timeout: float = 30.0
    """How many seconds one call of a tool may take."""
    micro_batch_size: int | None = None
    """The most rows that are sampled at once."""
    micro_batch_tokens: int | None = None
    """The most tokens, of prompts and responses, that are held at once while sampling."""
    interaction_timeout: float | None = 300.0
    """The seconds for one call of an interaction, or for an agent between two calls. Null is no limit."""
    agent_host: str = "127.0.0.1"
    """The address on which an agent's calls are served."""
    top_k: int | None = None
    """Sample only among so many of the likeliest tokens. A `top_p` below 1 brings 512 by default."""
    top_p: float = 1.0
    """Then sample only among the likeliest tokens that together have this probability."""
    lockstep: bool = True
    """In sync mode, take each turn of all episodes together, which gives the same bits for a seed."""
    cuda_graphs: bool = True
    """On CUDA and with transformers, replay decode steps as graphs where the model allows it."""


@dataclass
class AdvantageConfig:
    """From returns to advantages. See docs/replay.md."""

    estimator: str = "zscore"
    """Use `zscore`, `centered`, `leave_one_out`, `batch_scaled`, `maxrl`, `gdpo`, `none` or `file.py:f`."""
    drop_flat_groups: bool = False
    """Keep zero-variance groups, whose returns are all equal, out of the batch."""
    drop_truncated: bool = False
    """Keep truncated episodes out of the batch."""
    max_refills: int = 3
    """The most extra rollouts in a step, to replace what was dropped."""
    batch_estimator: str | None = None
    """A second stage over the advantages of a whole rollout, as `file.py:function`."""


@dataclass
class ReplayConfig:
    """Selective Sample Replay. See docs/replay.md."""

    enabled: bool = False
    """Fill the place of zero-variance groups with earlier episodes."""
    capacity: int = 4096
    """How many rows the buffer holds."""
    alpha: float = 1.0
    """An episode is replayed in proportion to the size of its advantage, raised to this power."""
    keep_fresh: bool = True
    """Train on every fresh episode that has an advantage. With false, all are drawn by priority."""
    max_age: int | None = 8
    """The greatest age of a replayed episode, in policy versions."""
    clear_every: int | None = None
    """Forget all earlier episodes after every so many steps."""


@dataclass
class CorrectionConfig:
    """Off-policy correction. See docs/losses.md."""

    enabled: bool = False
    """Weight the objective by the ratio of the proximal policy to the sampler."""
    level: str = "token"
    """Whether each `token` has its own weight, or an `episode` has the product of its tokens'."""
    mode: str = "truncate"
    """What happens to a weight outside the bounds: `truncate` moves it there, and `mask` makes it 0."""
    low: float = 0.0
    """The lower bound of a weight."""
    high: float = 2.0
    """The upper bound of a weight."""


@dataclass
class LossConfig:
    """The objective and its terms. See docs/losses.md."""

    objective: str = "grpo"
    """The objective: `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, `sapo`, `dppo` or `file.py:function`."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options of the objective or the subclass, as in `loss.options.clip_high=0.28`."""
    aggregation: str | None = None
    """`episode_mean`, `token_mean`, `fixed_length` or `file.py:function`. By default, the objective's."""
    fixed_length: int | None = None
    """The length of the `fixed_length` aggregation. By default, `rollout.max_new_tokens`."""
    kl_to_ref_coeff: float = 0.0
    """The weight of the KL to the initial model."""
    kl_to_inference_coeff: float = 0.0
    """The weight of the KL to the policy that sampled."""
    entropy_coeff: float = 0.0
    """The weight of the entropy bonus."""
    likelihood_coeff: float = 0.0
    """The weight of the likelihood of rethought episodes that end right."""
    distill_coeff: float | None = None
    """The weight of the reverse KL to the teacher: 1 unless given, if there is a `teacher.name`."""
    distill_estimator: str = "sampled"
    """That KL is estimated from the `sampled` token, or summed over the `full` vocabulary."""
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)
    terms: list[str] = field(default_factory=list)
    """Further terms, each a function or a `LossTerm`, as `file.py:name`."""
    term_coeffs: dict[str, float] = field(default_factory=dict)
    """The weight of each of those terms, by its name, as in `loss.term_coeffs.drift=0.1`."""
    subclass: str | None = None
    """A subclass of `GRPOLoss` to use in its place, as `file.py:Class`."""


@dataclass
class TrainConfig:
    """The optimiser, which is AdamW, and its passes."""

    steps: int = 100
    """How many batches the run trains on."""
    lr: float = 1e-6
    """The learning rate."""
    warmup_steps: int = 0
    """Over how many steps the learning rate rises evenly to its full value."""
    decay: str = "constant"
    """The rate stays `constant`, or falls towards 0 after the last step on a `linear` or `cosine` curve."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float | None = 1.0
    """The norm to which gradients are clipped. With null, they are not clipped."""
    epochs: int = 1
    """How many passes are made over each batch."""
    updates_per_epoch: int = 1
    """Into how many optimiser steps each pass is split."""
    micro_batch_size: int | None = None
    """The most rows in a training pass."""
    micro_batch_tokens: int | None = None
    """The most tokens in a training pass, a shared prefix counted once. By default, what fits."""
    forward_micro_batch_size: int | None = None
    """The most rows in a pass without gradients."""
    forward_micro_batch_tokens: int | None = None
    """The most tokens in a pass without gradients."""
    scheduler: str | None = None
    """A `file.py:function` from the optimiser to a learning-rate scheduler. See docs/extending.md."""


@dataclass
class EvalConfig:
    """Evaluation on held-out prompts. See docs/runs.md."""

    every: int | None = None
    """Evaluate every so many steps, as well as before and after training. With 0, never evaluate."""
    prompts: int = 96
    """How many prompts are held out. Taken from the training prompts, they are at most half of those."""
    rethink: str = "never"
    """Whether evaluation rethinks: `never`, `blind` to the answer, or `with_answer`."""
    samples: int | None = None
    """How many samples each prompt gets, for pass@k. By default 0 in a run, and 8 for `torchrl-llm eval`."""
    temperature: float = 1.0
    """The temperature of the samples for pass@k. The accuracy comes from greedy responses."""
    max_new_tokens: int | None = None
    """The most tokens in an evaluated response. By default, `rollout.max_new_tokens`."""
    top_k: int | None = None
    """The samples for pass@k are drawn among so many of the likeliest tokens, whatever training does."""
    top_p: float = 1.0
    """And then among the likeliest tokens that together have this probability. This brings no `top_k`."""


@dataclass
class CheckpointConfig:
    """For resuming. See docs/runs.md."""

    every: int = 50
    """Write a checkpoint every so many steps. With 0 there is none, not even at the end."""
    keep: int = 2
    """How many of the newest checkpoints are kept."""
    keep_best: bool = True
    """Also keep the checkpoint with the best evaluation."""


@dataclass
class LogConfig:
    """What is recorded beside the metrics. See docs/runs.md."""

    groups: int = 2
    """How many groups of each step are kept, for `rollouts/` and the report."""
    tensorboard: bool = False
    """Log to TensorBoard."""
    wandb: bool = False
    """Log to Weights & Biases."""
    wandb_project: str = "torchrl_llm"
    """The project in Weights & Biases."""


@dataclass
class RunConfig:
    """The run's folder. See docs/runs.md."""

    dir: str | None = None
    """The folder of the run. By default, `runs/TASK-DATE-TIME`."""
    resume: bool = False
    """Continue the run in `run.dir`, if there is one."""


@dataclass
class Config:
    """All settings of a run, as a tree of dataclasses. docs/config.md lists them.

    `load_config` makes one, and checks its values against each other.

    Example:
        >>> from torchrl_llm.trainers import Config
        >>> Config().rollout.group_size
        8
    """

    task: str = "demo"
    """The prompts and their rewards: a name, `LIBRARY:NAME` or `file.py:NAME`. See docs/tasks.md."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """The settings of another library's task, as in `task_options.seed=1`. See docs/environments.md."""
    reward: str | None = None
    """A `file.py:function` or `judge`, or several with commas, in place of the task's reward."""
    tools: list[str] = field(default_factory=list)
    """The tools: `calculator`, `file.py:function` or `mcp:COMMAND`. See docs/thinking-and-tools.md."""
    interaction: str | None = None
    """An environment of your own that answers the model, as `file.py:Class`."""
    agent: str | None = None
    """An agent that calls the OpenAI API, as `file.py:function`. See docs/agents.md."""
    mode: str = "sync"
    """`sync` samples and trains in turn. In `async` mode, workers sample while the learner trains."""
    max_staleness: int | None = None
    """In async mode, the most versions between sampling and training: 1 unless given."""
    seed: int = 0
    """The seed of the order of prompts, the samples and the replay."""
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    images: ImagesConfig = field(default_factory=ImagesConfig)
    rethink: RethinkConfig = field(default_factory=RethinkConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VLLMConfig = field(default_factory=VLLMConfig)
    workers: WorkersConfig = field(default_factory=WorkersConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sft: SFTConfig = field(default_factory=SFTConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    run: RunConfig = field(default_factory=RunConfig)
    callbacks: list[str] = field(default_factory=list)
    """`Callback`s of the training loop, each as `file.py:Class`. See docs/extending.md."""
    mixture: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Tasks to mix, as in `mixture.sums.task=gsm8k mixture.sums.weight=3`. See docs/mixtures.md."""
