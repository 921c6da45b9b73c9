"""Apply described edits to source files, and fail loudly where upstream has moved."""

import ast
import functools
import hashlib
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from .errors import BuildError

Action = Literal["replace", "before", "after", "prepend", "append"]
Definition = ast.ClassDef | ast.FunctionDef
Match = TypeVar("Match")
_parse = functools.cache(ast.parse)


@dataclass(frozen=True)
class Edit:
    """One change to one file.

    The target is the class or function named `scope`. With `mentions`, it is the one statement
    directly in that scope which uses that name; with no scope, the one such statement outside any
    definition. With `nested`, it is the innermost such statement within that one. In a file that
    is not Python, it is the one line that holds `mentions`.

    The `action` puts `text` in place of the target, before it or after it. If the target is a
    definition, "prepend" and "append" put it at the start or the end of its body. `why` names the
    edit in errors.

    `hashes` are those of the target's unedited text in the upstream versions that the edit was
    checked on. They are None only for a line that is added to a list of upstream's.
    """

    why: str
    file: str
    action: Action
    text: str = ""
    scope: str = ""
    mentions: str = ""
    hashes: tuple[str, ...] | None = ()
    nested: bool = False

    def __str__(self) -> str:
        target = " at ".join(filter(None, (self.scope, self.mentions)))
        return f'Edit "{self.why}" ({self.file}: {target})'


def apply_all(edits: Iterable[Edit], read: Callable[[str], str]) -> dict[str, str]:
    """Return the new text of each edited file, or report every edit that does not apply.

    `read` is given a file's name, and returns its text as upstream has it.
    """
    edited: dict[str, str] = {}
    failures = []
    for edit in edits:
        try:
            original = read(edit.file)
            edited[edit.file] = apply(edit, edited.get(edit.file, original), original)
        except (KeyError, FileNotFoundError):
            failures.append(f"{edit}: the file is gone.")
        except (BuildError, SyntaxError) as error:
            failures.append(f"{edit}: {error}")
    if failures:
        advice = 'See "Move to another upstream release" in docs/fork.md.'
        raise BuildError("\n".join(["These edits no longer apply:", *failures, advice]))
    return edited


def apply(edit: Edit, source: str, original: str | None = None) -> str:
    """Return `source` with one edit applied, or raise a BuildError.

    `original` is the file as upstream has it, if `source` has been edited already.
    """
    _check_hash(edit, original or source)
    target = _locate(edit, source)
    start, end = _replaced_range(edit.action, target)
    text = textwrap.dedent(edit.text).removeprefix("\n")
    text = textwrap.indent(text, _indent_of_new_text(edit.action, target))
    if text and not text.endswith("\n"):
        text += "\n"
    return "".join([*target.lines[:start], text, *target.lines[end:]])


class _Target(NamedTuple):
    """The target is `lines[start:end]` of its file. It has a statement if the file is Python."""

    lines: list[str]
    start: int
    end: int
    statement: ast.stmt | None


def _check_hash(edit: Edit, original: str) -> None:
    target = _locate(edit, original)
    text = "".join(target.lines[target.start : target.end])
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    if edit.hashes is not None and digest not in edit.hashes:
        raise BuildError(f"its target has changed, and now has the hash {digest}.")


def _replaced_range(action: Action, target: _Target) -> tuple[int, int]:
    """Return the lines that make way for the new text. For an insertion, the range is empty."""
    if action == "replace":
        return target.start, target.end
    position = target.end
    if action == "before":
        position = target.start
        # A comment belongs to the statement below it.
        while position and target.lines[position - 1].lstrip().startswith("#"):
            position -= 1
    elif action == "prepend":
        assert isinstance(target.statement, Definition)
        start, end = _span(target.statement.body[0])
        position = end if ast.get_docstring(target.statement) else start
    return position, position


def _indent_of_new_text(action: Action, target: _Target) -> str:
    line = target.lines[target.start]
    if action in ("prepend", "append"):
        assert isinstance(target.statement, Definition)
        line = target.lines[target.statement.body[0].lineno - 1]
    return line[: len(line) - len(line.lstrip())]


def _locate(edit: Edit, source: str) -> _Target:
    lines = source.splitlines(keepends=True)
    if edit.file.endswith(".py"):
        statement = _find_statement(edit, _parse(source))
        return _Target(lines, *_span(statement), statement)
    index = _only([index for index, line in enumerate(lines) if edit.mentions in line])
    return _Target(lines, index, index + 1, None)


def _find_statement(edit: Edit, tree: ast.Module) -> ast.stmt:
    body = tree.body
    for name in filter(None, edit.scope.split(".")):
        scope = _only([node for node in body if isinstance(node, Definition) and node.name == name])
        body = scope.body
    if not edit.mentions:
        return scope
    if not edit.scope:
        body = [node for node in body if not isinstance(node, Definition)]
    statement = _only([node for node in body if edit.mentions in _names(node)])
    while edit.nested and (inner := _inner_statements(statement, edit.mentions)):
        statement = _only(inner)
    return statement


def _inner_statements(statement: ast.stmt, name: str) -> list[ast.stmt]:
    children = ast.iter_child_nodes(statement)
    return [node for node in children if isinstance(node, ast.stmt) and name in _names(node)]


def _only(matches: list[Match]) -> Match:
    if len(matches) != 1:
        raise BuildError(f"its target must match exactly once, and matches {len(matches)} times.")
    return matches[0]


def _names(statement: ast.stmt) -> set[str | None]:
    fields = ("id", "attr", "name", "module")
    return {getattr(node, field, None) for node in ast.walk(statement) for field in fields}


def _span(statement: ast.stmt) -> tuple[int, int]:
    """Return the bounds of a statement and its decorators, as a slice of the file's lines."""
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return first - 1, statement.end_lineno or first
