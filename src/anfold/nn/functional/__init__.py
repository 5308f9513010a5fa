"""The functions behind the layers."""

from anfold.nn.functional._activations import *  # noqa: F403
from anfold.nn.functional._attention import *  # noqa: F403
from anfold.nn.functional._convolution import *  # noqa: F403
from anfold.nn.functional._dense import *  # noqa: F403
from anfold.nn.functional._dropout import *  # noqa: F403
from anfold.nn.functional._losses import *  # noqa: F403
from anfold.nn.functional._normalization import *  # noqa: F403
from anfold.nn.functional._pooling import *  # noqa: F403
from anfold.nn.functional._resampling import *  # noqa: F403
