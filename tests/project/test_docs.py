"""The docs and the examples say only what the product does."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from onward.cli.main import onward as command_line
from onward.cli.reference import reference_page
from onward.settings.load import load_settings
from support import PROJECT, tiny

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
SCRIPTS = [*PROJECT.glob("examples/*.sh"), *PROJECT.glob("examples/*.sbatch")]
CONFIGS = [path for path in sorted(PROJECT.glob("examples/*.yaml")) if "resources:" not in path.read_text()]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands_in(path):
    text = path.read_text().replace("\\\n", " ")
    inline = re.findall(r"`onward ([^`]+)`", text)
    return inline + re.findall(r"^\s*(?:\$ |srun |torchrun .*-m )?onward (\w+ .*--.*)$", text, re.M)


def test_the_settings_page_is_the_schemas():
    assert (PROJECT / "docs/settings.md").read_text() == reference_page() + "\n"


@pytest.mark.parametrize("path", PAGES + SCRIPTS, ids=lambda path: path.name)
def test_commands_and_their_flags_exist(path):
    for line in commands_in(path):
        name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
        command = command_line if name.startswith("-") else command_line.get_command(None, name)
        assert command is not None, line
        known = {"--help", *(flag for param in command.params for flag in (*param.opts, *param.secondary_opts))}
        assert {word.partition("=")[0] for word in (name, *words) if re.match(r"--\w", word)} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_load_and_links_and_paths_lead_somewhere(page):
    for block in blocks(page, "yaml"):
        load_settings(None, {"model": "m", "data": "d"} | yaml.safe_load(block))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    for path in re.findall(r"\b(?:src|tests|examples|benchmarks)/[\w./-]*\w", page.read_text()):
        assert (PROJECT / path).exists(), path


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.name)
def test_example_configs_load(config):
    assert load_settings(config, {"data": "d"}).model


@pytest.fixture
def beside_the_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(PROJECT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        ("examples/offline.yaml",),
        ("examples/pretrain.yaml", "--data", "text.txt", "--batch-tokens", 512),
        pytest.param(
            (
                "examples/chat.yaml",
                "--batch-size",
                2,
                "--eval-max-samples",
                2,
                "--lora-rank",
                4,
                "--learning-rate",
                1e-3,
            ),
            marks=pytest.mark.hub,
        ),
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_example_jobs_learn(cli, beside_the_examples, arguments):
    Path("text.txt").write_text((PROJECT / "LICENSE").read_text())
    result = cli("train", *arguments, "--max-steps", 4, "--output-dir", "run")
    assert result.returncode == 0, result.stderr
    first, *_, last = tiny.losses("run", "eval_loss")
    assert last < first


def test_the_python_example_runs(beside_the_examples, capsys):
    (block,) = blocks(PROJECT / "docs/moving.md", "python")
    exec(block, {})
    assert capsys.readouterr().out.startswith("complete 5 ")
