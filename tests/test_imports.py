import pytest
from processes import output_of

import keelrl

HEAVY = ("torch", "numba", "gymnasium", "numpy")


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("import keelrl", []),
        ("from keelrl.cli import main; main(['--help'])", []),
        ("from keelrl.specs import Box; Box(0, 1).sample()", ["numpy"]),
        ("from keelrl.returns import gae", ["numpy"]),
        ("from keelrl.replay import ReplayBuffer", ["numpy"]),
        ("from keelrl import make_env", ["gymnasium", "numpy"]),
        ("import keelrl; keelrl.make_env('CartPole-v1').reset()", ["numba", "gymnasium", "numpy"]),
    ],
)
def test_an_import_loads_only_what_it_needs(code, allowed):
    report = f"import sys; print([name for name in {HEAVY} if name in sys.modules])"
    assert output_of("-c", f"{code}; {report}").splitlines()[-1] == str(allowed)


def test_every_public_name_exists():
    for name in keelrl.__all__:
        assert getattr(keelrl, name).__name__ == name
    assert not hasattr(keelrl, "trian")


def test_a_public_module_needs_no_import_of_its_own():
    code = "import keelrl; print(keelrl.errors.EnvError.__name__, hasattr(keelrl, 'absent'))"
    assert output_of("-c", code).split() == ["EnvError", "False"]
