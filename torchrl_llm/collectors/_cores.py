"""Divides a CPU's cores between learner and workers. Each side gets those that the other is not using."""

import threading
from collections.abc import Callable

import torch
from torch import nn


class Cores:
    """Two sides that each start a thread for every core run many times slower than with half."""

    def __init__(self, workers: int, threads: int | None, are_shared: bool) -> None:
        self._all = torch.get_num_threads()
        self._are_shared = are_shared and not torch.cuda.is_available()
        self.each = threads or max(1, self._all // 2 // workers)
        self.each_when_alone = threads or max(1, self._all // workers)
        self.computing_workers: Callable[[], int] = lambda: 0
        self._learner = threading.current_thread()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def adjust(self, *_: object) -> None:
        if self._are_shared and threading.current_thread() is self._learner:
            count = max(1, self._all - self.each * self.computing_workers())
            if count != torch.get_num_threads():
                torch.set_num_threads(count)

    def follow(self, model: object) -> None:
        """torch's setting holds for one thread, so the learner's own thread has to adjust it as it goes."""
        if self._are_shared and isinstance(model, nn.Module) and not self._hooks:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._hooks = [parameter.register_post_accumulate_grad_hook(self.adjust) for parameter in trained]

    def give_back(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.computing_workers = lambda: 0
        self.adjust()
        self._are_shared = False
