"""The config, the training loop, and the `parts` that it takes."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

if TYPE_CHECKING:
    from ._config_files import load_config as load_config
    from .config import Config as Config
    from .loop import train as train

_MODULES = {"Config": "config", "load_config": "_config_files", "train": "loop"}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
