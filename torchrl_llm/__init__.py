"""RL post-training of language models, from parts that plug into TorchRL."""

from typing import TYPE_CHECKING

from ._lazy import lazy_names

if TYPE_CHECKING:
    from .collectors._ray_start import start_ray as start_ray
    from .collectors.asynchronous import AsyncLLMCollector as AsyncLLMCollector
    from .collectors.ray import RayLLMCollector as RayLLMCollector
    from .collectors.sync import SyncLLMCollector as SyncLLMCollector
    from .data.advantage import MCAdvantage as MCAdvantage
    from .data.full_sequences import FullSequences as FullSequences
    from .data.prompts import load_prompts as load_prompts
    from .data.ssr_buffer import SSRReplayBuffer as SSRReplayBuffer
    from .data.ssr_sampler import SSRSampler as SSRSampler
    from .envs._calculator import calculator as calculator
    from .envs.interaction import Interaction as Interaction
    from .envs.kl_reward import KLReward as KLReward
    from .envs.llm_env import LLMEnv as LLMEnv
    from .envs.rethinking import AddThinkingPrompt as AddThinkingPrompt
    from .envs.reward import Reward as Reward
    from .envs.templates import PromptTemplate as PromptTemplate
    from .envs.thinking import ThinkingTemplate as ThinkingTemplate
    from .envs.tools import Tools as Tools
    from .modules._precision import use_mixed_precision as use_mixed_precision
    from .modules._sharding import shard_model as shard_model
    from .modules.policy import TransformersPolicy as TransformersPolicy
    from .modules.scoring import compute_log_probs as compute_log_probs
    from .modules.vllm.local import VLLMEngine as VLLMEngine
    from .modules.vllm.policy import VLLMPolicy as VLLMPolicy
    from .modules.vllm.servers import VLLMServers as VLLMServers
    from .objectives.correction import ImportanceCorrection as ImportanceCorrection
    from .objectives.grpo import GRPOLoss as GRPOLoss
    from .objectives.objective import Objective as Objective
    from .objectives.objective import policy_objective as policy_objective
    from .tasks._registry import get_task as get_task
    from .tasks.task import Task as Task

_MODULES = {
    "AddThinkingPrompt": "envs.rethinking",
    "AsyncLLMCollector": "collectors.asynchronous",
    "FullSequences": "data.full_sequences",
    "GRPOLoss": "objectives.grpo",
    "ImportanceCorrection": "objectives.correction",
    "Interaction": "envs.interaction",
    "KLReward": "envs.kl_reward",
    "LLMEnv": "envs.llm_env",
    "MCAdvantage": "data.advantage",
    "Objective": "objectives.objective",
    "PromptTemplate": "envs.templates",
    "RayLLMCollector": "collectors.ray",
    "Reward": "envs.reward",
    "SSRReplayBuffer": "data.ssr_buffer",
    "SSRSampler": "data.ssr_sampler",
    "SyncLLMCollector": "collectors.sync",
    "Task": "tasks.task",
    "ThinkingTemplate": "envs.thinking",
    "Tools": "envs.tools",
    "TransformersPolicy": "modules.policy",
    "VLLMEngine": "modules.vllm.local",
    "VLLMPolicy": "modules.vllm.policy",
    "VLLMServers": "modules.vllm.servers",
    "calculator": "envs._calculator",
    "compute_log_probs": "modules.scoring",
    "get_task": "tasks._registry",
    "load_prompts": "data.prompts",
    "policy_objective": "objectives.objective",
    "shard_model": "modules._sharding",
    "start_ray": "collectors._ray_start",
    "use_mixed_precision": "modules._precision",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
