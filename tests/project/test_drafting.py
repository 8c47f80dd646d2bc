"""The script, its launcher, its set-up, its secrets and its data."""

import pytest

from elastictrain.project import data

SAVES = """\
import argparse, torch
p = argparse.ArgumentParser()
p.add_argument("--resume")
p.add_argument("--out")
loss.backward()
torch.save(m, f"{args.out}/last.pt")
"""
JOINS = "torch.distributed.init_process_group()"


def test_the_script_that_trains_is_preferred(draft):
    files = dict.fromkeys(["tests/train.py", "eval.py", "old/v1/x/train.py", "main.py"], SAVES)
    drafted = draft(files=files | {"trainer.py": "def train(): loss.backward()", "plot.py": "f()"})
    assert drafted["run"] == "main.py --out out"


@pytest.mark.parametrize(
    ("more", "launcher"),
    [
        ("", "python"),
        (JOINS, "torchrun"),
        (f"if ranks: {JOINS}", "torchrun"),
        (f"{JOINS}; torch.cuda.set_device(0)", "torchrun"),
        (f"if ranks: {JOINS}; torch.cuda.set_device(0)", "shell"),
    ],
)
def test_the_launcher_suits_the_script(more, launcher, draft):
    assert draft(SAVES + more).spec.launcher == launcher


def test_a_script_in_a_package_finds_its_imports(draft):
    files = {"src/pkg/train.py": "from .loop import go\ngo()", "src/pkg/loop.py": SAVES}
    drafted = draft(files=files)
    assert (drafted["run"], drafted["env.PYTHONPATH"]) == ("-m pkg.train --out out", "src")


PREPARES = """\
import argparse, os, torch
{}:
    argparse.ArgumentParser().add_argument("stage")
"""
SETS_GLOBALS = """\
import torch, prepare
start = "scratch"
keys = list(globals())
exec(open("settings.py").read())
if start == "resume":
    torch.load("out/last.pt")
loss.backward()
torch.save(m, "out/last.pt")
"""


@pytest.mark.parametrize("head", ["if __name__ == '__main__'", "def main()"])
def test_the_scripts_own_options_come_before_those_of_a_tool_that_it_imports(head, draft):
    drafted = draft(SETS_GLOBALS, {"prepare.py": PREPARES.format(head)})
    assert drafted["checkpoint.resume_args"] == "--start=resume" and not drafted.todo


def test_what_an_imported_module_does_only_as_a_program_is_left_out(draft):
    tool = PREPARES.format("if __name__ == '__main__'") + f"    {JOINS}; os.getenv('A_TOKEN')"
    drafted = draft("import prepare\nloss.backward()", {"prepare.py": tool})
    assert drafted["launcher"] == "python"
    assert "STAGE" not in drafted.text and "A_TOKEN" not in drafted.text


@pytest.mark.parametrize(
    "line",
    ["from torch.utils.tensorboard import SummaryWriter", "from torch.utils import tensorboard"],
)
def test_tensorboard_is_installed_for_torchs_writer(line, draft):
    assert draft(SAVES + line)["setup"] == "pip install tensorboard"


def test_a_shell_script_keeps_its_own_arguments(draft):
    shell = 'python prepare.py\ntorchrun $HERE/train.py \\\n  --out saves "$@"\n'
    drafted = draft(SAVES, {"train.sh": shell, "prepare.py": ""})
    assert (drafted["run"], drafted["checkpoint.dir"]) == ("bash train.sh", "saves")
    assert drafted["checkpoint.resume_args"] == "--resume {checkpoint}" and not drafted.todo


def test_a_shell_script_that_would_lose_the_resume_flag_is_told_the_edit(draft):
    drafted = draft(SAVES, {"run.sh": "python train.py --out saves"})
    assert 'Add "$@"' in drafted.todo and "--resume {checkpoint}" in drafted.todo


def test_a_shell_script_with_windows_line_ends_is_passed_over(draft):
    assert draft(SAVES, {"run.sh": b'python train.py "$@"\r\n'})["run"] == "train.py --out out"


@pytest.mark.parametrize(
    ("files", "setup"),
    [
        ({}, "pip install pillow numpy"),
        (
            {"requirements.txt": "numpy\n# pillow"},
            "pip install -r requirements.txt\npip install pillow",
        ),
        (
            {"requirements.txt": "NumPy\r\nPillow".encode("utf-16")},
            "pip install -r requirements.txt",
        ),
        (
            {"pyproject.toml": "[project]\ndependencies = ['numpy>=2', 'pillow; os_name!=\"a\"']"},
            "pip install 'numpy>=2' 'pillow; os_name!=\"a\"'",
        ),
        (
            {
                "pyproject.toml": "[build-system]\n[project.optional-dependencies]\n"
                "train = ['numpy', 'pillow']"
            },
            "pip install -e '.[train]'",
        ),
        ({"pyproject.toml": "[project"}, "pip install pillow numpy"),
        ({"uv.lock": "", "requirements.txt": ""}, "pip install uv\nuv sync --locked"),
    ],
)
def test_setup_installs_what_the_project_declares_and_imports(files, setup, draft):
    script = "import numpy, os, PIL.Image\ntry: import wandb\nexcept ImportError: pass\n"
    assert draft(script + SAVES, files)["setup"] == setup


def test_a_conda_environment_becomes_the_python(draft):
    drafted = draft(SAVES, {"environment.yml": "dependencies: [pytorch]"})
    assert drafted["setup"].endswith("env update --prefix ../env --file environment.yml")
    assert drafted["python"] == "../env/bin/python"


def test_an_unknown_import_is_named_but_never_installed(draft):
    drafted = draft("import inhouse, helper\n" + SAVES, {"helper.py": ""})
    assert drafted["setup"] is None and drafted.todo == "Add to `setup` what installs inhouse."


def test_secrets_are_listed_by_name_if_a_launch_can_have_them(draft):
    script = (
        "import os, wandb, datasets\nos.environ['MY_KEY']\nos.getenv('AWS_SECRET_ACCESS_KEY')\n"
    )
    shell = dict.fromkeys(["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "OTHER_TOKEN"], "hunter2")
    drafted = draft(script + SAVES, environment=shell)
    assert drafted["secrets"] == ["HF_TOKEN", "MY_KEY"] and "Export MY_KEY" in drafted.todo
    assert "needs WANDB_API_KEY" in drafted.text and "hunter2" not in drafted.text


def test_data_is_what_is_large_or_would_be_missing(draft, monkeypatch):
    monkeypatch.setattr(data, "LARGE_BYTES", 1000)
    monkeypatch.setattr(data, "LARGE_COUNT", 10)
    large = ["big/a", "out/old.pt", "logs/a", "scratch/a", "venv/a"]
    small = ["small/a", "data/x/prepare.py", "data/x/a.bin", "venv/pyvenv.cfg", "notes/a.bin"]
    small += ["pets/images/a.bin"]
    files = dict.fromkeys(large, "x" * 1000) | dict.fromkeys(small, "")
    files |= {f"many/{n}": "" for n in range(10)} | {".gitignore": "*.bin\nscratch"}
    drafted = draft(SAVES, files)
    assert sorted(drafted["data"]) == ["big", "data/x/a.bin", "many", "pets"]
    assert "List logs in .etrainignore" in drafted.todo and "reads: scratch" in drafted.text


@pytest.mark.parametrize(
    "save",
    [
        'model.save("models/final.keras")',
        'model.save(base / "models" / "final.keras")',
        'FOLDER = "./models"\nmodel.save_pretrained(save_directory=FOLDER)',
        'p.add_argument("--to", default="models")\ntorch.save(m, f"{args.to}/final.pt")',
        'keras.saving.save_model(model, "models/final.keras")',
        'torch.jit.save(model, "models/final.pt")',
        'ModelCheckpoint(filename="best", dirpath="models")',
        'model.save("models/imgs/final.keras")\nopen("imgs/download.zip", "wb")',
    ],
)
def test_a_folder_that_the_model_is_saved_in_is_no_data(draft, save):
    files = {"models/old.keras": "", "imgs/a.jpg": "", ".gitignore": "models/\nimgs/"}
    assert draft(f"{SAVES}\n{save}", files)["data"] == {"imgs": "./imgs"}


def test_a_link_to_a_folder_that_holds_it_is_no_data(draft, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "LARGE_COUNT", 10)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/up").symlink_to("..")
    (tmp_path / "here").symlink_to(".")
    assert draft(SAVES)["data"] is None


def test_a_script_that_saves_in_the_workdir_can_have_data(draft):
    files = {"data/a": "", ".gitignore": "data"}
    drafted = draft(SAVES.replace("{args.out}/", ""), files)
    assert (drafted["checkpoint.dir"], drafted["data"]) == (".", {"data": "./data"})
