from types import ModuleType

import pytest

from paddle_ucx._util import patching


class Base:
    def method(self, number):
        return self, number

    @classmethod
    def class_method(cls, number):
        return cls, number

    @staticmethod
    def static_method(number):
        return None, number


class Derived(Base):
    def __setattr__(self, name, value):
        raise AttributeError(name)


def doubling(original, number):
    return original(2 * number)


@pytest.mark.parametrize("name", ["method", "class_method", "static_method"])
@pytest.mark.parametrize("level", ["object", "class", "base class"])
def test_a_wrapper_gets_the_bound_original_and_leaves_no_trace(level, name):
    instance = Derived()
    owner = {"object": instance, "class": Derived, "base class": Base}[level]
    receiver = {"method": instance, "class_method": Derived, "static_method": None}[name]
    before = dict(vars(owner))
    with patching.wrapped(owner, **{name: doubling}):
        assert getattr(instance, name)(3) == (receiver, 6)
    assert vars(owner) == before


def test_a_replacement_is_undone_after_an_error():
    module = ModuleType("module")
    patching.replace(module, present=1)
    with pytest.raises(KeyError, match="2, 3"), patching.replaced(module, present=2, absent=3):
        raise KeyError(f"{module.present}, {module.absent}")
    assert (module.present, hasattr(module, "absent")) == (1, False)
