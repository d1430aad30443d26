"""The rows of tables and the pieces of `forward` that the families share."""

from qcandle.models.architecture import Bias, Weight, Weights
from qcandle.models.hyperparameters import Hyperparameters
from qcandle.models.transforms import Transform
from qcandle.program.graph import Graph, Node


def embeddings(hp: Hyperparameters, source: str = "embed_tokens") -> list[Weight]:
    """Without `output`, the embedding serves as the output matrix."""
    return [
        Weight("token_embd", source, (hp.vocabulary, hp.width)),
        Weight("output", "lm_head", (hp.vocabulary, hp.width), optional=True),
    ]


def norms(hp: Hyperparameters) -> list[Weight]:
    return [
        Weight("output_norm", "norm", (hp.width,)),
        Weight("blk.{}.attn_norm", "layers.{}.input_layernorm", (hp.width,)),
        Weight("blk.{}.ffn_norm", "layers.{}.post_attention_layernorm", (hp.width,)),
    ]


def head_norms(hp: Hyperparameters, transform: Transform | None = None) -> list[Weight]:
    return [
        Weight("blk.{}.attn_q_norm", "layers.{}.self_attn.q_norm", (hp.head_size,), transform),
        Weight("blk.{}.attn_k_norm", "layers.{}.self_attn.k_norm", (hp.head_size,), transform),
    ]


def attention_weights(hp: Hyperparameters, rotary: Transform | None = None, bias: Bias = "optional") -> list[Weight]:
    output = Weight("blk.{}.attn_output", "layers.{}.self_attn.o_proj", (hp.width, hp.q_width), bias="optional")
    if hp.fused_qkv:  # only in GGUF files, as an option of llama.cpp's converter
        return [fused_qkv(hp, "", bias=bias), output]
    return [
        Weight("blk.{}.attn_q", "layers.{}.self_attn.q_proj", (hp.q_width, hp.width), rotary, bias),
        Weight("blk.{}.attn_k", "layers.{}.self_attn.k_proj", (hp.kv_width, hp.width), rotary, bias),
        Weight("blk.{}.attn_v", "layers.{}.self_attn.v_proj", (hp.kv_width, hp.width), None, bias),
        output,
    ]


def fused_qkv(hp: Hyperparameters, source: str, transform: Transform | None = None, bias: Bias = None) -> Weight:
    parts = {"attn_q": hp.q_width, "attn_k": hp.kv_width, "attn_v": hp.kv_width}
    return Weight("blk.{}.attn_qkv", source, (sum(parts.values()), hp.width), transform, bias, parts=parts)


def gated_weights(hp: Hyperparameters) -> list[Weight]:
    return [
        Weight("blk.{}.ffn_gate", "layers.{}.mlp.gate_proj", (hp.hidden, hp.width), bias="optional"),
        Weight("blk.{}.ffn_up", "layers.{}.mlp.up_proj", (hp.hidden, hp.width), bias="optional"),
        Weight("blk.{}.ffn_down", "layers.{}.mlp.down_proj", (hp.width, hp.hidden), bias="optional"),
    ]


def feed_forward_weights(hp: Hyperparameters) -> list[Weight]:
    if not hp.experts:
        return gated_weights(hp)
    inward, outward = (hp.hidden, hp.width), (hp.width, hp.hidden)
    usual, mixtral = "layers.{}.mlp", "layers.{}.block_sparse_moe"
    return [
        Weight("blk.{}.ffn_gate_inp", f"{usual}.gate|{mixtral}.gate", (hp.experts, hp.width)),
        Weight("blk.{}.ffn_gate_exps", f"{usual}.experts.*.gate_proj|{mixtral}.experts.*.w1", (hp.experts, *inward)),
        Weight("blk.{}.ffn_up_exps", f"{usual}.experts.*.up_proj|{mixtral}.experts.*.w3", (hp.experts, *inward)),
        Weight("blk.{}.ffn_down_exps", f"{usual}.experts.*.down_proj|{mixtral}.experts.*.w2", (hp.experts, *outward)),
    ]


def attention(g: Graph, hp: Hyperparameters, block: Weights, x: Node, scale: float | None = None) -> Node:
    """`scale` is for a file that states none."""
    q, k, v = g.linears(x, block.attn_q, block.attn_k, block.attn_v)
    if hasattr(block, "attn_q_norm"):
        q, k = g.rms_norm(q, block.attn_q_norm, hp.norm_eps), g.rms_norm(k, block.attn_k_norm, hp.norm_eps)
    scale = hp.attention_scale or scale
    mixed = g.attention(q, k, v, hp.head_size, rope=block.rope, window=block.window, scale=scale, cap=hp.attention_cap)
    return g.linear(mixed, block.attn_output)


def feed_forward(g: Graph, hp: Hyperparameters, block: Weights, x: Node) -> Node:
    """SwiGLU, dense or as a mixture of experts."""
    if not hasattr(block, "ffn_gate_inp"):
        return g.linear(g.gated(x, block.ffn_gate, block.ffn_up), block.ffn_down)
    gate, up, down = block.ffn_gate_exps.weight, block.ffn_up_exps.weight, block.ffn_down_exps.weight
    return g.experts(x, block.ffn_gate_inp, gate, up, down, used=hp.experts_used, normalize=hp.normalize_experts)
