"""The methods and operators of `Tensor`."""


class Methods:
    pass
