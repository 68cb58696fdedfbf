"""From a config to its teacher."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from ...data.images.processing import preprocessor_of
from ...modules.attention.passes import input_device
from ...modules.sharding import is_sharded
from ...modules.teachers.local import Teacher
from ...modules.teachers.server import VLLMTeacher
from ...modules.teachers.vocabulary import check_same_tokens
from ..config.hardware import LoraConfig
from ..config.schema import Config
from ..factories.images import uses_images
from ..factories.model import find_device, load_sharded, load_tokenizer, load_whole
from ..runs.snapshots import generators_untouched

_PROBE = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def config_of_teacher(config: Config) -> Config:
    """The config with the teacher as its model, so that it is loaded as any other."""
    own = config.teacher
    model = replace(
        config.model,
        name=own.name or "",
        revision=own.revision,
        load_in_4bit=own.load_in_4bit,
        trust_remote_code=own.trust_remote_code,
        activation_checkpointing=False,
    )
    return replace(config, model=model, lora=LoraConfig(), images=replace(config.images, train="none"))


@contextmanager
def naming_teacher() -> Iterator[None]:
    """Have an error in loading the teacher name its keys, and not the student's."""
    try:
        yield
    except (ValueError, ImportError) as error:
        text = str(error)
        for key in ("name", "revision", "load_in_4bit", "trust_remote_code"):
            text = text.replace(f"model.{key}", f"teacher.{key}")
        error.args = (text,)
        raise


def check_teacher(config: Config, tokenizer: Any) -> None:
    """Refuse a teacher that does not fit the student, or a server that does not answer. Load no weights."""
    if config.teacher.url is not None:
        if uses_images(config):
            raise ValueError(
                "teacher.url cannot go with images: leave it out, and the teacher is loaded here"
            )
        _on_server(config, tokenizer)
        return
    find_device(config.teacher.device or "cpu", "teacher.device")
    with naming_teacher():
        own = load_tokenizer(config_of_teacher(config))
    check_same_tokens(own, tokenizer)
    ours, theirs = preprocessor_of(tokenizer), preprocessor_of(own)
    if ours is not None and (theirs is None or theirs._identity != ours._identity):
        raise ValueError(
            f"teacher.name={config.teacher.name} must prepare images as the student does, since it is shown "
            "the student's, but its processor has other settings"
        )
    if _chat_format(own) != _chat_format(tokenizer):
        warnings.warn(
            "the teacher's chat template or stop token is not the student's. It reads the student's tokens, "
            "so it may not end a turn where the student should: warm the student up in the teacher's format, "
            "with the teacher's tokenizer files",
            stacklevel=2,
        )


def _chat_format(tokenizer: Any) -> tuple[Any, ...]:
    """The stop token and a rendered conversation, by which two chat formats are compared.

    It has a system message if the template takes one, since a default one often has the model's name.
    """
    for messages in (_PROBE, _PROBE[1:]):
        try:
            return tokenizer.eos_token, tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template may raise anything.
            continue
    return (tokenizer.eos_token,)


def _on_server(config: Config, tokenizer: Any) -> VLLMTeacher:
    own = config.teacher
    return VLLMTeacher(own.url or "", own.name or "", tokenizer, timeout=own.timeout)


def make_teacher(config: Config, model: nn.Module) -> Teacher | VLLMTeacher | None:
    """The teacher that `teacher.name` names, if any. Under torchrun it is sharded, as the model is."""
    if config.teacher.name is None:
        return None
    tokenizer, own = load_tokenizer(config), config_of_teacher(config)
    if config.teacher.url is not None:
        return _on_server(config, tokenizer)
    device = input_device(model)
    if config.teacher.device is not None:
        device = find_device(config.teacher.device, "teacher.device")
    with naming_teacher(), generators_untouched():
        if is_sharded(model):
            teacher = load_sharded(own, device, is_trained=False, is_teacher=True)
        else:
            teacher = load_whole(own, device, is_teacher=True).requires_grad_(False)
        its_tokenizer = load_tokenizer(own)
    return Teacher(teacher, its_tokenizer, tokenizer)
