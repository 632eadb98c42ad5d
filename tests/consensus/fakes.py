"""Encoders and judges whose answers are known."""

import zlib

import numpy as np


def angles(texts):
    """A text that is a number lies at that many degrees on the unit circle."""
    radians = np.radians([float(text) for text in texts])
    return np.stack([np.cos(radians), np.sin(radians)], axis=1)


def letters(texts):
    """A bag of characters."""
    vectors = np.zeros((len(texts), 64))
    for row, text in enumerate(texts):
        for char in text:
            vectors[row, zlib.crc32(ascii(char).encode()) % 64] += 1
    return vectors


def longer(prompt, a, b):
    return 0.5 + 0.5 * np.tanh((len(a) - len(b)) / 4)


def length(prompt, text):
    return len(text)


def save_tiny_encoder(folder):
    """A plain BERT with no pooling of its own, which reads 16 tokens."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "lamp", "the", "is"]
    BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=16).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=len(words), max_position_embeddings=16, initializer_range=0.5, **shape)
    BertModel(config).save_pretrained(folder)
    return str(folder)
