"""Starting programs, held to what the real loader does."""

import signal
import subprocess
import sys

import pytest
from doctor.building import Site, calling, defining, run, set_machine, tool

from keelrl.doctor import diagnose
from keelrl.libtorch._locate import locate


@pytest.fixture
def ours(miniature, tmp_path, monkeypatch):
    monkeypatch.setenv("LIBTORCH", str(tmp_path / "the user's é $HOME"))
    return miniature(tmp_path / "the user's é $HOME")


def build(root, *options, calls=("aoti_torch_answer",)):
    """A program that exits with what it calls, and by default has no rpath."""
    source = calling(*calls) + "int main(void) { return caller(); }"
    run(
        tool("gcc"),
        "-xc",
        "-",
        f"-L{root}/lib",
        "-ltorch_cpu",
        *options,
        "-o",
        "app",
        source=source,
    )
    return "./app"


def plainly(program):
    return subprocess.run([program], capture_output=True, check=False).returncode


def test_on_any_system_the_installed_torch_comes_first_and_the_status_is_passed_on(libtorch):
    variable = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")
    code = "import os, sys; print(ascii(os.getenv(sys.argv[1]).split(os.pathsep)[0])); exit(42)"
    status, out, _ = libtorch("run", "--", sys.executable, "-c", code, variable)
    assert (status, out.strip()) == (42, ascii(str(locate(None).runtime_dir)))


def test_a_program_without_an_rpath_runs_and_its_status_is_passed_on(ours, libtorch):
    assert plainly(build(ours)) == 127
    assert libtorch("run", "--", "./app") == (42, "", "")


def test_doctor_points_a_program_to_libtorch_before_pythons_torch(ours):
    (module,) = diagnose(build(ours)).modules
    assert module.cause == "not-on-search-path"
    assert run("sh", "-c", f"{module.fix}; ./app; echo $?") == "42\n"


@pytest.mark.parametrize("before", [None, "", "/one:/two"])
def test_arguments_and_the_rest_of_the_path_are_untouched(before, ours, libtorch, monkeypatch):
    if before is not None:
        monkeypatch.setenv("LD_LIBRARY_PATH", before)
    script = 'printf "%s\\n" "$LD_LIBRARY_PATH" "$@"'
    arguments = ["--libtorch", "--", "--help", "a b", "$x", ""]
    done = libtorch("run", "--", "sh", "-c", script, "sh", *arguments)
    assert done.out.splitlines() == [f"{ours}/lib" + (f":{before}" if before else ""), *arguments]


@pytest.mark.parametrize(
    ("variable", "part"), [("LD_LIBRARY_PATH", ""), ("LD_PRELOAD", "*_cpu.so")]
)
def test_the_warning_of_a_second_copy_agrees_with_the_loader(
    variable, part, ours, miniature, libtorch, tmp_path, monkeypatch
):
    program = build(ours, f"-Wl,--enable-new-dtags,-rpath,{ours}/lib")
    stray = miniature(tmp_path / "stray", answer=7) / "lib"
    assert (plainly(program), libtorch("info", "--json").json["warnings"]) == (42, [])
    monkeypatch.setenv(variable, str(next(stray.glob(part)) if part else stray))
    assert plainly(program) == 7
    assert f"is another copy, and would be loaded instead, from {variable}" in libtorch("info").err
    status, _, err = libtorch("run", "--", program)
    assert (status, "another copy" in err) == ((7, True) if part else (42, False))


@pytest.mark.parametrize("stray_is", ["behind", "for another machine", "a link"])
def test_a_copy_that_would_not_win_is_not_warned_of(
    stray_is, ours, miniature, libtorch, tmp_path, monkeypatch
):
    program = build(ours, f"-Wl,--enable-new-dtags,-rpath,{ours}/lib")
    stray = miniature(tmp_path / "stray", answer=7) / "lib"
    for library in list(stray.iterdir()):
        if stray_is == "for another machine":
            set_machine(library, "linux")
        if stray_is == "a link":
            library.unlink()
            library.symlink_to(ours / "lib" / library.name)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{ours}/lib:" * (stray_is == "behind") + str(stray))
    assert (plainly(program), libtorch("info", "--json").json["warnings"]) == (42, [])


@pytest.mark.parametrize("origin", ["$ORIGIN", "{}"])
def test_a_program_that_was_linked_to_another_copy(origin, ours, miniature, libtorch, tmp_path):
    other = miniature(tmp_path / "other", answer=7)
    program = build(other, f"-Wl,--enable-new-dtags,-rpath,{origin.format(tmp_path)}/other/lib")
    status, _, err = libtorch("run", "--", program)
    assert (status, f"app was linked to the libtorch in {other}/lib," in err) == (42, True)
    assert libtorch("run", "--libtorch", other, "--", program) == (7, "", "")


def test_doctor_explains_a_library_that_is_nowhere(ours, libtorch, tmp_path):
    site = Site("linux", tmp_path / "gone", tmp_path / "scratch")
    gone = site.library(site.path, "gone", defining("help"))
    program = build(ours, f"-L{site.path}", "-lgone", calls=["aoti_torch_answer", "help"])
    gone.unlink()
    status, out, err = libtorch("run", "--", program)
    assert (status, out) == (127, "")
    assert err.index("cannot open shared object file") < err.index("keelrl doctor says")
    assert "(dependency-absent)\n      app needs libgone.so" in err


@pytest.mark.slow
def test_doctor_sees_the_libtorch_that_the_program_got(ours, libtorch, tmp_path):
    program = build(ours)
    Site("linux", ours, tmp_path / "scratch").library(ours / "lib", "torch_cpu", defining("other"))
    status, _, err = libtorch("run", "--", program)
    assert (status, "(torch-version)" in err, "  aoti_torch_answer\n" in err) == (127, True, True)
    assert f"than {ours}/lib/libtorch_cpu.so" in " ".join(err.split())


@pytest.mark.slow
def test_a_sound_program_that_exits_as_a_loader_would_is_left_alone(miniature, libtorch, tmp_path):
    root = miniature(tmp_path / "libtorch", answer=127)
    assert libtorch("run", "--libtorch", root, "--", build(root)) == (127, "", "")


def test_a_script_that_fails_is_not_examined(ours, libtorch, tmp_path):
    (tmp_path / "script").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "script").chmod(0o755)
    assert libtorch("run", "./script") == (127, "", "")


def test_a_program_and_a_libtorch_for_different_machines(ours, libtorch):
    program = build(ours)
    set_machine(ours / "lib/libtorch_cpu.so", "linux")
    status, _, err = libtorch("run", "--", program)
    assert (status, err.count("\n")) == (1, 1)
    assert f"but the libtorch at {ours} is for Linux s390" in err


def test_a_libtorch_for_another_system(miniature, libtorch, tmp_path):
    done = libtorch("run", "--libtorch", miniature(tmp_path / "mac", "macos"), "--", "echo", "ran")
    assert (done.status, done.out, "built for macOS arm64, but" in done.err) == (1, "", True)


def test_a_folder_that_the_variable_cannot_hold(miniature, libtorch, tmp_path):
    root = miniature(tmp_path / "a;b")
    status, _, err = libtorch(
        "run", "--libtorch", root, "--", build(root, f"-Wl,-rpath,{root}/lib")
    )
    assert (status, "holds ';', so it cannot be put on LD_LIBRARY_PATH" in err) == (42, True)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("absent", 2, "There is no program absent"),
        ("orphan", 2, "write ./orphan"),
        ("my notes", 2, "is not executable. Give a program, or run: chmod +x 'my notes'"),
        ("./orphan", 1, "whose interpreter is installed"),
    ],
)
def test_a_program_that_cannot_start(name, status, message, ours, libtorch, tmp_path):
    (tmp_path / "my notes").touch()
    (tmp_path / "orphan").write_text("#!/no/such/shell\n")
    (tmp_path / "orphan").chmod(0o755)
    done = libtorch("run", "--", name)
    assert (done.status, done.err.count("\n"), message in done.err) == (status, 1, True)


def test_a_signal_gives_the_status_that_a_shell_would(ours, libtorch):
    assert libtorch("run", "--", "sh", "-c", "kill -KILL $$") == (137, "", "")


@pytest.mark.slow
def test_a_request_to_stop_reaches_the_program(ours):
    script = "trap 'exit 9' TERM; echo ready; while kill -0 $PPID; do sleep 0.05; done"
    command = [sys.executable, "-m", "keelrl", "libtorch", "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as keelrl:
        assert keelrl.stdout.readline() == b"ready\n"
        keelrl.send_signal(signal.SIGTERM)
        assert keelrl.wait(60) == 9
