"""Trusted requests hash their blocks with a secret salt, which changes whenever the weights may."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from hashlib import blake2b

from ..patching.seams import Request, Scheduler
from . import weights


def new_salt() -> bytes:
    return secrets.token_bytes(16)


def salted(block_hashes: Sequence[bytes], salt: bytes) -> list[bytes]:
    """Hashes of the same length as vLLM's, which no request can reach without the salt."""
    return [blake2b(salt + each, digest_size=len(each)).digest() for each in block_hashes]


class Salts:
    """The base model has one salt, and each adapter has another.

    A worker keeps `max_cpu_loras` adapters. It reads an evicted one from disk again, where the
    files may have changed. So once the engine has seen more adapters than that, an adapter keeps
    its salt only while the steps use no other adapter.
    """

    def __init__(self, scheduler: Scheduler, on_renewal: Callable[[], None]) -> None:
        self._on_renewal, self._loads = on_renewal, weights.loads
        self._salts: dict[int, bytes] = {}  # by the adapter's id, or 0
        self._reloading = weakref.WeakSet[Request]()  # those that load their adapter in place
        config = scheduler.vllm_config.lora_config
        self._most_kept: float = config.max_cpu_loras if config else float("inf")
        self._seen: set[int] = set()  # the ids of adapters
        self._scheduler = scheduler
        executor = scheduler.vllm_config.parallel_config.distributed_executor_backend
        self._is_inside_a_trainer = executor == "external_launcher"

    @property
    def may_evict(self) -> bool:
        return len(self._seen) > self._most_kept

    def of(self, request: Request) -> bytes | None:
        """None while nothing may be shared."""
        if self._loads != weights.loads:
            self.renew()
        if self._reloading and not all(other.is_finished() for other in self._reloading):
            return None
        if (adapter := adapter_of(request)) not in self._salts:
            self._salts[adapter] = new_salt()
        return self._salts[adapter]

    def renew(self) -> None:
        """Makes every older block unreachable."""
        self._salts, self._loads = {}, weights.loads
        self._on_renewal()

    def on_add(self, request: Request) -> None:
        # Between two batches, a trainer in this process may write the weights' tensors directly.
        if self._is_inside_a_trainer and not self._scheduler.requests:
            self.renew()
        if request.lora_request:
            self.on_adapter(adapter_of(request))
            if request.lora_request.load_inplace:
                self._reloading.add(request)  # any of its steps may read the adapter's files again
                self.renew()

    def on_adapter(self, adapter: int) -> None:
        if not self.may_evict:
            self._seen.add(adapter)
            if self.may_evict:
                self._keep_only(0)

    def on_step(self, adapters: set[int]) -> None:
        if self.may_evict and adapters:
            self._keep_only(min(adapters) if len(adapters) == 1 else 0)

    def _keep_only(self, adapter: int) -> None:
        self._salts = {key: salt for key, salt in self._salts.items() if key in (0, adapter)}


def adapter_of(request: Request) -> int:
    return int(request.lora_request.lora_int_id) if request.lora_request else 0
