"""How Intel's PyTorch bridge wants device code to be run."""

from ..device import Execution


def hpu_execution(*, may_compile: bool) -> Execution:
    import habana_frameworks.torch as htorch

    if htorch.utils.internal.is_lazy():  # Dynamo is off; the bridge fuses up to each mark
        return Execution(mark_step=htorch.core.mark_step)
    return Execution(compile_backend="hpu_backend" if may_compile else None)


def has_hpu() -> bool:
    try:
        import habana_frameworks.torch as htorch
    except ImportError:
        return False
    return bool(htorch.hpu.is_available())
