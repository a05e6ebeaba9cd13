"""Whether code exports a model for inference."""

import ast

from legacy_migration.checker.analysis.index import ProjectIndex
from legacy_migration.checker.parsers.python_code import PythonCode
from legacy_migration.checker.parsers.python_names import keywords_of

_EXPORTERS = (
    *(f"paddle.{module}.save" for module in ("jit", "jit.api", "static", "static.io")),
    *(f"paddle.{module}.save_inference_model" for module in ("static", "static.io", "fluid.io")),
    "paddle.distributed.fleet.save_inference_model",
)
_WORDS = "jit.save", "jit import", "static.save", "static import", "save_inference_model", "paddle.Model"


def exports(code: PythonCode) -> bool:
    saves = code.calls("paddle.Model().save")
    training = (value for call in saves for value in (*call.args[1:2], keywords_of(call).get("training")))
    is_off = (isinstance(value, ast.Constant) and not value.value for value in training)
    return bool(code.calls(*_EXPORTERS)) or any(is_off)


def project_exports(index: ProjectIndex) -> bool:
    """The shortest files are parsed first, since one is enough."""
    texts = index.python_texts
    paths = (path for path in sorted(texts, key=lambda path: len(texts[path])) if "save" in texts[path])
    codes = (index.parse_file(path).code for path in paths if any(word in texts[path] for word in _WORDS))
    return index.files.is_too_large or any(code and exports(code) for code in codes)
