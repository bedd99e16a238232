"""How Intel's PyTorch bridge wants device code to be run."""

from collections.abc import Iterator
from contextlib import contextmanager

from .scoring.device import Execution

MASK_BYTES = 2**31  # the fused attention kernel gives NaN for a mask of this size


def hpu_execution(*, may_compile: bool) -> Execution:
    import habana_frameworks.torch as htorch

    def launch_the_graph() -> None:
        # The first call only queues the graph. The second joins the launch thread, and so raises
        # its error. Called alone, the second leaves that thread in a bad state after a failure.
        htorch.core.mark_step()
        htorch.core.mark_step(sync=True)

    def drain_the_op_threads() -> None:
        htorch.hpu.Event().record()

    if is_lazy():  # Dynamo is off; the bridge fuses each graph itself
        return Execution(launch_the_graph)
    return Execution(drain_the_op_threads, "hpu_backend" if may_compile else None)


@contextmanager
def own_graph() -> Iterator[None]:
    """For writes to a cache, around which vllm-gaudi also ends the lazy graph."""
    import habana_frameworks.torch as htorch

    htorch.core.mark_step()
    yield
    htorch.core.mark_step()


def is_lazy() -> bool:
    import habana_frameworks.torch as htorch

    return bool(htorch.utils.internal.is_lazy())


def has_hpu() -> bool:
    try:
        import habana_frameworks.torch as htorch
    except ImportError:
        return False
    return bool(htorch.hpu.is_available())
