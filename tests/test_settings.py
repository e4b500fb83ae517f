from pathlib import Path

import pytest

from safe_torch.base.settings import SafeTorch, load_settings


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("given", "size"), [("1G", 1 << 30), ("1.5gib", 3 << 29), ("512 MB", 1 << 29), ("1000", 1000)])
def test_sizes(given, size):
    settings, problems = load_settings([f"--SafeTorch.memory_limit={given}"])
    assert (settings.memory_limit, problems) == (size, [])


@pytest.mark.parametrize(
    "setting", ["memory_limit=-1", "stall_seconds=soon", "stall_seconds=nan", "snapshots=maybe", "max_reports=0"]
)
def test_a_bad_value_is_named_and_the_default_is_used(setting):
    name = setting.partition("=")[0]
    settings, (problem,) = load_settings([f"--SafeTorch.{setting}"])
    assert name in problem and getattr(settings, name) == getattr(SafeTorch(), name)


def test_the_command_line_beats_files_and_a_broken_file_costs_only_itself(config):
    (config / "jupyter_config.py").write_text("c.SafeTorch.stall_seconds = 1; c.SafeTorch.memory_limit = 2**20")
    (config / "safe_torch_config.json").write_text("{")
    settings, (problem,) = load_settings(["--SafeTorch.stall_seconds", "3", "--other"])
    assert (settings.stall_seconds, settings.memory_limit) == (3, 2**20) and "safe_torch_config.json" in problem


def test_every_setting_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert [name for name in SafeTorch.class_trait_names(config=True) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("section", ["Safetorch", "safe_torch", "SafeTorchKernel", "SaveTorch", "SafeTroch"])
def test_a_near_miss_of_the_section_is_named(config, section):
    (config / "jupyter_config.py").write_text(f"c.{section}.stall_seconds = 1\nc.ServerApp.port = 1")
    settings, problems = load_settings([f"--{section}.max_reports=3", "--Session.key=x"])
    assert [section in problem for problem in problems] == [True, True] and not settings.chosen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"SafeTorch": {"stall_seconds": 7}}', '{"SafeTorch.stall_seconds": 7}\r\n'])
def test_json_is_read_as_editors_save_it(config, encoding, text):
    (config / "safe_torch_config.json").write_text(text, encoding=encoding)
    settings, problems = load_settings([])
    assert (settings.stall_seconds, problems) == (7, [])


def test_a_setting_outside_the_section_is_named(config):
    (config / "safe_torch_config.json").write_text('{"stall_seconds": 7}')
    assert "stall_seconds" in load_settings([])[1][0]


def test_it_is_known_what_the_user_chose():
    settings, _ = load_settings(["--SafeTorch.checkpoint_seconds=60", "--SafeTorch.stall_seconds=soon"])
    assert (settings.chosen, settings.undo_memory) == ({"checkpoint_seconds"}, 512 << 20)
