"""Uses the keelrl that is installed for this interpreter as a user would, a process at a time.

It runs on any system, and needs only the standard library. keelrl's warnings are errors and the
compiled kernels are required, unless --without-numba is given.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
KEELRL = Path(sysconfig.get_path("scripts"), "keelrl")
SECONDS_A_PROCESS = 600
SOLVED = 475  # CartPole-v1's own threshold


class CheckError(Exception):
    pass


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


class User:
    """Runs commands in the current folder, and keeps what they write in `scratch`."""

    def __init__(self, scratch: Path, numba_failure: str | None) -> None:
        self.scratch, self.numba_failure = scratch, numba_failure
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("KEELRL_")}
        if numba_failure is None:
            self.environment |= {
                "KEELRL_KERNELS": "numba",
                "PYTHONPATH": str(HERE / "strict"),
                "PYTHONWARNDEFAULTENCODING": "1",
            }

    def start(self, *command: object) -> subprocess.Popen[str]:
        return subprocess.Popen(
            list(map(str, command)),
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="ascii",
            errors="backslashreplace",
        )

    def run(self, *command: object, status: int = 0, uses_kernels: bool = True) -> str:
        """The command's standard output, once it has ended and warned as it should."""
        with self.start(*command) as process:
            try:
                output, errors = process.communicate(timeout=SECONDS_A_PROCESS)
            finally:
                process.kill()
        account = f"{process.args} ended with {process.returncode}:\n{output}{errors}"
        expect(process.returncode == status, account)
        if (reason := self.numba_failure) is not None:  # otherwise a warning has been an error
            warnings = [line for line in errors.splitlines() if "warning: " in line.lower()]
            expect(len(warnings) == uses_kernels, f"Expected {uses_kernels:d} warnings. {account}")
            expect(all(reason in line for line in warnings), f"Expected the real reason. {account}")
        return output

    def program(self, name: str, **options: bool) -> str:
        script = HERE / "programs" / f"{name}.py"
        return self.run(sys.executable, script, self.scratch / name, **options)


def strictness(user: User) -> str:
    """The other checks prove little if a warning would go unnoticed."""
    if user.numba_failure is not None:
        user.environment["KEELRL_KERNELS"] = "numba"
        code = "from keelrl.kernels import backend; backend()"
        try:
            user.run(sys.executable, "-c", code, status=1, uses_kernels=False)
        finally:
            del user.environment["KEELRL_KERNELS"]
        return "Numba really does not load"
    code = "import warnings; warnings.warn_explicit('', FutureWarning, '', 1, 'keelrl.nn')"
    user.run(sys.executable, "-c", code, status=1)
    return "warnings are errors"


def specs(user: User) -> str:
    user.program("specs", uses_kernels=False)
    return "imported without torch"


def ppo(user: User) -> str:
    out = user.scratch / "ppo"
    train = "train", "ppo", "CartPole-v1", "--stop-at-return", SOLVED, "--out", out, "--json"
    fallback = json.loads(user.run(KEELRL, *train))["fallback"]
    may_be_eager = user.numba_failure is not None or "needs torch" in (fallback or "")
    expect(fallback is None or may_be_eager, f"The updates ran eagerly. {fallback}")
    score = json.loads(user.run(KEELRL, "eval", out, "--json", uses_kernels=False))["mean_return"]
    expect(score >= SOLVED, f"It scored {score}, and CartPole is solved at {SOLVED}.")
    return f"CartPole scores {score:.0f}, {'eagerly' if fallback else 'captured'}"


def dqn(user: User) -> str:
    user.program("prioritized_dqn")
    return "trained with priorities"


def workers(user: User) -> str:
    starts = user.program("two_workers").count("The script has started.")
    expect(starts == 1, f"The script was run {starts} times.")
    return "two, with no main guard"


def resume(user: User) -> str:
    steps, killed, whole = 30_720, user.scratch / "killed", user.scratch / "whole"
    train = [sys.executable, "-m", "keelrl", "train", "ppo", "CartPole-v1", "--steps", steps]
    with user.start(*train, "--checkpoint-every", 512, "--out", killed) as process:
        deadline = time.monotonic() + SECONDS_A_PROCESS
        while process.poll() is None and time.monotonic() < deadline:
            if (killed / "policy.safetensors").exists():
                break
            time.sleep(0.005)
        process.kill()
        printed = "".join(process.communicate())
    saved = sorted((killed / "checkpoints").glob("step-*.safetensors"))
    expect(saved, f"No checkpoint was written:\n{printed}")
    at = int(saved[-1].stem.removeprefix("step-"))
    expect(at < steps, "The run finished before it could be killed.")

    output = user.run(KEELRL, "resume", killed)
    expect(f"Resuming from step {at:,}" in output, output)
    expect(f"Trained for {steps:,} steps" in output, output)
    if user.numba_failure is not None:  # Gymnasium's state cannot be saved
        return f"killed at step {at:,}"
    user.run(*train, "--out", whole)
    policies = {(run / "policy.safetensors").read_bytes() for run in (killed, whole)}
    expect(len(policies) == 1, "The resumed run's policy differs from an uninterrupted one's.")
    return f"killed at step {at:,}, and the same policy bit for bit"


def seeds(user: User) -> str:
    train = [KEELRL, "train", "ppo", "CartPole-v1", "--steps", 2048]
    together, alone = user.scratch / "seeds", user.scratch / "alone"
    user.run(*train, "--seeds", 0, 1, "--jobs", 1, "--out", together)
    user.run(*train, "--seed", 1, "--out", alone)
    policies = {(run / "policy.safetensors").read_bytes() for run in (together / "seed-1", alone)}
    expect(len(policies) == 1, "The second seed's policy differs from that of the same seed alone.")
    return "the second in its process equals that seed alone"


def doctor(user: User) -> str:
    status, kernels = (0, "numba") if user.numba_failure is None else (1, "numpy")
    user.run(KEELRL, "doctor", status=status, uses_kernels=False)
    report = json.loads(user.run(KEELRL, "doctor", "--json", status=status, uses_kernels=False))
    expect(report["kernels"] == kernels, f"The kernels are {report['kernels']}.")
    failed = [module for module in report["modules"] if not module["ok"]]
    for module in failed:
        expect(module["name"].startswith(("numba", "llvmlite")), f"It blames {module}.")
    expect(not failed or any(module["fix"] for module in failed), f"It has no fix for {failed}.")
    packages = {module["package"] for module in report["modules"] if module["ok"]}
    causes = sorted({f"{module['name']}: {module['cause']}" for module in failed})
    python = report["environment"].split(",")[0]
    return "; ".join([python, *sorted(filter(None, packages)), *causes])


def atari(user: User) -> str:
    train = [KEELRL, "train", "a2c", "ALE/SpaceInvaders-v5", "--num-envs", 4, "--steps", 100]
    result = json.loads(user.run(*train, "--out", user.scratch / "atari", "--json"))
    expect(result["updates"] == 5, f"Expected 100 / (4 * 5) updates: {result}")
    return "five A2C updates on Space Invaders"


USUAL = [strictness, specs, ppo, dqn, workers, resume, seeds, doctor]


def main() -> int:
    checks = {check.__name__: check for check in [*USUAL, atari]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=checks, help="default: all but atari, which needs its extra"
    )
    parser.add_argument(
        "--without-numba", metavar="REASON", help="expect one warning, with these words in it"
    )
    options = parser.parse_args()

    failures = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        user = User(Path(scratch), options.without_numba)
        for check in [checks[name] for name in options.only] if options.only else USUAL:
            started = time.monotonic()
            try:
                verdict, detail = "ok", check(user)
            except CheckError as error:
                verdict, detail = "FAIL", str(error)
                failures += 1
            line = f"{verdict:<5}{check.__name__:<11}{time.monotonic() - started:4.0f} s  {detail}"
            print(line.encode("ascii", "backslashreplace").decode(), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
