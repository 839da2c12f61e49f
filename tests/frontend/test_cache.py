"""The disk cache: what it saves, what distinguishes entries, and how its directory can fail."""

import contextlib
import dataclasses
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, record_graphs
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld.frontend import cache_keys, compilation
from spotweld.frontend.importer import importing
from spotweld.frontend.lowerings.registry import RULES, pointwise
from spotweld.runtime import cache, windows
from spotweld.torch_internals.ahead_of_time import compile_ahead_of_time


@pytest.fixture(autouse=True)
def cache_directory(fresh_compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def layer(x, weight):
    return F.gelu(x @ weight).softmax(-1) * torch.tensor(2.0)


def make_inputs(rows=5, **settings):
    return [torch.randn(rows, 4, **settings), torch.randn(4, 4, **settings)]


def needs_compilation(function=layer, *calls, **settings):
    """Returns whether `function` compiles anything after a reset, and checks each of `calls`."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend="spotweld", fullgraph=True, **settings)
    ahead_of_time = mock.patch.object(
        compilation, "compile_ahead_of_time", wraps=compile_ahead_of_time
    )
    with record_graphs() as graphs, ahead_of_time as traced:
        for args in calls or [make_inputs()]:
            assert_agrees(compiled, function, args)
    return bool(graphs) or traced.called


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_second_start_compiles_nothing(training, dynamic):
    calls = [make_inputs(rows, requires_grad=training) for rows in (5, 9 if dynamic else 5)]
    assert [needs_compilation(layer, *calls, dynamic=dynamic) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("is_hit", [False, True])
def test_cache_artifacts_carry_entries_to_another_machine(is_hit, tmp_path, monkeypatch):
    calls = [make_inputs(), make_inputs(requires_grad=True)]
    assert not is_hit or needs_compilation(layer, *calls)
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        assert needs_compilation(layer, *calls) is not is_hit
        artifacts, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "pytorch"))
    torch.compiler.load_cache_artifacts(artifacts)
    assert not needs_compilation(layer, *calls)


FUNCTIONS = {
    "mutation": lambda x, w: x.add_(w[0]).sum(),
    "a view of a modified input": lambda x, w: x.mul_(2)[1:],
    "dropout and sorting": lambda x, w: F.dropout(x, 0.5).sort().values,
    "control flow": lambda x, w: torch.cond(w.sum() > 0, torch.sin, torch.cos, (x,)),
    "checkpointing": lambda x, w: checkpoint(layer, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_kinds_of_graph_are_cached(name):
    args = make_inputs(requires_grad=name == "checkpointing")
    assert [needs_compilation(FUNCTIONS[name], args) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("function", [layer, FUNCTIONS["a view of a modified input"]])
def test_traces_are_cached(function):
    for expected in (1, 0):
        with record_graphs() as graphs:
            assert_agrees(spotweld.trace(function, *make_inputs()), function, make_inputs())
        assert len(graphs) == expected


def test_a_program_that_may_be_replayed_is_cached_apart():
    assert needs_compilation()
    assert [needs_compilation(mode="reduce-overhead") for _ in range(2)] == [True, False]


def test_a_loaded_training_graph_can_be_differentiated_twice_over():
    for _ in range(2):
        torch.compiler.reset()
        x, weight = make_inputs(requires_grad=True)
        loss = torch.compile(layer, backend="spotweld")(x, weight)[0, 0]
        first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        assert first[0].equal(second[0])


def test_guards_that_compiling_added_are_installed_on_loading(monkeypatch):
    def import_with_guard(module, *args, **settings):
        rows = module.graph.find_nodes(op="placeholder")[0].meta["val"]
        bool(rows % 2 == 0)
        return importing.import_graph(module, *args, **settings)

    monkeypatch.setattr("spotweld.frontend.compilation.import_graph", import_with_guard)
    assert needs_compilation(layer, make_inputs(6), dynamic=True)
    assert not needs_compilation(layer, make_inputs(6), make_inputs(8), dynamic=True)
    assert needs_compilation(layer, make_inputs(6), make_inputs(7), dynamic=True)


def test_a_new_process_loads_from_a_read_only_folder(cache_directory):
    program = """if True:
        import sys, torch
        from spotweld import pipeline
        if sys.argv[1] == "warm":
            pipeline.compile_graph = None
        for dynamic in (False, True):
            for training in (False, True):
                torch.compiler.reset()
                x = torch.linspace(0, 1, 7, requires_grad=training)
                y = torch.compile(lambda x: x.sin().sum(), backend="spotweld", dynamic=dynamic)(x)
                torch.testing.assert_close(y, x.sin().sum())
                if training:
                    torch.testing.assert_close(torch.autograd.grad(y, x)[0], x.cos())
        assert "torch._inductor.lowering" not in sys.modules"""
    command = [sys.executable, "-W", "error:Spotweld failed", "-c", program]
    subprocess.run([*command, "cold"], check=True)
    for path in [*cache_directory.iterdir(), cache_directory]:
        path.chmod(0o555)
    subprocess.run([*command, "warm"], check=True)
    cache_directory.chmod(0o700)


@contextlib.contextmanager
def use_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_whatever_changes_the_code_changes_the_key():
    args = x, weight = make_inputs()
    assert needs_compilation(layer, args) and not needs_compilation(layer, args)
    for changed_args in ([x.double(), weight.double()], [x, weight.t()], make_inputs(6)):
        assert needs_compilation(layer, changed_args)
    assert needs_compilation(layer, args, options={"library_ops": ["gelu"]})
    assert needs_compilation(lambda x, w: F.gelu(x @ w).softmax(-1) * torch.tensor(-2.0), args)
    older = dataclasses.replace(cache_keys.get_host_machine(), features=frozenset())
    for change in (
        torch.autocast("cpu"),
        use_default_dtype(torch.float64),
        mock.patch.object(cache_keys, "_SOURCE", "another release"),
        mock.patch.object(cache_keys, "get_host_machine", lambda: older),
        mock.patch.object(torch, "__version__", "99.0"),
    ):
        with change:
            assert needs_compilation(layer, args)


@contextlib.contextmanager
def flush_subnormals():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


STATES = [
    lambda: torch.autocast("cpu", torch.float16, enabled=False),
    lambda: torch.autocast("cpu", enabled=False, cache_enabled=False),
    flush_subnormals,
    lambda: torch._dynamo.config.patch(compiled_autograd=True),
    lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    lambda: torch._inductor.config.patch(emulate_precision_casts=True),
    lambda: torch.fx.experimental._config.patch(backed_size_oblivious=True),
    lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    lambda: torch.autograd.set_detect_anomaly(True),
    lambda: torch.device("meta"),
    torch.autograd.forward_ad.dual_level,
    lambda: mock.patch.dict(os.environ, TORCH_LINEAR_FLATTEN_3D="1"),
]


def test_the_key_has_all_global_state_but_what_cannot_matter():
    def compute_key():
        return cache_keys.compute_cache_key(module, [], None)

    module = torch.fx.symbolic_trace(lambda: ())
    keys = [compute_key()]
    for state in STATES:
        with state():
            keys.append(compute_key())
    assert len({None, *keys}) == len(STATES) + 2
    with mock.patch.dict(os.environ, TORCH_HOME="elsewhere"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(compute_key).result() == compute_key() == keys[0]
    with torch._functorch.config.patch(joint_custom_pass=lambda graph, _: graph):
        assert compute_key() is None
    with mock.patch.dict(RULES):
        pointwise("sin")(lambda x: x)
        assert compute_key() is None


def test_constants_do_not_keep_the_flushing_that_they_were_compiled_under():
    compiled = torch.compile(lambda x: (x + 1e-40).log(), backend="spotweld")
    with flush_subnormals():
        compiled(torch.zeros(1))
    assert compiled(torch.zeros(1)).isfinite()


@pytest.mark.parametrize("returns_view", [False, True])
def test_a_loaded_graph_has_unused_results_and_second_derivatives(returns_view):
    def function(x):
        return F.dropout(x + 1).tanh(), x.sqrt(), x[1:] if returns_view else None

    def compute_derivatives(run):
        torch.manual_seed(0)
        x = torch.linspace(-1, 1, 9, requires_grad=True)
        (slope,) = torch.autograd.grad(run(x * 2)[0].sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.sum(), x)

    # The second derivative is a separate graph, which each process compiles.
    for expected in (3, 1):
        torch.compiler.reset()
        with record_graphs() as graphs:
            actual = compute_derivatives(torch.compile(function, backend="spotweld"))
        torch.testing.assert_close(actual, compute_derivatives(function))
        assert len(graphs) == expected


def test_inputs_that_share_memory_have_an_entry_of_their_own():
    def function(a, b):
        return a.mul_(2) + b

    for start in (4, 2, 4, 2):
        torch.compiler.reset()
        compiled = torch.compile(function, backend="spotweld")
        for offset in (start, 1, 4):
            actual, expected = (
                f(memory[:4], memory[offset : offset + 4])
                for f, memory in [(compiled, torch.arange(8.0)), (function, torch.arange(8.0))]
            )
            assert actual.equal(expected)


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_code_that_no_key_describes_is_not_cached():
    opaque = torch.compiler.allow_in_graph(lambda x: x * 3)
    assert needs_compilation(lambda x, w: halve(x) + 1) and needs_compilation(
        lambda x, w: opaque(x) + 1
    )
    assert cache.get_total_bytes() == 0


def test_a_graph_that_failed_is_not_cached(monkeypatch):
    monkeypatch.setattr("spotweld.frontend.lowerings.registry.Rule.apply", None)
    with pytest.warns(spotweld.FallbackWarning):
        needs_compilation()
    assert cache.get_total_bytes() == 0


def test_ways_to_bypass_it(monkeypatch):
    assert needs_compilation() and needs_compilation(options={"verify": True})
    assert spotweld.explain(layer, *make_inputs()).kernels
    with torch.compiler.config.patch(force_disable_caches=True):
        assert needs_compilation()
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", "")
    assert needs_compilation() and needs_compilation()


DAMAGE = {
    "corrupt": lambda path, data: path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
    "truncated": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "empty": lambda path, data: path.write_bytes(b""),
    "writable by others": lambda path, data: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_one_recompile(cache_directory, damage):
    assert needs_compilation()
    [path] = cache_directory.iterdir()
    DAMAGE[damage](path, path.read_bytes())
    assert [needs_compilation(), needs_compilation()] == [True, False]


CURRENT_USER_SID, OTHER_USER_SID = "S-1-5-21-7-1001", "S-1-5-21-7-1002"
DEFAULT_ACL = f"(A;ID;FA;;;SY)(A;ID;FA;;;BA)(A;ID;FA;;;{CURRENT_USER_SID})"
SECURITY = {
    f"O:{CURRENT_USER_SID}D:AI{DEFAULT_ACL}": True,
    f"O:BAD:P{DEFAULT_ACL}(A;;0x1200a9;;;BU)(A;;FR;;;WD)(D;;FW;;;WD)": True,
    f"O:{OTHER_USER_SID}D:{DEFAULT_ACL}": False,
    f"O:{CURRENT_USER_SID}D:{DEFAULT_ACL}(A;ID;0x1301bf;;;AU)": False,
    f"O:{CURRENT_USER_SID}D:{DEFAULT_ACL}(A;;FRWD;;;{OTHER_USER_SID})": False,
    f"O:{CURRENT_USER_SID}D:NO_ACCESS_CONTROL": False,
    f"O:{CURRENT_USER_SID}": False,
}


def test_on_windows_an_entry_is_loaded_only_if_nobody_else_can_write_it(monkeypatch):
    cache.store("key", 1)
    monkeypatch.setattr(cache, "sys", mock.Mock(platform="win32"))
    with mock.patch.object(windows, "_get_current_user", side_effect=OSError):
        assert cache.load("key") is None
    monkeypatch.setattr(windows, "_get_current_user", lambda: CURRENT_USER_SID)
    for security, is_private in SECURITY.items():
        with mock.patch.object(windows, "_get_security_descriptor", return_value=security):
            assert (cache.load("key") == 1) == is_private, security


def test_an_entry_under_another_name_is_not_used(cache_directory):
    cache.store("one", 1)
    (cache_directory / "one.spotweld").rename(cache_directory / "two.spotweld")
    assert cache.load("two") is None


def test_a_folder_that_cannot_be_made_costs_a_recompile(cache_directory):
    cache_directory.write_text("a file is in the way")
    assert needs_compilation() and needs_compilation()


def test_a_read_only_file_system_is_still_read():
    assert needs_compilation()
    refuse = mock.Mock(side_effect=OSError(errno.EROFS, "read-only"))
    with mock.patch("os.utime", refuse), mock.patch("tempfile.mkstemp", refuse):
        assert not needs_compilation()
        assert needs_compilation(layer, make_inputs(6)) and needs_compilation(layer, make_inputs(6))


def test_a_full_disk_leaves_no_part_behind(cache_directory):
    def open_on_full_disk(descriptor, mode):
        os.write(descriptor, b"the start")
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "full")

    with mock.patch.object(cache, "open", open_on_full_disk, create=True):
        assert needs_compilation() and needs_compilation()
    assert not list(cache_directory.iterdir())


def test_a_reader_among_writers_sees_only_whole_entries(cache_directory):
    def write_and_read(value):
        cache.store("key", [value] * 20_000)
        return len(set(cache.load("key")))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(write_and_read, range(100))) == {1}
    assert len(list(cache_directory.iterdir())) == 1


def test_the_folder_is_private_and_bounded_and_can_be_cleared(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.store(key, bytes(1000))
        os.utime(cache_directory / f"{key}.spotweld", (age, age))
    cache.load("a")
    cache.store("d", bytes(1000))
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]
    assert cache.get_cache_directory() == cache_directory and 3000 < cache.get_total_bytes() <= 3500
    assert not any(
        path.stat().st_mode & 0o77 for path in [cache_directory, *cache_directory.iterdir()]
    )
    (cache_directory / "notes.txt").write_text("not an entry")
    cache.clear()
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]
