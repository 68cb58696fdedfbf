"""The typed schema of a run. docs/config.md describes each key. This module loads without torch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelConfig:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: str = "auto"
    reference_device: str | None = None
    precision: str = "fp32"
    load_in_4bit: bool = False
    activation_checkpointing: bool = False
    compile: bool = False


@dataclass
class LoraConfig:
    enabled: bool = False
    rank: int = 16
    alpha: int = 32
    targets: list[str] = field(default_factory=list)
    export: str = "merged"


@dataclass
class VLLMConfig:
    servers: int = 0
    urls: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)
    host: str = "127.0.0.1"
    transfer: str = "files"
    weights_dir: str | None = None
    trainer_address: str = "127.0.0.1"
    timeout: float = 600.0
    retries: int = 3


@dataclass
class DataConfig:
    train: str | None = None
    eval: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    max_prompt_tokens: int | None = None


@dataclass
class PromptConfig:
    template: str = "{prompt}"
    system: str | None = None
    examples: list[list[str]] = field(default_factory=list)
    thinking: str | None = None
    instruction: str | None = None
    prefill: bool = False
    chat_options: dict[str, Any] = field(default_factory=dict)


@dataclass
class RethinkConfig:
    enabled: bool = False
    when: str = "finished"
    probability: float = 1.0
    max_rounds: int = 1
    role: str = "assistant"
    cut_answer: bool | None = None
    prompts: list[str] = field(default_factory=list)


@dataclass
class ScoringConfig:
    weights: dict[str, float] = field(default_factory=dict)
    timeout: float | None = 60.0
    workers: int | None = None
    length_penalty: list[int] | None = None
    kl_coeff: float = 0.0


@dataclass
class RolloutConfig:
    backend: str = "transformers"
    device: str | None = None
    prompts: int = 4
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0
    stop: list[str] = field(default_factory=list)
    max_turns: int = 8
    max_context_tokens: int | None = None
    tool_timeout: float = 30.0
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None


@dataclass
class AdvantageConfig:
    estimator: str = "zscore"
    drop_flat_groups: bool = False
    drop_truncated: bool = False
    max_refills: int = 3


@dataclass
class ReplayConfig:
    enabled: bool = False
    capacity: int = 4096
    alpha: float = 1.0
    keep_fresh: bool = True
    max_age: int | None = 8
    clear_every: int | None = None


@dataclass
class CorrectionConfig:
    enabled: bool = False
    level: str = "token"
    mode: str = "truncate"
    low: float = 0.0
    high: float = 2.0


@dataclass
class LossConfig:
    objective: str = "grpo"
    options: dict[str, Any] = field(default_factory=dict)
    aggregation: str | None = None
    fixed_length: int | None = None
    kl_to_ref_coeff: float = 0.0
    kl_to_inference_coeff: float = 0.0
    entropy_coeff: float = 0.0
    likelihood_coeff: float = 0.0
    correction: CorrectionConfig = field(default_factory=CorrectionConfig)


@dataclass
class TrainConfig:
    steps: int = 100
    lr: float = 1e-6
    warmup_steps: int = 0
    decay: str = "constant"
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    epochs: int = 1
    updates_per_epoch: int = 1
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    forward_micro_batch_size: int | None = None
    forward_micro_batch_tokens: int | None = None


@dataclass
class EvalConfig:
    every: int | None = None
    prompts: int = 96
    rethink: str = "never"
    samples: int | None = None
    temperature: float = 1.0
    max_new_tokens: int | None = None


@dataclass
class WorkersConfig:
    count: int = 1
    update_every: int = 1
    max_restarts: int = 3
    max_groups: int | None = None
    threads: int | None = None
    gpus: list[str] = field(default_factory=list)
    weights_dir: str | None = None


@dataclass
class RayConfig:
    enabled: bool = False
    address: str | None = None
    cpus: int = 1
    gpus: float = 0.0


@dataclass
class CheckpointConfig:
    every: int = 50
    keep: int = 2
    keep_best: bool = True


@dataclass
class LogConfig:
    groups: int = 2
    tensorboard: bool = False
    wandb: bool = False
    wandb_project: str = "torchrl_llm"


@dataclass
class RunConfig:
    dir: str | None = None
    resume: bool = False


@dataclass
class Config:
    task: str = "demo"
    reward: str | None = None
    tools: list[str] = field(default_factory=list)
    interaction: str | None = None
    mode: str = "sync"
    max_staleness: int | None = None
    seed: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    rethink: RethinkConfig = field(default_factory=RethinkConfig)
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    vllm: VLLMConfig = field(default_factory=VLLMConfig)
    workers: WorkersConfig = field(default_factory=WorkersConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    run: RunConfig = field(default_factory=RunConfig)
