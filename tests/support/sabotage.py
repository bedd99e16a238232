"""Fails one of the plugin's device calls, at once or late."""

from tests.support.recorder import Recorder


class Sabotage(Recorder):
    """`faults` is the stand-in's module of that name. With `target` None, it only counts calls."""

    # A workaround's ops are part of the runner's own step, where an error stops stock too.
    NOT_OURS = (*Recorder.NOT_OURS, "vllm_gaudi_logprobs.plugin.faults")

    def __init__(self, faults, target=None, is_late=True):
        super().__init__()
        self._faults, self._target, self._is_late = faults, target, is_late
        self.calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        before = len(self.ops) + len(self.transfers)
        result = super().__torch_function__(func, types, args, kwargs)
        is_copy = getattr(func, "__name__", "") == "cpu"
        if is_copy:  # the runner's copies also wait for the device
            self._faults.join()
        if len(self.ops) + len(self.transfers) == before:
            return result
        self.calls += 1
        if self.calls - 1 != self._target:
            if self.calls % 3 == 0 and not self._faults.is_lazy():
                self._faults.surface()
            return result
        if is_copy or not self._is_late:
            raise RuntimeError("out of device memory")
        return self._faults.fail(result)
