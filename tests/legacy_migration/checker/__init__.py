import pytest

pytest.register_assert_rewrite("tests.legacy_migration.checker.marks")
