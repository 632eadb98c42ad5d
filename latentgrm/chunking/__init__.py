"""Cut a trace into the chunks that the encoder compresses, one latent each."""

from latentgrm.chunking.chunker import ChunkedTrace, Chunker

__all__ = ["ChunkedTrace", "Chunker"]
