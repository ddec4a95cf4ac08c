"""When a local server, whose hospitals have the result or have had their time, may exit."""

from dataclasses import dataclass
from enum import Enum, auto

from wardfed_common.protocol.delivery import LINGER, PARTING


class Found(Enum):
    """The study, when this process took it up."""

    RUNNING = auto()
    FINISHED = auto()
    RELEASED = auto()


@dataclass(frozen=True)
class Scene:
    found: Found
    has_waiting_child: bool
    """For the next study."""
    is_released: bool
    is_cut_off: bool
    some_confirmed: bool
    all_confirmed: bool
    quiet_for: float


def may_exit(scene: Scene) -> bool:
    if scene.has_waiting_child and scene.found != Found.RUNNING:
        return False  # a parent that has only just started may release it from the last study
    if scene.is_released:
        return True
    if not scene.all_confirmed:  # if nobody here has the result, the parent says how long to wait
        return scene.some_confirmed or scene.is_cut_off
    patience = LINGER if scene.found == Found.RELEASED else PARTING
    return not scene.has_waiting_child and scene.quiet_for > patience
