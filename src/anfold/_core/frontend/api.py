"""Every function, class and constant that the package offers under PyTorch's name."""

# ruff: noqa: F403

from anfold._core.frontend.arithmetic import *
from anfold._core.frontend.comparison import *
from anfold._core.frontend.conversion import *
from anfold._core.frontend.creation import *
from anfold._core.frontend.devices import *
from anfold._core.frontend.einsum import *
from anfold._core.frontend.element_types import *
from anfold._core.frontend.exchange import *
from anfold._core.frontend.generators import *
from anfold._core.frontend.indexing import *
from anfold._core.frontend.joining import *
from anfold._core.frontend.methods import Tensor as Tensor
from anfold._core.frontend.mutation import *
from anfold._core.frontend.pointwise import *
from anfold._core.frontend.printing import *
from anfold._core.frontend.products import *
from anfold._core.frontend.properties import *
from anfold._core.frontend.rearranging import *
from anfold._core.frontend.reductions import *
from anfold._core.frontend.runtime import *
from anfold._core.frontend.sampling import *
from anfold._core.frontend.selection import *
from anfold._core.frontend.shapes import *
from anfold._core.frontend.sorting import *
from anfold._core.frontend.statistics import *
from anfold._core.frontend.subscripts import *
from anfold._core.frontend.typed_tensors import *
