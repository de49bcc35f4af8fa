import sys
import types

import pytest

from cachekit import CachekitError, PassThrough, Refused, SeamMismatch, Seams


class Target:
    def method(self, value, scale=1):
        return value * scale

    @staticmethod
    def static(value):
        return value

    @classmethod
    def on_class(cls, value):
        return cls, value


def test_seams_wrap_each_kind_of_method_and_undo_it():
    before = dict(vars(Target))
    seams = Seams()
    seams.wrap(Target, "method", lambda original, self, value, **k: original(self, value + 1, **k))
    seams.wrap(Target, "static", lambda original, value: original(value + 1))
    seams.wrap(Target, "on_class", lambda original, cls, value: original(cls, value + 1))
    kept = Target.static
    assert (Target().method(1, scale=3), Target.static(1), Target.on_class(1)) == (
        6,
        2,
        (Target, 2),
    )
    seams.undo()
    assert dict(vars(Target)) == before
    assert kept(1) == 1


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("gone", lambda original: None),
        ("method", lambda original, self, value: None),
        ("method", lambda original, self, number, *args: None),
    ],
)
def test_a_seam_that_does_not_fit_is_refused(name, wrapper):
    with pytest.raises(SeamMismatch, match=name):
        Seams().wrap(Target, name, wrapper)


def test_a_wrapper_that_fails_by_itself_does_not_fail_the_call():
    failures = []
    seams = Seams(failures.append)
    seams.wrap(Target, "static", lambda original, value: original(value).renamed_field)
    seams.wrap(Target, "method", lambda original, *arguments: original(*arguments))
    try:
        assert Target.static(1) == 1
        with pytest.raises(TypeError):
            Target().method(None)  # The target's own error is the caller's.
    finally:
        seams.undo()
    assert [type(failure) for failure in failures] == [AttributeError]


@pytest.fixture
def upstream(monkeypatch):
    """A package whose function `build` counts its calls."""
    module = types.ModuleType("upstream")
    module.calls = []

    def build(source):
        module.calls.append(source)
        if source == "bad":
            raise SyntaxError(source)
        return f"built {source}"

    module.build = build
    monkeypatch.setitem(sys.modules, "upstream", module)
    return module


@pytest.mark.parametrize("error", [KeyError("a field"), Refused("no"), CachekitError("no")])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_target_runs_once_wherever_its_wrapper_fails(upstream, when, error):
    def wrapper(original, source):
        if when == "after":
            original(source)
        raise error

    failures = []
    Seams(failures.append).wrap(upstream, "build", wrapper)
    assert upstream.build("a") == "built a"
    assert (upstream.calls, failures) == (["a"], [error])


def test_the_targets_error_survives_a_wrapper_that_fails_to_handle_it(upstream):
    def wrapper(original, source):
        try:
            return original(source)
        except SyntaxError as error:
            return error.renamed_field

    failures = []
    Seams(failures.append).wrap(upstream, "build", wrapper)
    with pytest.raises(SyntaxError):
        upstream.build("bad")
    assert upstream.calls == ["bad"] and [type(failure) for failure in failures] == [AttributeError]


def test_the_result_of_a_probe_is_never_taken_for_the_answer(upstream):
    Seams().wrap(upstream, "build", lambda original, source: original.__wrapped__("probe").size)
    assert upstream.build("a") == "built a"


@pytest.mark.parametrize(("error", "strict"), [(PassThrough, False), (CachekitError, True)])
def test_an_error_that_is_meant_for_the_caller_reaches_it(upstream, error, strict):
    def wrapper(original, source):
        raise error

    Seams(strict=strict).wrap(upstream, "build", wrapper)
    with pytest.raises(error):
        upstream.build("a")
    assert upstream.calls == []


@pytest.mark.parametrize("importer", ["upstream.user", "another_package"])
def test_a_name_that_was_imported_in_between_reaches_the_new_wrapper(
    upstream, importer, monkeypatch
):
    stock, first, second = upstream.build, Seams(), Seams()
    first.wrap(upstream, "build", lambda original, source: "first")
    monkeypatch.setitem(sys.modules, importer, user := types.ModuleType(importer))
    exec("from upstream import build", vars(user))

    first.undo()
    assert upstream.build is stock and user.build("a") == "built a"
    second.wrap(upstream, "build", lambda original, source: "second")
    assert user.build("a") == "second"


def test_wrappers_can_be_taken_off_in_any_order(upstream):
    stock, inner, outer = upstream.build, Seams(), Seams()
    inner.wrap(upstream, "build", lambda original, source: original(f"inner {source}"))
    outer.wrap(upstream, "build", lambda original, source: original(f"outer {source}"))
    assert upstream.build("a") == "built inner outer a"
    inner.undo()
    assert upstream.build("a") == "built outer a"
    outer.undo()
    assert upstream.build is stock


def test_somebody_elses_patch_is_kept(upstream):
    seams = Seams()
    seams.wrap(upstream, "build", lambda original, source: original(f"ours {source}"))
    ours = upstream.build
    upstream.build = lambda source: ours(f"theirs {source}")
    seams.undo()
    assert upstream.build("a") == "built theirs a"
    Seams().wrap(upstream, "build", lambda original, source: original(f"new {source}"))
    assert upstream.build("a") == "built theirs new a"
