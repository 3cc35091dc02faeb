"""Operators whose gradient is zero, and those that training cannot go through."""

from onnxtrain.backward.registry import no_gradient, refuse

no_gradient(
    "It reads only the shape or type of its input.",
    "ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size",
)  # fmt: skip
no_gradient(
    "It is piecewise constant.",
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "IsInf",
    "IsNaN", "Less", "LessOrEqual", "MelWeightMatrix", "NonMaxSuppression", "NonZero", "Round",
    "Sign",
)  # fmt: skip
no_gradient(
    "It draws whole numbers, and a draw is piecewise constant in the probabilities.",
    "Bernoulli", "Multinomial",
)  # fmt: skip
no_gradient("It has no input.", "Constant", "RandomNormal", "RandomUniform", "SequenceEmpty")
no_gradient(
    "It has no float input.",
    "And", "BlackmanWindow", "HammingWindow", "HannWindow", "ImageDecoder", "Not", "Or",
    "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer", "Xor",
)  # fmt: skip

# The integers that these read may stand for floats, so to call them flat would hide a gradient.
refuse(
    "It works on the bits of a number, which hides the gradient.",
    "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
)  # fmt: skip
refuse("No rule is written for it; export with RoiAlign, which has replaced it.", "MaxRoiPool")
