"""Runs llama.cpp's converter on checkpoints that have no tokenizer: peer_converter.py LLAMA_CPP_DIR [FOLDER OUTPUT]...

It is a script of its own because that converter needs the `gguf` package of its own source tree.
"""

import json
import sys
from pathlib import Path

TOKENS = ["<unk>", "<s>", "</s>", "<0x0A>", "<|endoftext|>", *(f"t{index}" for index in range(5, 256))]
VOCABULARY = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": TOKENS}
"""Enough for llama.cpp to load a tiny model."""


def set_vocab(model):
    model.gguf_writer.add_tokenizer_model("llama")
    model.gguf_writer.add_token_list(TOKENS)


def main(source, *paths):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    import conversion
    import convert_hf_to_gguf

    # transformers 5 fills in the settings of experts, which makes the converter take a dense Nemotron-H for a MoE.
    conversion.ModelBase.register_hparams_loader(lambda _: config["model_type"] == "nemotron_h")(lambda _: dict(config))
    for folder, output in zip(paths[::2], paths[1::2], strict=True):
        config = json.loads(Path(folder, "config.json").read_text())
        if Path(output).name.startswith("mmproj"):  # the vision tower alone
            sys.argv = ["convert", folder, "--outtype", "f16", "--outfile", output, "--mmproj"]
            convert_hf_to_gguf.main()
            continue
        model = conversion.get_model_class(config["architectures"][0])
        getattr(model, "Ministral3Model", model).set_vocab = set_vocab  # Mistral 3's converter delegates to that class
        tokenizer = {
            "model": {"vocab": TOKENS, "type": "WordPiece"},
            "added_tokens": [],
        }  # Gemma 3's converter counts these, and nomic-bert's reads the type
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        options = ["--fuse-qkv"] if "fused" in Path(output).name else []
        if config["model_type"].startswith(("qwen3_5", "qwen3_next", "glm4_moe")):
            text = config.get("text_config", config)
            options += [] if text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers") else ["--no-mtp"]
        sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", output, *options]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
