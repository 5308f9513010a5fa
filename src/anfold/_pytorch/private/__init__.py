"""Every private name of PyTorch that the other packages use. Check these first when a new release breaks something.

A use reads `private.name`, so that it shows at a glance that it rests on something which PyTorch does not promise.
"""

# ruff: noqa: F403

from anfold._pytorch.private.autograd import *
from anfold._pytorch.private.checkpoints import *
from anfold._pytorch.private.dynamo import *
from anfold._pytorch.private.functions import *
from anfold._pytorch.private.gpus import *
from anfold._pytorch.private.holders import *
from anfold._pytorch.private.modes import *
from anfold._pytorch.private.modules import *
from anfold._pytorch.private.patch_points import *
from anfold._pytorch.private.tensors import *
