"""Samples on vLLM servers over HTTP, so that generation can have GPUs or machines of its own.

Requests and answers carry token ids, so nothing is tokenised twice. New weights reach the servers through
files, or from GPU to GPU.
"""

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....data.images.processing import preprocessor_of
from ....utils.checks import check_choice, check_count, check_number
from ....utils.processes import visible_gpus
from ...micro_batches import Budget
from ...model.unwrapping import compute_dtype, inner_model
from ...model.weights import write_checkpoint
from ..requests import Backend, Distribution
from .client import Call, Client, ServerError, root_of
from .engine import Engine, Scratch, Weights, check_options, engine_arguments, require_vllm
from .gpu_transfer import GpuTransfer
from .launch import ServerProcess, gpu_arguments
from .streams import Abilities, ServerBackend, examine

_REQUESTS_AT_ONCE = 256
_REMEMBERED_GROUPS = 1 << 16
_TIDY_SECONDS = 5.0
_START_SECONDS = 900.0


class VLLMServers(Engine):
    """Starts vLLM servers or connects to running ones, for `VLLMPolicy(engine=...)`.

    Anyone who can reach a server's control routes can replace its weights, so keep it on a trusted network.

    Args:
        servers: how many to start, or the URLs of running servers, whose weights are then overwritten.
        transfer: how full weights are sent: `"files"`, `"nccl"` (between GPUs) or `"ipc"` (on one GPU).
            Adapters are always sent as files.
        weights_dir: the folder for those files. The servers must see it under the same path.
        gpus: the GPUs of each server that is started, as this process numbers them: `["1", "2,3"]`.
        host: the address on which started servers listen.
        trainer_address: the address at which servers reach this process, for NCCL.
        timeout: seconds that a server may go without sending a token, or take to load weights.
        retries: further tries after a lost connection, a timeout, or an answer of 429 or 5xx.
        start_timeout: seconds allowed for started servers to become ready.
        **options: vLLM's engine arguments, for servers that are started.

    Example:
        Train on GPU 0, and sample on two servers, of which the second spans two GPUs:

        >>> from torchrl_llm import VLLMPolicy, VLLMServers
        >>> servers = VLLMServers(2, gpus=["1", "2,3"], transfer="nccl")  # doctest: +SKIP
        >>> policy = VLLMPolicy(model, tokenizer, max_new_tokens=256, engine=servers)  # doctest: +SKIP
        >>> policy.close()  # doctest: +SKIP
    """

    def __init__(
        self,
        servers: int | Sequence[str] = 1,
        *,
        transfer: str = "files",
        weights_dir: str | Path | None = None,
        gpus: Sequence[str] = (),
        host: str = "127.0.0.1",
        trainer_address: str = "127.0.0.1",
        timeout: float = 600.0,
        retries: int = 3,
        start_timeout: float = _START_SECONDS,
        **options: Any,
    ) -> None:
        super().__init__()
        check_choice("transfer", transfer, ("files", "nccl", "ipc"))
        check_number("timeout", timeout, above=0)
        check_number("start_timeout", start_timeout, above=0)
        check_count("retries", retries, minimum=0)
        check_options(options)
        self._count, self.urls = _count_and_urls(servers)
        if self.urls and (options or gpus or host != "127.0.0.1"):
            raise ValueError(
                "engine options, gpus and host have no effect on servers that are already running"
            )
        if self.urls and start_timeout != _START_SECONDS:
            warnings.warn("start_timeout has no effect on servers that are already running", stacklevel=2)
        if gpus and len(gpus) != self._count:
            raise ValueError(f"gpus must have one entry for each of the {self._count} servers")
        self._gpus = [visible_gpus(str(entry)) for entry in gpus]
        if transfer != "files" and not torch.cuda.is_available():
            raise ValueError(f"transfer={transfer} needs CUDA: use files")
        if self._count or transfer != "files":
            require_vllm()
        self._transfer, self._weights_dir, self._trainer_address = transfer, weights_dir, trainer_address
        self._host, self._start_timeout, self._options = host, start_timeout, options
        self._client = Client(timeout, retries, _REQUESTS_AT_ONCE)
        self._processes: dict[str, ServerProcess] = {}
        self._transfers: list[GpuTransfer] = []
        self._is_exclusive = not self._count
        self._url_of_group: dict[Hashable, str] = {}
        self._names: dict[str, str] = {}
        options = options | {"transfer": transfer, "weights_dir": weights_dir, "gpus": gpus, "host": host}
        options |= {"trainer_address": trainer_address, "timeout": timeout, "retries": retries}
        options |= {"start_timeout": start_timeout}
        self._remake: Callable[[], Engine] = functools.partial(VLLMServers, servers, **options)

    def _start(self, model: nn.Module, tokenizer: Any) -> None:
        if self._names:
            raise ValueError("these servers already serve a policy: use policy.variant for a second one")
        self._scratch = Scratch(self._weights_dir)
        if preprocessor_of(tokenizer):
            require_vllm()  # Its code packs the images, also for servers that run elsewhere.
            arguments = engine_arguments(model, tokenizer, self._options)
            self._images = self._scratch.image_items(model, tokenizer, arguments, over_http=True)
        if self._count:
            try:
                self._launch(model, tokenizer)
            except BaseException:
                self.close()
                raise
        served = [answer["data"][0] for answer in self._ask_all("/v1/models")]
        self._names = {url: one["id"] for url, one in zip(self.urls, served, strict=True)}
        self._max_model_len = min(one["max_model_len"] for one in served)
        self._vocabulary = inner_model(model).config.get_text_config().vocab_size
        if self._transfer != "files":
            for url, answer in zip(self.urls, self._ask_all("/get_world_size"), strict=True):
                settings = answer["world_size"], self._trainer_address, self._client.timeout
                self._transfers.append(GpuTransfer(self._transfer, model, url, *settings, self._merges))
        if self._count:
            self._label_weights()
        else:
            self._load_weights(model)
        try:
            self._abilities = {url: examine(self._client, url, name) for url, name in self._names.items()}
            if self._images and (
                reasons := [*filter(None, map(Abilities.why_no_images, self._abilities.values()))]
            ):
                self._images, self._why_no_images = None, reasons[0]
        except ServerError as error:
            raise self._explained(error) from None

    def _launch(self, model: nn.Module, tokenizer: Any) -> None:
        arguments: dict[str, Any] = {"enable_scale_out": True, "enable_prompt_tokens_details": True}
        arguments |= engine_arguments(model, tokenizer, self._options)
        if self._transfer != "files":
            arguments["weight_transfer_config"] = {"backend": self._transfer}
        each = [arguments] * self._count
        if self._gpus or torch.cuda.is_available():
            device = next(model.parameters()).device
            learner = visible_gpus(str(device.index)) if device.type == "cuda" else None
            each = gpu_arguments(self._gpus, self._count, learner, arguments)
        folder = self._scratch.first_checkpoint(model, tokenizer)
        for index, own in enumerate(each):
            gpus, log = self._gpus[index] if self._gpus else None, self._scratch.path / f"server-{index}.log"
            process = ServerProcess(folder, own, self._host, gpus, log)
            self._processes[process.url] = process
        self.urls = list(self._processes)
        deadline = time.monotonic() + self._start_timeout
        for process in self._processes.values():
            process.wait_until_ready(deadline)
        self._scratch.drop_older()

    def _explained(self, error: ServerError) -> RuntimeError:
        """If a server that we started fails, add the end of its log to the error."""
        process = self._processes.get(error.url)
        return error if process is None else RuntimeError(f"{error}. {process.state()}")

    def _send(self, calls: list[Call]) -> list[Any]:
        try:
            return self._client.send(calls)
        except ServerError as error:
            raise self._explained(error) from None

    def _ask_all(self, route: str, body: dict[str, Any] | None = None) -> list[Any]:
        return self._send([Call(url, route, body) for url in self.urls])

    def _check_distribution(self, distribution: Distribution) -> None:
        for abilities in self._abilities.values():
            abilities.check(distribution, self._log_probs_needed(distribution))

    def _backend(self, budget: Budget, version: int, wake: threading.Event) -> Backend:
        return ServerBackend(self, budget, version, wake)

    def _url_for(self, group: Hashable) -> str:
        """All turns of a group go to one server, whose prefix cache then has their prompt."""
        if len(self._url_of_group) > _REMEMBERED_GROUPS:
            self._url_of_group.clear()
        return self._url_of_group.setdefault(group, self.urls[len(self._url_of_group) % len(self.urls)])

    def _label_weights(self) -> None:
        self._weights = self._next_weights()
        self._ask_all("/update_weight_version", {"new_version": self._weights.label})

    def _foreign(self, url: str, label: str) -> ServerError | None:
        """The error for a server whose weights have this label, unless it is one of ours."""
        if label.startswith(self._name):
            return None
        return ServerError(
            url,
            "no longer has our weights: it was restarted, or another run or worker has replaced them. "
            "Only one policy at a time can use a server",
        )

    def _check_labels(self) -> None:
        if self._weights.number:
            for url, answer in zip(self.urls, self._ask_all("/weight_info"), strict=True):
                if error := self._foreign(url, answer["weight_version"]):
                    raise error

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Within this context the servers stand still, and keep their requests, to have weights replaced."""
        self._check_labels()
        try:
            self._ask_all("/pause?mode=keep&clear_cache=false", {})
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error says more.
                self._resume()
            raise
        self._resume()

    def _resume(self) -> None:
        if self._images:  # The cached encodings come from the tower's old weights.
            self._ask_all("/reset_encoder_cache", {})
        self._label_weights()
        self._ask_all("/resume", {})

    def _load_weights(self, model: nn.Module) -> None:
        if self._transfers:
            with self._replacing():
                for transfer in self._transfers:
                    transfer.send(model)
            return
        write_checkpoint(model, compute_dtype(model), folder := self._scratch.new_folder(), self._merges)
        with self._replacing():
            try:
                self._ask_all(
                    "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
                )
            except ServerError as error:
                raise RuntimeError(f"{error}. It must be able to read {folder} (see weights_dir)") from None
        self._scratch.drop_older()

    def _add_adapter(self, weights: Weights) -> None:
        self._check_labels()
        body = {"lora_name": weights.label, "lora_path": str(weights.adapter)}
        for url in self.urls:
            try:
                self._client.send([Call(url, "/v1/load_lora_adapter", body)])
            except ServerError as error:
                # A try whose answer was lost may have loaded it, and then the next is refused.
                served = self._send([Call(url, "/v1/models")])[0]["data"] if error.status else []
                if not any(one["id"] == weights.label for one in served):
                    raise self._explained(error) from None

    def _remove_adapter(self, weights: Weights) -> None:
        """This is only tidying up, so a server that does not answer is left for the next request to find."""
        client = replace(self._client, timeout=min(self._client.timeout, _TIDY_SECONDS), retries=0)
        for url in self.urls:
            with contextlib.suppress(ServerError):
                client.send([Call(url, "/v1/unload_lora_adapter", {"lora_name": weights.label})])

    def close(self) -> None:
        """Stop the servers that were started here, and remove the weight files. Others keep running."""
        try:
            while self._adapters and not self._count:
                self._remove_adapter(self._adapters.pop())
            while self._transfers:
                self._transfers.pop().close()
        finally:
            for process in self._processes.values():
                process.stop()
            if hasattr(self, "_scratch"):
                self._scratch.remove()


def _count_and_urls(servers: int | Sequence[str]) -> tuple[int, list[str]]:
    if isinstance(servers, int):
        check_count("servers", servers)
        return servers, []
    urls = [servers] if isinstance(servers, str) else servers
    if not urls or not all(url.startswith(("http://", "https://")) for url in urls):
        raise ValueError(f"servers must be a number, or URLs such as http://127.0.0.1:8000, not {servers!r}")
    return 0, list(map(root_of, urls))
