"""Runs the blocks of docs/recipes.md. As a script, it is what `torchrun` starts for that recipe."""

import re
from pathlib import Path
from unittest import mock

import torch
from ranks import leave
from torch import nn

import anfold
from anfold._core.support.settings import settings

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def blocks_under(heading):
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run(source, **names):
    """The variables of a block, after it has run with these."""
    scope = {"torch": torch, "anfold": anfold, **names}
    exec(source, scope)
    return scope


def check_same_and_compiled(job):
    """`job()` must give the same from one seed with the line as without it."""
    results = []
    for is_plain in (True, False):
        torch.manual_seed(0)
        traces = anfold.stats()["traces"]
        with mock.patch.object(settings, "disable_jit", is_plain):
            results.append(job())
        assert (anfold.stats()["traces"] == traces) is is_plain
    assert len(results[0])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


def _train_in_parallel(source):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2)])
    step = run(source, model=model)["step"]
    torch.manual_seed(torch.distributed.get_rank())
    losses = [step(torch.randn(3, 4), torch.randn(3, 4)) for _ in range(3)]
    assert settings.disable_jit or anfold.explain(step).kernels
    return losses


if __name__ == "__main__":
    import torch.distributed.fsdp

    torch.distributed.init_process_group("gloo")
    replicated, sharding = blocks_under("torchrun")
    check_same_and_compiled(lambda: _train_in_parallel(replicated))
    check_same_and_compiled(lambda: _train_in_parallel(sharding + replicated.partition("\n")[2]))
    leave()
