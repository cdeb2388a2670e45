"""The docs list the public surface, and nothing else. What a release has listed may never be taken out."""

import json
import re
from pathlib import Path

import ryaml

from tests.support.in_process import run

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "chart"
COMPONENTS = ("scheduler", "webhook", "agent")


def offered():
    """Each command's flags, as its help gives them."""

    def entries(heading, *command):
        section = run(*command, "--help").stdout.partition(f"\n{heading}:\n")[2]
        return re.findall(r"^  (\S.*?)(?:  |$)", section, re.MULTILINE)

    return {
        name: set(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(entries("Options", name)))) - {"-h", "--help"}
        for name in entries("Commands")
    }


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def rows(text, first_column):
    """The cells of every table that begins with this column."""
    tables = re.findall(rf"^\| {first_column} \|.*\n\| ---.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row[2:-2].split(" | ") for table in tables for row in table.splitlines()]


def code(text):
    return re.findall("`([^`]+)`", text)


def test_the_commands_and_their_flags_are_those_listed():
    listed = {code(name)[0].split()[0]: set(code(flags)) for name, _, flags in rows(page("commands.md"), "Command")}
    assert listed == offered()


def test_no_page_explains_a_flag_that_does_not_exist():
    cells = [row[0] for path in (ROOT / "docs").glob("*.md") for row in rows(page(path.name), "Flag")]
    explained = {word.split()[0] for cell in cells for word in code(cell) if word.startswith("-")}
    assert "--evidence" in explained
    assert explained <= set().union(*offered().values())


def test_the_charts_values_are_those_listed_and_those_of_its_schema():
    def names(tree, inside):
        return {f"{key}.{inner}".rstrip(".") for key, value in tree.items() for inner in inside(value) or [""]}

    values = names(ryaml.loads((CHART / "values.yaml").read_text()), lambda value: isinstance(value, dict) and value)
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    listed = (name for row in rows(page("install.md"), "Value") for name in code(row[0]))
    assert {name.replace("*", component) for name in listed for component in COMPONENTS} == values
    assert names(schema, lambda value: value.get("properties")) == values | {"global"}  # Helm gives that to a subchart
