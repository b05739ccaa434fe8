"""Comparing mathematics with the math-verify library, in a process of its own.

An answer such as 9^{9^{9^9}} keeps SymPy busy where no signal can stop it, so that process ends itself after a time.
"""

import atexit
import functools
import importlib.util
import json
import re
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from jaxlora.data.read.values import is_missing
from jaxlora.errors import InputError, logger, needs_extra
from jaxlora.rl import numerals

SECONDS = 10  # For one answer.
_DELIMITED = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_NOT_WORDS = re.compile(r"\\(?:text\w*|math\w\w|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+|\b(?:sqrt|sin|cos|tan|log)\b")


class Unavailable(InputError):
    """math-verify cannot be run, whatever the data."""


def meant_by(reference: str) -> str:
    """A right answer as LaTeX. An error continues the sentence "The right answer is X, which"."""
    if importlib.util.find_spec("math_verify") is None:
        raise Unavailable(needs_extra("math", "The reward math"))
    text = numerals.final_part(numerals.with_decimal_point(reference)).strip()
    if is_missing(text):
        raise InputError("says that there is none")
    if re.fullmatch(r"\([\d.]+\)|[\d.,]+-", text):
        raise InputError("may be a negative number as accountants write it")
    number = None if "%" in text else numerals.alone_in(text)
    formulas = {"".join(parts).strip() for parts in _DELIMITED.findall(text)}
    if number is None and len(formulas) == 1 and not re.search(r"\d", _DELIMITED.sub("", text)):
        (text,) = formulas
    elif number is None and _is_prose(text) and re.search(r"\d", text):
        try:
            number = numerals.meant_by(text)
        except InputError:
            raise InputError("does not mark its result. Put that in \\boxed{}") from None
    if number is not None:
        return _written(number, text)
    text = _DELIMITED.sub(lambda found: "".join(filter(None, found.groups())), text).removesuffix(".")
    if not _is_readable(text):
        raise InputError("math-verify cannot read")
    return text


def _written(number: Fraction, text: str) -> str:
    """math-verify lets a decimal be rounded, so one stays a decimal."""
    is_decimal = number.denominator > 1 and not re.search("/|frac", text)
    return f"{Decimal(number.numerator) / number.denominator:f}" if is_decimal else str(number)


def _is_prose(text: str) -> bool:
    return bool(re.search(r"\b[^\W\d_]{3}|\b(?:is|so|So)\b|\n", _NOT_WORDS.sub("", text.strip())))


@functools.lru_cache(2**16)
def _is_readable(formula: str) -> bool:
    return bool(formula) and are_equal(_boxed(formula), formula)


def _boxed(formula: str) -> str:
    return f"$\\boxed{{{formula}}}$"


def are_equal(answer: str, formula: str) -> bool:
    if "%" not in answer and (number := numerals.alone_in(answer)) is not None:
        answer = _written(number, answer)
    # Of a formula with nothing around it, math-verify would take only a number.
    is_bare = not re.search(r"(?<!\\)\$|\\[(\[]|\\boxed", answer) and not (_is_prose(answer) and " " in answer.strip())
    marked = _boxed(answer.strip().removesuffix(".")) if is_bare else answer
    return _WORKER.ask(_boxed(formula), marked)


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def ask(self, reference: str, answer: str) -> bool:
        with self._lock:
            try:
                reply = self._exchange(json.dumps([reference, answer, SECONDS]))
            except BaseException:  # Its reply would be taken for that to the next question.
                self.close()
                raise
            if reply:
                return json.loads(reply)
            if (status := self.close(kill=False)) != 1:
                raise Unavailable(f"The process that runs math-verify ended with status {status}.")
        logger.warning("math-verify took over %d s on the answer %r, which scores 0.", SECONDS, answer[-60:])
        return False

    def _exchange(self, question: str) -> str:
        is_new = self._process is None
        command = [sys.executable, "-P", str(Path(__file__).with_name("formula_worker.py"))]
        process = self._process = self._process or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        assert process.stdin is not None and process.stdout is not None
        if is_new and not process.stdout.readline():
            raise Unavailable(
                "math-verify could not be started. Install it again: pip install --force-reinstall math-verify."
            )
        print(question, file=process.stdin, flush=True)
        return process.stdout.readline()

    def close(self, kill: bool = True) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        if kill:
            process.kill()
        process.communicate()
        return process.returncode


_WORKER = _Worker()
atexit.register(_WORKER.close)
