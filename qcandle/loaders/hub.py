"""Repositories on the Hugging Face Hub. Only what is needed is downloaded, and what is cached works offline."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders import gguf, hub_cache, hub_headers, safetensors
from qcandle.loaders.json_file import read_json

Precheck = Callable[[Path], object]

TIMEOUT = 10  # seconds for the listing, after which the cache is used

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "rwkv_vocab_v20230424.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    *(f"{number}_Dense/{file}" for number in (2, 3) for file in ("config.json", "model.safetensors")),
    safetensors.INDEX,
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def _is_small(file: str) -> bool:
    return file in _SMALL_FILES or file.startswith("additional_chat_templates/")


def is_checkpoint_file(file: str) -> bool:
    """Whether a checkpoint's download may include it."""
    return _is_small(file) or file == safetensors.CARD or ("/" not in file and bool(safetensors.weight_files([file])))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise QcandleError(f"{name} is gated. Accept its terms on its Hub page, then {_LOG_IN}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise QcandleError(
            f"{name} is neither a local path nor a repository on the Hub. Check the spelling; "
            f"if it is private, {_LOG_IN}."
        ) from None
    except Exception as error:  # the library passes on the errors of whichever HTTP client its version uses
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise QcandleError(f"Cannot store {name}: {error}. Make room, or move the cache with HF_HOME.") from None
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise QcandleError(
            f"Cannot get {name} from the Hub ({cause}). Check the connection and HF_HUB_OFFLINE, or give a local file. "
            "A model that was downloaded before works offline."
        ) from error


@dataclass
class _Snapshot:
    """One commit of a repository. Every file comes from it, even if the branch moves meanwhile."""

    name: str
    commit: str | None  # a mirror may not state it
    files: list[str]
    headers: Path | None = None  # a folder to use instead of the cache, where weights are zeros after their headers

    def fetch(self, *files: str) -> Path:
        """The commit's folder, with these files in it. An absent one is named before any download starts."""
        if absent := [file for file in files if file not in self.files]:
            raise QcandleError(f"{self.name} lacks {absent[0]}. Use another copy of this model.")
        with _explained(self.name):
            return [self._fetch(file) for file in files][-1]

    def _fetch(self, file: str) -> Path:
        if self.headers:
            return hub_headers.fetch(self.name, self.commit, file, self.headers)
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        path = (
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)
        )
        folder = Path(path).parents[file.count("/")]
        if path != cached:  # a download by commit records no branch, and `hf cache prune` removes what has none
            with contextlib.suppress(OSError):
                (refs := folder.parent.with_name("refs")).mkdir(exist_ok=True)
                (refs / "main").write_text(folder.name)
        return folder

    def fetch_model(self, file: str | None, weights: bool, precheck: Precheck | None) -> Path:
        """A file with all its parts, or else the checkpoint. An adapter's config comes with its other files."""
        small = [file for file in self.files if _is_small(file)]
        if file == safetensors.ADAPTER_CONFIG:
            safetensors.check_adapter(self.name, self.files)
            return self.fetch(*small, file, safetensors.ADAPTER_WEIGHTS) / file
        if file:
            parts = [part.as_posix() for part in gguf.parts(Path(file))]
            return self.fetch(*parts) / parts[0]
        shards = safetensors.weight_files([file for file in self.files if "/" not in file])
        if weights:
            safetensors.refuse_mistral_format(self.name, self.files)
        if (weights and not shards) or not small:
            raise safetensors.no_weights(self.name, self.files)
        folder = self.fetch(*small)  # these come first, so that a refusal costs no large download
        if weights:
            safetensors.quantization(read_json(self.fetch("config.json") / "config.json"), self.name)
            if precheck:
                precheck(folder)
            if safetensors.INDEX in self.files and shards != ["model.safetensors"]:
                shards = safetensors.shard_names(folder / safetensors.INDEX)
            self.fetch(*shards)
        return folder


def fetch(
    name: str, choose: Callable[[list[str]], str | None], weights: bool, precheck: Precheck | None,
    headers: Path | None = None,
) -> Path:  # fmt: skip
    """The file that `choose` picks from the repository's files, or its checkpoint's folder if that picks none."""

    def downloaded() -> Path | None:
        for folder, files in hub_cache.repository(name).snapshots():
            with contextlib.suppress(QcandleError):
                return _Snapshot(name, folder.name, files).fetch_model(choose(files), weights, precheck)
        return None

    try:
        with _explained(name):
            info = huggingface_hub.HfApi().model_info(name, timeout=TIMEOUT)
        files = [file.rfilename for file in info.siblings or ()]
        chosen = choose(files)
    except QcandleError:
        if not (path := downloaded()):
            raise
        if not constants.HF_HUB_OFFLINE:
            log.warning("The Hub did not list %s as it was asked for, so an earlier download is used.", name)
        return path
    return _Snapshot(name, info.sha, files, headers).fetch_model(chosen, weights, precheck)


def fetch_beside(name: str, model: Path, choose: Callable[[list[str]], list[str]]) -> Path | None:
    """The file, if any, that `choose` picks from the commit that `model` came from. One that is cached comes first."""
    folder = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    snapshot = _Snapshot(name, folder.name, dict(hub_cache.repository(name).snapshots()).get(folder, []))
    if not choose(snapshot.files):
        with _explained(name):
            info = huggingface_hub.HfApi().model_info(name, revision=snapshot.commit, timeout=TIMEOUT)
        snapshot.files = [file.rfilename for file in info.siblings or ()]
    return next((snapshot.fetch(file) / file for file in choose(snapshot.files)), None)
