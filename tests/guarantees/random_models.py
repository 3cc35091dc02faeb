"""Compose seeded random models, each with what its author knows about it."""

import re

import numpy as np
from onnx import helper

from tests.guarantees import pieces
from tests.guarantees.checking import UNEVEN_ROWS, Case
from tests.guarantees.oracle import Facts
from tests.support import parse

_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}
_NAMED = ["N", "B", "batch", "batch_size"]


def random_model(seed):
    """Return the draft of a model, and its case."""
    rng = np.random.default_rng(seed)
    while True:
        draft = Draft(rng)
        case = draft.case()
        if not (case.doubtful and _fits_with_rows_first(case)):
            return draft, case


def _fits_with_rows_first(case):
    """Such a model, if also doubtful, cannot be told from one that does have its rows first."""
    declared = {x.name: x.type.tensor_type.shape.dim[1:] for x in case.model.graph.input}
    return any(
        all(dim.dim_value in (0, size) for dim, size in zip(declared[k], x.shape[1:], strict=True))
        for k, x in case.X.items()
        if case.facts.row_axes[k]
    )


class Draft:
    """A model in the making. Its sizes are small, so that they often equal one another."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = np.dtype(self.pick(["float16", "float32", "float32", "float32", "float64"]))
        self.C, self.T = self.pick([2, 3, 4]), self.pick([2, 3, 4])
        self.batch = self.pick([None, None, None, None, None, 1, 2, 3, 4])
        self.mixes = self.chance(0.35)
        #: Whether the batch size is baked into Reshape nodes, perhaps under a free axis.
        self.baked = self.batch is not None and self.chance(0.6)
        self.lines, self.arrays, self.kernels, self.used = [], {}, [], []
        self.inputs, self.outputs, self.row_axes, self.constants = {}, {}, {}, {}
        self.sequence, self.joins_positions = self.chance(0.55), False
        self.options, self.refusal, self.setting = {}, None, None

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, choices):
        allowed = [c for c in choices if not (isinstance(c, str) and self.lacks(c))]
        return allowed[self.rng.integers(len(allowed))]

    def lacks(self, piece):
        return piece in pieces.NO_DOUBLE and self.dtype == np.float64

    # Writing

    def write(self, text, x, **more):
        """Add a piece that reads `x`, and return the name of its result."""
        row = [self.T, self.C] if self.sequence else [self.C]
        factors = {"C": self.C, "T": self.T}
        known = {
            "x": x,
            "F": _TYPES[self.dtype.name],
            "TYPE": helper.np_dtype_to_tensor_dtype(self.dtype),
            "ROW": ", ".join(map(str, row)),
            "ANY": ", ".join("?" * (len(row) + 1)),
            "R": self.batch if self.baked else -1,
            "RT": self.batch * self.T if self.baked else -1,
            "R2": self.batch * 2 if self.baked else -1,
            "TRUE": "yes",
            # These stay open, for the model is written in both modes.
            **{mode: f"${mode}" for mode in ("TRAINING", "MODE", "STATISTICS")},
            **more,
        }
        index = len(self.lines)

        def name(match):
            if (key := match[1]) in known:
                return str(known[key])
            if key[0] in factors:
                return str(np.prod([int(factors.get(part, part)) for part in key.split("x")]))
            return f"{key}{index}"

        text = re.sub(r"\$(\w+)", name, text).replace("$STATISTICS", f"$STATISTICS{index}")
        self.lines.append(re.sub(r"\b(W|b|positive|zeros|real|ints?)\[(.*?)\]", self.store, text))
        return f"y{index}"

    def store(self, match):
        kind, numbers = match[1], np.array(match[2].split(","), float)
        name, shape = f"{kind}_{len(self.arrays)}", numbers.astype(np.int64)
        if kind in ("int", "ints"):
            self.arrays[name] = shape if kind == "ints" else shape[0]
            return name
        draw = {
            "W": lambda: self.rng.normal(0, 0.6, shape),
            "b": lambda: self.rng.normal(0, 0.5, shape),
            "positive": lambda: self.rng.uniform(0.5, 1.5, shape),
            "zeros": lambda: np.zeros(shape),
            "real": lambda: numbers[0],
        }
        self.arrays[name] = np.asarray(draw[kind](), self.dtype)
        self.kernels += [name] if kind == "W" else []
        return name

    def add(self, table, x, **more):
        """Add a random piece of a table."""
        self.used.append(name := self.pick(table))
        self.joins_positions |= name in pieces.SEQUENCE or name in pieces.POOLING
        return self.write(table[name], x, **more)

    def declare(self, values, name, axes, kind=None):
        values[name] = kind or _TYPES[self.dtype.name], axes
        self.row_axes[name] = axes.index("rows")

    # The parts

    def first_layer(self):
        ids = self.sequence and self.chance(0.25)
        if self.sequence:
            axes = self.pick([("rows", "T", "C"), ("rows", "T", "C"), ("T", "rows", "C")])
            axes = self.pick([axes] * 7 + [("C", "T", "rows")])
            axes = tuple(axis for axis in axes if axis != "C" or not ids)
        else:
            axes = self.pick([("rows", "C")] * 4 + [("C", "rows")])
        self.declare(self.inputs, "x", axes, "int64" if ids else None)
        # Data has its rows first, and its other axes in the order of the file.
        order = [axes.index(axis) for axis in ("rows", "T", "C") if axis in axes]
        h = self.write(f"$y = Transpose<perm={order}>($x)", "x") if order != sorted(order) else "x"
        if ids:
            return self.write("$y = Gather(W[7, $C], $x)", h)
        return self.write(pieces.ANY["dense"], h)

    def layer(self, h):
        own = pieces.SEQUENCE | pieces.POSITIONWISE if self.sequence else pieces.FLAT
        return self.add(
            self.pick([own, own, pieces.ANY] if self.sequence else [own, pieces.ANY]), h
        )

    def mixer(self, h):
        # A fixed batch size is just a constant to divide by.
        names = [n for n in pieces.MIXING if not (self.batch and n == "divided by the rows")]
        return self.add({name: pieces.MIXING[name] for name in names}, h)

    def state(self, h):
        if not self.sequence:
            self.used.append(name := self.pick(pieces.STATES))
            axes, text = pieces.STATES[name]
        elif self.lacks("stateful rnn"):
            return h
        else:
            axes, text, self.joins_positions = (1, "rows", "C"), pieces.STATEFUL_RNN, True
        self.declare(self.inputs, "state", axes)
        return self.write(text, h)

    def constant(self, h):
        self.used.append(name := self.pick(pieces.SETTINGS))
        self.setting, values, text = pieces.SETTINGS[name]
        self.constants["setting"] = self.pick(values)
        return self.write(text, h)

    def pool(self, h):
        h, self.sequence = self.add(pieces.POOLING, h), False
        return h

    def blocker(self, h):
        self.refusal = "a weight has no gradient"
        return self.write("$m = Mul($x, real[4]) $y = Floor($m)", h)

    def body(self):
        h = self.first_layer()
        stages = [self.layer] * self.rng.integers(0, 3) + [self.mixer] * self.mixes
        odds = {self.state: 0.25, self.constant: 0.2, self.pool: 0.6 * self.sequence}
        stages += [
            stage for stage, odd in (odds | {self.blocker: 0.02}).items() if self.chance(odd)
        ]
        for index in self.rng.permutation(len(stages)):
            h = stages[index](h)
        if self.sequence and self.mixes and not self.joins_positions:
            h = self.add(pieces.SEQUENCE, h)  # Or else the positions would be the rows.
        return self.write("$y = Tanh($x)", h)

    def head(self, h, width, order):
        scores = self.write("$p = MatMul($x, W[$C, $K]) $y = Add($p, b[$K])", h, K=width)
        return self.transposed(scores, order)

    def transposed(self, x, order):
        return x if order == sorted(order) else self.write(f"$y = Transpose<perm={order}>($x)", x)

    def ending(self, h):
        """Add the last layer and what follows it. Return the facts, and a way to draw y."""
        family = self.pick(["values", "values", "scores", "softmax", "softmax", *["sigmoid"] * 3])
        lowest = 2 if family == "softmax" or (self.sequence and family != "values") else 1
        width = self.pick([k for k in (1, 1, 2, 3, 4) if k >= lowest])
        natural = ["rows", "T", "K"] if self.sequence else ["rows", "K"]
        layouts = [natural, natural, [natural[1], "rows", *natural[2:]]]
        if self.sequence and (width != self.T or family in ("values", "softmax")):
            layouts.append(["rows", "K", "T"])
        layout = self.pick(layouts)
        order = [natural.index(axis) for axis in layout]
        # The axes move before the ending or after it.
        early = self.chance(0.5)
        inner, last = (order, sorted(order)) if early else (sorted(order), order)
        axis = inner.index(len(order) - 1)
        scores = result = self.head(h, width, inner)

        table = {"values": pieces.VALUES, "softmax": pieces.SOFTMAX, "sigmoid": pieces.SIGMOID}
        if family != "scores":
            unfit = {"joined sigmoids": width == 1, "softmax on a matrix": axis < len(order) - 1}
            name = self.pick([each for each in table[family] if not unfit.get(each)])
            text = table[family][name]
            other = self.head(h, width, inner) if "$OTHER" in text else ""
            floor = f"real[{0.25 / width}]"
            result = self.add({name: text}, scores, A=axis, OTHER=other, FLOOR=floor)
        facts = {"ending": family, "log": family != "scores" and name.startswith("log")}
        if family == "sigmoid" and not facts["log"] and self.chance(0.3):
            if width == 1:
                result, width = self.write(pieces.TWO_SIDED, result, A=axis), 2
                facts["ending"] = "two-sided"
            else:
                facts["unnormalized"] = self.transposed(result, last)
                self.row_axes[facts["unnormalized"]] = layout.index("rows")
                result = self.write(pieces.NORMALIZED, result, A=axis)
        result = self.transposed(result, last)
        self.K, rest = width, [each for each in layout if each != "rows"]
        facts["class_axis"] = 1 + rest.index("K")
        if layout == ["rows", "K"] and width == 1 and self.chance(0.3):
            result, layout, rest = self.write("$y = Squeeze($x, ints[1])", result), ["rows"], []
        self.declare(self.outputs, result, tuple(layout))
        facts["result"] = result

        if family == "values":
            shape = self.shape_of(rest)
            return facts, lambda n: self.values(n, *([] if shape == [1] else shape))
        several = family in ("scores", "sigmoid") and width > 1
        several &= facts["ending"] != "two-sided" and "unnormalized" not in facts
        if several and self.chance(0.35):
            if family == "sigmoid" and not facts["log"] and self.chance(0.5):
                facts["label"] = self.threshold(result, layout)
            return facts, lambda n: self.rng.integers(0, 2, (n, *self.shape_of(rest)))
        if self.chance(0.45) and width > 1:
            facts |= self.argmax(result, layout, signed=facts["log"] or family == "scores")
        elif self.chance(0.5) and width == 1 and family == "sigmoid" and not facts["log"]:
            facts["label"] = self.threshold(result, layout)
        classes = facts.get("classes", np.arange(max(width, 2)))
        return facts, lambda n: self.rng.choice(classes, (n, self.T) if self.sequence else n)

    def threshold(self, chances, layout):
        text = "$g = Greater($x, real[$LIMIT]) $y = Cast<to=7>($g)"
        label = self.write(text, chances, LIMIT=self.pick([0.5, 0.375, 0.625]))
        self.declare(self.outputs, label, tuple(layout), "int64")
        return label

    def argmax(self, chances, layout, signed):
        facts, kind = {}, "int64"
        if not signed and self.chance(0.15):
            self.used.append("costs")
            shape = [self.K if axis == "K" else 1 for axis in layout]
            chances = self.write(f"$y = Mul($x, positive{shape})", chances)
        label = self.write("$y = ArgMax<axis=$A, keepdims=0>($x)", chances, A=layout.index("K"))
        if self.chance(0.5):
            names = self.pick([[30, 10, 40, 20], ["dog", "ant", "eel", "cat"]])[: self.K]
            kind = "string" if isinstance(names[0], str) else kind
            self.arrays["classes"] = np.array(names, object if kind == "string" else np.int64)
            facts["classes"], label = (
                self.arrays["classes"],
                self.write("$y = Gather(classes, $x)", label),
            )
        self.declare(self.outputs, label, tuple(axis for axis in layout if axis != "K"), kind)
        return facts | {"label": label}

    def further_output(self, h, facts):
        """Add an output that the loss does not read. Its mixing of rows does not count."""
        if self.chance(0.5):
            self.outputs[self.write("$y = ReduceMean<keepdims=0>($x)", h)] = "$F", ()
        else:
            axes = ("rows", "T", "C") if self.sequence else ("rows", "C")
            self.declare(self.outputs, self.write("$y = Sin($x)", h), axes)
            if facts["ending"] == "values" and "bounded" not in self.used and self.chance(0.3):
                self.refusal = self.refusal or "there are several outputs"
                return
        self.options["output"] = facts["result"]

    # The whole

    def shape_of(self, axes):
        return [getattr(self, axis) if isinstance(axis, str) else axis for axis in axes]

    def values(self, *shape):
        return self.rng.normal(size=shape).astype(self.dtype)

    def name_rows(self):
        """Choose how the file declares its rows, and tell whether that leaves a doubt."""
        hidden = self.baked and not self.mixes and pieces.BAKING & set(self.used)
        if self.batch and not (hidden and self.chance(0.3)):
            rows = str(self.batch)
        else:
            rows = self.pick([*_NAMED, "unk__7", "?"])
        positions = self.pick([self.T, self.T, "time"])
        elsewhere = any(self.row_axes[name] for name in self.inputs)
        named = "batch" in rows or (rows in _NAMED and not elsewhere)
        only_free = not rows.isdigit() and (positions == self.T or "T" not in self.inputs["x"][1])
        # A row axis that mixes, or two axes that do not, cannot be told by the operators.
        untold = self.mixes or (self.sequence and not self.joins_positions)
        return {"rows": rows, "T": positions}, elsewhere and untold and not (named or only_free)

    def text(self, names, training):
        def listed(values):
            for name, (kind, axes) in values.items():
                sizes = (str(names.get(axis) or self.shape_of([axis])[0]) for axis in axes)
                yield f"{kind}[{', '.join(sizes)}] {name}".replace("[]", "")

        inputs = [*listed(self.inputs), *([f"{self.setting} setting"] if self.setting else [])]
        text = f"g ({', '.join(inputs)}) => ({', '.join(listed(self.outputs))}) {{\n"
        text += "\n".join(self.lines) + "\n}"
        text = text.replace("$F", _TYPES[self.dtype.name]).replace("$MODE", str(int(training)))
        text = re.sub(r"\$STATISTICS(\d+)", r", mean\1, variance\1" if training else "", text)
        return text.replace("$TRAINING", "training")

    def model(self, names, training):
        text = self.text(names, training)
        flags = {"yes": True, "training": training}
        flags = {name: value for name, value in flags.items() if re.search(rf"\b{name}\b", text)}
        return parse(text, **self.arrays, **flags)

    def case(self):
        h = self.body()
        body_kernels = len(self.kernels)
        facts, draw_y = self.ending(h)
        if self.chance(0.15):
            self.further_output(h, facts)
        names, doubtful = self.name_rows()
        whole = self.mixes and (self.batch or 1) > 1
        if not self.refusal and self.chance(0.2):  # What lies ahead is then computed once.
            self.kernels = self.kernels[self.rng.integers(1, body_kernels + 1) :]
            self.options["weights_to_train"] = self.kernels

        # Zero weights that stay frozen never let the rows mix.
        certain = not (self.options.get("weights_to_train") and "zeros" in " ".join(self.lines))
        unit = self.batch if whole else 1
        n_rows = unit * self.pick([2, 3] if whole else [5, 6, 7, 8])
        batch_size = unit * self.pick([1, 2] if whole else [2, 3, 4, 5])
        if whole and certain and not self.refusal and self.chance(0.2) and not doubtful:
            n_rows, self.refusal = n_rows + 1, UNEVEN_ROWS
        X = {}
        for name, (kind, axes) in self.inputs.items():
            shape = [n_rows, *self.shape_of(axis for axis in axes if axis != "rows")]
            X[name] = self.rng.integers(0, 7, shape) if kind == "int64" else self.values(*shape)

        training = bool({"dropout", "batch norm"} & set(self.used)) and self.chance(0.6)
        self.description = f"{self.used} {self.options}\n{self.text(names, training)}"
        return Case(
            self.model(names, training),
            Facts(
                **facts, row_axes=self.row_axes, constant_inputs=self.constants, batch=self.batch
            ),
            X,
            draw_y(n_rows),
            batch_size,
            queries=(slice(None), slice(-unit * self.pick([1, 2]), None)),
            options=self.options,
            refusal=self.refusal,
            doubtful=doubtful,
            whole_batches=whole and certain,
            kernels=tuple(self.kernels),
            inference=self.model(names, False) if training else None,
            defaults=self.chance(0.05),
            tolerance=1e-7 if self.dtype == np.float64 else 1e-4,
        )
