"""Convert text vectorizers.

skl2onnx's converters need the locale en_US.UTF-8, split words at any letter beyond ASCII, keep stop
words and single letters in n-grams, and take ``log(1 + tf)`` for ``1 + log(tf)``.
"""

import re
from typing import Any

import numpy as np

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph.importer.domains.ml import ML
from onnxtrain.model.sklearn.converters.nodes import Nodes, dtype_of

# What Python's classes of characters are in RE2, whose own know only ASCII.
_CLASSES = {r"\w": r"\pL\pN_", r"\d": r"\p{Nd}", r"\s": r"\t-\r\x1c-\x1f\x85\pZ"}
# It fills the rows of tokens, and is neither a word nor a character.
_PADDING = "# #"


def convert_vectorizer(scope: Any, operator: Any, container: Any) -> None:
    nodes, vectorizer = Nodes(scope, container), operator.raw_operator
    _check_supported(vectorizer)
    (text,) = operator.inputs
    by_word, (shortest, longest) = vectorizer.analyzer == "word", vectorizer.ngram_range
    grams = {_tokens_of(term, vectorizer): int(n) for term, n in vectorizer.vocabulary_.items()}
    stop_words = sorted(vectorizer.get_stop_words() or ()) if by_word else []

    x = nodes.reshape(text.full_name, -1)
    if vectorizer.lowercase:
        # Every system has the locale C, but it changes only the letters of ASCII.
        words = [*vectorizer.vocabulary_, *stop_words]
        locale = "C" if all(word.isascii() for word in words) else "C.UTF-8"
        x = nodes.op("StringNormalizer", x, case_change_action="LOWER", locale=locale)
    pattern = _translated(vectorizer.token_pattern if by_word else r"\s\s+|(?s:.)")
    options = {"tokenexp": pattern, "pad_value": _PADDING, "mincharnum": 1, "mark": 0}
    tokens = nodes.op("com.microsoft::Tokenizer", x, since=1, **options)
    if not by_word:  # A run of white space counts as one space.
        runs = nodes.op("RegexFullMatch", tokens, since=20, pattern=_translated(r"\s\s+"))
        tokens = nodes.op("Where", runs, np.array([" "], object), tokens)
    if stop_words and (longest > 1 or vectorizer.fixed_vocabulary_):
        tokens = _without(nodes, tokens, stop_words)

    # A vocabulary that was given may have terms of other lengths, which are never counted.
    pool = sorted((gram for gram in grams if shortest <= len(gram) <= longest), key=len)
    counts = nodes.op(
        "TfIdfVectorizer",
        tokens,
        mode="TF",
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=0,
        pool_strings=[token for gram in pool for token in gram],
        ngram_counts=[sum(len(gram) for gram in pool if len(gram) <= n) for n in range(longest)],
        ngram_indexes=[grams[gram] for gram in pool],
    )
    width = len(vectorizer.vocabulary_)
    if unused := width - 1 - max(grams[gram] for gram in pool):
        counts = nodes.op("Pad", counts, np.array([0, 0, 0, unused]), since=11)
    if vectorizer.binary:
        counts = nodes.op("Sign", counts)
    if hasattr(vectorizer, "sublinear_tf"):
        counts = _weigh(nodes, counts, vectorizer)
    nodes.finish(operator, nodes.cast(counts, dtype_of(operator.outputs[0])), width)


def convert_tfidf(scope: Any, operator: Any, container: Any) -> None:
    nodes, transformer = Nodes(scope, container), operator.raw_operator
    weighted = _weigh(nodes, nodes.cast(operator.inputs[0].full_name, np.float32), transformer)
    result = nodes.cast(weighted, dtype_of(operator.outputs[0]))
    nodes.finish(operator, result, transformer.n_features_in_)


def _check_supported(vectorizer: Any) -> None:
    allowed = {
        "analyzer": ("word", "char"),
        "input": ("content",),
        **dict.fromkeys(("preprocessor", "strip_accents", "tokenizer"), (None,)),
    }
    for name, values in allowed.items():
        if getattr(vectorizer, name) not in values:
            raise UnsupportedModelError(
                f"ONNX has no operator for this {name} of a {type(vectorizer).__name__}. To export "
                f"the pipeline, set it to {' or '.join(map(repr, values))}."
            )
    if vectorizer.analyzer == "word" and re.compile(vectorizer.token_pattern).groups:
        raise UnsupportedModelError(
            "ONNX takes the whole match of a token_pattern, not its group. Write (?:...) for (...)."
        )


def _tokens_of(term: str, vectorizer: Any) -> tuple[str, ...]:
    if vectorizer.analyzer == "char":
        return tuple(term)
    return tuple(term.split(" ")) if vectorizer.ngram_range[1] > 1 else (str(term),)


def _translated(pattern: str) -> str:
    """Write a token pattern for RE2, which onnxruntime uses."""
    pattern = pattern.removeprefix("(?u)")
    # The longest match of such a pattern ends at boundaries anyway, and RE2's are of ASCII words.
    if whole_words := re.fullmatch(r"\\b((?:\\w)*\\w(?:\+|\*|\{\d+,\}))\\b", pattern):
        pattern = whole_words[1]

    def translate(match: re.Match[str]) -> str:
        if match[0].startswith("["):
            return re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), match[0])
        members = _CLASSES.get(match[0].lower())
        return match[0] if members is None else f"[{'^' * match[0].isupper()}{members}]"

    return re.sub(r"\\.|\[(?:\\.|[^]\\])+]", translate, pattern)


def _without(nodes: Nodes, tokens: str, words: list[str]) -> str:
    """Blank these words and move them to the end of their rows, so that n-grams span the gaps."""
    table = {"keys_strings": words, "values_int64s": [0] * len(words), "default_int64": 1}
    stays = nodes.op(f"{ML}::LabelEncoder", tokens, since=2, **table)
    keep, one = nodes.cast(stays, bool), np.array(1)
    tokens = nodes.op("Where", keep, tokens, np.array([_PADDING], object))
    # The others count their places from 0 up, and these words theirs from -1 down.
    up = nodes.op("Sub", nodes.op("CumSum", stays, one, since=11), one)
    down = nodes.op("CumSum", nodes.op("Sub", stays, one), one, since=11)
    return nodes.op("ScatterElements", tokens, nodes.op("Where", keep, up, down), tokens, axis=1)


def _weigh(nodes: Nodes, counts: str, transformer: Any) -> str:
    if transformer.sublinear_tf:
        present = nodes.op("Sign", counts)
        absent = nodes.op("Sub", np.array(1, np.float32), present)
        counts = nodes.op("Add", present, nodes.op("Log", nodes.op("Add", counts, absent)))
    if transformer.use_idf:
        counts = nodes.op("Mul", counts, np.asarray(transformer.idf_, np.float32))
    if transformer.norm is not None:
        counts = nodes.op(f"{ML}::Normalizer", counts, norm=transformer.norm.upper())
    return counts
