"""llama.cpp with a vision tower, through its library libmtmd, as llama-mtmd-cli and llama-server run it."""

import ctypes
import os

import numpy as np

MARKER = "<__media__>"
"""Where an image goes in a prompt."""


class Peer:
    def __init__(self, model, mmproj, threads=1, context=2048, flash=True, image_tokens=None):
        """`image_tokens` are the least and the most for one image."""
        if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):
            os.environ.setdefault("MTMD_CPP_LIB", folder)
        import llama_cpp
        from llama_cpp import mtmd_cpp
        from llama_cpp._logger import llama_log_callback  # which `verbose` silences

        self._llama, self._mtmd = llama_cpp, mtmd_cpp
        mtmd_cpp.mtmd_helper_log_set(llama_log_callback, None)
        self.model = llama_cpp.Llama(
            os.fspath(model), n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        settings = mtmd_cpp.mtmd_context_params_default()
        settings.n_threads, settings.flash_attn_type = threads, int(flash)
        settings.use_gpu = settings.print_timings = False
        if image_tokens:
            settings.image_min_tokens, settings.image_max_tokens = image_tokens
        self._context = mtmd_cpp.mtmd_init_from_file(os.fsencode(mmproj), self.model.model, settings)
        assert self._context, f"llama.cpp cannot load {mmproj}"

    def chunks(self, prompt, image):
        """The prompt's runs of text and tiles. `image` is Pillow's, in RGB."""
        mtmd, pixels = self._mtmd, image.tobytes()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(prompt.encode(), len(prompt.encode()), 0, 1)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        assert not mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        return chunks

    def length(self, chunks):
        return self._mtmd.mtmd_helper_get_n_tokens(chunks)

    def embeddings(self, chunks):
        """float32 [tokens, width] of all the tiles."""
        mtmd, found = self._mtmd, []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            if mtmd.mtmd_input_chunk_get_type(chunk := mtmd.mtmd_input_chunks_get(chunks, index)):
                assert not mtmd.mtmd_encode_chunk(self._context, chunk)
                shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), self.model.n_embd())
                found.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy())
        return np.vstack(found)

    def logits(self, chunks):
        """Those that follow the prompt, read from its start."""
        llama, context, end = self._llama, self.model.ctx, self._llama.llama_pos(0)
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        assert not self._mtmd.mtmd_helper_eval_chunks(
            self._context, context, chunks, 0, 0, 512, True, ctypes.byref(end)
        )
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (self.model.n_vocab(),)).copy()

    def close(self):
        self._mtmd.mtmd_free(self._context)
        self.model.close()
