import pytest

from lockstep import compat


class Base:
    @staticmethod
    def answer():
        return "base"


class Child(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Child, Child()], ids=["static", "inherited", "instance"])
def test_a_replaced_function_is_put_back_as_it_was_even_after_an_error(owner):
    before = dict(vars(owner))
    with pytest.raises(KeyError), compat.replaced(owner, "answer", lambda: "replaced"):
        assert owner.answer() == "replaced"
        raise KeyError
    assert dict(vars(owner)) == before
    assert Child().answer() == "base"


def test_a_name_that_a_library_has_dropped_is_not_replaced_silently():
    with pytest.raises(AttributeError, match="gone"), compat.replaced(Base, "gone", print):
        pass
