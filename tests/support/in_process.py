"""Runs the command line in this process, which saves the half second that a new one takes to start."""

import io
import json
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from aliquot.cli.main import main
from tests.support.planning import Result


def run(*arguments, input="", cwd="."):
    arguments = ["aliquot", *map(str, arguments)]
    with (
        patch.multiple(sys, argv=arguments, stdin=io.TextIOWrapper(io.BytesIO(input.encode()))),
        chdir(cwd),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as output,
        redirect_stderr(io.StringIO()) as notes,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    output.seek(0)
    return CompletedProcess(arguments, ending.value.code, output.read(), notes.getvalue())


def planned(*arguments, **options):
    done = run("plan", "-o", "json", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return Result(json.loads(done.stdout), done.stderr)
