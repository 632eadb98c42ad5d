"""What a spaCy parse says about a line: clause edges, tight dependencies and bare subjects."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from latentgrm.chunking import costs
from latentgrm.protocol import InputError

# The labels of spaCy's English pipelines, then their Universal Dependencies and German counterparts.
_SUBJECTS = {"nsubj", "nsubjpass", "csubj", "csubjpass", "sb"}
_MODIFIERS = {"det", "amod", "compound", "nummod", "poss", "case", "prt", "advmod", "flat", "fixed", "nk"}
_COMPLEMENTS = {"ccomp", "xcomp", "attr", "acomp", "oprd", "pobj", "pcomp", "cop"}
_RISKS = dict.fromkeys(_SUBJECTS | _MODIFIERS | _COMPLEMENTS, 1) | dict.fromkeys(
    ("neg", "aux", "auxpass", "mark", "ng", "cp"), 2
)
_CLAUSES = {"advcl", "conj", "parataxis"}
_VERBS = {"VERB", "AUX"}
_LONGEST_ARC = 8

_PIECE = re.compile(r".{1,2000}(?:\Z|(?<=[.!?。！？])\s*)|.{1,2000}\s|.{1,2000}", re.DOTALL)
"""A long line is parsed in pieces, by sentence where it has any, which bounds the parser's memory."""


@dataclass
class Syntax:
    """Positions are character offsets in the line."""

    covered: bool = True
    clause_edges: list[int] = field(default_factory=list)
    arcs: list[tuple[int, int, int]] = field(default_factory=list)
    """The stretch between a word and its head, and the risk of cutting there."""
    fragments: list[tuple[int, float]] = field(default_factory=list)
    words: list[tuple[int, int]] = field(default_factory=list)
    """Only in languages written without spaces."""


@lru_cache(maxsize=2)
def load_pipeline(name: str) -> Any:
    import spacy

    try:
        pipeline = spacy.load(name, exclude=["ner", "lemmatizer", "trainable_lemmatizer", "senter"])
    except OSError as error:
        raise InputError(
            f"cannot load the spaCy pipeline {name!r}. Install it with `python -m spacy download {name}`, "
            "or use the method `fixed`, which needs none"
        ) from error
    if "parser" not in pipeline.pipe_names:
        raise InputError(
            f"the spaCy pipeline {name!r} has no parser. Use one that has, such as en_core_web_sm"
        )
    return pipeline


@lru_cache(maxsize=8192)
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


def _scripts(text: str) -> Counter[str]:
    return Counter(map(_script, filter(str.isalpha, text)))


class Parser:
    def __init__(self, spacy_model: str) -> None:
        self.pipeline = load_pipeline(spacy_model)
        scripts = _scripts("".join(self.pipeline.Defaults.stop_words))
        self._scripts = {script for script, count in scripts.items() if count > scripts.total() / 20}
        self._is_unspaced = self.pipeline.lang in {"zh", "ja", "th"}

    def parse(self, lines: Sequence[tuple[int, str]]) -> list[Syntax]:
        """For each line, given as the offset of its prose and that prose."""
        results = [Syntax() for _ in lines]

        def covered_pieces() -> Iterator[tuple[Any, tuple[int, int]]]:
            for index, (offset, prose) in enumerate(lines):
                for piece in _PIECE.finditer(prose):
                    doc = self.pipeline.make_doc(piece[0])
                    if self._covers(piece[0], doc):
                        yield doc, (index, offset + piece.start())
                    else:
                        results[index].covered = False

        for doc, (index, offset) in self.pipeline.pipe(covered_pieces(), as_tuples=True, batch_size=64):
            if self._is_unspaced:
                results[index].words += [(offset + word.idx, offset + _end(word)) for word in doc]
            _read_parse(doc, offset, results[index])
        return results

    def _covers(self, text: str, doc: Any) -> bool:
        """Text is in the pipeline's language if it has its script and, given length, its stop words."""
        if not self._scripts:
            return True
        letters = _scripts(text)
        if 2 * sum(letters[script] for script in self._scripts) < letters.total():
            return False
        words, stop_words = doc.to_array(["IS_ALPHA", "IS_STOP"]).sum(axis=0)
        return bool(words <= 12 * max(stop_words, 1) or stop_words > 2)


def _end(word: Any) -> int:
    return word.idx + len(word)


def _read_parse(doc: Any, offset: int, syntax: Syntax) -> None:
    if not any(word.pos_ in _VERBS for word in doc):
        return  # The parse of verbless text is a guess.
    for word in doc:
        relation, head = word.dep_.partition(":")[0], word.head
        if relation in _RISKS and abs(word.i - head.i) <= _LONGEST_ARC:
            first, last = (word, head) if word.i < head.i else (head, word)
            syntax.arcs.append((offset + _end(first), offset + last.idx, _RISKS[relation]))
        if relation in _SUBJECTS:
            syntax.fragments.append((offset + _end(word.right_edge), costs.BARE_FRAGMENT))
            if head.i == word.right_edge.i + 1:
                syntax.fragments.append((offset + _end(head), costs.SUBJECT_AND_VERB))
        elif word.pos_ in _VERBS and (relation in _CLAUSES or relation == "relcl"):
            syntax.clause_edges += [offset + edge for edge in _clause_edges(word, relation)]


def _clause_edges(verb: Any, relation: str) -> list[int]:
    """A clause takes the conjunction before it and the punctuation after it."""
    doc, before, last = verb.doc, verb.left_edge.i - 1, verb.right_edge.i
    if relation == "relcl" and (before < 0 or doc[before].text != ","):
        return []
    if before >= 0 and doc[before].dep_ == "cc":
        before -= 1
    while last + 1 < len(doc) and doc[last + 1].is_punct and not doc[last].whitespace_:
        last += 1
    return [_end(doc[i]) for i in (before, last) if i >= 0]
