"""Records from files and from objects in memory."""

import os
from pathlib import Path

from jaxlora.data.values import JSON, plain_value


class open_source:
    def __init__(self, source, columns, encoding):
        self.source = source

    def records(self):
        if isinstance(self.source, str | os.PathLike):
            with Path(self.source).open() as file:
                for number, line in enumerate(file, 1):
                    if line.strip():
                        yield f"{self.source}, line {number}", JSON.decode(line)
        else:
            for number, record in enumerate(self.source):
                yield f"Record {number}", plain_value(record)
