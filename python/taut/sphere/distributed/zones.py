"""Cuts a rank's rows into zones, each of which is an ordinary layer on a ring of its own length.

Away from the poles a tile needs only a few columns of its neighbours, so it runs on a short ring whose seam lies in
the halo. Near a pole a filter spans much of the ring, and those rows take all of it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

COLUMN_MULTIPLE = 8  # Keeps rings aligned for the GPU's wide loads.
ROW_COST = 16  # What a row costs besides its taps, in taps,
ZONE_COST = 8 * ROW_COST  # and what a zone costs besides its rows.


class Zone(NamedTuple):
    rows: range
    windows: list[range]
    """For each azimuth rank, its ring as columns of the finer grid."""


def split_ranges(sizes: Sequence[int]) -> list[range]:
    return [range(*bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _windows(tiles: Sequence[range], halo: int, stride: int) -> list[range]:
    starts = [(tile[0] - halo) // stride * stride for tile in tiles]
    ends = [tile[-1] + halo + 1 for tile in tiles]
    return [
        range(start, end + (start - end) % (COLUMN_MULTIPLE * stride)) for start, end in zip(starts, ends, strict=True)
    ]


def plan_zones(rows: range, halos: Sequence[int], tiles: Sequence[range], ring: int, stride: int) -> list[Zone]:
    """`halos` holds every output row's reach, and `tiles` every azimuth rank's outputs, on the finer grid."""
    whole = [range(ring)] * len(tiles)
    choices = [[Zone(rows, whole)]]
    for limit in sorted({halos[row] for row in rows}):
        within = [row for row in rows if halos[row] <= limit]
        middle = range(within[0], within[-1] + 1)
        windows = _windows(tiles, max(halos[middle.start : middle.stop]), stride)
        if max(map(len, windows)) >= ring:
            break
        north, south = range(rows.start, middle.start), range(middle.stop, rows.stop)
        choices.append([zone for zone in (Zone(north, whole), Zone(middle, windows), Zone(south, whole)) if zone.rows])

    def cost(zone: Zone) -> int:
        return ZONE_COST * ring + max(map(len, zone.windows)) * sum(ROW_COST + 2 * halos[row] for row in zone.rows)

    return min(choices, key=lambda zones: sum(map(cost, zones)))
