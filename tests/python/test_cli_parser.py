"""The `opwright` command takes its words as people type them."""

import sys

import pytest

from opwright._cli import main, make_parser
from support import run


@pytest.mark.parametrize(
    "line",
    [
        "M OUT --skip a b",
        "M OUT --skip a,b",
        "--skip a, b M OUT",
        "--skip=a,b M OUT",
        "--skip a M --force OUT --skip b",
        "--skip a M --skip b OUT",
        "M --skip a b OUT",
    ],
)
def test_a_list_may_stand_anywhere(line):
    options = make_parser().parse_args(["quantize", *line.split()])
    assert (options.model, options.out_dir, options.skip) == ("M", "OUT", ["a", "b"])


def test_a_pattern_keeps_its_commas():
    options = make_parser().parse_args(["eval", "M", "--skip", r"re:.*\.\d{1,2}$,*.[1,2].mlp"])
    assert options.skip == [r"re:.*\.\d{1,2}$", "*.[1,2].mlp"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chat", "required: MODEL"),
        ("quantize M", "required: OUT_DIR"),
        ("quantize M --skip a,b", "required: OUT_DIR"),
        ("generate M -n many", "invalid int value"),
        ("generate M why", "a prompt goes after --prompt"),
        ("generate M -p why is that", "is that; a prompt goes after --prompt, in quotes"),
        ("generate M --max-tokens 5", "perhaps --max-new-tokens;"),
        ("eval M --quantise=w8a8", "perhaps --quantize;"),
        ("eval M --\x1b[2J", r"unrecognized arguments: --\x1b[2J; see `opwright eval --help`"),
        ("talk M", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line(line, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


def test_help_and_mistakes_need_no_torch():
    script = """if True:
        import contextlib, sys
        from opwright._cli import main
        for command in "chat", "generate", "eval", "quantize":
            with contextlib.suppress(SystemExit):
                main([command, "--help"])
        assert main(["info"]) == 0 and main(["eval", "M", "--quantize", "q4"]) == 2
        assert "torch" not in sys.modules
    """
    assert run(sys.executable, "-c", script).stdout.count("examples:") == 4
