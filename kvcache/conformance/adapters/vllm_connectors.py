"""Two KV connectors for vLLM's scheduler, whose transfers the oracle delays and fails.

`Offloading` is vLLM's own connector, with only its copy engine replaced. `RemotePrefill` is the
decoder's side of disaggregated prefill: a network card writes the rows, on no stream of the GPU.
"""

import collections
import mmap
from types import SimpleNamespace
from typing import Any

from kvcache._util.extras import require
from kvcache.conformance.adapter import Setup
from kvcache.conformance.adapters.vllm_worker import NULL_BLOCK, Worker
from kvcache.conformance.schedulers.model import Cell, Chunk
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.conformance.schedulers.streams import Task

_PACKAGE = "vllm.distributed.kv_transfer.kv_connector"
configs, outputs, base = (
    require(name, "vllm") for name in ("vllm.config", "vllm.v1.outputs", f"{_PACKAGE}.v1.base")
)


def transfer_config(setup: Setup) -> Any:
    policy = {"kv_load_failure_policy": setup.options.get("on_failure", "recompute")}
    if setup.options["connector"] == "remote":
        where = {"kv_connector": "RemoteScheduler", "kv_connector_module_path": __name__}
        extra = {"kv_connector_extra_config": {"held_back": setup.options.get("held_back", 0)}}
        return configs.KVTransferConfig(**where, kv_role="kv_consumer", **extra, **policy)
    blocks = 3 * len(setup.layers) * setup.capacity // setup.block_size  # each takes a whole page
    return configs.KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={
            "cpu_bytes_to_use": blocks * mmap.PAGESIZE,
            **setup.options.get("offloading", {}),
        },
        **policy,
    )


class RemoteScheduler(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc, name-defined]
    """The scheduler's side. As with NIXL, a prompt is offered once, and comes later.

    All of it is offered but for its last `held_back` tokens. NIXL holds one back for some models.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._held_back = vllm_config.kv_transfer_config.kv_connector_extra_config["held_back"]
        self._offered: set[str] = set()
        self._loads: list[Any] = []

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        count = request.num_prompt_tokens - self._held_back - computed
        return (0, False) if count <= 0 or request.request_id in self._offered else (count, True)

    def update_state_after_alloc(self, request: Any, blocks: Any, external: int) -> None:
        self._offered.add(request.request_id)
        if external:
            prompt = request.prompt_token_ids[: request.num_prompt_tokens - self._held_back]
            load = request.request_id, prompt, len(prompt) - external, blocks.get_block_ids()
            self._loads.append(load)

    def build_connector_meta(self, scheduler_output: Any) -> list[Any]:
        loads, self._loads = self._loads, []
        return loads

    def request_finished_all_groups(self, request: Any, blocks: Any) -> tuple[bool, None]:
        return False, None

    def _worker_only(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _worker_only


class RemotePrefill:
    """The worker's side, and the prefill instance too."""

    def __init__(self, oracle: Oracle, worker: Worker) -> None:
        self._oracle, self._worker = oracle, worker
        self._loads: collections.deque[tuple[Task, str, set[int]]] = collections.deque()

    def before_forward(self, plan: Any) -> None:
        """It has nothing to save."""

    def after_forward(self, plan: Any) -> Any:
        for load in plan.kv_connector_metadata:
            self._start(*load)
        output = outputs.KVConnectorOutput(finished_recving=set())
        while self._loads and self._loads[0][0].done():
            task, name, blocks = self._loads.popleft()
            output.finished_recving.add(name)
            if task.failed and len(self._worker.sizes) == 1:
                output.invalid_block_ids |= blocks
            elif task.failed:
                output.failed_recving.add(name)
        return output

    def _start(self, name: str, prompt: list[int], start: int, tables: Any) -> None:
        remote = {
            group: [(name, group, index) for index in range(len(prompt))]
            for group in range(len(tables))
        }
        self._oracle.forward([Chunk(int(name), 0, prompt, remote)], drafter=self._worker.drafter)
        sources = {
            (block, index % size): remote[group][index]
            for group, size in enumerate(self._worker.sizes)
            for index in range(start, len(prompt))
            if (block := tables[group][index // size]) != NULL_BLOCK
        }
        task = self._oracle.launch(lambda: self._oracle.copy(sources.values(), sources), "load")
        self._loads.append((task, name, {block for block, _ in sources}))


class Offloading:
    """Calls the worker's side of `OffloadingConnector` as vLLM's model runner does."""

    def __init__(self, oracle: Oracle, worker: Worker, config: Any, layout: Any) -> None:
        factory = require(f"{_PACKAGE}.factory", "vllm").KVConnectorFactory
        self._connector = factory.create_connector(config, base.KVConnectorRole.WORKER, layout)
        side = self._connector.connector_worker
        side.worker = CopyEngine(oracle, worker, side.spec.blocks_per_chunk)
        # In a tensor at address 0 with a stride of 1, a block's address is its number.
        tensor = SimpleNamespace(tensor=SimpleNamespace(data_ptr=lambda: 0, stride=lambda _: 1))
        references = [[SimpleNamespace(tensor_idx=0, page_size_bytes=1)]] * len(worker.sizes)
        side._kv_caches = SimpleNamespace(tensors=[tensor], group_data_refs=references)

    def before_forward(self, plan: Any) -> None:
        self._connector.handle_preemptions(plan.kv_connector_metadata)
        self._connector.bind_connector_metadata(plan.kv_connector_metadata)
        if plan.has_sync_kv_loads:
            self._connector.start_load_kv(None)

    def after_forward(self, plan: Any) -> Any:
        connector = self._connector
        if not plan.has_sync_kv_loads:
            connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(plan.finished_req_ids)
        connector.clear_connector_metadata()
        return outputs.KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )


class CopyEngine:
    """An `OffloadingWorker`. Like vLLM's, it starts a copy after the GPU's work so far."""

    def __init__(self, oracle: Oracle, worker: Worker, blocks_per_chunk: int) -> None:
        self._oracle, self._worker, self._blocks_per_chunk = oracle, worker, blocks_per_chunk
        self._jobs: dict[int, Task] = {}

    def submit_store(self, job: int, device: Any, host: Any) -> bool:
        return self._submit(job, "store", *self._cells(device, host))

    def submit_load(self, job: int, host: Any, device: Any, expedited: bool = False) -> bool:
        return self._submit(job, "load", *reversed(self._cells(device, host)))

    def get_finished(self) -> list[Any]:
        result = require("vllm.v1.kv_offload.base", "vllm").TransferResult
        ended = [job for job, task in self._jobs.items() if task.done()]
        return [result(job, success=not self._jobs.pop(job).failed) for job in ended]

    def wait(self, jobs: set[int]) -> None:
        for job in sorted(jobs & self._jobs.keys()):
            self._jobs[job].wait()

    def _submit(self, job: int, stream: str, sources: list[Cell], targets: list[Cell]) -> bool:
        oracle = self._oracle
        self._jobs[job] = oracle.launch(lambda: oracle.copy(sources, targets), stream, ["compute"])
        return True

    def _cells(self, device: Any, host: Any) -> tuple[list[Cell], list[Cell]]:
        """The host keeps blocks in chunks, and a group's first block may lie inside one."""
        places, first_chunk = [], 0
        for count, first in zip(device.group_block_counts, device.block_indices, strict=True):
            skipped = first % self._blocks_per_chunk
            spots = [divmod(skipped + n, self._blocks_per_chunk) for n in range(count)]
            places += [("host", int(host.block_ids[first_chunk + c]), at) for c, at in spots]
            first_chunk += spots[-1][0] + 1 if spots else 0
        return self._worker.cells_of(device.ptrs.tolist()), self._worker.cells_of(places)
