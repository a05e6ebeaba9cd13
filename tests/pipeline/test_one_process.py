"""What needs no second rank. Fleet is set up once in a process, so the cases have their own."""

from tests.processes import ROOT, python


def test_models_in_one_process():
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests" / "pipeline" / "model_cases.py")
