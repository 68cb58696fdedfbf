"""A side's end of the pipe: it waits for its turn, and reports the time of each phase."""

import json
import os
import sys
import time
from typing import Any

import torch
from _peer import peak_memory
from transformers import AutoModelForCausalLM, AutoTokenizer

from .job import Job


class Clock:
    def __init__(self) -> None:
        # Libraries print, so the answers take the real output and all else goes to the errors.
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.job = Job(**json.loads(sys.stdin.readline()))
        self.tokenizer = AutoTokenizer.from_pretrained(self.job.model)
        self._report: dict[str, float] = {}

    def load_model(self) -> Any:
        self._model = AutoModelForCausalLM.from_pretrained(self.job.model, dtype=torch.float32)
        return self._model.to(self.job.device)

    def begin_step(self) -> None:
        while self._exchange() == "evaluate":
            self._report = {"accuracy": self._accuracy()}
        self._report = {"seconds": 0.0}
        self._mark = time.perf_counter()

    def end(self, phase: str, **counts: int) -> None:
        """The phases are sampling, training (the forward and backward passes) and update."""
        on_gpu = self.job.device.startswith("cuda")
        if on_gpu:
            torch.cuda.synchronize()
        began, self._mark = self._mark, time.perf_counter()
        self._report["seconds"] += self._mark - began
        memory = torch.cuda.max_memory_allocated() if on_gpu else peak_memory()
        self._report |= {phase: self._mark - began, "memory": memory, **counts}

    def _exchange(self) -> str:
        print(json.dumps(self._report), file=self._answers, flush=True)
        return json.loads(sys.stdin.readline() or sys.exit())

    @torch.no_grad()
    def _accuracy(self) -> float:
        """Greedy, and by plain transformers, so that no side judges itself."""
        messages, answers = zip(*self.job.held_out, strict=True)
        texts = self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
        inputs = self.tokenizer(texts, return_tensors="pt", **options).to(self.job.device)
        settings = {"do_sample": False, "use_cache": True, "max_new_tokens": self.job.new_tokens}
        responses = self._model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist()
        stop = self.tokenizer.eos_token_id
        rewards = [
            self.job.reward(self.tokenizer.decode(ids, skip_special_tokens=True), answer, stop in ids)
            for ids, answer in zip(responses, answers, strict=True)
        ]
        return sum(rewards) / len(rewards)
