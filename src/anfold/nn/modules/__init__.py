"""The layers, by family."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from anfold.nn.modules.activation import *
from anfold.nn.modules.batchnorm import *
from anfold.nn.modules.container import *
from anfold.nn.modules.conv import *
from anfold.nn.modules.distance import *
from anfold.nn.modules.dropout import *
from anfold.nn.modules.flatten import *
from anfold.nn.modules.fold import *
from anfold.nn.modules.instancenorm import *
from anfold.nn.modules.linear import *
from anfold.nn.modules.loss import *
from anfold.nn.modules.module import *
from anfold.nn.modules.normalization import *
from anfold.nn.modules.padding import *
from anfold.nn.modules.pixelshuffle import *
from anfold.nn.modules.pooling import *
from anfold.nn.modules.rnn import *
from anfold.nn.modules.sparse import *
from anfold.nn.modules.sync_batchnorm import *
from anfold.nn.modules.transformer import *
from anfold.nn.modules.upsampling import *

if not TYPE_CHECKING:  # which follows the stars by itself
    __all__ = [name for name, member in list(globals().items()) if isinstance(member, type)]
