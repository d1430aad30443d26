"""Tiny multimodal checkpoints with a tokenizer and an image processor, and what transformers makes of a chat."""

import io
import json
from typing import NamedTuple

import numpy as np

from tests.support import tiny

MARKERS = ["<fake_token_around_image>", "<global-img>", "<image>", "<start_of_image>", "<end_of_image>"]
MARKERS += ["<image_soft_token>", "<|image>", "<|image|>", "<image|>", "<|vision_start|>", "<|image_pad|>"]
MARKERS += ["<|vision_end|>", *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))]
CONTROL = ["<pad>", "<s>", "</s>", "<turn>", *MARKERS]
ID = {token: id for id, token in enumerate(CONTROL)}
VOCABULARY = 288

_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}<turn>assistant\n"
)
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 2048}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VIT = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_SIGLIP = _VIT | {"num_hidden_layers": 2, "num_attention_heads": 4}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_GEMMA4 = _LOCAL | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
_SMALL_GEMMA4 = _GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_SMALL_GEMMA4 |= {"use_bidirectional_attention": None}
# transformers lets this one see past its window within an image, which no published size can.
_UNIFIED = _LOCAL | {"global_head_dim": 64, "sliding_window": 72}
_GEMMA4_VIT = _SIGLIP | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 256}
_GEMMA4_PROCESSOR = ("Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70})
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_QWEN = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "rope_parameters": _MROPE}
_QWEN |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
_AREAS = {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 4096}}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


class Family(NamedTuple):
    model_type: str
    text: dict
    vision: dict
    config: dict
    processor: tuple[str, dict]
    placeholder: str
    token: str  # transformers' for each of an image's embeddings


FAMILIES = {
    "smolvlm": Family(
        "idefics3", {"model_type": "llama"}, _SIGLIP | {"image_size": 32}, {"scale_factor": 2},
        ("Idefics3ImageProcessorPil", _COLOURS | _TILES),
        "<image>", "<image>",
    ),
    "gemma3": Family(
        "gemma3", _LOCAL | {"query_pre_attn_scalar": 32}, _SIGLIP | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36}, ("Gemma3ImageProcessorPil", _COLOURS | {"size": {"height": 48, "width": 48}}),
        "<start_of_image>", "<image_soft_token>",
    ),
    "gemma4": Family(
        "gemma4", _GEMMA4, _GEMMA4_VIT | {"standardize": True}, {}, _GEMMA4_PROCESSOR, "<|image|>", "<|image|>"
    ),
    "gemma4-small": Family(
        "gemma4", _SMALL_GEMMA4, _GEMMA4_VIT | {"use_clipped_linears": True}, {}, _GEMMA4_PROCESSOR, "<|image|>",
        "<|image|>",
    ),
    "gemma4-unified": Family(
        "gemma4_unified", _UNIFIED,
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80}, {}, _GEMMA4_PROCESSOR,
        "<|image|>", "<|image|>",
    ),
    "qwen3.5": Family(
        "qwen3_5", _QWEN, _VIT | {"depth": 2, "num_heads": 4, "out_hidden_size": 128, "num_position_embeddings": 36},
        {}, ("Qwen2VLImageProcessorPil", _COLOURS | _AREAS),
        "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>",
    ),
}  # fmt: skip


def picture(width, height, seed=0):
    """Smooth, so that resampling filters differ as little as on a photograph."""
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def as_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def user(*parts):
    """A message of texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def _tokenizer(family):
    """Bytes, and merges for newlines, which Gemma's and SmolVLM's images have beside those of the text."""
    import tokenizers
    import transformers

    level = tokenizers.pre_tokenizers.ByteLevel
    tokens = [*CONTROL, *sorted(level.alphabet()), "ĊĊ", "ĊĊĊ"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    core.pre_tokenizer, core.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    core.add_special_tokens(CONTROL)
    template = _TEMPLATE.replace("PLACEHOLDER", family.placeholder)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def _randomize(model, family):
    import torch

    random = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        less_one = family.model_type in ("gemma3", "qwen3_5") and not any(
            part in name for part in ("linear_attn", "visual", "vision_tower")
        )
        shape = (
            tuple(tensor.shape) if "patch_embed" not in name or tensor.ndim < 4 else (len(tensor), tensor[0].numel())
        )
        around_one = (name.endswith(("weight", "scale", "scalar")) and not less_one) * 1.0
        around_one *= 0.3 if "gemma4" in family.model_type and "q_norm" in name else 1  # nothing else scales the scores
        values = tiny._random_weights(random, shape or (1,), around_one)
        if name.endswith(("_min", "_max")):
            values = (values + 1.5) * (1 if name.endswith("_max") else -1)
        values = values * 6 if "pos" in name and "embed" in name and tensor.ndim > 1 else values
        tensor.copy_(torch.from_numpy(values - 2 if name.endswith("A_log") else values).reshape(tensor.shape))


class Checkpoint:
    def __init__(self, name, folder):
        import transformers

        self.family = family = FAMILIES[name]
        ids = {"image_token_index" if name == "gemma3" else "image_token_id": ID[family.token]}
        config = transformers.AutoConfig.for_model(
            family.model_type, text_config=_TEXT | family.text, vision_config=family.vision, **family.config, **ids
        )
        self.model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        _randomize(self.model, family)
        self.folder, self.tokenizer = folder, _tokenizer(family)
        self.processor = getattr(transformers, family.processor[0])(**family.processor[1])
        for part in (self.model, self.tokenizer, self.processor):
            part.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))

    def _inputs(self, images):
        """What the model takes beside the ids, and the text that its processor writes for each image."""
        import transformers

        kind, token = self.family.model_type, self.family.token
        if kind == "idefics3":
            inputs = self.processor(images, return_tensors="pt", return_row_col_info=True)
            whole = transformers.Idefics3Processor(self.processor, self.tokenizer, image_seq_len=16)
            texts = [whole.replace_image_token(inputs, index) for index in range(len(images))]
            return {"pixel_values": inputs["pixel_values"]}, texts
        if kind == "gemma4_unified":  # its own processor needs torchvision, and gives these patches three by three
            options = {"patch_size": 12, "pooling_kernel_size": 1}
            inputs = dict(self.processor(images, return_tensors="pt", **options))
        else:
            inputs = dict(self.processor(images, return_tensors="pt"))
        if kind == "gemma3":
            return {"pixel_values": inputs["pixel_values"]}, [f"\n\n<start_of_image>{token * 36}<end_of_image>\n\n"] * 9
        if kind == "qwen3_5":
            counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
            return inputs, [f"<|vision_start|>{token * count}<|vision_end|>" for count in counts]
        return inputs, [f"<|image>{token * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]

    def prompt(self, messages):
        """Its ids, and the model's other inputs."""
        parts = [part for message in messages if not isinstance(message["content"], str) for part in message["content"]]
        inputs, texts = self._inputs([part["image"] for part in parts if part["type"] == "image"])
        first, *rest = self.tokenizer.apply_chat_template(messages, tokenize=False).split(self.family.placeholder)
        prompt = first + "".join(image + text for image, text in zip(texts, rest, strict=False))
        return self.tokenizer.encode(prompt, add_special_tokens=False), inputs

    def oracle(self, messages):
        """The prompt's ids, with None for those of images, and transformers' logits for all of them."""
        import torch

        prompt, inputs = self.prompt(messages)
        ids = torch.tensor([prompt])
        is_image = ids == ID[self.family.token]
        if self.family.model_type != "idefics3":
            inputs["token_type_ids" if self.family.model_type == "gemma3" else "mm_token_type_ids"] = is_image.long()
        with torch.no_grad():
            logits = self.model(input_ids=ids, **inputs, use_cache=False).logits[0].numpy()
        return [None if image else id for id, image in zip(ids[0].tolist(), is_image[0], strict=True)], logits
