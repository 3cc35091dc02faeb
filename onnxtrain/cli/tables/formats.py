"""Tell a table's format from the name of its file."""

from pathlib import Path
from typing import NamedTuple, Self

TEXT, WORKBOOK, PARQUET, FEATHER, NPZ = "text", "workbook", "Parquet", "Feather", "npz"
_KINDS = {
    **dict.fromkeys(["", ".csv", ".tsv", ".txt"], TEXT),
    **dict.fromkeys([".xlsx", ".xlsm"], WORKBOOK),
    **dict.fromkeys([".parquet", ".pq"], PARQUET),
    **dict.fromkeys([".feather", ".arrow"], FEATHER),
    ".npz": NPZ,
}
#: Arrow's name for each compression that it can stream.
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class Format(NamedTuple):
    #: In lower case, and without that of a compression.
    ending: str
    compression: str | None

    @classmethod
    def of(cls, path: str) -> Self:
        name = Path(path.lower())
        compression = _CODECS.get(name.suffix)
        return cls(Path(name.stem).suffix if compression else name.suffix, compression)

    @property
    def kind(self) -> str | None:
        """Name the format, or give None for an ending that is not known."""
        return _KINDS.get(self.ending)
