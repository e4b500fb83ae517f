"""Arrays and tensors arrive with their layout, and share memory exactly as before."""

import pytest

from variables.moving import Move

pytest.importorskip("torch")

CELL = """
import os, warnings, numpy as np, torch
warnings.simplefilter("ignore")

_grid = np.arange(12.0).reshape(3, 4).copy()
backwards = _grid[::-1, ::2]; grid = _grid; broadcast = np.broadcast_to(grid[0], (2, 4)); bits = grid.view(np.int64)
windows = np.lib.stride_tricks.sliding_window_view(grid[0], 2)
permuted = np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2) + 0; permuted_row = permuted[1]
frozen = np.zeros(3); thawed = frozen[1:]; frozen.flags.writeable = False
alone = np.arange(4); empty = np.zeros((0, 3)); scalar = np.array(7)
dates = np.array(["2020-01-01", "2021-01-01"], "M8[D]"); last_date = dates[1:]
records = np.zeros(2, [("a", "i4"), ("b", "f8")]).view(np.recarray); field = records.b
masked = np.ma.masked_less(np.arange(4), 2); masked_tail = masked[1:]
objects = np.empty(3, object); objects[0] = [1, 2]; objects[1] = objects; object_tail = objects[::-1]
words = np.array(["a", "b"], np.dtypes.StringDType())
raw = bytearray(8); over_raw = np.frombuffer(raw, np.uint8); constant = np.frombuffer(b"abcd", np.uint8)
class Tagged(np.ndarray): pass
tagged = grid.view(Tagged); tagged.unit = "m"

_lent = np.zeros(6, np.float32); borrower = torch.from_numpy(_lent[2:]); lent = _lent
_hidden = np.zeros(6); left, right = torch.from_numpy(_hidden[:4]), torch.from_numpy(_hidden[2:])
_lender = torch.zeros(4); borrowed = _lender[1:].numpy(); lender = _lender
matrix = torch.arange(6.0).reshape(2, 3); column = matrix.t()[1]; matrix.label = "m"
growing = torch.ones(2); halves = torch.ones(3, dtype=torch.bfloat16); conjugate = torch.tensor([1 + 2j]).conj()
nothing = torch.empty(0, 2); shapeless = torch.empty(2, device="meta")
sparse = torch.eye(3).to_sparse(); compressed = torch.eye(3).to_sparse_csr()
quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
with torch.inference_mode(): inferred = torch.ones(2); inferred_sparse = torch.eye(2).to_sparse()
in_shared_memory = torch.ones(4).share_memory_(); shared_tail = in_shared_memory[2:]
in_a_file = torch.from_file("tensor.bin", shared=True, size=2, dtype=torch.uint8)
class Labelled(torch.Tensor): pass
labelled = matrix.as_subclass(Labelled)
hooked = torch.ones(1, requires_grad=True); hooked.register_hook(lambda grad: grad * 3)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    @torch.no_grad()
    def predict(self, x): return self.layers(x)
model = Net(); optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
def train():
    optimizer.zero_grad(); loss = model.layers(torch.eye(2))[0].sum(); loss.backward()
    optimizer.step(); scheduler.step()
    return loss
loss = train(); losses = [loss]; loss_value = loss.item(); grad_values = model.layers[1].bias.grad.tolist()

for _name in ("shared", "private", "closed", "cut", "deleted"): np.save(_name, np.zeros(5000))
mapped = np.load("shared.npy", mmap_mode="r+"); mapped_read_only = np.load("shared.npy", mmap_mode="r")[10:]
mapped_tensor = torch.from_numpy(mapped)
private = np.load("private.npy", mmap_mode="c"); private[3] = 8
deleted = np.load("deleted.npy", mmap_mode="r"); os.remove("deleted.npy")
cut = np.load("cut.npy", mmap_mode="r"); cut_tensor = torch.from_numpy(cut); os.truncate("cut.npy", 100)
closed = np.load("closed.npy", mmap_mode="r"); closed._mmap.close()
shrunk = torch.ones(1000); shrunk.untyped_storage().resize_(0)
_resized = np.zeros(1000); outside = _resized[500:]; _resized.resize(2, refcheck=False)

torch.manual_seed(1); next_torch = torch.rand(1, dtype=torch.float32).item(); torch.manual_seed(1)
np.random.seed(1); next_numpy = np.random.rand(); np.random.seed(1)
torch.set_default_dtype(torch.float64); torch.set_num_threads(1)
"""


@pytest.fixture(scope="module")
def move(tmp_path_factory):
    with Move(CELL, tmp_path_factory.mktemp("move")) as move:
        yield move


def test_only_dangling_buffers_are_lost(move):
    reasons = {
        "cut": "truncated",
        "cut_tensor": "truncated",
        "closed": "closed",
        "shrunk": "too small",
        "outside": "outside",
    }
    assert move.lost.keys() == reasons.keys()
    assert all(word in move.lost[name] for name, word in reasons.items())


def test_changes_in_kind_are_noted(move):
    assert move.note_about("autograd graph").endswith(": loss, losses.")
    assert move.note_about("no longer shared").endswith(": deleted.")
    assert move.note_about("new shared memory").endswith(": in_shared_memory, shared_tail.")
    assert len(move.notes) == 3


@pytest.mark.parametrize(
    "claim",
    [
        "torch.rand(1, dtype=torch.float32).item() == next_torch and np.random.rand() == next_numpy",
        "torch.get_default_dtype() is torch.float64 and torch.get_num_threads() == 1",
        "backwards.base is grid and backwards.tolist() == [[8, 10], [4, 6], [0, 2]]",
        "grid[0, 1] = 50; broadcast[1, 1] == windows[1, 0] == tagged[0, 1] == 50 and np.shares_memory(bits, grid)",
        "not broadcast.flags.writeable and not constant.flags.writeable and bytes(constant) == b'abcd'",
        "permuted.strides == (32, 96, 8) and permuted_row.base is permuted and permuted_row[1, 0] == 16",
        "thawed[0] = 1; frozen[1] == 1 and not frozen.flags.writeable",
        "alone.resize(6); alone.flags.aligned and alone.tolist() == [0, 1, 2, 3, 0, 0]",
        "empty.shape == (0, 3) and scalar.shape == () and scalar == 7 and words.tolist() == ['a', 'b']",
        "last_date.base is dates and str(last_date[0]) == '2021-01-01'",
        "field[1] = 2; records.b[1] == 2 and records[1].b == 2",
        "masked_tail[0] = 9; masked.tolist() == [None, 9, 2, 3]",
        "object_tail[0] = 'x'; objects[2] == 'x' and objects[1] is objects and objects[0] == [1, 2]",
        "over_raw[0] = 7; raw[0] == 7",
        "type(tagged) is Tagged and tagged.unit == 'm'",
        "borrower += 1; lent.tolist() == [0, 0, 1, 1, 1, 1] and lent.flags.owndata",
        "left += 1; right.tolist() == [1, 1, 0, 0]",
        "borrowed += 1; lender.tolist() == [0, 1, 1, 1]",
        "column += 10; matrix.tolist() == labelled.tolist() == [[0, 11, 2], [3, 14, 5]]",
        "matrix.label == 'm' and type(labelled) is Labelled",
        "growing.resize_(1000)[:2].tolist() == [1, 1] and growing.data_ptr() % 64 == 0",
        "halves.dtype is torch.bfloat16 and halves.tolist() == [1, 1, 1] and conjugate.tolist() == [1 - 2j]",
        "nothing.shape == (0, 2) and shapeless.is_meta",
        "sparse.to_dense().tolist() == compressed.to_dense().tolist() == torch.eye(3).tolist()",
        "quantized.dequantize().tolist() == [1, 1]",
        "inferred.is_inference() and inferred_sparse.is_inference() and not matrix.is_inference()",
        "shared_tail += 1; in_shared_memory.is_shared() and in_shared_memory.tolist() == [1, 1, 2, 2]",
        "in_a_file += 7; in_a_file.is_shared() and open('tensor.bin', 'rb').read() == bytes([7, 7])",
        "hooked.sum().backward(); hooked.grad.item() == 3",
        "loss.item() == loss_value and not loss.requires_grad and losses[0] is loss",
        "model.layers[1].bias.grad.tolist() == grad_values and type(model.layers[1].bias) is torch.nn.Parameter",
        "all(a is b and a in optimizer.state for a, b in zip(optimizer.param_groups[0]['params'], model.parameters()))",
        "not model.predict(torch.eye(2).float()).requires_grad",
        "mapped[10] = 4; mapped.flush(); np.load('shared.npy')[10] == mapped_read_only[0] == mapped_tensor[10] == 4",
        "type(mapped) is np.memmap and mapped.filename.endswith('shared.npy') and not mapped_read_only.flags.writeable",
        "private[4] = 1; private[3] == 8 and not np.load('private.npy').any()",
        "deleted.sum() == 0 and len(deleted) == 5000",
    ],
)
def test_it_holds_in_the_new_process(move, claim):
    *statements, expression = claim.split("; ")
    assert move.value("; ".join([*statements, f"bool({expression})"])), claim


def test_training_goes_on(move):
    cell = """
    torch.set_default_dtype(torch.float32); bias = model.layers[1].bias; before = bias.tolist()
    train(); torch.set_default_dtype(torch.float64)
    bias.tolist() != before, optimizer.state[bias]["step"].item(), scheduler.last_epoch
    """
    assert move.value(cell) == (True, 2, 2)
