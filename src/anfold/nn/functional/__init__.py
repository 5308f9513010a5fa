"""The functions behind the layers."""

# ruff: noqa: F403

from anfold.nn.functional._activations import *
from anfold.nn.functional._attention import *
from anfold.nn.functional._classification import *
from anfold.nn.functional._convolution import *
from anfold.nn.functional._dense import *
from anfold.nn.functional._dropout import *
from anfold.nn.functional._losses import *
from anfold.nn.functional._normalization import *
from anfold.nn.functional._pooling import *
from anfold.nn.functional._resampling import *
