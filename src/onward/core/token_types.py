"""A classifier's example whose tokens have types, as BERT gives to the two texts of a pair."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onward.core.examples import Example


@dataclass(frozen=True)
class TypedExample(Example):
    token_type_ids: NDArray[np.int64]
