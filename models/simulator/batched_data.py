"""Named access to the fields of `MjData` for many simulations and steps at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mbrl.spaces import Array


class BatchedData:
    """A batch of `MjData`, whose fields such as `qpos` are arrays [..., *shape in MjData].

    Args:
        model: the `MjModel`.
        read_field: the function from the name of a field to its values.
    """

    def __init__(self, model: Any, read_field: Callable[[str], Array]) -> None:
        self.model, self._read_field = model, read_field

    def __getattr__(self, field: str) -> Array:
        return self._read_field(field)

    def get_body_position(self, name: str) -> Array:
        """Return the position [..., 3] of a body."""
        return self.xpos[..., self.model.body(name).id, :]

    def get_geom_position(self, name: str) -> Array:
        """Return the position [..., 3] of a geom."""
        return self.geom_xpos[..., self.model.geom(name).id, :]

    def get_site_position(self, name: str) -> Array:
        """Return the position [..., 3] of a site."""
        return self.site_xpos[..., self.model.site(name).id, :]

    def get_body_rotation(self, name: str) -> Array:
        """Return the rotation matrix [..., 3, 3] of a body."""
        flat = self.xmat[..., self.model.body(name).id, :]
        return flat.reshape(*flat.shape[:-1], 3, 3)

    def read_sensors(self, *names: str) -> Array:
        """Return the concatenated readings [..., X] of the named sensors."""
        sensors = [self.model.sensor(name) for name in names]
        columns = [sensor.adr[0] + i for sensor in sensors for i in range(sensor.dim[0])]
        return self.sensordata[..., columns]

    def read_sensors_of_type(self, *types: Any) -> Array:
        """Return the readings [..., X] of all sensors of these `mjtSensor` types, in order."""
        is_selected = np.isin(self.model.sensor_type, [int(kind) for kind in types])
        return self.sensordata[..., np.repeat(is_selected, self.model.sensor_dim)]
