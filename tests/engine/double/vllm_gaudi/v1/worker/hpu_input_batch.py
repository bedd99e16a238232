from dataclasses import dataclass


@dataclass
class CachedRequestState:
    req_id: str
    block_ids: tuple
    prompt_token_ids: list
    sampling_params: object
    num_computed_tokens: int
    output_token_ids: list


@dataclass
class SamplingMetadata:
    bad_words_token_ids: dict
    generators: dict


class InputBatch:
    """Unlike the real one, it is made afresh for each step."""

    def __init__(self, states):
        self.req_id_to_index = {req_id: index for index, req_id in enumerate(states)}
        self.prev_req_id_to_index = None
        self.num_prompt_logprobs = {}
        self.num_computed_tokens_cpu = [state.num_computed_tokens for state in states.values()]
        counts = [len(s.prompt_token_ids) + len(s.output_token_ids) for s in states.values()]
        self.num_prompt_tokens, self.num_tokens = list(counts), list(counts)
        self.num_tokens_no_spec = counts
        self.allowed_token_ids_mask_cpu_tensor, self.vocab_size = None, None
        self.bad_words_token_ids, self.num_logprobs = {}, {}

    def swap_states(self, i1, i2):
        other = {i1: i2, i2: i1}
        for req_id, index in self.req_id_to_index.items():
            self.req_id_to_index[req_id] = other.get(index, index)
        for column in vars(self).values():
            if isinstance(column, list):
                column[i1], column[i2] = column[i2], column[i1]

    def remove_request(self, req_id):
        return self.req_id_to_index.pop(req_id, None)

    def condense(self, empty_req_indices):
        pass

    def add_request(self, request):
        pass

    def refresh_sampling_metadata(self):
        pass

    def make_selective_sampling_metadata(self, req_id_output_token_ids):
        return SamplingMetadata(bad_words_token_ids={}, generators={})
