"""Checks requests for embeddings and for rankings, and makes their jobs."""

from hocket.engine.embedding import Embedder
from hocket.engine.inputs import Inputs
from hocket.engine.jobs import Job, check_all
from hocket.engine.pooling import PairScore, Pooling
from hocket.engine.resolve import ResolvedConfig
from hocket.params import SamplingParams, check_params
from hocket.prompts import Prompt, check_ids, check_text
from hocket.runtime.errors import InvalidRequestError
from hocket.runtime.messages import Layout

_DOCUMENT_PROMPTS = ["document", "passage", "corpus"]


class VectorJobs:
    def __init__(self, resolved: ResolvedConfig, inputs: Inputs) -> None:
        self._inputs = inputs
        self._both_ways = bool(resolved.model and resolved.model.encoder_only)
        self._embedder_or_reason = resolved.unsupported.embed or resolved.request_settings.embedder
        self._pair_score = resolved.request_settings.pair_score

    async def embedding(
        self,
        prompt: Prompt,
        cache_salt: str | None = None,
        prompt_name: str | None = None,
        truncate: int | None = None,
        field: str = "input",
    ) -> Job:
        check_params(SamplingParams(cache_salt=cache_salt))
        embedder = self._embedder(field)
        if prompt_name is not None and prompt_name not in list(embedder.prompts):
            names = ", ".join(embedder.prompts) or "none"
            raise InvalidRequestError(f"prompt_name: the model's prompts are: {names}")
        cut = self._cut(truncate)
        pooling = embedder.pooling
        if isinstance(prompt, str):
            text = self._text(field, prompt, cut)
            prompt, pooling = await embedder.encode(field, text, prompt_name, cut)
        elif cut:
            prompt = check_ids(field, prompt)[:cut]
        return self._pooled(self._inputs.prompt_ids(field, prompt), pooling, cache_salt)

    async def ranking(self, query: str, documents: list[str], truncate: int | None) -> list[Job]:
        """A pair for each document. An embedder gets the query first, and then each document."""
        if not isinstance(query, str):
            raise InvalidRequestError("query: expected a text")
        if not all(isinstance(document, str) for document in documents):
            raise InvalidRequestError("documents: expected a list of texts")
        cut = self._cut(truncate)
        query = self._text("query", query, cut)
        if score := self._pair_score:
            pairs = (self._pair(query, document, score, cut) for document in documents)
            return await check_all("documents", pairs)
        embedder = self._embedder("model")
        if not embedder.is_trained:
            raise InvalidRequestError("model: it is neither a reranker nor an embedder")

        async def embedded(field: str, text: str, names: list[str]) -> Job:
            name = next(filter(embedder.prompts.get, names), None)
            return await self.embedding(text, None, name, truncate, field)

        texts = (embedded("documents", text, _DOCUMENT_PROMPTS) for text in documents)
        return [await embedded("query", query, ["query"]), *await check_all("documents", texts)]

    def _embedder(self, field: str) -> Embedder:
        embedder = self._embedder_or_reason
        if isinstance(embedder, str):
            raise InvalidRequestError(f"{field}: {embedder}")
        return embedder

    async def _pair(self, query: str, document: str, score: PairScore, cut: int | None) -> Job:
        texts = [query, self._text("documents", document, cut)]
        ids, second_text = await self._inputs.need_tokenizer("query").encode_cut(texts, cut)
        if len(ids) > self._inputs.max_tokens:
            note = "with the query; truncate_prompt_tokens=-1 cuts a pair to fit"
            raise self._inputs.too_long("documents", len(ids), note)
        return self._pooled(self._inputs.prompt_ids("documents", ids), score, None, second_text)

    def _pooled(
        self, ids: list[int], pooling: Pooling | PairScore, salt: str | None, second_text: int = 0
    ) -> Job:
        layout = Layout([(0, len(ids))], second_text=second_text) if self._both_ways else None
        return Job(ids, cache_salt=salt, pooling=pooling, layout=layout)

    def _cut(self, truncate: int | None) -> int | None:
        """`truncate_prompt_tokens` as a count. -1 is the most that fits."""
        if truncate is None:
            return None
        if type(truncate) is not int or not (truncate == -1 or truncate > 0):
            raise InvalidRequestError("truncate_prompt_tokens: must be -1, or 1 or more")
        return self._inputs.max_tokens if truncate == -1 else min(truncate, self._inputs.max_tokens)

    def _text(self, field: str, text: str, cut: int | None) -> str:
        """One that will be cut may have any length."""
        self._inputs.check_text(field, text[: self._inputs.max_chars] if cut else text)
        return check_text(field, text)
