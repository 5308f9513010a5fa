"""The layers, by family."""

from anfold.nn.modules.activation import *  # noqa: F403
from anfold.nn.modules.attention import *  # noqa: F403
from anfold.nn.modules.batchnorm import *  # noqa: F403
from anfold.nn.modules.container import *  # noqa: F403
from anfold.nn.modules.conv import *  # noqa: F403
from anfold.nn.modules.dropout import *  # noqa: F403
from anfold.nn.modules.instancenorm import *  # noqa: F403
from anfold.nn.modules.linear import *  # noqa: F403
from anfold.nn.modules.loss import *  # noqa: F403
from anfold.nn.modules.module import *  # noqa: F403
from anfold.nn.modules.normalization import *  # noqa: F403
from anfold.nn.modules.pooling import *  # noqa: F403
from anfold.nn.modules.rnn import *  # noqa: F403
from anfold.nn.modules.shaping import *  # noqa: F403
from anfold.nn.modules.sparse import *  # noqa: F403
from anfold.nn.modules.transformer import *  # noqa: F403
