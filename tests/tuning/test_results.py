import dataclasses
import json
import multiprocessing
import runpy

import pytest
import torch

import tilewright as tw
from tests.runtime.kernels import matmul, operands
from tests.support import kernels
from tilewright.scheduling import tuned_schedules

ARCH = "gfx950"
TUNED = {"m": 32, "n": 48, "k": 64, "warps": 1, "stages": 2}
SOURCE = """import tilewright as tw

@tw.kernel
def double(x, y):
    for m, n in tw.grid(*x.shape):
        y[m, n] = 2 * x[m, n]
"""


def meta(m=256):
    return operands(m, 256, 256, "meta")


def entry_for(kernel, *args, schedule=TUNED, gpu="A GPU", us=1.0):
    return tuned_schedules.TunedSchedule(kernel._job(ARCH, args, {}).key, gpu, schedule, us, 2.0)


def plan(kernel, *args):
    _, lowered, origin = kernel._plan(ARCH, args, {})
    return lowered.schedule.choices, origin


def is_tuned(kernel, *args, schedule=TUNED):
    choices, origin = plan(kernel, *args)
    assert (choices.items() >= schedule.items()) == origin.startswith("tuned on")
    return origin.startswith("tuned on")


def test_the_format_is_this(tuned_file):
    tuned_file.write_text(
        '{"format": 1, "kernel": "matmul", "arch": "gfx950", '
        '"call": "a=bfloat16[256,256] b=bfloat16[256,256] c=float32[256,256]", '
        '"given": "", "digest": "061c30ea89fc", "gpu": "A GPU", '
        '"schedule": {"m": 32, "n": 48, "k": 64, "warps": 1, "stages": 2}, "us": 1.0, "default_us": 2.0}\n'
    )
    assert is_tuned(tw.kernel(matmul), *meta())
    assert entry_for(tw.kernel(matmul), *meta()).line() + "\n" == tuned_file.read_text()


def test_source_build_and_explain_follow_an_entry(tuned_file):
    kernel = tw.kernel(matmul)
    tuned_schedules.save(tuned_file, entry_for(kernel, *meta()))
    assert kernel.source(ARCH, *meta()) == kernel._with_schedule(ARCH, **TUNED).source(ARCH, *meta())
    assert kernel.build(ARCH, *meta()).launches[0].grid == (8 * 6, 1, 1)
    assert f"tuned on A GPU, from {tuned_file}:1" in kernel.explain(ARCH, *meta())


def test_an_entry_serves_only_its_own_call(tuned_file):
    kernel, (a, b, c) = tw.kernel(matmul), meta()
    tuned_schedules.save(tuned_file, entry_for(kernel, a, b, c))
    padded, shifted = torch.empty(256, 264, dtype=a.dtype, device="meta"), a.new_empty(256 * 256 + 1)[1:].view(256, 256)
    assert is_tuned(kernel, padded[:, :256], b, c)
    for others in meta(255), (a, b, c.half()), (a.T, b, c), (shifted, b, c):
        assert not is_tuned(kernel, *others)
    assert kernel._plan("sm_90a", meta(), {})[2] == "the compiler's own"


def test_a_number_that_sizes_a_loop_is_part_of_the_key():
    @tw.kernel
    def fill(y, count, value):
        for i in tw.grid(count):
            y[i.offset(0)] = value

    keys = [entry_for(fill, torch.empty(99), *numbers).key for numbers in ((5, 1), (5, 2), (6, 1))]
    assert keys[0] == keys[1] != keys[2]


def test_the_file_lies_beside_the_source_and_an_edit_makes_an_entry_stale(tmp_path, monkeypatch):
    args, tuned = (torch.empty(64, 64), torch.empty(64, 64)), {"m": 2, "n": 32, "warps": 1}

    def load(name, text):
        (tmp_path / name).mkdir()
        (source := tmp_path / name / "mine.py").write_text(text)
        kernel = runpy.run_path(str(source))["double"]
        assert kernel._job(ARCH, args, {}).files == [tmp_path / name / "mine.tuned.jsonl"]
        tuned_schedules.save(tmp_path / name / "mine.tuned.jsonl", entry or entry_for(kernel, *args, schedule=tuned))
        return kernel

    entry = None
    entry = entry_for(load("first", SOURCE), *args, schedule=tuned)
    moved = load("moved", "# a comment\n" + SOURCE.replace("2 *", "3 *"))
    assert is_tuned(moved, *args, schedule=tuned)
    edited = load("edited", SOURCE.replace("2 * x[m, n]", "tw.exp(x[m, n])"))
    assert not is_tuned(edited, *args, schedule=tuned) and "jsonl:1 was tuned for other code" in plan(edited, *args)[1]

    monkeypatch.setenv(tuned_schedules.VARIABLE, str(tmp_path / "own.jsonl"))
    assert is_tuned(moved, *args, schedule=tuned)
    tuned_schedules.save(tmp_path / "own.jsonl", dataclasses.replace(entry, schedule=tuned | {"m": 4}))
    assert plan(moved, *args)[0]["m"] == 4


def test_an_authors_constraints_hold_and_have_entries_of_their_own(tuned_file):
    kernel = tw.kernel(matmul)
    tuned_schedules.save(tuned_file, entry_for(kernel, *meta()))
    kernel.schedule(ARCH, m=64)
    assert not is_tuned(kernel, *meta())
    tuned_schedules.save(tuned_file, entry_for(kernel, *meta()))  # whose m is not the author's
    assert is_tuned(kernel, *meta(), schedule=TUNED | {"m": 64}) and is_tuned(tw.kernel(matmul), *meta())


@pytest.mark.parametrize("change", [{"stages": 500}, {"novel": 2}, {"m": "wide"}, {"warps": 3}, {"prepass": ["z"]}])
def test_an_entry_that_is_no_longer_legal_is_harmless(change, tuned_file):
    kernel = tw.kernel(matmul)
    default = plan(kernel, *meta())[0]
    tuned_schedules.save(tuned_file, entry_for(kernel, *meta(), schedule=TUNED | change))
    assert plan(kernel, *meta())[0] == default and "no longer legal" in plan(kernel, *meta())[1]


def test_each_gpu_prefers_its_own_entry_and_a_build_serves_them_all(tuned_file, monkeypatch):
    kernel, built = tw.kernel(matmul), []
    for gpu, m in ("B", 16), ("A", 32):
        tuned_schedules.save(tuned_file, entry_for(kernel, *meta(), gpu=gpu, schedule=TUNED | {"m": m}))
    job = kernel._job(ARCH, meta(), {})
    assert [job.choose(gpu)[0].schedule.tiles["m"] for gpu in ("A", "B", "C", None)] == [32, 16, 32, 32]
    kind = type(job.choose(None)[0])
    monkeypatch.setattr(kind, "compile", lambda x, real=kind.compile: built.append(x.schedule.tiles["m"]) or real(x))
    kernel.build(ARCH, *meta())
    assert sorted(built) == [16, 32]


def test_a_file_as_an_editor_or_a_merge_leaves_it_is_read_and_its_other_lines_are_kept(tuned_file):
    kernel = tw.kernel(matmul)
    slower = entry_for(kernel, *meta(), schedule=TUNED | {"m": 16}, us=5.0).line()
    noted = json.dumps({"note": "mine", **json.loads(entry_for(kernel, *meta()).line())})
    tuned_file.write_bytes(f"\ufeff{slower}\r\n\r\n  {noted}".encode())
    tuned_file.chmod(0o640)
    assert is_tuned(kernel, *meta())
    tuned_schedules.save(tuned_file, new := entry_for(kernel, *meta(128)))
    assert tuned_file.read_text().splitlines() == sorted([slower, noted, new.line()])
    tuned_schedules.save(tuned_file, again := entry_for(kernel, *meta(), us=9.0))
    assert tuned_file.read_text().splitlines() == [new.line(), again.line()]
    assert tuned_file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("line", "fact"),
    [
        (b"<<<<<<< HEAD", "not JSON"),
        (b'{"format": 1, "kernel": "matm', "not JSON"),
        (b'{"format": 2}', "format 2.*\nUpgrade"),
        (b'{"format": 1, "gpu": "A", "schedule": {}, "us": 1}', "no tuned schedule"),
        (b"[]", "no tuned schedule"),
        (b"\xff\xfe", "not UTF-8"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_left_as_it_is(line, fact, tuned_file):
    kernel = tw.kernel(matmul)
    entry = entry_for(kernel, *meta())
    tuned_file.write_bytes(content := entry.line().encode() + b"\n" + line)
    uses = (
        tuned_schedules.check_writable,
        lambda path: tuned_schedules.save(path, entry),
        lambda path: kernel.source(ARCH, *meta()),
    )
    for use in uses:
        with pytest.raises(tw.ScheduleError, match=f"my results.jsonl:2: .*{fact}"):
            use(tuned_file)
    assert tuned_file.read_bytes() == content


def test_a_failed_write_loses_nothing_and_gives_the_line(tuned_file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    tuned_schedules.save(tuned_file, first := entry_for(tw.kernel(matmul), *meta()))
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(tw.ScheduleError, match='(?s)No space.*"gpu": "B"'):
        tuned_schedules.save(tuned_file, dataclasses.replace(first, gpu="B"))
    assert tuned_file.read_text() == first.line() + "\n" and not list(tuned_file.parent.glob("*.partial"))
    with pytest.raises(tw.ScheduleError, match=f"can't be written.*\nSet {tuned_schedules.VARIABLE}"):
        tuned_schedules.check_writable(tuned_file.parent / "absent" / "x.jsonl")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_at_once_lose_no_entry(tuned_file):
    entry = entry_for(tw.kernel(kernels.copy.__wrapped__), torch.empty(4, 4), torch.empty(4, 4))
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(tuned_schedules.save, [(tuned_file, dataclasses.replace(entry, gpu=str(i))) for i in range(40)], 1)
    assert sorted(int(entry.gpu) for _, entry in tuned_schedules.read(tuned_file)) == list(range(40))
