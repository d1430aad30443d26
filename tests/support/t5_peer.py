"""An encoder-decoder model in llama.cpp, whose Python wrapper has no call for one."""

import numpy as np


class Peer:
    def __init__(self, llama_cpp, path, threads=1, sequences=1, context=512):
        self._api, self._model = llama_cpp, llama_cpp.Llama(str(path), verbose=False)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = context * sequences
        params.n_seq_max, params.kv_unified, params.flash_attn_type = (
            sequences,
            True,
            0,
        )  # it aborts with flash attention
        params.n_threads = params.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model.model, params)
        self._batch, self.tokenize = llama_cpp.llama_batch_init(params.n_batch, 0, 1), self._model.tokenize

    def _filled(self, sequences, start):
        rows = [
            (id, position, number) for number, ids in enumerate(sequences) for position, id in enumerate(ids, start)
        ]
        batch = self._batch
        for row, (batch.token[row], batch.pos[row], batch.seq_id[row][0]) in enumerate(rows):
            batch.n_seq_id[row], batch.logits[row] = 1, True
        batch.n_tokens = len(rows)
        return batch

    def encode(self, sequences):
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        assert self._api.llama_encode(self._context, self._filled(sequences, 0)) == 0

    def decode(self, sequences, start=0):
        """The logits of every token, which the next call overwrites."""
        assert self._api.llama_decode(self._context, self._filled(sequences, start)) == 0
        shape = (self._batch.n_tokens, self._model.n_vocab())
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)

    def logits(self, source, tokens):
        self.encode([source])
        return self.decode([tokens]).copy()
