"""Rollouts on a Transformers model in this process."""

from latentgrm.judging.transformers_backend.backend import TransformersBackend

__all__ = ["TransformersBackend"]
