"""transformers' continuous batching, from `add_request` to the output queue.

The pretend model stores a serial number as each token's key, through the real `cache.update`, and
gives the oracle the numbers that come back as its cells. So the engine's own ring buffers and
offload copies move them.
"""

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvcache._util.extras import require
from kvcache.conformance.adapter import Setup
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.model import Chunk
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.layers import Attention, Layer, attention_layers

torch, transformers = require("torch", "transformers"), require("transformers", "transformers")
api, buffers, utils = (
    require(f"transformers.generation.continuous_batching.{name}", "transformers")
    for name in ("continuous_api", "input_outputs", "utils")
)

_DIM = 4  # a page of 4 tokens then has the 128 bytes that the engine aligns its memory to
_PAGE, _SPAN, _VOCABULARY = 4, 7, 256
_FULL, _WINDOW = Attention(1, _DIM), Attention(1, _DIM, window=_SPAN)


def _setup(layers: list[Layer], overlap: bool, offload: bool, policy: str = "fifo") -> Setup:
    options = {"use_async_batching": overlap, "scheduler_type": policy, "offload": offload}
    return Setup(
        layers,
        64,
        block_size=_PAGE,
        max_batch=12,
        vocabulary=_VOCABULARY,
        promises=["room"],
        options=options,
    )


class _Model:
    """What the manager asks of a model."""

    dtype, device, _supports_flash_attn = torch.float32, torch.device("cpu"), False

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        layers = attention_layers(setup.layers).values()
        self.config = transformers.Qwen2Config(
            num_hidden_layers=len(layers),
            layer_types=["sliding_attention" if x.window else "full_attention" for x in layers],
            use_sliding_window=True,
            sliding_window=_SPAN,
            attn_implementation="sdpa",
        )
        self._oracle, self._serials = oracle, itertools.count(1)

    def eval(self) -> "_Model":
        return self

    def _get_logits_processor(self, _: object) -> Any:
        return transformers.LogitsProcessorList()

    def __call__(self, input_ids: Any, position_ids: Any, cache: Any, **batch: Any) -> Any:
        tokens, positions = input_ids[0].tolist(), position_ids[0].tolist()
        read, written = {}, {}
        spans: dict[int, Any] = {}
        for layer in range(self.config.num_hidden_layers):
            written[layer] = list(itertools.islice(self._serials, len(tokens)))
            keys = torch.tensor(written[layer], dtype=self.dtype)[None, None, :, None]
            keys = keys.repeat(1, 1, 1, _DIM)
            arguments = dict(batch)  # `update` narrows them to this layer's
            read[layer] = cache.update(keys, keys, layer, arguments)[0][0, 0, :, 0].int().tolist()
            spans[layer] = arguments.get("cu_seq_lens_k")
        if "requests" not in batch:  # the manager is only measuring the keys
            return None
        chunks, edges = [], batch["cu_seq_lens_q"].tolist()
        for n, request in enumerate(batch["requests"]):
            new = slice(*edges[n : n + 2])
            cells = {layer: read[layer][slice(*spans[layer][n : n + 2].tolist())] for layer in read}
            writes = {layer: serials[new] for layer, serials in written.items()}
            chunks.append(Chunk(request, positions[new.start], tokens[new], cells, writes=writes))
        logits = torch.zeros(1, len(tokens), _VOCABULARY)
        for stop, sample in zip(edges[1:], self._oracle.forward(chunks), strict=True):
            logits[0, stop - 1, sample.tokens[0]] = 1
        return SimpleNamespace(logits=logits)


class _Event:
    """A device's event. The engine's three streams share the oracle's one queue."""

    task: Any = None

    def synchronize(self) -> None:
        if self.task:
            self.task.wait()


@contextlib.contextmanager
def _without_a_gpu() -> Iterator[None]:
    """Let the engine build asynchronous batching and its pinned offload pool on a CPU."""
    empty = torch.empty
    stream = SimpleNamespace(record_event=lambda event: None, wait_event=lambda event: None)
    with (
        mock.patch.object(buffers.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"]),
        mock.patch.object(buffers, "create_device_stream", lambda device: stream),
        mock.patch.object(torch, "Event", lambda *_, **__: _Event()),
        mock.patch.object(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k)),
        mock.patch.object(utils.logger, "disabled", True),
    ):
        yield


class TransformersScheduler(SchedulerAdapter):
    setups = (
        _setup([_FULL], overlap=False, offload=False),
        _setup([_FULL], overlap=True, offload=False),
        _setup([_FULL], overlap=False, offload=True, policy="prefill_first"),
        _setup([_FULL], overlap=True, offload=True),
        _setup([_FULL, _WINDOW], overlap=False, offload=True),
        _setup([_FULL, _WINDOW], overlap=True, offload=False, policy="prefill_first"),
        _setup([_FULL, _WINDOW, _WINDOW], overlap=True, offload=True),
    )
    not_driven = (
        *("attention masks", "padding", "flash attention's block table", "parallel samples"),
        "races between a GPU's streams",
    )
    examples = 84
    engine = f"transformers {transformers.__version__}, continuous batching"

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        super().__init__(setup, oracle)
        options = dict(setup.options)
        config = transformers.ContinuousBatchingConfig(
            page_size=_PAGE,
            num_sectors=setup.capacity // _PAGE // max(setup.layers.count(_WINDOW), 1),
            max_batch_tokens=setup.max_batch,
            max_requests_per_batch=setup.sequences,
            cpu_offload_space=options.pop("offload") * 1536 / 2**30,  # GiB: some victims do not fit
            **options,
        )
        greedy = transformers.GenerationConfig(do_sample=False)
        with _without_a_gpu():
            self.manager = api.ContinuousBatchingManager(_Model(setup, oracle), greedy, config)
            self.processor = self.manager.batch_processor = self.manager._get_batch_processor()
        self.manager.current_batch = 0
        self.is_first_batch = self.processor.use_async_batching
        self.received: dict[int, int] = {}
        self.processor.model_runner.compute_batch = self._compute
        self.processor.offloading_manager._stream_ctx = self._after_passes
        for pair in getattr(self.processor.inputs_and_outputs, "io_pairs", ()):
            self._queue_transfers(pair)

    def submit(
        self, request: int, prompt: list[int], max_tokens: int, stop_token: int | None = None
    ) -> None:
        self.received[request] = 0
        self.manager.add_request(
            prompt, str(request), max_tokens, streaming=True, eos_token_id=stop_token
        )

    def cancel(self, request: int) -> None:
        self.manager.cancel_request(str(request))

    def reload_weights(self, adapter: str | None) -> None:
        """`manager.pause()` is the way to update a model in place. It only waits for the device."""
        self.oracle.synchronize()

    def tick(self) -> None:
        """An error here would end the real loop, and fail every request."""
        self.manager._wake_up_loop.set()  # so that an idle loop does not sleep
        self.is_first_batch &= self.manager._generation_loop_body(
            self.processor, bootstrapping=self.is_first_batch
        )
        for output in utils.drain_queue(self.manager.output_router.output_queue):
            request, tokens = int(output.request_id), output.generated_tokens
            new, self.received[request] = tokens[self.received[request] :], len(tokens)
            self.oracle.reply(request, new, output.is_finished(), output.error)

    def used(self) -> int:
        """Bytes that are neither free nor kept for reuse, and requests that are offloaded."""
        cache = self.processor.cache
        groups = cache.cache_allocators.values()
        spare = sum(len(group.ledger.cached_blocks) * group.bytes_per_block for group in groups)
        spare += cache.compute_free_capacity(relative=False)
        offloaded = len(self.processor.offloading_manager._request_id_to_cpu_blocks)
        return int(abs(cache.num_sectors * cache.bytes_per_sector - spare) + offloaded)

    def _compute(self, model: _Model, batch: dict[str, Any]) -> None:
        inputs = self.processor.inputs_and_outputs
        overlaps = self.processor.use_async_batching
        host = inputs.io_pairs[inputs.current_pair].host_io if overlaps else inputs
        batch["requests"] = [int(each.state.request_id) for each in host.requests_in_batch]
        arguments = (model, batch, *inputs.get_cb_kwargs())
        runner = self.processor.model_runner
        task = self.oracle.launch(lambda: runner._forward_process_and_sample(*arguments))
        if not overlaps:
            task.wait()

    def _queue_transfers(self, pair: Any) -> None:
        """A batch's inputs go to the device at once, and its tokens come back after its pass."""
        upload, download = pair.transfer_inputs_h2d, pair.transfer_outputs_d2h

        def download_later(_: object) -> None:
            pair.d2h_over.task = self.oracle.launch(lambda: download(None))

        pair.transfer_inputs_h2d, pair.transfer_outputs_d2h = lambda _: upload(None), download_later

    def _after_passes(self) -> contextlib.nullcontext[None]:
        """Offload copies are on the passes' stream, so they see all that was launched."""
        self.oracle.synchronize()
        return contextlib.nullcontext()
