"""TEMPORARY: use raddle.ops.launching, and delete this file."""

from typing import Any

from raddle.kernels.delta.arrays import Inputs as Inputs  # TEMPORARY: use kernels.delta.arrays.Inputs[View]
from raddle.ops.launching.delta import Initial
from raddle.ops.launching.delta_backward import DeltaGradients, Incoming, launch_delta_gradients
from raddle.ops.launching.delta_forward import Outputs, launch_by_chunks
from raddle.ops.launching.delta_forward import token_constants as token_constants  # TEMPORARY: import it from there


class Chunking:
    def __init__(self, *given: Any) -> None:
        self.recipe, self.form, self.inputs = given

    def launch(self, initial: Any, outputs: Any) -> None:  # TEMPORARY: use launch_by_chunks
        launch_by_chunks(self.recipe, self.form, self.inputs, Initial(*initial), Outputs(*outputs))

    def gradients(self, state: Any, d_out: Any, d_final: Any, scale: float, found: Any) -> None:
        incoming = Incoming(d_out, d_final, scale)  # TEMPORARY: use launch_delta_gradients
        launch_delta_gradients(self.recipe, self.form, self.inputs, state, incoming, DeltaGradients(*found))
