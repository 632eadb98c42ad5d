"""A Triton backend that is never active. vLLM wants one named `cpu`; the kernels run in the interpreter."""


def inert(base):
    """A concrete subclass whose abstract methods all answer False."""
    return type(
        base.__name__, (base,), dict.fromkeys(base.__abstractmethods__, staticmethod(lambda *_: False))
    )
