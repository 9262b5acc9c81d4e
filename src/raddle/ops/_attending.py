"""TEMPORARY: use raddle.ops.launching, and delete this file."""

from typing import Any

from raddle.api.arguments import View
from raddle.ops.launching.attention import AttentionCall
from raddle.ops.launching.attention_backward import AttentionGradients, AttentionResults, launch_attention_gradients
from raddle.ops.launching.attention_forward import launch_attention


class Attending(AttentionCall):  # TEMPORARY: use AttentionCall
    def launch(self, out: View, lse: View | None) -> None:  # TEMPORARY: use launch_attention
        launch_attention(self, out, lse)

    def gradients(self, results: Any, found: Any, deterministic: bool) -> None:  # TEMPORARY: use what this calls
        launch_attention_gradients(self, AttentionResults(*results), AttentionGradients(*found), deterministic)
