"""Builds a tiny random model of any family, in which each feature moves the scores."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.runner.shrink import shrunk
from tests.support.models import Checkpoint, byte_tokenizer

_SHAPE = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
# In a near-tie, bf16 would pick another expert than the reference does. So each router reads these
# four values, which each token's embedding has in some order, and which no layer writes to.
_ROUTING = torch.tensor([-0.8, -0.4, 0.0, 0.6])
_ROUTERS = ("gate.weight", "router.weight", "router.proj.weight", "router.layer.weight")
_ROUTERS += ("gate.wg.weight",)
_WRITERS = ("o_proj", "out_proj", "down_proj", "output_linear")
_TRANSPOSED = ("gpt_oss", "llama4")  # their experts' weights are [inputs, outputs]
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_CHANNELS = {
    "targets": ["Linear"],
    "weights": _FLOAT8 | {"strategy": "channel"},
    "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
}
# Each form's config, the name of its scale, and the rows and columns that share a scale.
_FP8 = {
    "channel": (
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"group_0": _CHANNELS},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
        },
        "_scale",
        (1, None),
    ),
    "block": (
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [32, 32],
            "modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(2)],
        },
        "_scale_inv",
        (32, 32),
    ),
}


class Tiny(Checkpoint):
    def __init__(self, model_type, settings, tower=None, shape=_SHAPE):
        """With a `tower`, `settings` are for the text model inside a multimodal one."""
        self._recipe, self._references = (model_type, settings, tower), {}
        settings = copy.deepcopy(shape | settings)
        kind = transformers.AutoModelForCausalLM
        if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            kind = transformers.AutoModelForImageTextToText
        if tower is not None:
            settings = {"text_config": settings, **copy.deepcopy(tower)}
        config = transformers.AutoConfig.for_model(model_type, **settings)
        with torch.device("meta"):
            assert kind.from_config(config).num_parameters() < 2e7, "a size has not been shrunk"
        torch.manual_seed(0)
        self.model = kind.from_config(config, attn_implementation="eager").eval()
        self.model.requires_grad_(False)
        _randomise(self.model)

    @classmethod
    def of_any_type(cls, model_type, settings, tower=None):
        """From the type's default config. No parameter is left at a value that would hide it."""
        shape = shrunk(model_type)
        if text := shape.pop("text_config", None):
            shape, tower = text, shape | (tower or {})
        tiny = cls(model_type, settings, tower, shape)
        for name, weight in tiny.model.named_parameters():
            if weight.dim() == 1 and weight.min() == weight.max():
                free = weight[len(_ROUTING) :]
                free += torch.randn_like(free) * (1 if "lm_head" in name else 0.2)
                free.copy_(free.bfloat16())
        return tiny

    def save(self, path, processor=None):
        """`processor` makes the one for images out of a tokenizer, to which it adds four ids."""
        self.path = str(path)
        saved = copy.deepcopy(self.model).to(torch.bfloat16)
        for layer in list(saved.modules()):
            if getattr(layer, "is_kv_shared_layer", False):  # vLLM wants this unused weight
                layer.k_norm = copy.deepcopy(layer.q_norm)
        if saved.config.model_type == "gemma3":  # vLLM wants the names of the published weights
            saved.model.vision_tower = torch.nn.ModuleDict(
                {"vision_model": saved.model.vision_tower}
            )
        for name, weight in saved.named_parameters():
            if saved.config.model_type == "qwen3_vl_moe" and ".experts." in name:  # as published
                weight.data = weight.mT.contiguous()
        saved.save_pretrained(path)
        tokenizer = byte_tokenizer(_SHAPE["vocab_size"] - 4)
        (processor(tokenizer) if processor else tokenizer).save_pretrained(path)
        return self

    def reference(self, prompt):
        if (key := tuple(prompt)) not in self._references:
            self._references[key] = super().reference(prompt)
        return self._references[key]

    def changed(self, name, value):
        """The same model with another value for a setting, or for the parameters of that name."""
        model_type, settings, tower = self._recipe
        weights = self.model.state_dict()
        filled = {
            key: torch.full_like(w, value) for key, w in weights.items() if key.endswith(name)
        }
        other = Tiny(model_type, settings if filled else settings | {name: value}, tower)
        other.model.load_state_dict(weights | filled)
        return other

    def save_in_fp8(self, path, form):
        """Rounds this model's projections to FP8, and saves them as a checkpoint of that form."""
        for name, weight in self.model.named_parameters():
            if name.endswith("q_proj.weight"):
                weight /= 2  # sharp attention would magnify the rounding of activations
            if name.endswith(("_proj.weight", "_proj")):
                weight.copy_((weight * 64).to(torch.float8_e4m3fn).float() / 64)
        self.save(path)
        config, suffix, (rows, columns) = _FP8[form]
        weights = load_file(path / "model.safetensors")
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            height, width = weights[name].shape
            blocks = weights[name].view(height // rows, rows, -1, columns or width)
            # Powers of two round nothing further. They differ, so that a misplaced scale shows.
            scales = 2.0 ** -torch.randint(5, 8, (len(blocks), 1, blocks.shape[2], 1))
            weights[name] = (blocks / scales).view(height, width).to(torch.float8_e4m3fn)
            weights[name + suffix] = scales[:, 0, :, 0].contiguous()
        save_file(weights, path / "model.safetensors", {"format": "pt"})
        saved = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(saved | {"quantization_config": config}))
        return self


def _randomise(model):
    """Attention is sharp, and each branch weighs about as much as the residual."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    width = embeddings.embedding_dim
    for name, weight in model.named_parameters():
        if name.endswith(_ROUTERS):
            weight.copy_(torch.eye(*weight.shape)[torch.randperm(len(weight))])
        elif weight.dim() > 1 and "conv" not in name:
            is_boosted = any(part in name for part in ("q_proj", "k_proj", ".experts."))
            weight.normal_(std=(1.4 if is_boosted else 1) * width**-0.5)
        elif "norm" in name:
            weight[len(_ROUTING) :] += 0.3 * torch.randn_like(weight[len(_ROUTING) :])
            if "k_norm" in name and model.config.model_type == "gemma4":
                weight *= 0.2  # nothing else scales its attention down
        elif name.endswith("A_log"):  # so that a recurrent state lasts into the next chunk
            weight.uniform_(-6, -2)
        elif name.endswith(("proj.bias", "proj_bias", "conv1d.weight")):
            weight.normal_(std=0.5)
        elif name.endswith("sinks"):
            weight.normal_(4)
        if any(writer in name for writer in _WRITERS):
            is_transposed = ".experts." in name and model.config.model_type.startswith(_TRANSPOSED)
            outputs = weight if is_transposed or weight.dim() == 1 else weight.mT
            outputs[..., : len(_ROUTING)] = 0
    for name, bias in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            bias[0] = 1  # wider than the scores' range, so it makes no near-tie
    head.weight.normal_(std=1.5 * width**-0.5)
    if embeddings.weight is not head.weight:
        embeddings.weight.normal_()
    order = embeddings.weight[:, : len(_ROUTING)].argsort()
    embeddings.weight[:, : len(_ROUTING)] = _ROUTING[order] * embeddings.weight.std()
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
