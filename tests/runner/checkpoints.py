"""Small random checkpoints of other kinds than a dense Llama, and inputs for them."""

import random

import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.support.models import Checkpoint, prompt_of

# Two prompts that share three blocks of 128 tokens, and a part of the fourth.
SIBLINGS = [[*prompt_of(400), *prompt_of(90, seed)] for seed in (1, 2)]


def mixture_of_experts(path):
    """Each token goes to two of four experts. vllm-gaudi flattens this family's input."""
    model = Checkpoint.random(
        path,
        "qwen3_moe",
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,  # vllm-gaudi normalises the experts' weights whatever this says
    ).model
    # In a near-tie, bf16 would pick another expert than the reference does. So the routers read
    # four features that lie far apart in each token's embedding, and that no layer writes.
    with torch.no_grad():
        embedding = model.model.embed_tokens.weight
        embedding[:, :4] = embedding[:, :4].argsort() / 16
        for layer in model.model.layers:
            layer.mlp.gate.weight.copy_(torch.eye(4, 64)[torch.randperm(4)])
            layer.self_attn.o_proj.weight[:4] = 0
            layer.mlp.experts.down_proj[:, :4] = 0
    model.to(torch.bfloat16).save_pretrained(path)
    return Checkpoint(path)


def sliding_window(path):
    """The first layer sees 128 tokens, and the second sees all."""
    return Checkpoint.random(
        path,
        "gemma2",
        head_dim=32,
        sliding_window=128,
        query_pre_attn_scalar=32,
        attn_logit_softcapping=None,
        tie_word_embeddings=True,
    )


def hybrid(path):
    """A Mamba layer, then an attention layer."""
    return Checkpoint.random(
        path,
        "granitemoehybrid",
        layer_types=["mamba", "attention"],
        mamba_n_heads=4,
        mamba_d_state=16,
        mamba_chunk_size=128,
        num_local_experts=0,
        shared_intermediate_size=128,
        attention_multiplier=0.17,
    )


def eagle_config(target, path):
    """The speculative config for a one-layer draft model with random weights."""
    config = transformers.AutoConfig.from_pretrained(target.path, num_hidden_layers=1)
    config.save_pretrained(path)
    torch.manual_seed(1)
    weights = transformers.AutoModel.from_config(config).state_dict()
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    del weights["embed_tokens.weight"]  # vLLM lends it the target's
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    safetensors.torch.save_file(weights, path / "model.safetensors")
    return {"method": "eagle", "model": str(path), "num_speculative_tokens": 2}


def picture(seed):
    return Image.frombytes(
        "RGB", (Llava.SIDE,) * 2, random.Random(seed).randbytes(3 * Llava.SIDE**2)
    )


class Llava:
    """A random CLIP tower in front of the given text model's shape."""

    IMAGE_TOKEN, SIDE, PATCH = 999, 48, 4
    IMAGE_LENGTH = (SIDE // PATCH) ** 2

    def __init__(self, text, path):
        self.path = str(path)
        vision = transformers.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=self.SIDE,
            patch_size=self.PATCH,
        )
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=transformers.AutoConfig.from_pretrained(text.path),
            image_token_index=self.IMAGE_TOKEN,
            image_seq_length=self.IMAGE_LENGTH,
        )
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        torch.nn.init.normal_(model.lm_head.weight, std=0.25)
        model.to(torch.bfloat16).save_pretrained(path)
        self.model = transformers.LlavaForConditionalGeneration.from_pretrained(
            path, dtype=torch.float32, attn_implementation="eager"
        )
        # vLLM knows the tower's weights by the names that published checkpoints have.
        weights = safetensors.torch.load_file(path / "model.safetensors")
        safetensors.torch.save_file(
            {
                name.replace("vision_tower.", "vision_tower.vision_model."): weight
                for name, weight in weights.items()
            },
            path / "model.safetensors",
        )
        self._images = transformers.CLIPImageProcessor(
            size={"shortest_edge": self.SIDE}, crop_size=self.SIDE
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(text.path)
        tokenizer.add_tokens([f"<{self.IMAGE_TOKEN}>"], special_tokens=True)
        transformers.LlavaProcessor(
            self._images,
            tokenizer,
            patch_size=self.PATCH,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            image_token=f"<{self.IMAGE_TOKEN}>",
        ).save_pretrained(path)

    @torch.inference_mode()
    def reference(self, prompt, image=None):
        """[N - 1, V]. The prompt has one image token for each patch."""
        pixels = self._images(image, return_tensors="pt") if image else {}
        return self.model(torch.tensor([prompt]), **pixels).logits[0, :-1].log_softmax(-1)
