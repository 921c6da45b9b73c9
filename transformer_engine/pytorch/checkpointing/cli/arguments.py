"""The command line."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from .content.shards import Split
from .convert.options import DTYPES, FORMATS, QUANTIZATIONS, STATES
from .locations import locate

_DESCRIPTION = (
    "Inspect, verify, compare and convert checkpoints with FP8 state, without a GPU, a model or a"
    " process group."
)
_PATH = (
    "a DCP folder, a torch.save or safetensors file, or a trainer's checkpoint folder, as a path or"
    " an fsspec URL"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the long usage before it."""
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    """The command and its options, with each path as a `Location`."""
    parser = _Parser(prog="te-checkpoint", description=_DESCRIPTION)
    commands = parser.add_subparsers(required=True, dest="command")
    _add_inspect(commands)
    _add_verify(commands)
    _add_diff(commands)
    _add_convert(commands)
    # te_checkpoint.py runs this one itself, as it must work when the package does not import.
    commands.add_parser(
        "doctor",
        help="check this installation: versions, files, FP8, fused attention and a tiny resume",
    )
    return parser.parse_args(arguments)


def _add_command(commands: Any, name: str, summary: str, statuses: str) -> argparse.ArgumentParser:
    epilog = f"Exit status: {statuses}, 130 if interrupted."
    return commands.add_parser(name, help=summary, description=summary, epilog=epilog)


def _add_inspect(commands: Any) -> None:
    command = _add_command(
        commands,
        "inspect",
        "list each module's FP8 state, what is wrong with it, and how to load it",
        "0 if all state was read, 1 if some was not, 2 if PATH is no checkpoint",
    )
    command.add_argument("path", type=locate, metavar="PATH", help=_PATH)
    command.add_argument(
        "--module", metavar="NAME", help="show this module's slots, and plot their amax histories"
    )
    _add_json(command)


def _add_verify(commands: Any) -> None:
    command = _add_command(
        commands,
        "verify",
        "read every byte, and find lost files, damage, NaNs and scales far from their history",
        "0 if PATH is sound, 1 if it is not, 2 if it could not be checked",
    )
    command.add_argument("path", type=locate, metavar="PATH", help=_PATH)
    _add_json(command)
    _add_quiet(command)


def _add_diff(commands: Any) -> None:
    command = _add_command(
        commands,
        "diff",
        "say whether two checkpoints are equal, and list what differs, largest first",
        "0 if they are equal, 1 if they differ, 2 if they could not be compared",
    )
    command.add_argument("a", type=locate, metavar="A", help=_PATH)
    command.add_argument("b", type=locate, metavar="B", help="another, in any format or layout")
    command.add_argument(
        "--only",
        metavar="PREFIX",
        help="compare only what is under this key. A checkpoint that lacks the key is taken whole",
    )
    command.add_argument("--only-a", metavar="PREFIX", help="as --only, for A alone")
    command.add_argument("--only-b", metavar="PREFIX", help="as --only, for B alone")
    command.add_argument("--all", action="store_true", help="list every difference")
    _add_join(command)
    _add_json(command)
    _add_quiet(command)


def _add_convert(commands: Any) -> None:
    command = _add_command(
        commands,
        "convert",
        "write a checkpoint anew: in another format, with other FP8 state, or for inference",
        "0 if DESTINATION was written, 2 if not",
    )
    command.add_argument("source", type=locate, metavar="SOURCE", help=_PATH)
    command.add_argument("destination", type=locate, metavar="DESTINATION", help="must not exist")
    command.add_argument(
        "--state",
        choices=STATES,
        help=(
            "present: the form that needs no pickle (default). stock: the form that stock"
            " Transformer Engine loads. drop: no FP8 state, and FP8 weights dequantized"
        ),
    )
    command.add_argument(
        "--format",
        choices=FORMATS,
        help=(
            "pretrained is a folder for from_pretrained. By default, the suffix of DESTINATION"
            " decides (.pt, .pth, .bin, .ckpt, .safetensors), or else the format of SOURCE"
        ),
    )
    command.add_argument(
        "--only", metavar="PREFIX", help="keep only what is under this key, such as model"
    )
    command.add_argument(
        "--rank", type=int, metavar="N", help="where ranks differ, keep this one's values"
    )
    shards = command.add_mutually_exclusive_group()
    shards.add_argument(
        "--tp-rank", type=int, metavar="N", help="keep this tensor-parallel rank's KEY@tp shards"
    )
    _add_join(shards)
    _add_quiet(command)

    export = command.add_argument_group("export for inference")
    export.add_argument("--dtype", choices=DTYPES, help="cast floating-point tensors")
    export.add_argument(
        "--names",
        type=locate,
        metavar="FILE",
        help="a JSON mapping that renames and splits tensors",
    )
    export.add_argument(
        "--config", type=locate, metavar="FILE", help="the model's config.json, if SOURCE has none"
    )
    export.add_argument(
        "--quantize",
        choices=QUANTIZATIONS,
        help="write FP8 weights and the trained input scales, for vLLM and Transformers",
    )


def _add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON for scripts")


def _add_quiet(command: argparse.ArgumentParser) -> None:
    command.add_argument("--quiet", action="store_true", help="show no progress")


def _add_join(command: Any) -> None:
    command.add_argument(
        "--join",
        type=_join_rule,
        nargs="*",
        action="extend",
        metavar="LAYER=SPLIT",
        help=(
            "how the KEY@tp shards of a layer join: column, row, gated, qkv or copies. LAYER is any"
            " part of a dotted name, and may have * in it"
        ),
    )


def _join_rule(text: str) -> tuple[str, Split]:
    layer, _, split = text.rpartition("=")
    splits = [member.value for member in Split]
    if not layer or split not in splits:
        raise argparse.ArgumentTypeError(f"{text!r} is not LAYER={' or '.join(splits)}")
    return layer, Split(split)
