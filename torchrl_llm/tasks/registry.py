"""The tasks that ship with the package."""

from .._checks import check_choice
from . import demo, gsm8k
from .task import Task

_TASKS = {"demo": demo.TASK, "gsm8k": gsm8k.TASK}


def get_task(name: str) -> Task:
    check_choice("task", name, _TASKS)
    return _TASKS[name]
