import json

import pytest
import torch

import tilewright as tw
from tests.runtime.conftest import cache_folder, remove_compilers  # noqa: F401
from tests.tuning.stand_ins import ARCH, add_to, tune
from tilewright.dispatch.tuning import search
from tilewright.dispatch.tuning.trials import ask_held
from tilewright.runtime import clang
from tilewright.runtime.worker import JobFailed, Worker


def ones(device="cpu"):
    return torch.ones(64, 512, device=device), torch.ones(64, 512, device=device)


def schedule_of(kernel, *args):
    return kernel._lower(ARCH, args, {})[0].schedule.choices


def test_the_fastest_right_trial_is_saved_and_used_and_the_callers_tensors_are_untouched(tuned_file):
    kernel, (x, y) = tw.kernel(add_to), ones()
    default = schedule_of(kernel, x, y)
    tuning, said = tune(kernel, (x, y), [10.0, "wrong", 4.0, "fault"])
    assert (y == 1).all() and y._version == 0
    assert [trial.us for trial in tuning.trials] == [10, None, 4, None] and tuning.default.schedule == default
    assert "1 of 32768 elements of y" in tuning.trials[1].failure and "illegal" in tuning.trials[3].failure
    assert sum("FAILED" in line for line in said) == 2 and "2.50 times" in str(tuning)
    (record,) = map(json.loads, tuned_file.read_text().splitlines())
    assert (record["schedule"], record["us"], record["default_us"]) == (tuning.trials[2].schedule, 4, 10)
    assert schedule_of(tw.kernel(add_to), *ones("meta")) == tuning.best.schedule != default
    kernel(x, y)
    assert (y == 2).all()


def test_a_hang_fails_its_own_trial_alone_and_a_crash_is_a_failure_too(tuned_file, monkeypatch):
    monkeypatch.setattr(search, "_LEAST_PATIENCE_SECONDS", 2)
    monkeypatch.setattr(search, "_SLOWEST", 2)
    with Worker(search.PATIENCE_SECONDS) as worker:
        tuning, _ = tune(tw.kernel(add_to), ones(), [10.0, "hang", 7.0], worker)
        assert "No result came in" in tuning.trials[1].failure and tuning.best is tuning.trials[2]
        with pytest.raises(JobFailed, match="exited with 9"):
            worker.call(ask_held, "crash", 9)


def test_the_default_wins_a_tie_and_may_itself_fail(tuned_file):
    tuning, _ = tune(tw.kernel(add_to), ones(), [10.0, 9.95])
    assert tuning.best is tuning.default
    tuning, _ = tune(tw.kernel(add_to), ones(), ["wrong", 20.0])
    assert tuning.best is tuning.trials[1] and json.loads(tuned_file.read_text())["default_us"] is None


def test_a_check_that_fails_with_no_message_still_fails(tuned_file):
    tuning, _ = tune(tw.kernel(add_to), ones(), [10.0, "mute"])
    assert tuning.best is tuning.default and tuning.trials[1].failure


def test_nothing_is_saved_if_no_trial_passes(tuned_file):
    with pytest.raises(tw.ScheduleError, match="No schedule passed.*elements of y"):
        tune(tw.kernel(add_to), ones(), ["wrong", "fault"])
    assert not tuned_file.exists()


def test_a_shorter_search_keeps_an_earlier_winner(tuned_file):
    winner = tune(tw.kernel(add_to), ones(), [10.0, 9.0, 8.0, 3.0])[0].best.schedule
    assert winner in [trial.schedule for trial in tw.kernel(add_to).tune(ARCH, *ones(), trials=1).trials]


def test_the_time_limit_leaves_out_all_but_the_default(tuned_file):
    tuning, said = tune(tw.kernel(add_to), ones(), [10.0, 1.0, 1.0], seconds=1e-9)
    assert tuning.best is tuning.default and [trial.failure for trial in tuning.trials[1:]] == [search.LATE] * 2
    assert sum("left out" in line for line in said) == 2


def test_one_machine_builds_and_one_without_a_compiler_times(tuned_file, cache_folder, remove_compilers):  # noqa: F811
    built = tw.kernel(add_to).tune(ARCH, *ones("meta"), trials=3)
    assert built.best is None and not tuned_file.exists() and str(built) == "Built 3 of 3 schedules; timed none."
    remove_compilers()
    timed, _ = tune(tw.kernel(add_to), ones(), [3.0, 2.0, 1.0])
    assert [trial.schedule for trial in timed.trials] == [trial.schedule for trial in built.trials]
    assert timed.best is timed.trials[2]
    assert "not installed" in tw.kernel(add_to).tune(ARCH, *ones(), trials=4).trials[3].failure


def test_a_build_that_fails_spoils_no_other(cache_folder, monkeypatch):  # noqa: F811
    kernel, compile_sources = tw.kernel(add_to), clang.compile_sources
    default = kernel.source(ARCH, *ones())
    seen = [default]

    def failing(sources, arch):
        for source in sources:
            seen.extend({source} - set(seen))
            if seen.index(source) == 1:
                raise tw.TargetError("clang failed.\nAt length.")
            yield from compile_sources([source], arch)

    monkeypatch.setattr(clang, "compile_sources", failing)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0})
    assert [x.failure for x in kernel.tune(ARCH, *ones(), trials=3).trials] == [None, "clang failed.", None]


@pytest.mark.parametrize(
    ("options", "fact"),
    [({"trials": 0}, "trials is 0"), ({"seconds": "5"}, "seconds"), ({"rtol": -1}, "rtol"), ({"reference": 1}, "int")],
)
def test_bad_options_are_refused(options, fact):
    with pytest.raises(tw.ArgumentError, match=fact):
        tw.kernel(add_to).tune(ARCH, *ones(), **options)


def test_a_constant_with_an_options_name_is_refused():
    @tw.kernel
    def fill(y, *, trials=1): ...

    with pytest.raises(tw.ArgumentError, match="constant named trials"):
        fill.tune(ARCH, torch.ones(1), trials=2)
