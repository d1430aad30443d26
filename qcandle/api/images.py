"""A model's image encoder, which is made when a chat first has an image."""

import functools
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.base.report import quiet
from qcandle.loaders.model_file import ModelFile
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Engine
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.tasks.images.encoder import ImageEncoder


class LazyImages:
    def __init__(self, model: ModelFile, mmproj: str | os.PathLike[str] | None, **placement: Any) -> None:
        """`placement` is for `create_engine`."""
        if mmproj is not None and not (isinstance(mmproj, str | os.PathLike) and Path(mmproj).expanduser().exists()):
            raise QcandleError(f"{mmproj} does not exist. Give --mmproj the file of the model's vision tower.")
        self._mmproj = None if mmproj is None else Path(mmproj).expanduser().absolute()
        self._model: ModelFile | None = model
        self._encoder: ImageEncoder | None = None
        self.weight_bytes = 0  # of the tower, once it is loaded
        self._placement, self._lock = placement, threading.Lock()
        system.renew_lock_after_fork(self, threading.Lock)

    @property
    def available(self) -> bool:
        from qcandle.api.mmproj import has_tower

        return bool(self._model and has_tower(self._model, self._mmproj))

    def download_now(self) -> None:
        """No later image reaches the Hub."""
        from qcandle.api.mmproj import fetch_tower

        if (model := self._model) and model.repository:
            if not (self._mmproj or (model.path and model.path.is_dir())):
                with quiet():  # most models have no tower, and need no word about it when offline
                    fetch_tower(model, self._placement["threads"])
            self._model = replace(model, repository=None)

    def encoder(self, reader: Engine, tokenizer: Tokenizer) -> "ImageEncoder":
        """The first call may download or convert the tower."""
        with self._lock:
            if not (model := self._model):
                raise QcandleError("The model is closed. Load it again.")
            if not self._encoder:
                from qcandle.api.mmproj import open_tower
                from qcandle.models import vision
                from qcandle.tasks.images.encoder import ImageEncoder, mismatch

                architecture = str(model.metadata["general.architecture"])
                check = functools.partial(mismatch, architecture=architecture, reader=reader, tokenizer=tokenizer)
                file = open_tower(model, self._mmproj, check, self._placement["threads"])
                start = functools.partial(create_engine, **self._placement)
                self._encoder = ImageEncoder(vision.identify(file), file.tensors, reader, tokenizer, start)
                self.weight_bytes = sum(tensor.nbytes for tensor in file.tensors.values())
            return self._encoder

    def close(self) -> None:
        with self._lock:
            self._model = None
            if self._encoder:
                self._encoder.close()
