"""The environment of a process that runs an engine.

Its runner is the real one, on a card or on the stand-in. Without vllm-gaudi, it is the double.
"""

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parents[2]
VLLM = Version(importlib.metadata.version("vllm")).release
_bridge = importlib.util.find_spec("habana_frameworks")
HAS_RUNNER = importlib.util.find_spec("vllm_gaudi") is not None
ON_A_CARD = HAS_RUNNER and _bridge is not None and "standin" not in str(_bridge.origin)

LAZY = {"PT_HPU_LAZY_MODE": "1"}
UNFUSED = {"VLLM_PROMPT_USE_FUSEDSDPA": "0"}  # attention; cards default to the fused kernel
# vllm-gaudi's own slicing of attention, with the smallest slices that it allows.
SLICING = {"VLLM_BUCKETING_STRATEGY": "pad", "VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD": "1024"}
WARM_UP = {"VLLM_SKIP_WARMUP": "0"}
STOCK = {"VLLM_HPU_PROMPT_LOGPROBS_SCORER": "stock"}
RECIPE_BLOCK_SIZE = 16  # the manual's recipe for a server that only scores
_GROUPS = ("vllm.platform_plugins", "vllm.general_plugins", "vllm.endpoint_plugins")
_PLUGINS = [
    name for group in _GROUPS for name in importlib.metadata.entry_points(group=group).names
]
ARRAYS = {"VLLM_PLUGINS": ",".join(sorted({"hpu", *_PLUGINS}))}


def examples(page):
    """The Python code on a page of the manual."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def environment(**changes):
    paths = [str(ROOT)]
    variables = {
        "PT_HPU_LAZY_MODE": "0",
        "VLLM_SKIP_WARMUP": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "INFO",  # tests read the log, and importing TRL lowers its level
    }
    if not ON_A_CARD:
        paths.append(str(ROOT / "tests" / "standin"))
        variables |= {"VLLM_BUILD": "1.23.0.0"}
    if not HAS_RUNNER:
        paths += [str(ROOT / "tests/engine/double"), str(ROOT / "tests/engine/double/installed")]
        if VLLM < (0, 35):  # vLLM chooses this wherever Triton has no driver, as on Gaudi
            variables["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    paths += filter(None, [inherited.get("PYTHONPATH")])
    return inherited | variables | {"PYTHONPATH": os.pathsep.join(paths)} | changes
