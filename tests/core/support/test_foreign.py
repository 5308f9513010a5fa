import pytest
import torch

import anfold


@pytest.mark.parametrize(
    "call",
    [
        lambda ours, theirs: anfold.exp(theirs),
        lambda ours, theirs: anfold.cat([ours, theirs]),
        lambda ours, theirs: ours.add_(theirs),
        lambda ours, theirs: ours + theirs,
        lambda ours, theirs: theirs @ ours,
        lambda ours, theirs: ours == theirs,
        lambda ours, theirs: anfold.nn.Linear(2, 2)(theirs),
        lambda ours, theirs: anfold.nn.Parameter(theirs),
        lambda ours, theirs: anfold.optim.SGD([theirs]),
        lambda ours, theirs: ours[theirs.long()],
        lambda ours, theirs: anfold.rand(1, generator=torch.Generator()),
    ],
)
def test_an_error_about_an_argument_from_pytorch_names_both_libraries(call):
    with pytest.raises(TypeError, match=r"PyTorch's (Tensor|Generator), not Anfold's") as raised:
        call(anfold.ones(2), torch.ones(2))
    assert str(raised.value).count("PyTorch") == 1


@pytest.mark.parametrize("function", [torch.relu, torch.nn.Linear(2, 2), torch.nn.functional.dropout])
def test_an_error_from_pytorch_about_our_tensor_names_both_libraries(function):
    with pytest.raises(TypeError, match="Anfold's Tensor, not PyTorch's"):
        function(anfold.ones(2))
