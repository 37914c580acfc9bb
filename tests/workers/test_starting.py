"""Workers start from any kind of program, and never run it again."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from processes import ROOT, environment, output_of, python
from toys import Counter

import keelrl

# No main guard, a class of its own, and an id whose code would import torch if it were unpacked.
PROGRAM = """
import sys, types, gymnasium, keelrl
print("started")
sys.modules["torch"] = torch = types.ModuleType("torch")
gymnasium.register("Unused-v0", lambda: torch)

class Probe(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, label=1):
        self.label = label
    def reset(self, *, seed=None, options=None):
        return [self.label, "torch" in sys.modules], {}

gymnasium.register("Mine-v0", "__main__:Probe", kwargs={"label": 3})
for source in SOURCES:
    with keelrl.make_env(eval(source), workers=1) as env:
        print(*env.reset()[0].astype(int))
"""
EVERY_KIND = [
    "Probe",
    "lambda: Probe(2)",
    "'Mine-v0'",
    "lambda: gymnasium.make('Mine-v0', label=4, disable_env_checker=True)",
]


def program(*sources):
    return PROGRAM.replace("SOURCES", repr(sources))


def test_from_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "scripts").mkdir()
    (script := tmp_path / "scripts" / "my script.py").write_text(program(*EVERY_KIND))
    (tmp_path / "pickle.py").write_text("raise SystemExit('the working folder was imported from')")
    lines = output_of(script, cwd=tmp_path).splitlines()
    assert lines == ["started", "1 0", "2 0", "3 0", "4 0"]


def test_from_python_c():
    assert output_of("-c", program("Probe")).splitlines() == ["started", "1 0"]


def test_a_traceback_shows_the_scripts_own_line_even_with_no_standard_input(tmp_path):
    # Under Wine, the libraries' own imports need it open.
    failing = "import gymnasium, os; os.close(0)" + program("Probe")
    (script := tmp_path / "failing.py").write_text(failing.replace("= label", "= label['arm']"))
    remote = python(script).stderr.partition("WorkerError: ")[2]
    assert f"at {script}, line " in remote
    assert "self.label = label['arm']" in remote


@pytest.mark.slow
def test_from_a_notebook(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(program(*EVERY_KIND))])
    sockets = [f"--KernelManager.ip={tmp_path / 'k'}", "--KernelManager.transport=ipc"]
    from traitlets.config import KVArgParseConfigLoader

    config = KVArgParseConfigLoader(sockets if sys.platform != "win32" else []).load_config()
    nbclient.NotebookClient(notebook, config=config).execute()
    printed = "".join(out.text for out in notebook.cells[0].outputs if out.name == "stdout")
    assert printed.splitlines() == ["started", "1 0", "2 0", "3 0", "4 0"]


HOST = r"""
#include <Python.h>
int main(int argc, char **argv) {
    if (argc != 2) { puts("usage: host CODE"); return 2; }
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.parse_argv = 0;
    PyConfig_SetBytesArgv(&config, 1, argv);
    Py_InitializeFromConfig(&config);
    int failed = PyRun_SimpleString(argv[1]);
    return Py_FinalizeEx() || failed;
}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_from_a_program_that_embeds_python(tmp_path):
    setting = sysconfig.get_config_var
    shared = Path(setting("LIBDIR"), f"libpython{setting('LDVERSION')}.so")
    if not (Path(setting("INCLUDEPY"), "Python.h").exists() and shared.exists()):
        pytest.skip("needs Python's headers and shared library")
    (tmp_path / "host.c").write_text(HOST)
    library = f"-L{setting('LIBDIR')}", f"-Wl,-rpath,{setting('LIBDIR')}"
    flags = f"-I{setting('INCLUDEPY')}", *library, f"-lpython{setting('LDVERSION')}"
    subprocess.run(["cc", "host.c", "-o", "host", *flags], cwd=tmp_path, check=True)

    code = f"import sys; sys.path[:] = {sys.path}; print(sys.executable)\n" + program("Probe")
    variables = environment(PYTHONHOME=sys.base_prefix, PATH="", PYTHONPATH=ROOT / "src")
    output = subprocess.check_output([tmp_path / "host", code], env=variables, text=True)
    assert output.splitlines() == [str(tmp_path / "host"), "started", "1 0"]


def test_a_program_with_no_interpreter_is_told_how_to_name_one(monkeypatch, tmp_path):
    real = sys.executable
    for name in ("executable", "exec_prefix", "base_exec_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: None)
    with monkeypatch.context() as patch:  # on Windows a worker may need PATH for its libraries
        patch.setenv("PATH", "")
        with pytest.raises(FileNotFoundError, match="Set KEELRL_PYTHON"):
            keelrl.make_env(Counter, workers=1)
    monkeypatch.setenv("KEELRL_PYTHON", real)
    with keelrl.make_env(Counter, workers=1) as env:
        assert env.reset().tolist() == [[0]]
