"""The pictures on which a quantized model does worst, with what a detector finds in them."""

import base64

import numpy as np

from quantizer.data.pictures import largest_picture, thumbnail
from quantizer.evaluation.detection_lists import BOX
from quantizer.evaluation.measure import Measurement
from quantizer.numerics import Array
from quantizer.report.findings import Picture

_MOST_BOXES = 20
_LARGEST_SHARE = 2.0  # boxes that reach no further are in shares of the picture, and others in its pixels


def worst_pictures(measurement: Measurement) -> tuple[Picture, ...]:
    worst, found = next((each for each in measurement.outputs if each.detections), measurement.worst), []
    for position, snr_db in worst.worst_samples():
        for sample in worst.samples.select([position]) if worst.samples else ():
            if (picture := largest_picture(sample)) is not None:
                boxes = _in_shares(worst.detections.get(position, ()), picture)
                found.append(Picture(sample.name, snr_db, base64.b64encode(thumbnail(picture)).decode(), *boxes))
    return tuple(found)


def _in_shares(detections: tuple[Array, ...], picture: Array) -> list[tuple[tuple[float, ...], ...]]:
    corners = [np.sort(np.nan_to_num(each[:_MOST_BOXES, BOX]).reshape(-1, 2, 2), 1) for each in detections]
    is_in_pixels = any(each.max(initial=0) > _LARGEST_SHARE for each in corners)
    shares = ((each / (picture.shape[1::-1] if is_in_pixels else 1)).clip(0, 1).round(4) for each in corners)
    return [tuple(map(tuple, each.reshape(-1, 4).tolist())) for each in shares]
