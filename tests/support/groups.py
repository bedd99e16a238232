import torch


class ThreadGroup:
    """One rank of a group whose ranks are threads."""

    def __init__(self, rank, posted, barrier):
        self.rank, self.size = rank, len(posted)
        self._posted, self._barrier = posted, barrier

    def all_gather(self, tensor, dim=0):
        self._posted[self.rank] = tensor
        self._barrier.wait(timeout=20)
        gathered = torch.cat(self._posted, dim)
        self._barrier.wait(timeout=20)
        return gathered

    def any(self, flag):
        return bool(self.all_reduce(torch.tensor([int(flag)])))

    def all_reduce(self, tensor):
        return self.all_gather(tensor.unsqueeze(0), 0).sum(0)
