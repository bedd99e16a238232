"""vLLM's own JSON routes, with the prompt's scores written straight from their arrays."""

from ..core.feature import CORE
from ..http.feature import COMPLETION_PROTOCOL, ROUTES
from ..patching.feature import Feature
from ..patching.seams import COMPLETIONS, ROUTERS_MODULE

_OUTPUTS = "vllm.v1.engine.output_processor"
_LOGPROBS = "vllm.v1.engine.logprobs:LogprobsProcessor"

JSON_ANSWER = Feature(
    "the JSON answer from arrays",
    "vLLM builds an object for each score, which is slow and stalls other requests, and the "
    "default limit on entries is 4194304",
    {
        "vllm.v1.engine:EngineCoreRequest": "external_req_id request_id",
        f"{_OUTPUTS}:OutputProcessor": "request_states",
        f"{_OUTPUTS}:RequestState": "logprobs_processor",
        _LOGPROBS: "prompt_logprobs tokenizer _correct_decoded_token(token_id, context_token_ids)",
        "vllm.logprobs:Logprob": "logprob rank decoded_token",
        "vllm.tokenizers.detokenizer_utils": "convert_ids_list_to_tokens(tokenizer, token_ids)",
        "vllm.tokenizers.protocol:TokenizerLike": """max_token_id convert_ids_to_tokens(ids)
            decode(ids)""",
        f"{COMPLETION_PROTOCOL}:CompletionRequest": "return_tokens_as_token_ids",
        f"{COMPLETION_PROTOCOL}:CompletionLogProbs": """text_offset token_logprobs tokens
            top_logprobs""",
    },
    needs=(CORE, ROUTES),
)
_HOOKS = f"{__package__}.hooks"
JSON_ANSWER.delegate(ROUTERS_MODULE, "register_vllm_serve_api_routers", f"{_HOOKS}:offer_the_class")
JSON_ANSWER.delegate(f"{_OUTPUTS}:OutputProcessor", "add_request", f"{_HOOKS}:divert_the_scores")
JSON_ANSWER.delegate(_LOGPROBS, "_update_prompt_logprobs", f"{_HOOKS}:keep_the_arrays")
JSON_ANSWER.delegate(COMPLETIONS, "_create_completion_logprobs", f"{_HOOKS}:replace_the_echo")
