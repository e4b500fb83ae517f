"""A trainer's checkpoint falls where its counters agree with its optimizer, and the printed lines resume it exactly."""

import pytest

from driver import SEGFAULT

# It crashes once, as soon as there is a checkpoint from after the third step.
CRASH_ONCE = f"""
import os, time
from safe_torch.base.procfs import children, read
def checkpoints(): return {{n for n in children(os.getppid()) if read(f'/proc/{{n}}/comm') == 'checkpoint\\n'}}
def slowly(step):
    global older
    if os.path.exists('crashed'): return
    time.sleep(0.05)
    if step < 3: older = checkpoints()
    elif checkpoints() - older: open('crashed', 'w').close(); {SEGFAULT}
"""
STAND_IN = """
from types import SimpleNamespace as Fields
class Trainer:
    def __init__(self, work):
        self.work, self.weight, self.state = work, 0, Fields(global_step=0)
        self.model, self.args = None, Fields(output_dir='out', save_only_model=False)
    def train(self, resume_from_checkpoint=None):
        assert resume_from_checkpoint in (None, f'out/checkpoint-{self.state.global_step}')
        while self.state.global_step < 400:
            self.weight += 1; self.work(self.state.global_step); self.state.global_step += 1
            self._maybe_log_save_evaluate()
    def _maybe_log_save_evaluate(self): pass
    def _save_checkpoint(self, model, trial): assert self.weight == self.state.global_step
"""
MODEL = """
import torch
class Model(BASE):
    def __init__(self):
        super().__init__(); torch.manual_seed(0); self.layer = torch.nn.Linear(1, 1)
    def forward(self, x, labels=None):
        slowly(STEP); return {'loss': self.layer(x).square().sum()}
    def training_step(self, batch, index): return self(batch)
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
"""
LIBRARIES = {
    "lightning": (
        "import lightning as L"
        + MODEL.replace("BASE", "L.LightningModule").replace("STEP", "self.global_step")
        + "def make(): return L.Trainer(max_epochs=40, accumulate_grad_batches=2, enable_progress_bar=False)",
        "{}.fit(Model(), torch.utils.data.DataLoader(torch.ones(6, 1)))",
    ),
    "transformers": (
        "import transformers as T"
        + MODEL.replace("BASE", "torch.nn.Module").replace("STEP", "trainer.state.global_step")
        + "def make(): return T.Trainer(Model(), T.TrainingArguments('out', gradient_accumulation_steps=2),\n"
        "    train_dataset=[{'x': torch.tensor([n / 50])} for n in range(800)])",
        "{}.train()",
    ),
}


def crash_and_resume(nb, cell):
    assert nb.run(cell, 200).ename == "NativeCrash"
    rescue = nb.ok("%safe rescue")
    assert "between two steps of the trainer" in rescue.state
    for line in rescue.text("display_data").partition("resume it:\n")[2].splitlines():
        nb.ok(line.strip(), 200)


def test_a_trainer_in_a_function_is_rescued_by_name(open_notebook, tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text(STAND_IN)
    nb = open_notebook(checkpoint_seconds=0.4)
    nb.ok(f"{CRASH_ONCE}\nfrom transformers.trainer import Trainer\ndef main(): tuner = Trainer(slowly); tuner.train()")
    crash_and_resume(nb, "main()")
    assert nb.value("tuner.weight") == "400"


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_real_libraries_end_as_if_nothing_had_happened(open_notebook, library):
    pytest.importorskip(library)
    setup, train = LIBRARIES[library]
    nb = open_notebook(checkpoint_seconds=1)
    nb.ok(f"{CRASH_ONCE}\n{setup}\ntrainer, clean = make(), make()", 200)
    crash_and_resume(nb, train.format("trainer"))
    nb.ok(train.format("clean"), 200)
    assert nb.value("torch.equal(clean.model.layer.weight, trainer.model.layer.weight)") == "True"
