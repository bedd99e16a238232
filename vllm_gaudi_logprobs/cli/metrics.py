"""Reads a server's /metrics page."""

import math

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from .errors import CannotRun

__all__ = ["Sample", "samples"]


def samples(page: str) -> list[Sample]:
    """The samples whose value is finite."""
    try:
        families = list(text_string_to_metric_families(page))
    except (ValueError, LookupError) as error:  # a gateway may answer with a page of its own
        raise CannotRun("/metrics is not in Prometheus's format") from error
    return [it for family in families for it in family.samples if math.isfinite(it.value)]
