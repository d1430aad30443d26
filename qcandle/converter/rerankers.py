"""Finds the layers that score a pair of texts in a checkpoint, if it is a reranker's."""

from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.converter import sentence_transformers
from qcandle.loaders.json_file import read_json
from qcandle.loaders.locate import model_name
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.models.architecture import Architecture
from qcandle.models.pooling import RANK, RERANK_TEMPLATE, SCORES
from qcandle.quant.tensor import Tensor

# A checkpoint's names for `cls` and `cls.output`: in RoBERTa and MPNet, in BERT, and in a causal model.
_HEADS = (("classifier.dense", "classifier.out_proj"), ("bert.pooler.dense", "classifier"), ("", "score"))

_QWEN3_TEMPLATE = (  # what Qwen3-Reranker was trained on
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def take_head(folder: Path, family: type[Architecture], stored: dict[str, Tensor]) -> ModelFile | None:
    """Its keys, and its tensors, which leave `stored`."""
    qwen3, tensors = family.name == "qwen3", dict[str, Tensor]()
    heads = _HEADS if qwen3 else () if "decoder" in family.programs else _HEADS[:2]
    if sources := next((names for names in heads if f"{names[1]}.weight" in stored), None):
        for name, source in zip(("cls", "cls.output"), sources, strict=True):
            parts = [part for part in ("weight", "bias") if f"{source}.{part}" in stored]
            tensors |= {f"{name}.{part}": stored.pop(f"{source}.{part}") for part in parts}
        if (count := tensors[SCORES].rows) != 1:
            raise QcandleError(f"{folder} is a classifier of {count} labels. Only rerankers, which have one, can run.")
        labels = ["score"]
    elif qwen3 and _answers_yes_or_no(folder):
        labels = ["yes", "no"]
        tensors[SCORES] = _output_rows(folder, stored, labels)
    else:
        return None
    keys: Metadata = {f"{family.name}.pooling_type": RANK, f"{family.name}.classifier.output_labels": labels}
    keys |= {RERANK_TEMPLATE: _QWEN3_TEMPLATE} if qwen3 else {}
    return ModelFile(str(folder), keys | sentence_transformers.limits(folder), tensors)


def _answers_yes_or_no(folder: Path) -> bool:
    """Qwen3-Reranker's weights and config are those of any Qwen3."""
    return "LogitScore" in dict(sentence_transformers.modules(folder)) or "qwen3-reranker" in model_name(folder).lower()


def _output_rows(folder: Path, stored: dict[str, Tensor], words: list[str]) -> Tensor:
    try:
        vocabulary = read_json(folder / "tokenizer.json")["model"]["vocab"]
        output = stored.get("lm_head.weight") or stored["model.embed_tokens.weight"]
        return Tensor.from_floats(output.gather([range(output.rows)[vocabulary[word]] for word in words]))
    except (LookupError, TypeError):
        raise QcandleError(f"{folder} is a reranker, but has no row for 'yes' or 'no'. Download it again.") from None
