"""The config, the training loop, and the `parts` that it takes."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

if TYPE_CHECKING:
    from ._config_files import load_config as load_config
    from ._learner import follow as follow
    from ._report import read_metrics as read_metrics
    from ._report import write_report as write_report
    from ._saved_runs import load_run as load_run
    from .config import Config as Config
    from .loop import train as train

_MODULES = {
    "Config": "config",
    "follow": "_learner",
    "load_config": "_config_files",
    "load_run": "_saved_runs",
    "read_metrics": "_report",
    "train": "loop",
    "write_report": "_report",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
