"""Plans where one layer's experts go. No torch here.

A placement is [expert groups, slots] and holds the expert in each slot. A load is the tokens that each expert got. The
copies of an expert share its load evenly.
"""

import numpy as np

UNUSED = -1
_MIN_GAIN = 0.01  # A smaller gain in balance is noise, and not worth moving weights for.


def initial_placement(experts: int, groups: int, slots: int) -> np.ndarray:
    """The placement in which a checkpoint is loaded: each group's first slots hold a range of the experts."""
    ranges = np.arange(experts).reshape(groups, -1)
    return np.pad(ranges, ((0, 0), (0, slots - ranges.shape[1])), constant_values=UNUSED)


def balance(placement: np.ndarray, load: np.ndarray) -> float:
    """The mean load of a group over the busiest one's. 1 is even."""
    loads = _slot_loads(placement, load).sum(1)
    return float(loads.mean() / loads.max()) if loads.any() else 1.0


def plan(current: np.ndarray, load: np.ndarray) -> np.ndarray:
    """A better placement, or else `current`. It starts from `current`, so that few experts move."""
    placement = current.copy()
    _drop_copies(placement, load)
    _fill_unused(placement, load)
    for _ in range(placement.size):
        if not _swap(placement, load):
            break
    return placement if balance(placement, load) > balance(current, load) + _MIN_GAIN else current


def moves(current: np.ndarray, target: np.ndarray) -> list[tuple[int, int, int, int]]:
    """The copies that turn one placement into another: source group and slot, then target group and slot."""
    sent = np.zeros(len(current), int)
    found = []
    for group, slot in np.argwhere((target != current) & (target != UNUSED)).tolist():
        holders = np.argwhere(current == target[group, slot]).tolist()
        source, source_slot = min(holders, key=lambda holder: (holder[0] != group, sent[holder[0]]))
        sent[source] += source != group
        found.append((source, source_slot, group, slot))
    return found


def _copies(placement: np.ndarray, experts: int) -> np.ndarray:
    return np.bincount(placement[placement != UNUSED], minlength=experts)


def _slot_loads(placement: np.ndarray, load: np.ndarray) -> np.ndarray:
    return np.where(placement == UNUSED, 0, (load / _copies(placement, len(load)))[placement])


def _holds(placement: np.ndarray, experts: int) -> np.ndarray:
    """[groups, experts + 1]. The last column, which `UNUSED` indexes, is False."""
    held = np.zeros((len(placement), experts + 1), bool)
    np.put_along_axis(held, placement, placement != UNUSED, axis=1)
    return held


def _drop_copies(placement: np.ndarray, load: np.ndarray) -> None:
    """Frees the slots of the copies that another expert needs more."""
    wanted = np.ones(len(load), int)
    for _ in range(placement.size - len(load)):
        wanted[np.where(wanted < len(placement), load / wanted, -1).argmax()] += 1
    surplus = _copies(placement, len(load)) - wanted
    for expert in np.repeat(np.arange(len(load)), surplus.clip(0)):
        busiest = np.where((placement == expert).any(1), _slot_loads(placement, load).sum(1), -1).argmax()
        placement[busiest, placement[busiest] == expert] = UNUSED


def _fill_unused(placement: np.ndarray, load: np.ndarray) -> None:
    """The idlest group with a free slot copies the busiest expert that it lacks."""
    while True:
        lacks = ~_holds(placement, len(load))[:, :-1]
        if not (has_room := (placement == UNUSED).any(1) & lacks.any(1)).any():
            return
        group = np.where(has_room, _slot_loads(placement, load).sum(1), np.inf).argmin()
        expert = np.where(lacks[group], load / _copies(placement, len(load)), -1).argmax()
        placement[group, (placement[group] == UNUSED).argmax()] = expert


def _swap(placement: np.ndarray, load: np.ndarray) -> bool:
    """Makes the exchange of two experts that relieves the busiest group most, if any does."""
    shares, held = _slot_loads(placement, load), _holds(placement, len(load))
    loads = shares.sum(1)
    busiest = loads.argmax()
    given = shares[busiest, :, None, None] - shares  # [the busiest group's slots, groups, slots]
    peaks = np.maximum(loads[busiest] - given, loads[:, None] + given)
    peaks[held[:, placement[busiest]].T[:, :, None] | held[busiest, placement]] = np.inf  # Two copies in one group.
    own, group, slot = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks[own, group, slot] >= loads[busiest] - _MIN_GAIN / 4 * loads.mean():
        return False
    placement[busiest, own], placement[group, slot] = placement[group, slot], placement[busiest, own]
    return True
