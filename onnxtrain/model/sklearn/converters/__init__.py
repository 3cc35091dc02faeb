"""Our converters for the transformers that skl2onnx's own get wrong. Only our exports use them."""

from collections.abc import Callable
from typing import Any

from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from onnxtrain.model.sklearn.converters.categories import convert_encoder, convert_imputer
from onnxtrain.model.sklearn.converters.text import convert_tfidf, convert_vectorizer

CONVERTERS: dict[type, Callable[[Any, Any, Any], None]] = {
    CountVectorizer: convert_vectorizer,
    OneHotEncoder: convert_encoder,
    SimpleImputer: convert_imputer,
    TfidfTransformer: convert_tfidf,
    TfidfVectorizer: convert_vectorizer,
}
