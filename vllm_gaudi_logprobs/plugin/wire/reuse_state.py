"""Whether reuse is on, and if not, why. The log, the metrics and `verify` share these words."""

from enum import Enum

from ... import settings


class ReuseState(Enum):
    ON = "on, among scored requests whose max_tokens is 0 or 1"
    PREFIX_CACHING = "off, since prefix caching is off; --enable-prefix-caching turns it on"
    CACHE_MB = f"off, since {settings.CACHE_MB} is 0; unset that to turn it on"
    MODEL = "off, since this model has recurrent state or attends in chunks; no flag turns it on"
    WORKAROUND = (
        "off, since a workaround that it needs is off; the start-up log names it, and leaving it "
        f"out of {settings.WORKAROUNDS_OFF} turns reuse on"
    )
    DRIFT = "off, since vLLM's seams have drifted; upgrade the plugin"

    @property
    def label(self) -> str:
        return self.name.lower()
