import numpy as np

from tests.backward.checking import Case

EINSUMS = [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("b h q d, b h k d -> b h q k", (2, 2, 3, 4), (2, 2, 5, 4)),
    ("kj,ji", (2, 3), (3, 2)),
    ("ji", (2, 3)),
    ("i,i", (3,), (3,)),
    ("i,j->ji", (2,), (3,)),
    (",ij->ij", (), (2, 3)),
    ("ij->", (2, 3)),
    ("ijk,kl->l", (2, 3, 4), (4, 2)),
    ("ii", (3, 3)),
    ("...ii->...i", (2, 3, 3)),
    ("iji,j->i", (3, 2, 3), (2,)),
    ("iii->i", (2, 2, 2)),
    ("...ij,...jk", (5, 2, 3), (5, 3, 4)),
    ("...ij,...jk->...ik", (2, 1, 2, 3), (1, 3, 3, 4)),
    ("i...j,j->...i", (2, 3, 2, 4), (4,)),
    ("bij,bjk->bik", (5, 2, 3), (1, 3, 4)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("i,i->i", (1,), (5,)),
    ("bij,bjk->bik", (1, 2, 3), (5, 3, 4)),
    ("...i,...i->...", (1, 1, 3), (2, 4, 3)),
    ("ij,jk,kl->li", (2, 3), (3, 4), (4, 2)),
    ("iJ,Jk->ki", (2, 3), (3, 4)),
]

CASES = [
    *(
        Case(
            f'y = Einsum<equation="{equation}">({", ".join("abc"[: len(shapes)])})',
            dict(zip("abc", shapes, strict=False)),
        )
        for equation, *shapes in EINSUMS
    ),
    Case('y = Einsum<equation="ij,kj->ik">(x, x)', {"x": (2, 3)}),
    *(Case("y = Det(x)", {"x": shape}) for shape in [(1, 1), (3, 3), (2, 1, 4, 4)]),
    Case("y = Det(x)", {"x": np.arange(9.0).reshape(3, 3)}),
]
