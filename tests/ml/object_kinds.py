"""The kinds of object in docs/what-survives.md: a cell that makes each, and one that uses it after the wake."""

from textwrap import dedent
from typing import NamedTuple


class Kind(NamedTuple):
    library: str
    what: str
    #: The variable whose fate the table reports.
    name: str
    make: str
    #: Fails unless `shows` is true of the restored object. None for a kind that is not expected back.
    use: str | None
    shows: str


KINDS: list[Kind] = []


def kind(library, what, name, make, use=None, shows=""):
    KINDS.append(Kind(library, what, name, dedent(make), use and dedent(use), shows))


#: `outside` is a folder that is not synced, and that the next box lacks.
PRELUDE = """
import copy, os, random, warnings
import numpy as np, pandas as pd, torch
from torch import nn

def tokens(count=8):
    ids = torch.randint(4, 32, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]

def llama():
    from transformers import LlamaConfig, LlamaForCausalLM
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, use_cache=False, **sizes))

def new_trainer(model):
    from transformers import Trainer, TrainingArguments
    options = dict(max_steps=2, per_device_train_batch_size=4, save_strategy="no", report_to=[], disable_tqdm=False)
    return Trainer(model, TrainingArguments("runs", use_cpu=True, bf16=True, **options), train_dataset=tokens())

def weights(model):
    return torch.cat([one.detach().flatten() for one in model.parameters()])

def dtype_inside(layer, run):
    seen = []
    with layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype)):
        run()
    return seen[0]

def one_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()

prompt = torch.tensor([[5, 6, 7]])
"""

kind(
    "Python",
    "function from a cell",
    "scaled",
    "factor = 2\ndef scaled(x): return factor * x",
    "factor = 3\nassert scaled(2) == 6",
    "sees the live globals",
)
kind(
    "Python",
    "class from a cell, and its instances",
    "point",
    """
    import dataclasses
    @dataclasses.dataclass
    class Point:
        x: int
    point = Point(1)
    """,
    "assert isinstance(point, Point) and point == Point(1)",
    "passes `isinstance`",
)
kind(
    "Python",
    "one list in two variables",
    "holder",
    "items = [1]; holder = {'items': items}",
    "assert holder['items'] is items",
    "is still one list",
)
kind(
    "Python",
    "large `bytearray`",
    "packet",
    "packet = bytearray(b'ab' * 50_000); packets = [packet]",
    "assert packets[0] is packet and packet == b'ab' * 50_000",
    "keeps its bytes and its identity",
)
kind(
    "Python",
    "weak reference",
    "weak",
    "import weakref\nstrong = Point(2); weak = weakref.ref(strong)",
    "assert weak() is strong",
    "points to the same object",
)
kind(
    "Python",
    "`pathlib.Path` in the folder",
    "notes",
    "from pathlib import Path\nnotes = Path('notes.txt').resolve(); notes.write_text('hi')",
    "assert notes.read_text() == 'hi'",
    "points into the new box's folder",
)
kind("Python", "generator", "squares", "squares = (n * n for n in range(9))")
kind("Python", "`threading.Lock`", "lock", "import threading\nlock = threading.Lock()")
kind("Python", "open file", "log", "log = open('log.txt', 'w')")
kind("Python", "socket", "channel", "import socket\nchannel = socket.socket()")
kind("Python", "`sqlite3` connection", "database", "import sqlite3\ndatabase = sqlite3.connect(':memory:')")
kind(
    "ipywidgets",
    "widget",
    "slider",
    "import ipywidgets\nslider, moves = ipywidgets.IntSlider(7), []\nslider.observe(moves.append, 'value')",
    "slider.value += 1\nassert [(move.old, move.new) for move in moves] == [(7, 8)]",
    "keeps its value and its callbacks, and works where it is on the page",
)
kind(
    "pandas",
    "`set_option`",
    "pd",
    "pd.set_option('display.max_columns', 3)",
    "assert pd.get_option('display.max_columns') == 3",
    "still holds",
)
kind(
    "pandas",
    "option that is a function, such as `float_format`",
    "pd",
    "pd.set_option('display.float_format', lambda number: f'~{number}')",
    "assert '~1.5' in repr(pd.Series([1.5]))",
    "still holds",
)
kind(
    "pandas",
    "registered accessor, and `progress_apply` from `tqdm.pandas()`",
    "Units",
    """
    @pd.api.extensions.register_series_accessor("units")
    class Units:
        def __init__(self, series): self.km = series / 1000
    import tqdm
    tqdm.tqdm.pandas(disable=True)
    """,
    "assert pd.Series([2000]).units.km[0] == 2 and pd.Series([-1]).progress_apply(abs)[0] == 1",
    "still work",
)
kind(
    "PyTorch",
    "`set_num_threads`, and a patch of `Tensor`",
    "torch",
    "torch.set_num_threads(3)\ntorch.Tensor.twice = lambda self: 2 * self",
    "assert torch.get_num_threads() == 3 and torch.ones(1).twice() == 2",
    "still hold",
)
kind(
    "scikit-learn",
    "`set_config`",
    "sklearn",
    "import sklearn\nsklearn.set_config(display='text')",
    "assert sklearn.get_config()['display'] == 'text'",
    "still holds",
)
kind(
    "PyTorch",
    "`set_printoptions`",
    "torch",
    "torch.set_printoptions(precision=2)",
    "assert repr(torch.tensor(1 / 3)) == 'tensor(0.33)'",
    "still holds",
)

kind(
    "NumPy",
    "array and its views",
    "column",
    "grid = np.zeros((300, 300)); column = grid[::-2, 1]; flipped = grid.T",
    "grid[299, 1] = 7\nassert column[0] == flipped[1, 299] == 7 and column.base is grid",
    "share memory",
)
kind(
    "NumPy",
    "small view of a large array that no variable holds",
    "corner",
    "corner = np.arange(1e6)[5:8]",
    "assert corner.tolist() == [5, 6, 7] and corner.base is None",
    "is an array of its own",
)
kind(
    "NumPy",
    "structured, masked and object arrays",
    "unusual",
    "unusual = np.ones(2, 'i4,M8[s]'), np.ma.array([1, 9], mask=[0, 1]), np.array([{}, 'a'])",
    "assert unusual[0]['f0'].sum() == 2 and unusual[1].sum() == 1 and unusual[2][0] == {}",
    "keep their values",
)
kind(
    "NumPy",
    "`memmap` of a file in the folder",
    "mapped",
    "mapped = np.memmap('mapped.bin', 'u1', 'w+', shape=4); mapped[0] = 1",
    "mapped[1] = 2; mapped.flush()\nassert open('mapped.bin', 'rb').read() == bytes([1, 2, 0, 0])",
    "writes to that file",
)
kind(
    "NumPy",
    "`memmap` of a file elsewhere",
    "far",
    "np.save(f'{outside}/far.npy', np.arange(9)); far = np.load(f'{outside}/far.npy', mmap_mode='r')",
    "assert isinstance(far, np.memmap) and far.sum() == 36",
    "maps a copy of the file",
)
kind(
    "NumPy",
    "`random.Generator`",
    "rng",
    "rng = np.random.default_rng(0); rng.random()",
    "assert rng.random() == np.random.default_rng(0).random(2)[1]",
    "goes on with its sequence",
)
kind(
    "SciPy",
    "sparse matrix",
    "csr",
    "import scipy.sparse\ncsr = scipy.sparse.eye(5000, format='csr')",
    "assert (csr @ np.ones(5000)).sum() == 5000",
    "multiplies",
)
kind(
    "pandas",
    "`DataFrame` with text, dates and categories",
    "frame",
    """
    frame = pd.DataFrame({'x': np.arange(6000.0), 'text': 'a', 'kind': pd.Categorical(['p', 'q'] * 3000)})
    frame['day'] = pd.date_range('2020-01-01', periods=6000)
    """,
    "assert frame.groupby('kind').x.min().tolist() == [0, 1] and frame.day.dt.year[0] == 2020",
    "groups and aggregates",
)
kind(
    "pandas",
    "slice of a `DataFrame`",
    "top",
    "top = frame.head()",
    "frame.iloc[0, 0] = -1\nassert top.x[0] == 0",
    "is not changed by a write to the frame",
)
kind(
    "Polars",
    "`DataFrame`",
    "polar",
    "import polars as pl\npolar = pl.DataFrame({'x': [1, 2, 3]})",
    "assert polar['x'].sum() == 6",
    "aggregates",
)
kind(
    "Polars",
    "`LazyFrame`",
    "plan",
    "plan = polar.lazy().filter(pl.col('x') > 1)",
    "assert plan.collect().height == 2",
    "collects",
)
kind(
    "Arrow",
    "`Table`",
    "table",
    "import pyarrow as pa\ntable = pa.table({'x': np.arange(9000), 'y': ['a'] * 9000})",
    "assert table.slice(8999).to_pylist() == [{'x': 8999, 'y': 'a'}]",
    "keeps its rows",
)
kind(
    "scikit-learn",
    "fitted `Pipeline` with a lambda",
    "pipeline",
    """
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    samples = np.arange(9.0)[:, None]
    pipeline = make_pipeline(FunctionTransformer(lambda x: x**2), LinearRegression()).fit(samples, samples[:, 0] ** 2)
    """,
    "assert np.allclose(pipeline.predict([[10]] * np.ones((1, 1))), 100)",
    "predicts",
)
kind(
    "scikit-learn",
    "fitted random forest",
    "forest",
    """
    from sklearn.ensemble import RandomForestRegressor
    forest = RandomForestRegressor(3).fit(samples, samples[:, 0]); guesses = forest.predict(samples)
    """,
    "assert (forest.predict(samples) == guesses).all()",
    "predicts the same",
)
kind(
    "Matplotlib",
    "`Figure`",
    "figure",
    "from matplotlib.figure import Figure\nfigure = Figure(); axes = figure.subplots(); axes.plot([1, 2])",
    "figure.savefig('figure.svg')\nassert figure.axes[0] is axes",
    "draws",
)

kind(
    "PyTorch",
    "model with its optimizer",
    "adam",
    """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
        def forward(self, x):
            return self.layer(x)
    net = Net(); adam = torch.optim.Adam(net.parameters()); one_step(net, adam)
    twin = copy.deepcopy((net, adam)); one_step(*twin)
    """,
    "one_step(net, adam)\nassert torch.equal(weights(net), weights(twin[0])) and isinstance(net, Net)",
    "takes the same next step",
)
kind(
    "PyTorch",
    "scheduler with a lambda",
    "schedule",
    """
    small = Net(); sgd = torch.optim.SGD(small.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(sgd, lambda n: 0.5**n)
    """,
    """
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        one_step(small, sgd); schedule.step()
    assert sgd.param_groups[0]['lr'] == 0.5
    """,
    "drives the same optimizer",
)
kind(
    "PyTorch",
    "`GradScaler`",
    "scaler",
    """
    scaler = torch.amp.GradScaler('cpu', init_scale=4.0, growth_interval=2)
    def scaled_step():
        scaler.scale(small.layer.bias.sum()).backward(); scaler.step(sgd_of_scaler); scaler.update()
    sgd_of_scaler = torch.optim.SGD([small.layer.bias], lr=0.0); scaled_step()
    """,
    "scaled_step()\nassert scaler.get_scale() == 8",
    "grows its scale on time",
)
kind(
    "PyTorch",
    "views of one tensor",
    "row",
    "block = torch.zeros(40, 40); row = block.T[3]",
    "block[1, 3] = 5\nassert row[1] == 5",
    "share memory",
)
kind(
    "PyTorch",
    "tensor from `from_numpy`",
    "borrowed",
    "lender = np.zeros(9); borrowed = torch.from_numpy(lender[2:])",
    "lender[2] = 4\nassert borrowed[0] == 4",
    "shares memory with the array",
)
kind(
    "PyTorch",
    "tensor with a gradient",
    "leaf",
    "leaf = torch.ones(2, requires_grad=True); (3 * leaf).sum().backward()",
    "leaf.sum().backward()\nassert leaf.grad.tolist() == [4, 4]",
    "goes on accumulating",
)
kind(
    "PyTorch",
    "result with a graph, such as `loss`",
    "loss",
    "loss = (2 * leaf).sum()",
    "assert repr(loss) == 'tensor(4., grad_fn=<SumBackward0>)'\n"
    "__import__('unittest').TestCase().assertRaisesRegex(RuntimeError, 'did not come along', loss.backward)",
    "keeps its value; [its graph](#autograd-graphs) is **not saved**, and named",
)
kind(
    "PyTorch",
    "`add_safe_globals`, `hub.set_dir`, `enable_flash_sdp`",
    "Allowed",
    "class Allowed: pass\n"
    "torch.serialization.add_safe_globals([Allowed]); torch.hub.set_dir('hub')\n"
    "torch.backends.cuda.enable_flash_sdp(False)",
    "assert Allowed in torch.serialization.get_safe_globals() and torch.hub.get_dir() == 'hub'\n"
    "assert not torch.backends.cuda.flash_sdp_enabled()",
    "still hold",
)
kind(
    "PyTorch",
    "tensor with a `register_hook` hook",
    "hooked",
    "hooked = torch.ones(1, requires_grad=True); hooked.register_hook(lambda grad: 2 * grad);",
    "hooked.sum().backward()\nassert hooked.grad == 2",
    "calls the hook",
)
kind(
    "PyTorch",
    "module with a forward hook",
    "watched",
    "watched = Net(); outputs = []; handle = watched.register_forward_hook(lambda *call: outputs.append(1))",
    "watched(torch.ones(4)); handle.remove(); watched(torch.ones(4))\nassert outputs == [1]",
    "calls the hook until it is removed",
)
kind(
    "PyTorch",
    "bfloat16, sparse and meta tensors",
    "special",
    "special = torch.ones(3).bfloat16(), torch.eye(3).to_sparse(), torch.empty(10**9, device='meta')",
    "assert special[0].dtype == torch.bfloat16 and special[1].to_dense().trace() == 3 and special[2].is_meta",
    "keep their type and layout",
)
kind(
    "PyTorch",
    "`Generator`",
    "seeded",
    "seeded = torch.Generator().manual_seed(1); torch.rand(1, generator=seeded)",
    "assert torch.rand(1, generator=seeded) == torch.rand(2, generator=torch.Generator().manual_seed(1))[1]",
    "goes on with its sequence",
)
kind(
    "PyTorch",
    "`DataLoader`",
    "loader",
    """
    from torch.utils.data import DataLoader, TensorDataset
    loader = DataLoader(TensorDataset(torch.arange(8.0).repeat(4, 1).T), batch_size=4, shuffle=True)
    """,
    "assert sum(batch.sum() for (batch,) in loader) == 112",
    "yields its batches",
)
kind("PyTorch", "iterator over a `DataLoader`", "batches", "batches = iter(loader)")
kind(
    "PyTorch",
    "module from `torch.compile`",
    "compiled",
    "plain = Net(); compiled = torch.compile(plain, backend='eager'); compiled(torch.ones(4))",
    "assert compiled._orig_mod is plain and torch.equal(compiled(torch.ones(4)), plain(torch.ones(4)))",
    "compiles again at its first call",
)
kind(
    "PyTorch",
    "function from `torch.compile`",
    "fused",
    "fused = torch.compile(lambda x: x.sin() + 1, backend='eager'); fused(torch.ones(1))",
    "assert fused(torch.zeros(1)) == 1",
    "compiles again at its first call",
)
kind("PyTorch", "module from `torch.jit.trace`", "traced", "traced = torch.jit.trace(nn.ReLU(), torch.ones(1))")

kind(
    "Transformers",
    "model with tied weights",
    "language",
    "language = llama().eval(); said = language.generate(prompt, max_new_tokens=3)",
    """
    assert torch.equal(language.generate(prompt, max_new_tokens=3), said)
    assert language.lm_head.weight is language.model.embed_tokens.weight
    """,
    "generates the same, and is still tied",
)
kind(
    "Transformers",
    "tokenizer",
    "tokenizer",
    """
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({'?': 0, 'a': 1, 'b': 2}, unk_token='?'))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    """,
    "assert tokenizer('b a c')['input_ids'] == [2, 1, 0]",
    "tokenizes",
)
kind(
    "Transformers",
    "`Trainer` before `train()`",
    "untrained",
    "untrained = new_trainer(llama())",
    "assert untrained.train().global_step == 2",
    "trains",
)
kind(
    "Transformers",
    "`Trainer` after `train()` with `bf16=True`",
    "trainer",
    """
    tuned = llama(); trainer = new_trainer(tuned); trainer.train(); predicted = trainer.predict(tokens()).predictions
    assert 'NotebookProgressCallback' in trainer.callback_handler.callback_list
    """,
    """
    assert (trainer.predict(tokens()).predictions == predicted).all()
    before = weights(tuned)
    assert dtype_inside(tuned.lm_head, trainer.train) == torch.bfloat16 and not torch.equal(weights(tuned), before)
    """,
    "predicts the same, and trains on in bfloat16",
)
kind(
    "PEFT",
    "LoRA model",
    "adapted",
    """
    from peft import LoraConfig, get_peft_model
    frozen = llama().eval()
    adapted = get_peft_model(frozen, LoraConfig(r=2, target_modules=['q_proj'], init_lora_weights=False))
    logits = adapted(prompt).logits
    """,
    """
    assert torch.equal(adapted(prompt).logits, logits) and adapted.get_base_model() is frozen
    assert all(one.requires_grad == ('lora' in name) for name, one in adapted.named_parameters())
    """,
    "gives the same logits, with its base still frozen",
)
kind(
    "Accelerate",
    "`Accelerator`, with a model, optimizer and loader prepared for mixed precision",
    "accelerator",
    """
    from accelerate import Accelerator
    accelerator = Accelerator(mixed_precision='bf16', cpu=True); fast = Net()
    fast, fast_sgd, fast_loader = accelerator.prepare(fast, torch.optim.SGD(fast.parameters(), lr=0.01), loader)
    def fast_epoch():
        for (batch,) in fast_loader:
            accelerator.backward(fast(batch).sum()); fast_sgd.step(); fast_sgd.zero_grad()
    fast_epoch()
    """,
    """
    before = weights(fast)
    assert dtype_inside(fast.layer, fast_epoch) == torch.bfloat16 and not torch.equal(weights(fast), before)
    assert fast(torch.ones(4)).dtype == torch.float32
    assert dtype_inside(fast.layer, lambda: accelerator.unwrap_model(fast, False)(torch.ones(4))) == torch.float32
    """,
    "train on in bfloat16, and unwrap",
)
kind(
    "Datasets",
    "`Dataset` in memory",
    "rows",
    "import datasets\nrows = datasets.Dataset.from_dict({'n': range(9)})",
    "assert rows[8] == {'n': 8}",
    "keeps its rows",
)
kind(
    "Datasets",
    "memory-mapped `Dataset` from a cache that the next box lacks",
    "cached",
    """
    rows.save_to_disk(f'{outside}/rows')
    cached = datasets.load_from_disk(f'{outside}/rows').filter(lambda row: row['n'] % 2)
    assert cached.cache_files
    """,
    "assert list(cached.map(lambda row: {'m': 2 * row['n']})['m']) == [2, 6, 10, 14] and cached.cache_files",
    "maps a copy of its files",
)
kind(
    "Lightning",
    "`LightningModule` and its `Trainer` after `fit()`",
    "fitter",
    """
    import lightning
    class Lit(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()
        def training_step(self, batch):
            return self.net(batch[0]).square().mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)
    lit = Lit(); fitter = lightning.Trainer(max_epochs=1, accelerator='cpu', enable_checkpointing=False, logger=False)
    fitter.fit(lit, loader)
    """,
    """
    before = weights(lit); fitter.fit_loop.max_epochs = 2; fitter.fit(lit, loader)
    assert fitter.global_step == 4 and not torch.equal(weights(lit), before)
    """,
    "fit one more epoch",
)
