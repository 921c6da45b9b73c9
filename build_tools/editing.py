"""Apply described edits to source files, and fail loudly where upstream has moved."""

import ast
import functools
import hashlib
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from .errors import BuildError

Action = Literal["replace", "before", "after", "prepend", "append"]
Definition = ast.ClassDef | ast.FunctionDef
_parse = functools.cache(ast.parse)


@dataclass(frozen=True)
class Edit:
    """One change to one file.

    The target is the class or function named `scope`. With `mentions`, it is the one statement
    directly in that scope which uses that name; with no scope, the one such statement outside any
    definition. With `nested`, it is the innermost such statement within that one. In a file that
    is not Python, it is the one line that holds `mentions`.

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
    """Return the new text of each edited file, or report every edit that does not apply."""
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
    """`original` is the file as upstream has it, if `source` has been edited already."""
    lines, start, end, _ = _locate(edit, original or source)
    digest = hashlib.sha256("".join(lines[start:end]).encode()).hexdigest()[:12]
    if edit.hashes is not None and digest not in edit.hashes:
        raise BuildError(f"its target has changed, and now has the hash {digest}.")

    lines, start, end, target = _locate(edit, source)
    indent = _indent(lines[start])
    if edit.action in ("prepend", "append"):
        assert isinstance(target, Definition)
        indent = _indent(lines[target.body[0].lineno - 1])
    if edit.action == "prepend":
        assert isinstance(target, Definition)
        first = target.body[0]
        start = end = _span(first)[1 if ast.get_docstring(target) else 0]
    elif edit.action == "before":
        # A comment belongs to the statement below it.
        while start and lines[start - 1].lstrip().startswith("#"):
            start -= 1
        end = start
    elif edit.action != "replace":
        start = end
    text = textwrap.indent(textwrap.dedent(edit.text).removeprefix("\n"), indent)
    if text and not text.endswith("\n"):
        text += "\n"
    return "".join([*lines[:start], text, *lines[end:]])


def _locate(edit: Edit, source: str) -> tuple[list[str], int, int, ast.stmt | None]:
    lines = source.splitlines(keepends=True)
    if edit.file.endswith(".py"):
        target = _find_statement(edit, _parse(source))
        return lines, *_span(target), target
    found = [number for number, line in enumerate(lines) if edit.mentions in line]
    _require_one(found)
    return lines, found[0], found[0] + 1, None


def _find_statement(edit: Edit, tree: ast.Module) -> ast.stmt:
    body = tree.body
    for name in filter(None, edit.scope.split(".")):
        found = [node for node in body if isinstance(node, Definition) and node.name == name]
        _require_one(found)
        body = found[0].body
    if not edit.mentions:
        return found[0]
    if not edit.scope:
        body = [node for node in body if not isinstance(node, Definition)]
    statements = [node for node in body if edit.mentions in _names(node)]
    _require_one(statements)
    while edit.nested and (inner := _inner_statements(statements[0], edit.mentions)):
        _require_one(statements := inner)
    return statements[0]


def _inner_statements(statement: ast.stmt, name: str) -> list[ast.stmt]:
    children = ast.iter_child_nodes(statement)
    return [node for node in children if isinstance(node, ast.stmt) and name in _names(node)]


def _require_one(matches: list) -> None:
    if len(matches) != 1:
        raise BuildError(f"its target must match exactly once, and matches {len(matches)} times.")


def _names(statement: ast.stmt) -> set[str | None]:
    fields = ("id", "attr", "name", "module")
    return {getattr(node, field, None) for node in ast.walk(statement) for field in fields}


def _span(statement: ast.stmt) -> tuple[int, int]:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return first - 1, statement.end_lineno or first


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
