import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="vllm-gaudi-logprobs",
    version=runpy.run_path(str(HERE / "vllm_gaudi_logprobs/version.py"))["__version__"],
    description="Correct prompt logprobs in bounded memory for vLLM on Intel Gaudi",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["vllm_gaudi_logprobs*"]),
    package_data={"vllm_gaudi_logprobs": ["py.typed", "cli/sample.txt"]},
    # Gaudi images hold special builds of torch and vLLM, which pip would replace with CUDA
    # builds. So neither is required here, and `verify` takes any torch that is installed.
    # vLLM brings all of these, so pip adds nothing beside it.
    install_requires=["numpy", "prometheus_client", "pybase64", "urllib3"],
    extras_require={
        "score": ["matplotlib", "pyarrow>=15", "tqdm", "xopen>=2.1"],
        "verify": [
            "accelerate",
            "matplotlib",
            "psutil",
            "torch",
            "tqdm",
            "transformers>=5",
            "xopen>=2.1",
        ],
    },
    entry_points={
        "vllm.general_plugins": ["gaudi_logprobs = vllm_gaudi_logprobs:register"],
        "vllm.endpoint_plugins": [
            "gaudi_logprobs_arrays = vllm_gaudi_logprobs.plugin.arrays.route:ArrayRoute"
        ],
        "console_scripts": ["vllm-gaudi-logprobs = vllm_gaudi_logprobs.cli:main"],
    },
)
