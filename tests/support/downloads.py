"""Small stand-ins for the public datasets that the manual's recipes name."""

import json
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from . import robots


def write():
    photos = [f"ILSVRC/train/n0000000{n % 2}/{n}.JPEG" for n in range(8)]
    photos += [f"{folder}/{n}.JPEG" for folder in ("ILSVRC/val", "val2017") for n in range(4)]
    for path in map(Path, photos):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48), "teal").save(path)
    rows = "".join(f"{n},n0000000{n % 2} 1 2 3 4\n" for n in range(4))
    Path("LOC_val_solution.csv").write_text(f"ImageId,PredictionString\n{rows}")

    cat = {"category_id": 17, "bbox": [8, 8, 16, 16], "segmentation": [[8, 8, 24, 8, 24, 24]]}
    instances = {
        "images": [{"id": n, "file_name": f"{n}.JPEG"} for n in range(4)],
        "categories": [{"id": 17, "name": "cat"}],
        "annotations": [{"id": n, "image_id": n, **cat} for n in range(4)],
    }
    Path("annotations").mkdir()
    Path("annotations/instances_val2017.json").write_text(json.dumps(instances))

    for folder, dtype in [("liver/imagesTr", "int16"), ("liver/labelsTr", "uint8")]:
        Path(folder).mkdir(parents=True)
        for n in range(2):
            scan = nibabel.Nifti1Image(np.ones((32, 32, 24), dtype), None)
            scan.to_filename(f"{folder}/liver_{n}.nii.gz")

    robots.make(Path("pick"), "v3.0")
