"""Whether reuse is on, and if not, why. The log, the metrics and `verify` share these words."""

from enum import Enum

from ... import settings

FP8_CACHE = "fp8_cache"  # the fault that an operator accepts to have reuse with such a cache


class ReuseState(Enum):
    ON = "on, among scored requests whose max_tokens is 0 or 1"
    PREFIX_CACHING = "off, since prefix caching is off; --enable-prefix-caching turns it on"
    CACHE_MB = f"off, since {settings.CACHE_MB} is 0; unset that to turn it on"
    MODEL = (
        "off, since this model has recurrent state that a hit does not restore, or attends in "
        "chunks"
    )
    KV_CACHE = (
        "off, since a hit would read rounded keys from the FP8 KV cache; "
        f"{settings.ACCEPT_FAULTS}={FP8_CACHE} turns it on"
    )
    WEIGHTS = "off, since the model has no load_weights by which to notice new weights"
    WORKAROUND = (
        "off, since a workaround that it needs is off; the start-up log names it, and leaving it "
        f"out of {settings.WORKAROUNDS_OFF} turns reuse on"
    )
    DRIFT = "off, since vLLM's seams have drifted; upgrade the plugin"

    @property
    def label(self) -> str:
        return self.name.lower()
