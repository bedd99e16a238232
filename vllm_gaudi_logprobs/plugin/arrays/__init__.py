"""The array route, `POST /v1/prompt_logprobs`."""
