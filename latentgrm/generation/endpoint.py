"""A chat model behind an OpenAI-compatible endpoint."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from urllib.parse import urlsplit

import openai

from latentgrm.data.conversation import Messages
from latentgrm.generation.chat import ChatModel, Completion, Sampling
from latentgrm.protocol import InputError

KEY_VARIABLE = "LATENTGRM_CHAT_API_KEY"


class EndpointChat(ChatModel):
    """`name` is the model to ask for, and may be left out if the endpoint serves only one.

    The key is read from the environment variable `key_variable`. `OPENAI_API_KEY` is used for OpenAI's
    own host alone, so that it never reaches another server unasked.
    """

    def __init__(
        self,
        url: str,
        name: str | None = None,
        key_variable: str = KEY_VARIABLE,
        max_concurrency: int = 16,
        timeout: float = 600.0,
        retries: int = 5,
    ) -> None:
        address = urlsplit(url)
        if not address.hostname or address.username or address.query:
            raise InputError("the endpoint's URL needs a host, and takes no user name, password or query")
        self.url = url.rstrip("/").removesuffix("/chat/completions") + (
            "" if address.path.strip("/") else "/v1"
        )
        self.name, self.key_variable = name, key_variable
        self.max_concurrency, self.timeout, self.retries = max_concurrency, timeout, retries

    @cached_property
    def client(self) -> openai.OpenAI:
        address = urlsplit(self.url)
        is_openai = (address.scheme, address.hostname) == ("https", "api.openai.com")
        key = (
            os.environ.get(self.key_variable) or (is_openai and os.environ.get("OPENAI_API_KEY")) or ""
        ).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds a character that an HTTP header cannot carry")
        return openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=self.timeout,
            max_retries=self.retries,
            # A proxy named in the environment cannot reach this machine's loopback.
            http_client=openai.DefaultHttpxClient(
                trust_env=address.hostname not in ("localhost", "127.0.0.1", "::1")
            ),
        )

    def _generate(self, conversations: list[Messages], sampling: Sampling) -> list[list[Completion]]:
        client = self.client
        try:
            self.name = self.name or self._only_model()
            with ThreadPoolExecutor(self.max_concurrency) as pool:
                return list(pool.map(partial(self._complete, sampling=sampling), conversations))
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            # The server's own message may quote the key.
            raise InputError(f"{self.url} answered {error.status_code}. Set {self.key_variable}.") from None
        except openai.APIError as error:
            is_refusal = getattr(error, "status_code", None) in (400, 404, 413, 422)
            message = (
                error.message.replace(client.api_key, "...") if len(client.api_key) > 4 else error.message
            )
            raise (InputError if is_refusal else ConnectionError)(f"{self.url}: {message}") from None

    def _only_model(self) -> str:
        names = [model.id for model in self.client.models.list()]
        if len(names) != 1:
            raise InputError(
                f"name the model to use at {self.url}: it serves {', '.join(names) or 'none':.200}"
            )
        return names[0]

    def _complete(self, messages: Messages, sampling: Sampling) -> list[Completion]:
        wanted = sampling.n if sampling.temperature else 1
        completions: list[Completion] = []
        while len(completions) < wanted:  # Some servers ignore `n`.
            reply = self.client.chat.completions.create(
                model=str(self.name),
                messages=messages,
                n=wanted - len(completions),
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                max_completion_tokens=sampling.max_tokens,
                seed=sampling.seed + len(completions),
            )
            if not getattr(reply, "choices", None):
                raise ConnectionError(f"{self.url} answered, but not with a chat completion")
            completions += [
                Completion(
                    choice.message.content or "", choice.finish_reason not in ("length", "content_filter")
                )
                for choice in reply.choices
            ]
        return completions[:wanted] * (sampling.n // wanted)
