"""Trusted requests hash their blocks with a secret salt, which changes whenever the weights may."""

import secrets
import weakref
from collections.abc import Callable

from ..patching.seams import Request, Scheduler
from . import weights


def new_salt() -> str:
    return secrets.token_hex(16)


def rehash(request: Request, salt: str) -> None:
    """The client's salt is put back, so connectors see it and nobody sees ours."""
    client_salt, lora = request.cache_salt, request.lora_request
    # vLLM's own hash knows an adapter by its name alone.
    request.cache_salt = repr((salt, client_salt, lora and (lora.lora_int_id, lora.lora_path)))
    request.block_hashes.clear()
    request.update_block_hashes()
    request.cache_salt = client_salt


class Salts:
    """The base model has one salt, and each adapter has another.

    A worker keeps only so many adapters, and reads an evicted one from disk again. Once the engine
    has met more than that, an adapter is known to be kept only while steps use no other.
    """

    def __init__(self, scheduler: Scheduler, on_renewal: Callable[[], None]) -> None:
        self._on_renewal, self._loads = on_renewal, weights.loads
        self._salts: dict[int, str] = {}  # by the adapter's id, or 0
        self._reloading = weakref.WeakSet[Request]()
        config = scheduler.vllm_config.lora_config
        self._most_kept: float = config.max_cpu_loras if config else float("inf")
        self._met: set[int] = set()

    @property
    def may_evict(self) -> bool:
        return len(self._met) > self._most_kept

    def of(self, request: Request) -> str | None:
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
        if request.lora_request:
            self.meet(adapter_of(request))
            if request.lora_request.load_inplace:
                self._reloading.add(request)  # any of its steps may read the adapter's files again
                self.renew()

    def meet(self, adapter: int) -> None:
        if not self.may_evict:
            self._met.add(adapter)
            if self.may_evict:
                self._keep_only(0)

    def on_step(self, adapters: set[int]) -> None:
        if self.may_evict and adapters:
            self._keep_only(min(adapters) if len(adapters) == 1 else 0)

    def _keep_only(self, adapter: int) -> None:
        self._salts = {key: salt for key, salt in self._salts.items() if key in (0, adapter)}


def adapter_of(request: Request) -> int:
    return int(request.lora_request.lora_int_id) if request.lora_request else 0
