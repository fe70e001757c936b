"""The text form of layers and augmentations: keywords with arguments, parsed and never evaluated.

A term is a frozen dataclass. Each argument field names its reader, so parsing and formatting derive from the fields.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from partrain.errors import InputError, format_suggestion
from partrain.shapes import Size

MAX_TERM_COUNT = 1000
MAX_NESTING_DEPTH = 16
MAX_CHARACTER_COUNT = 60_000

type ArgumentReader = Callable[[Parser], Any]

_TOKEN = re.compile(r"[A-Za-z_]\w*|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\S", re.ASCII)


def argument(
    read: ArgumentReader, default: Any = dataclasses.MISSING, *, named: bool = False, keyword: str | None = None
) -> Any:
    """Declare a field of a term that `read` parses, under the name `keyword` if that differs from the field's.

    A `named` argument is formatted as keyword=value, and only if it differs from `default`.
    """
    return dataclasses.field(default=default, kw_only=named, metadata={"read": read, "keyword": keyword})


@dataclasses.dataclass(frozen=True)
class Term:
    """One keyword of the notation with its arguments. `str` gives the text that parses back to it."""

    keyword: ClassVar[str]

    def __str__(self) -> str:
        arguments = [
            f"{keyword}={format_notation(value)}" if field.kw_only else format_notation(value)
            for keyword, field in _get_arguments(type(self)).items()
            if (value := getattr(self, field.name)) != field.default or not field.kw_only
        ]
        return f"{self.keyword}({','.join(arguments)})" if arguments else self.keyword


def _get_arguments(term: type[Term]) -> dict[str, dataclasses.Field[Any]]:
    """Return the argument fields by keyword: positional ones, then the class's own named ones, then inherited ones."""
    fields = [field for field in dataclasses.fields(term) if "read" in field.metadata]
    fields.sort(key=lambda field: (field.kw_only, field.kw_only and field.name not in term.__annotations__))
    return {field.metadata["keyword"] or field.name: field for field in fields}


def format_notation(value: object) -> str:
    """Return the text of an argument value or of a tuple of terms."""
    match value:
        case (int(height), int(width)):
            return str(height) if height == width else f"({height},{width})"
        case tuple():
            return " ".join(map(str, value))
        case float():
            return repr(value).removesuffix(".0")
    return str(value)


def parse_notation[T: Term](
    text: str, vocabulary: Mapping[str, type[T]], class_count: int | None = None
) -> tuple[T, ...]:
    """Parse `text` into terms of `vocabulary`. `class_count` is the value of `classes`. Raises InputError."""
    if len(text) > MAX_CHARACTER_COUNT:
        raise InputError(f"The notation has {len(text):,} characters; the limit is {MAX_CHARACTER_COUNT:,}.")
    parser = Parser(text, vocabulary, class_count)
    terms = parser.read_terms()
    if parser.peek():
        raise parser.create_error("a keyword")
    return terms


class Parser:
    """A recursive descent parser over the tokens of one text."""

    def __init__(self, text: str, vocabulary: Mapping[str, type[Term]], class_count: int | None) -> None:
        self.text, self.vocabulary, self.class_count = text, vocabulary, class_count
        self.tokens = list(_TOKEN.finditer(text))
        self.position = self.depth = self.term_count = 0

    def peek(self, offset: int = 0) -> str:
        """Return the token `offset` after the current one in lower case, or "" past the end."""
        index = self.position + offset
        return self.tokens[index][0].lower() if index < len(self.tokens) else ""

    def accept(self, token: str) -> bool:
        """Consume the current token if it is `token`, and return whether it was."""
        is_match = self.peek() == token
        self.position += is_match
        return is_match

    def expect(self, token: str) -> None:
        """Consume `token`, or raise InputError."""
        if not self.accept(token):
            raise self.create_error(repr(token))

    def create_error(self, expected: str) -> InputError:
        """Return the error that names `expected`, the current token and the text before it."""
        start = self.tokens[self.position].start() if self.peek() else len(self.text)
        location = f"after {self.text[max(0, start - 30) : start].strip()!r}" if self.position else "at the start"
        found = repr(self.peek()[:30]) if self.peek() else "nothing"
        return InputError(f"Expected {expected} {location}, but found {found}.")

    def read_terms(self) -> tuple[Any, ...]:
        """Parse one or more terms."""
        self.depth += 1
        if self.depth > MAX_NESTING_DEPTH + 1:
            raise InputError(f"Layers are nested more than {MAX_NESTING_DEPTH} deep, which is the limit.")
        terms = [self.read_term(self.vocabulary)]
        while self.peek().isidentifier():
            terms.append(self.read_term(self.vocabulary))
        self.depth -= 1
        return tuple(terms)

    def read_term(self, vocabulary: Mapping[str, type[Term]]) -> Term:
        """Parse one term of `vocabulary`."""
        keyword = self.peek()
        if not keyword.isidentifier():
            raise self.create_error("a keyword")
        if keyword not in vocabulary:
            raise InputError(f"Unknown keyword {keyword[:30]!r}. {format_suggestion(keyword, vocabulary)}")
        self.position += 1
        self.term_count += vocabulary is self.vocabulary
        if self.term_count > MAX_TERM_COUNT:
            raise InputError(f"There are more than {MAX_TERM_COUNT:,} layers, which is the limit.")
        fields = _get_arguments(vocabulary[keyword])
        values = self._read_arguments(keyword, fields) if self.accept("(") else {}
        if missing := [name for name, f in fields.items() if name not in values and f.default is dataclasses.MISSING]:
            raise InputError(f"{keyword}(...) requires its {' and '.join(missing)}.")
        return vocabulary[keyword](**{fields[name].name: value for name, value in values.items()})

    def _read_arguments(self, keyword: str, fields: Mapping[str, dataclasses.Field[Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        has_named_argument = False
        while not self.accept(")"):
            if values and not self.accept(","):
                raise self.create_error("',' or ')'")
            if len(values) == len(fields):
                plural = "s" * (len(fields) != 1)
                raise self.create_error(f"')', as {keyword} takes {len(fields) or 'no'} argument{plural},")
            name = list(fields)[len(values)]
            if self.peek(1) == "=":
                name, has_named_argument = self.peek(), True
                self.position += 2
            elif has_named_argument:
                raise self.create_error("NAME=VALUE, as a positional argument cannot follow a named one,")
            if name not in fields:
                raise InputError(f"{keyword} has no argument {name[:30]!r}. {format_suggestion(name, fields)}")
            if name in values:
                raise InputError(f"{keyword} is given its {name} twice.")
            values[name] = fields[name].metadata["read"](self)
        return values


def integer_reader(low: int, high: int) -> ArgumentReader:
    """Return a reader of an integer from `low` to `high`, or of `classes`."""

    def read(parser: Parser) -> int:
        token = parser.peek()
        if token == "classes" and parser.class_count is None:
            raise InputError("'classes' has no value here, as the targets are not classes. Write a number.")
        token = str(parser.class_count) if token == "classes" else token
        if not (token.isascii() and token.isdigit() and len(token) < 12 and low <= int(token) <= high):
            raise parser.create_error(f"an integer from {low} to {high:,}")
        parser.position += 1
        return int(token)

    return read


def float_reader(low: float = -1e6, limit: float = 1e6) -> ArgumentReader:
    """Return a reader of a number of at least `low` and below `limit`."""

    def read(parser: Parser) -> float:
        try:
            value = float(parser.peek())
        except ValueError:
            value = math.nan
        if not low <= value < limit:
            raise parser.create_error(f"a number of at least {low:g} and below {limit:g}")
        parser.position += 1
        return value

    return read


def size_reader(low: int, high: int) -> ArgumentReader:
    """Return a reader of N or (HEIGHT,WIDTH), each from `low` to `high`."""
    read_side = integer_reader(low, high)

    def read(parser: Parser) -> Size:
        if not parser.accept("("):
            side = read_side(parser)
            return side, side
        height = read_side(parser)
        parser.expect(",")
        width = read_side(parser)
        parser.expect(")")
        return height, width

    return read


def choice_reader(*names: str, fallback: ArgumentReader | None = None) -> ArgumentReader:
    """Return a reader of one of `names`, or else of the number or size that `fallback` reads."""

    def read(parser: Parser) -> Any:
        token = parser.peek()
        if token in names:
            parser.position += 1
            return token
        if fallback is None or token.isidentifier():
            raise parser.create_error(" or ".join([*names, "a size"] if fallback else names))
        return fallback(parser)

    return read
