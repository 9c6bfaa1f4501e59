"""Generate wells.csv and new_wells.csv, the simulated datasets of the README.

The flow is the borehole function (Morris, Mitchell and Ylvisaker, 1993), times a factor for the
screen type, with 3% noise.
"""

from pathlib import Path

import numpy as np
import pandas as pd

RANGES = {
    "radius": (0.05, 0.15),
    "influence": (100, 50_000),
    "upper_head": (990, 1110),
    "lower_head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}
SCREENS = {"slotted": 0.8, "wire": 1.0, "gravel": 1.1}
UPPER_TRANSMISSIVITY = 89_335
LOWER_TRANSMISSIVITY = 89.55

rng = np.random.default_rng(0)
wells = pd.DataFrame({name: rng.uniform(*ends, 305) for name, ends in RANGES.items()})
wells = wells.round(0).astype(int).assign(radius=wells.radius.round(3))
wells["screen"] = rng.choice(list(SCREENS), len(wells))

log_radius_ratio = np.log(wells.influence / wells.radius)
borehole_term = (
    2
    * wells.length
    * UPPER_TRANSMISSIVITY
    / (log_radius_ratio * wells.radius**2 * wells.conductivity)
)
resistance = log_radius_ratio * (1 + borehole_term + UPPER_TRANSMISSIVITY / LOWER_TRANSMISSIVITY)
flow = 2 * np.pi * UPPER_TRANSMISSIVITY * (wells.upper_head - wells.lower_head) / resistance
flow *= wells.screen.map(SCREENS) * rng.normal(1, 0.03, len(wells))

output_directory = Path(__file__).parent
wells.assign(flow=flow.round(1))[:300].to_csv(output_directory / "wells.csv", index=False)
wells[300:].to_csv(output_directory / "new_wells.csv", index=False)
