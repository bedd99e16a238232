"""Notices when a LoRA adapter's name comes to stand for other weights.

vLLM's block hash knows an adapter by its name alone, so its cached blocks would then be stale.
"""

from typing import Any

from ..hooks import Original, around
from ..seams import Adapter, AdapterHost, Scheduler


class Adapters:
    """What each name has stood for since the last cache reset."""

    def __init__(self) -> None:
        self.first: dict[str, tuple[int, str]] = {}  # id and path
        self.changed: set[str] = set()

    def is_unchanged(self, adapter: Adapter | None) -> bool:
        """Call it for unscored requests too, since their blocks are cached as well."""
        if adapter is None:
            return True
        identity = (adapter.lora_int_id, adapter.lora_path)
        if self.first.setdefault(adapter.lora_name, identity) != identity or adapter.load_inplace:
            self.changed.add(adapter.lora_name)
        return adapter.lora_name not in self.changed

    def clear(self) -> None:
        self.first.clear()
        self.changed.clear()


def adapters_of(scheduler: Scheduler) -> Adapters:
    adapters: Adapters = vars(scheduler).setdefault("_adapters_seen", Adapters())
    return adapters


def patch(module: Any) -> None:
    @around(module.EngineCore, "add_lora")
    def add(add: Original, core: AdapterHost, lora_request: Adapter) -> Any:
        adapters = adapters_of(core.scheduler)
        if lora_request.load_inplace:
            adapters.changed.add(lora_request.lora_name)
        return add(core, lora_request)

    @around(module.EngineCore, "remove_lora")
    def remove(remove: Original, core: AdapterHost, lora_id: int) -> Any:
        adapters = adapters_of(core.scheduler)
        adapters.changed |= {name for name, first in adapters.first.items() if first[0] == lora_id}
        return remove(core, lora_id)
