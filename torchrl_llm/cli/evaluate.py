"""`torchrl-llm eval` and `export`: load the model of a run or a checkpoint, then evaluate or save it.

A run can hold weights in two forms. Its `model/` folder is ready for `from_pretrained`. A checkpoint has only
the weights that training changes, and is loaded over the base model.
"""

import sys
import tempfile
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.images.processing import save_tokenizer
from ..modules.model.weights import changing_weights
from ..tasks.problems import identity
from ..trainers.config.hardware import LoraConfig
from ..trainers.config.schema import Config
from ..trainers.evaluation import Evaluation, evaluate
from ..trainers.factories.data import load_held_out, load_splits
from ..trainers.factories.dry_run import try_transforms
from ..trainers.factories.images import uses_images
from ..trainers.factories.model import find_device, load_model, load_tokenizer, load_whole
from ..trainers.factories.pretrained import damaged_file
from ..trainers.factories.sampler.notices import sampling_notices
from ..trainers.factories.sampler.policy import make_evaluated_policy
from ..trainers.parts import make_eval_collector
from ..trainers.runs.adapters import AdapterRecord, load_saved_adapter, read_adapter_record
from ..trainers.runs.checkpoints import Checkpoints, verify
from ..trainers.runs.export import write_model
from ..trainers.runs.record import command_of, load_run, read_record, run_of, saved_config
from ..trainers.runs.verification import Mismatch
from ..trainers.runs.weights import ShardReader, base_checksum, load_weights
from ..trainers.sft.data import count_trained
from ..trainers.sft.settings import for_sft
from ..utils.files import UNFINISHED

_DEFAULT_SAMPLES = 8


def evaluate_model(config: Config, source: Path | None) -> tuple[str, Evaluation]:
    """Evaluate a model on the held-out prompts, and return the model's name or path with the result.

    `source` is the folder of a run or a checkpoint. If it is None, `config.model.name` is evaluated.
    """
    samples = _DEFAULT_SAMPLES if config.eval.samples is None else config.eval.samples
    config = replace(config, eval=replace(config.eval, samples=samples))
    if not (prompts := load_held_out(config)):
        raise ValueError("too few prompts to hold some out: set data.eval")
    try_transforms(config, prompts, evaluation=True)
    for line in sampling_notices(config, "eval") if samples else ():
        print(line, file=sys.stderr)  # The results may be JSON.
    if source is None:
        name, (model, tokenizer) = config.model.name, load_model(config)
    else:
        _warn_of_trained_prompts(prompts, run_of(source))
        name, model, tokenizer = _load_trained(config, source)
    with closing(make_evaluated_policy(config, model, tokenizer, prompts)) as policy:
        collector = make_eval_collector(config, policy, tokenizer, prompts)
        assert collector is not None
        try:
            return name, evaluate(collector)
        finally:
            collector.shutdown()


def export_model(config: Config, source: Path, output: Path) -> str:
    """Save the model of a run or a checkpoint with its tokenizer, and return where its weights came from."""
    # A run with images has recorded that, so its prompts are not read to find out.
    config = replace(config, images=replace(config.images, enabled=uses_images(config, reads_prompts=False)))
    name, model, tokenizer = _load_trained(config, source, as_adapter=config.lora.export == "adapter")
    output.mkdir(parents=True, exist_ok=True)
    # The files appear in `output` only once they have passed their check.
    with tempfile.TemporaryDirectory(UNFINISHED, dir=output) as unfinished:
        try:
            write_model(model, Path(unfinished), config.lora.export == "adapter")
        except Mismatch as error:
            raise Mismatch(f"{error}. Nothing was exported, and {name} is as it was") from error
        save_tokenizer(tokenizer, Path(unfinished))
        for path in list(Path(unfinished).iterdir()):
            path.rename(output / path.name)
    return name


def _warn_of_trained_prompts(prompts: Any, run: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            if command_of(read_record(run)) == "sft":
                seen = count_trained(for_sft(load_run(run)), prompts)
            else:
                trained = set(map(identity, load_splits(load_run(run))[0]))
                seen = sum(identity(prompt) in trained for prompt in prompts)
    except OSError:
        return warnings.warn("the run's training prompts are gone, so these may be among them", stacklevel=2)
    if seen:
        warnings.warn(
            f"{seen} of these {len(prompts)} prompts are among the run's training prompts", stacklevel=2
        )


def _load_trained(config: Config, source: Path, as_adapter: bool = False) -> tuple[str, Any, Any]:
    """Return the weights' path, the model and the tokenizer of a checkpoint, or of a run's newest weights.

    With `as_adapter`, a `model/` whose adapter was merged into the weights is passed over for a checkpoint.
    """
    if source == run_of(source):
        checkpoints, saved = Checkpoints(source), source / "model"
        is_newest = saved.exists() and (read_record(source)["model_step"] or 0) >= max(
            checkpoints.steps(), default=0
        )
        if is_newest and (not as_adapter or (saved / "adapter_config.json").exists()):
            if (damage := damaged_file(saved)) is None:
                return str(saved), *_load_saved(config, saved)
            raise ValueError(f"{damage}. {_way_past_damage(source)}")
        if (step := checkpoints.newest_whole()) is None:
            raise FileNotFoundError(f"the run {source} has no checkpoint, and no model/ that would serve")
        source = checkpoints.path(step)
    else:
        verify(source)
    return str(source), *_load_checkpoint(config, source)


def _way_past_damage(run: Path) -> str:
    checkpoints = Checkpoints(run)
    if not checkpoints.steps():
        return "The run has no checkpoint to make it from again, so restore it from a copy"
    return f"Name the checkpoint {checkpoints.path(checkpoints.steps()[-1])} in place of the run"


def _load_checkpoint(config: Config, folder: Path) -> tuple[Any, Any]:
    """Load a checkpoint over the base model, with the trained adapter, which may be a script's own."""
    adapter = read_adapter_record(folder) or read_adapter_record(run_of(folder) / "model")
    if adapter is None and not config.lora.enabled:
        _refuse_4bit(config, run_of(folder))
    model = _load_base(config, adapter, run_of(folder))
    with ShardReader(folder) as reader:
        load_weights(reader, changing_weights(model), of_model_only=True)
    return model, load_tokenizer(config)


def _load_base(config: Config, adapter: AdapterRecord | None, run: Path) -> Any:
    """Load the model that the run began with. Warn if an adapter was trained over other base weights."""
    if adapter is not None:
        _warn_of_lora_keys(config, run)
    model = load_whole(config, find_device(config.model.device, "model.device"), adapter)
    first = read_record(run)["fingerprints"].get("model.name")
    if hasattr(model, "peft_config") and first and first != str(base_checksum(model)):
        warnings.warn(
            f"model.name={config.model.name} is not the base that the adapter was trained over: its weights "
            "or their precision differ, so this is not exactly the trained model",
            stacklevel=2,
        )
    return model


def _load_saved(config: Config, folder: Path) -> tuple[Any, Any]:
    """Load a run's `model/` folder, which holds an adapter or a whole model."""
    if (folder / "adapter_config.json").exists():
        model = _load_base(config, read_adapter_record(folder), folder.parent)
        load_saved_adapter(model, folder)
        return model, load_tokenizer(config)
    _refuse_4bit(config, folder.parent)
    _warn_of_lora_keys(config, folder.parent)
    whole = replace(config.model, name=str(folder), revision=None, load_in_4bit=False)
    return load_model(replace(config, model=whole, lora=LoraConfig()))


def _refuse_4bit(config: Config, run: Path) -> None:
    """Whole weights are loaded as they were saved, so an override that asks for 4 bits would be lost."""
    if config.model.load_in_4bit and not saved_config(run).model.load_in_4bit:
        raise ValueError(
            "model.load_in_4bit has no effect on a run's own weights. To evaluate them in 4 bits: "
            f"torchrl-llm eval {run / 'config.yaml'} model.name={run / 'model'} model.load_in_4bit=true"
        )


def _warn_of_lora_keys(config: Config, run: Path) -> None:
    """Name the overrides that a trained adapter passes over. Released commands accept them."""
    trained = saved_config(run).lora
    for name in ("rank", "alpha", "targets"):
        if getattr(config.lora, name) != getattr(trained, name):
            warnings.warn(f"lora.{name} has no effect on a model that is already trained", stacklevel=2)
