"""An answer can give a token's logprob in several fields, which must then agree."""

import numpy as np
from numpy.typing import ArrayLike

_Listed = tuple[ArrayLike, ArrayLike]  # token ids and their logprobs, both [..., any width]


def contradict(first: _Listed, second: _Listed, tolerance: float = 1e-3) -> bool:
    """Whether an id that both list in a row has two finite logprobs there that differ."""
    ids, logprobs = (np.asarray(it)[..., :, None] for it in first)
    other_ids, other_logprobs = (np.asarray(it)[..., None, :] for it in second)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(logprobs - other_logprobs)[ids == other_ids]
    return bool((gaps[np.isfinite(gaps)] > tolerance).any())
