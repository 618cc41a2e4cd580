import numpy as np
from numpy.typing import NDArray

class Ranks:
    batch: int
    longest: int
    tokens: int
    def __init__(self, given: NDArray[np.intp] | None, steps: int, batch: int) -> None: ...
    def places(self, time_step: int, sample_step: int, reverse: bool) -> NDArray[np.intp]: ...
    def records(self, record_step: int, previous: bool) -> NDArray[np.intp]: ...
