"""The rows of JSON, CSV, Parquet and Arrow files, by index and with little memory."""

from loader_workers.data.records._columns import Parsed
from loader_workers.data.records._records import Records
from loader_workers.data.records._tables import Cells

__all__ = ["Cells", "Parsed", "Records"]
