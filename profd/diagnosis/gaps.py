"""Says in words what a program was doing while its GPU was idle."""

import numpy as np

from profd.diagnosis.lines import dominant_line
from profd.diagnosis.wording import nested
from profd.kernels.profile import NONE, Profile
from profd.kernels.timeline import Gap, without_steps
from profd.summaries.building.intervals import Intervals
from profd.summaries.names import Scope

_MAX_NAMES = 3  # of a scope; the outermost and the innermost are shown


def _ranges_text(scope: Scope) -> str:
    names = [each.name for each in without_steps(scope)]
    if len(names) > _MAX_NAMES:
        return f"{nested(names[:1])} > … > {nested(names[1 - _MAX_NAMES :])}"
    return nested(names)


def place_in(profile: Profile, scope: Scope, times: Intervals) -> str:
    """The ranges, and the line of code if any sample was taken in those times."""
    line = dominant_line(profile.stacks_in(times))
    return (
        ", at ".join(filter(None, [_ranges_text(scope), line and str(line[0])]))
        or "code with no range"
    )


def describe_gap(profile: Profile, gap: Gap) -> str:
    then = without_steps(gap.then)[-1:]
    if gap.launched == NONE:
        return "the launch of its next kernel was not recorded"
    if gap.launched <= gap.start:
        return "its next kernel had been launched, and waited for an event or another stream"
    place = place_in(profile, gap.doing, (np.array([gap.start]), np.array([gap.stop])))
    return f"the CPU was in {place}" + f"; then {_ranges_text(then)} launched work" * bool(then)
