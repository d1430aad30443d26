"""Repositories on the Hugging Face Hub. Only what is needed is downloaded, and what is cached works offline."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from qcandle.errors import QcandleError
from qcandle.loaders import gguf, safetensors
from qcandle.loaders.json_file import read_json
from qcandle.report import log

TIMEOUT = 10  # seconds for the listing, after which the cache is used

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    safetensors.INDEX,
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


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


class Repository:
    """The main branch of `owner/repo`, or as much of it as is cached if the Hub cannot be reached."""

    def __init__(self, name: str) -> None:
        self.name, self.commit = name, None
        self.failure: QcandleError | None = None  # why there is no listing
        try:
            with _explained(name):
                info = huggingface_hub.HfApi().model_info(name, timeout=TIMEOUT)
            self.commit, self.files = info.sha, [file.rfilename for file in info.siblings or ()]
        except QcandleError as error:
            self.failure = error
            snapshot = self._snapshot()
            self.files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
            if not self.files:
                raise
            if not constants.HF_HUB_OFFLINE:
                log.warning("The Hub did not list %s, so only its files that were downloaded before are used.", name)

    def _snapshot(self) -> Path:
        folder = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        with contextlib.suppress(OSError):
            return folder / "snapshots" / (self.commit or (folder / "refs" / "main").read_text().strip())
        return folder / "snapshots" / "none"

    def _fetch(self, *files: str) -> Path:
        """The path of the first. An absent file is named before any download starts."""
        if absent := [file for file in files if file not in self.files]:
            raise self.failure or QcandleError(f"{self.name} lacks {absent[0]}. Use another copy of this model.")
        with _explained(self.name):
            for file in files:
                if not (self._snapshot() / file).is_file():
                    huggingface_hub.hf_hub_download(self.name, file)
        return self._snapshot() / files[0]

    def fetch_file(self, file: str) -> Path:
        """With all its parts."""
        return self._fetch(*(part.as_posix() for part in gguf.parts(Path(file))))

    def fetch_checkpoint(self, weights: bool, vet: Callable[[Path], object] | None) -> Path:
        """The small files come first, so that a checkpoint which cannot be converted costs no large download."""
        shards = safetensors.weight_files([file for file in self.files if "/" not in file])
        if weights and not (shards and "config.json" in self.files):
            raise self.failure or safetensors.no_weights(self.name, self.files)
        for file in self.files:
            if file in _SMALL_FILES or file.startswith("additional_chat_templates/"):
                self._fetch(file)
        if weights:
            safetensors.quantization(read_json(self._fetch("config.json")), self.name)
            if vet:
                vet(self._snapshot())
            if safetensors.INDEX in self.files and shards != ["model.safetensors"]:
                shards = safetensors.shard_names(self._fetch(safetensors.INDEX))
            self._fetch(*shards)
        return self._snapshot()
