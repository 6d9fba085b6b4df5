"""Build SGLang's whole `Scheduler`, with its worker and pools, on a CPU and with no weights.

A model class of the caller's takes the place of SGLang's, and lists take the place of its sockets.
"""

import atexit
import contextlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvcache._util.extras import require
from kvcache.conformance.adapters.sglang import environ, runtime, torch

# This module needs a newer torchvision than any that loads beside a CPU torch. Text never uses it.
sys.modules.setdefault("sglang.srt.multimodal.exact_gpu_image_preprocess", mock.MagicMock())
schedulers, messages, arguments, mamba_arguments = (
    require(f"sglang.srt.{name}", "sglang")
    for name in ("managers.scheduler", "managers.io_struct", "server_args", "arg_groups.mamba_hook")
)
with mock.patch("pkgutil.iter_modules", return_value=()):  # or it imports hundreds of models
    _MODELS = require("sglang.srt.models.registry", "sglang").ModelRegistry.models


class Scheduler(schedulers.Scheduler):  # type: ignore[misc, name-defined]
    """It reads `inbox` and writes `outbox`, and its loop returns after each turn."""

    def init_ipc_channels(self, port_args: object) -> None:
        self.inbox: list[Any] = []
        self.outbox: list[Any] = []
        sender = SimpleNamespace(send_output=lambda output, *_: self.outbox.append(output))
        self.ipc_channels = SimpleNamespace(
            send_to_tokenizer=sender, send_to_detokenizer=sender, send_metrics_from_scheduler=None
        )
        self.recv_from_tokenizer = self.load_snapshot_writer = None

    def init_request_receiver(self) -> None:
        def receive(local_reqs: list[Any]) -> list[Any]:
            received, self.inbox = [*self.inbox, *local_reqs], []
            return received

        self.request_receiver = SimpleNamespace(
            recv_requests=receive, wait_for_progress=lambda: None, has_pending=lambda: False
        )

    def increment_scheduler_iterations(self) -> None:
        self.gracefully_exit = True

    def run_one_turn(self) -> None:
        self.gracefully_exit = False
        schedulers.dispatch_event_loop(self)


@contextlib.contextmanager
def running(model: type, config: dict[str, Any], **settings: Any) -> Iterator[Scheduler]:
    """A server of `model`, with that `config.json`. Its settings are global, so one at a time."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "config.json").write_text(json.dumps(config))
        stack.enter_context(mock.patch.dict(_MODELS, dict.fromkeys(config["architectures"], model)))
        logging.disable(logging.WARNING)  # it warns of each retraction
        stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(runtime.get_context().override_server_args())  # it undoes `publish`
        with _on_a_cpu():
            server = arguments.ServerArgs(
                model_path=folder,
                device="cpu",
                attention_backend="torch_native",
                load_format="dummy",
                skip_tokenizer_init=True,
                grammar_backend="none",
                random_seed=0,
                **settings,
            )
            ranks = schedulers.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
            schedulers.publish(server, role="scheduler", ranks=ranks)
            scheduler = Scheduler(server, SimpleNamespace(nccl_port=0))
        stack.enter_context(scheduler._served_model_scope)
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        scheduler._war_barrier_enabled = False  # a CPU has no second stream to fence
        yield scheduler


@contextlib.contextmanager
def _on_a_cpu() -> Iterator[None]:
    join = schedulers.bootstrap.init_parallel_runtime
    attention = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"

    def join_once(**options: Any) -> None:
        if not schedulers.bootstrap._PARALLEL_INITIALISED:
            with _group_of_one():
                join(**options)

    with (
        mock.patch.object(schedulers.bootstrap, "init_parallel_runtime", join_once),
        # The watchdog would kill this process's parent when ticks stop coming.
        mock.patch.object(schedulers, "create_scheduler_watchdog"),
        # No Mamba kernel is run, so none is needed.
        mock.patch.object(mamba_arguments, "_platform_supports_mamba_cache_extra_buffer"),
        mock.patch(f"{attention}.attn_backend_wrapper", lambda runner, backend: backend),
        mock.patch("gc.collect"),  # it takes longer than all the rest
    ):
        yield


@contextlib.contextmanager
def _group_of_one() -> Iterator[None]:
    """Even one process joins a torch group. It meets itself in a file, and listens on loopback."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    with (
        environ.envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.override(
            f"file://{folder.name}/group"
        ),
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"),
    ):
        yield
