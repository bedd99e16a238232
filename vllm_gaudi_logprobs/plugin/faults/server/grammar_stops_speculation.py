"""With speculative decoding, any step that applies a grammar raises, which stops the engine.

That step's path binds its sampling metadata to another name than the drafter reads. So a scored
request with a grammar is refused.
"""

import ast
from typing import Any

from ...patching.drift import source_of
from ...patching.hooks import Call
from ...patching.seams import INPUTS, RUNNER_MODULE, SAMPLING_PARAMS
from .. import Fault


def _drafter_lacks_metadata() -> bool:
    """True only if the runner's code proves it, since a refusal would harm a runner that serves.

    The proof is that `sample_tokens` sets `sampling_metadata` only where there is no grammar.
    """
    tree = ast.parse(source_of(RUNNER_MODULE).read_bytes())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    methods = [function for function in functions if function.name == "sample_tokens"]
    without_a_grammar = [
        statement
        for method in methods
        for node in ast.walk(method)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "self.use_structured_output"
        for statement in node.orelse
    ]
    return _bindings(methods) == _bindings(without_a_grammar) != set()


def _bindings(roots: list[Any]) -> set[ast.Name]:
    names = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))
    return {x for x in names if x.id == "sampling_metadata" and isinstance(x.ctx, ast.Store)}


FAULT = Fault(
    "grammar_stops_speculation",
    "with speculative decoding, a scored request with a grammar stops the engine",
    {INPUTS: "vllm_config", SAMPLING_PARAMS: "structured_outputs"},
    is_needed=_drafter_lacks_metadata,
)


@FAULT.around(INPUTS, "process_inputs")
def refuse_a_grammar(call: Call, processor: Any) -> Any:
    """With speculative decoding, refuses a scored request that has a grammar."""
    from ...core.refusal import Refusal
    from ...wire.extra_args import scoring_params_of

    request = call()
    params, vocab_size = request.sampling_params, processor.model_config.get_vocab_size()
    is_scored = scoring_params_of(params, vocab_size)
    if is_scored and params.structured_outputs and processor.vllm_config.speculative_config:
        raise Refusal(
            "vllm-gaudi cannot apply structured_outputs (or response_format, or a forced "
            "tool_choice) on a server with speculative decoding.",
            request=request,
        )
    return request
