"""The script that `formulas.py` starts. For each line [reference, answer, seconds], it writes true or false."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A run that is told to stop first finishes its update.
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    parse(r"$\frac{x}{2}$", targets, parsing_timeout=None)  # The first call loads the grammar.
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            reference, answer, seconds = json.loads(line)
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)  # It exits with status 1.
            parsed = [parse(text, targets, parsing_timeout=None) for text in (reference, answer)]
            places = max([6, *map(len, re.findall(r"(?<=\.)0{3}\d+", reference))])  # Or 1e-7 would equal 0.
            equal = verify(*parsed, float_rounding=places, timeout_seconds=None)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(equal)), file=replies, flush=True)


if __name__ == "__main__":
    main()
