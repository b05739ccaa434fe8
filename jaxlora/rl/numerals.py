"""Reading the number that a text ends on, however it is spelt."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from jaxlora.data.read.values import SemicolonCell
from jaxlora.errors import InputError

# Layout that says nothing about a value, and what stands in for it.
_LAYOUT = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}|,\\!\s*", ","),
        (r"\\[,;: ]|[~\xa0\u2009\u202f]", " "),
        (r"\u2212|(?<![\w)] )\u2013", "-"),
        (r"\\(?:text\w*|math\w\w|mbox)\s*\{([^{}]*)\}", r" \1 "),
        (r"\b([mckd]?m|in|ft|yd|mi|s|units?|inches|feet|meters?) ?(?:\^\{?[23]\}?|[²³])", r"\1"),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\?%|°", " "),
        (r"\\?[$€£¥₹]|\\[()\[\]!]|\\left|\\right|(?<!\d)\*\*|\*\*(?!\d)", ""),
        (r"(?i)(^|[=:]|\b(?:is|was|equals|get))\s*(?:minus|negative) +(?=\.?\d)", r"\1 -"),
    ]
]
# Only groups of three digits are joined, and a hyphen after a word or a number is no minus sign.
_DECIMAL = (
    r"(?:\d{1,3}(?P<group>[, '\u2019])\d{3}(?:(?P=group)\d{3})*(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?"
)
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}])-)?(?<!\d)(?:"
    r"(?:(?P<whole>\d+) ?)?\\[dt]?frac\s*(?P<top>\{\s*-?\d+\s*\}|\d)\s*(?P<bottom>\{\s*-?\d+\s*\}|\d)"
    r"|(?P<units>\d+) (?P<over>\d{1,2})/(?P<under>\d{1,3})(?![\d.,]?\d)"
    rf"|(?P<decimal>{_DECIMAL})(?: ?/ ?(?P<divisor>\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+(?:\.\d+)?))?)"
)
# What makes a number only a part of a formula, when it comes just before it or just after.
_FORMULA_BEFORE = re.compile(r"(?:[\^_/√]|\\sqrt(?:\[\d+\])?|\\[dt]?frac|\}(?=\{))\s*[{(]?\s*$")
_FORMULA_AFTER = re.compile(r"\s*(?:[\^√π²³¼-¾⅐-⅞]|\\(?:sqrt|pi|[dt]?frac)|\}\s*\{)")
_SYMBOLS = re.compile(r"[\\^_+*/<>(){}\[\]|#√π±\u00d7÷≤≥≠∞²³¼-¾⅐-⅞]|(?<![^\W\d])-|-(?![^\W\d])")
# Between two numbers that are close together, only such a word makes the second a result.
_CONCLUDING = frozenset({"is", "are", "was", "equals", "gives", "makes", "get", "leaves", "so", "answer", "total"})
_EQUATION = re.compile(r"\b[a-z] ?=.*\b[a-z] ?=|(\d[a-z]\b|\b[a-z] ?[-+^]|[-+] ?[a-z]\b)[^=,.]*=[^=]*$")
_MOST_DIGITS = 4000
_WHOLE_PART = re.compile(r"(?<![\d,])\d+,\Z")  # Before a decimal comma. With more commas, as in 1,2,3, it is a list.
_CHANGES_THE_VALUE = re.compile(r"[!-]|\s*[a-fijknp-rt-zKMB]s?\b(?! \w)")
# Words that are a number, or a part of one.
_NUMERAL = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ie)|hundred|thousand|\w*illi(?:on|ard)\w*|lakh|lac|crore|dozen"
    r"|grand|bn|mn|mln|mio|mrd|half|halves|third|quarter|fifth|eighth|ninth|twelfth|pi)(?:th)?s?"
)
_OPERATION = (
    r"minus|negative|plus|squared?|cubed|root|sqrt|factorial|power|log|ln|logarithm|sine?|cos|cosine|tan|exp|mod|modulo"
    r"|twice|thrice|doubled?|tripled?|halved|divided|multiplied|reciprocal|inverse|recurring|repeating"
)
# What makes a number a part of a value in words, or only a bound of one, when it comes just before it or after.
_WORDS_BEFORE = re.compile(
    rf"\b(?:(?:{_NUMERAL}|{_OPERATION})(?: (?:and|or|to|the|point|a))*|(?<!total )of|than|times|over|under|above|below"
    r"|not|least|most|up to)\s+$",
    re.IGNORECASE,
)
_WORDS_AFTER = re.compile(
    rf"\s*[万萬億亿千百兆만억]|[^,.;\n]*?(?<![^\W\d])"
    rf"(?:{_NUMERAL}|{_OPERATION}|or (?:more|less|fewer|greater|above|below))\b",
    re.IGNORECASE,
)
# A lone word before a number is no sentence. In whatever language, it may act on the number, unless it is one of these.
_LEADING = _CONCLUDING | {"about", "approximately", "exactly", "only", "just", "thus", "therefore", "hence", "result"}
_LEADING |= {"usd", "eur", "gbp", "inr", "chf", "rs"}
_OTHERS = "The reward exact_match compares text, and math compares formulas"
_MARKED_FINAL = re.compile(r"####(?!#)|\\(?:boxed|fbox)\s*\{")


def last_in(text: str) -> Fraction | None:
    """The last number in an answer. None if there is none, or if it is only a part, as of 2^10 or 2,5."""
    text = _plain(text)
    if not (found := list(_NUMBER.finditer(text))):
        return None
    start, end = found[-1].span()
    before = text[max(start - 20, 0) : start]
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(text, end) or _WHOLE_PART.search(before):
        return None
    return _value(found[-1])


def meant_by(reference: str) -> Fraction:
    """The number that a right answer ends on. If that is not plainly its value, the error says why."""
    text = _plain(final_part(with_decimal_point(reference)))
    if not (found := list(_NUMBER.finditer(text))):
        raise InputError(f"holds no number. {_OTHERS}")
    last = found[-1]
    before, after = text[: last.start()], text[last.end() :]
    if re.search(r"\d,$", before):
        raise InputError("could be a list, or a number with a decimal comma")
    if (rounded := re.fullmatch(r"\d\.(\d+)E\+(\d+)", text.strip())) and int(rounded[2]) > max(len(rounded[1]), 10):
        raise InputError("is how a spreadsheet shows a long number, without its last digits")
    clause = re.split(r"(?<![<>!])=|[.:]\s|\n", before)[-1]
    earlier = list(_NUMBER.finditer(clause))
    between = re.findall(r"[^\W\d]+", clause[earlier[-1].end() :].lower()) if earlier else None
    is_listed = between is not None and len(between) < 3 and _CONCLUDING.isdisjoint(between)
    has_unknowns = _EQUATION.search(before.rpartition("\n")[2][-200:])
    is_joined = clause[-1:].isalpha() or _SYMBOLS.search(clause) or _SYMBOLS.search(re.sub(r"\w/\w", "", after))
    if is_listed or has_unknowns or is_joined or _is_altered(clause, after) or (value := _value(last)) is None:
        raise InputError(f"is not one plain number. {_OTHERS}")
    return value


def _is_altered(before: str, after: str) -> bool:
    """Whether the words around a number give it another value, as in "square root of 2" or "5 and a half"."""
    lone = re.fullmatch(r"\s*([^\W\d]+)\s+", before)
    return bool(
        (lone and lone[1].lower() not in _LEADING)
        or _WORDS_BEFORE.search(before[-60:])
        or _WORDS_AFTER.match(after[:200])
        or _CHANGES_THE_VALUE.match(after)
    )


def alone_in(text: str) -> Fraction | None:
    """The number that is all of `text`."""
    found = _NUMBER.fullmatch(_plain(text).strip().removesuffix("."))
    return _value(found) if found else None


def final_part(solution: str) -> str:
    """What a worked solution marks as its result, after `####` or in its last box. Otherwise, all of it."""
    if not (marks := list(_MARKED_FINAL.finditer(solution))):
        return solution
    start, depth = marks[-1].end(), 1
    if marks[-1][0] == "####":
        return solution[start:]
    for brace in re.compile(r"\\.|[{}]").finditer(solution, start):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return solution[start : brace.start()]
    return solution


def with_decimal_point(text: str) -> str:
    """Spreadsheets write semicolons between cells where the comma is the decimal mark."""
    if not isinstance(text, SemicolonCell):
        return text
    if re.search(r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,])", text):
        raise InputError("has a mark that could be a decimal one or could separate thousands. Write 1250, or 1,25")
    return re.sub(
        r"(?<![\d.,])(?:\d{1,3}(?:\.\d{3})+(?:,\d+)?|\d+,\d+)(?![.,]?\d)",
        lambda found: found[0] if found[0].startswith("0.") else found[0].replace(".", "").replace(",", "."),
        text,
    )


def _plain(text: str) -> str:
    text = re.sub("[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    for pattern, replacement in _LAYOUT:
        text = pattern.sub(replacement, text)
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    def part(*names: str, default: str = "") -> Fraction:
        digits = next(filter(None, map(found.group, names)), default)
        return Fraction(Decimal(re.sub(r"[\s{},'\u2019]", "", digits)))

    if len(found[0]) > _MOST_DIGITS or not (divisor := part("bottom", "under", "divisor", default="1")):
        return None
    value = part("whole", "units", default="0") + part("top", "over", "decimal") / divisor
    return -value if found["minus"] else value
