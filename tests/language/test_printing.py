import io

import torch

import tilewright as tw
from tests.language.tracing import assert_refused, run

X = torch.arange(12.0).reshape(2, 6)


def running_sum(x, y, *, show):
    for m in tw.grid(x.shape[0]):
        total, iterations = tw.zeros(m), 0
        for k in tw.loop(x.shape[1]):
            total += x[m, k].sum(1)
            iterations = iterations + 1
            if show:
                print(iterations, k, {"shape": x.shape}, total[None, :], x[m, k].T, sep="|", file=show)
        y[m] = total


def test_each_iteration_prints_its_values_in_the_authors_order_of_dimensions():
    run(running_sum, X, y := torch.zeros(2), show=(file := io.StringIO()))
    assert y.tolist() == [15, 51]
    assert file.getvalue() == (
        f"1|range(0, 4)|{{'shape': (2, 6)}}|[[ 6. 30.]]|{X[:, :4].T.numpy()}\n"
        f"2|range(4, 6)|{{'shape': (2, 6)}}|[[15. 51.]]|{X[:, 4:].T.numpy()}\n"
    )


def test_prints_leave_the_generated_source_as_it_was():
    kernel, y, file = tw.kernel(running_sum), torch.zeros(2), io.StringIO()
    assert kernel.source("gfx950", X, y, show=file) == kernel.source("gfx950", X, y, show=None)
    assert not file.getvalue()


def test_a_print_under_a_branch_runs_when_it_is_taken(capsys):
    def kernel(x):
        for i in tw.grid(tw.each(x.shape[0])):
            if i == 1:
                print("row", i, x[i, :].max())

    run(kernel, X)
    assert capsys.readouterr().out == "row 1 11.0\n"


def test_a_print_after_the_grid_is_refused():
    def kernel(x):
        for m in tw.grid(x.shape[0]):
            x[m, :] = 0
        print(x[0, 0])  # here

    assert_refused(kernel, X.clone(), match="after the grid")
