"""Small datasets in LeRobot's two layouts, in which every value tells the frame that it is from."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS, LENGTHS, TASKS = 10, (5, 2, 8, 4, 6), ["Pour", "Stack", "Öffne"]
FRONT, WRIST, STILL = (f"observation.images.{name}" for name in ("front", "wrist", "still"))
SIZES = {FRONT: (48, 64), WRIST: (32, 32), STILL: (12, 16)}
_PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}
_EPISODES_A_FILE = {"data": 2, FRONT: 3, WRIST: 2}  # in version 3
_CHUNK = 2


def picture(camera, index):
    """The top half is as grey as `index` says, and the bottom half is a ramp, which shows crops."""
    height, width = SIZES[camera]
    pixels = np.full((height, width, 3), 20 + 8 * (index % 28), np.uint8)
    pixels[height // 2 :] = np.linspace(0, 255, width)[:, None]
    return pixels


def indexes_in(images):
    return ((images[..., 0, 0, 0].float() - 20) / 8).round().long()


def make(root, version, lengths=LENGTHS, cameras=(FRONT, WRIST, STILL)):
    data_path, video_path = _PATHS[version]
    videos, starts = [name for name in cameras if name != STILL], np.cumsum([0, *lengths]).tolist()
    episodes = [{"episode_index": n, "length": length} for n, length in enumerate(lengths)]
    for name in ["data", *videos]:
        step = 1 if version == "v2.1" else _EPISODES_A_FILE[name]
        for number, first in enumerate(range(0, len(lengths), step)):
            held, (chunk, file) = range(len(lengths))[first : first + step], divmod(number, _CHUNK)
            keys = {"chunk_index": chunk, "file_index": file}
            path = (data_path if name == "data" else video_path).format(
                **keys, episode_chunk=chunk, episode_index=first, video_key=name
            )
            if name == "data":
                _write(root / path, _table(held, starts, STILL in cameras, fixed=number % 2))
            else:
                write_video(root / path, name, range(starts[first], starts[held.stop]))
            for n in held if version == "v3.0" else ():
                prefix = name if name == "data" else f"videos/{name}"
                own = {**keys, "from_timestamp": (starts[n] - starts[first]) / FPS}
                episodes[n] |= {f"{prefix}/{key}": value for key, value in own.items()}
                episodes[n] |= {"dataset_from_index": starts[n], "dataset_to_index": starts[n + 1]}
    shapes = {"state": ("float64", [2, 2]), "action": ("float32", [3]), "gear": ("int32", [1])}
    shapes |= {
        name: ("video" if name in videos else "image", [*SIZES[name], 3]) for name in cameras
    }
    info = {"codebase_version": version, "fps": FPS, "chunks_size": _CHUNK}
    info |= {"total_episodes": len(lengths), "total_frames": starts[-1]}
    info |= {"data_path": data_path, "video_path": video_path}
    info["features"] = {name: {"dtype": d, "shape": shape} for name, (d, shape) in shapes.items()}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": n, "task": text} for n, text in enumerate(TASKS)]
    for name, rows in {"tasks": tasks, "episodes": episodes}.items() if version == "v2.1" else ():
        (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if version == "v3.0":
        _write(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
        for number, part in enumerate(np.array_split(episodes, min(3, len(episodes)))):
            name = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet".format(*divmod(number, _CHUNK))
            _write(root / name, pa.Table.from_pylist(list(part)))
    return root


def _table(episodes, starts, has_images, fixed):
    """Lists have a fixed size where `datasets` wrote a file, and none where pandas did."""
    index = np.arange(starts[episodes.start], starts[episodes.stop])
    episode = np.searchsorted(starts, index, "right") - 1
    frame = index - np.array(starts)[episode]
    columns = {
        "state": [[[n, 0.5], [0, -n]] for n in index.astype(float)],
        "action": pa.array(
            [[n, n + 0.25, -n] for n in index.tolist()], pa.list_(pa.float32(), 3 if fixed else -1)
        ),
        "gear": frame.astype(np.int32),
        "timestamp": (frame / FPS).astype(np.float32),
        "frame_index": frame,
        "episode_index": episode,
        "index": index,
        "task_index": episode % len(TASKS),
    }
    if has_images:
        columns[STILL] = [{"bytes": _png(picture(STILL, n)), "path": "frame.png"} for n in index]
    return pa.table(columns)


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_video(path, camera, indexes, fps=FPS):
    """The front camera has LeRobot's keyframe every second frame, and the other has B-frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"crf": "12", "threads": "1", "g": "2" if camera == FRONT else "6"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", Fraction(fps), options)
        stream.codec_context.height, stream.codec_context.width = SIZES[camera]
        for index in indexes:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(picture(camera, index), "rgb24"))
            )
        container.mux(stream.encode())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, name, fn):
    table = pq.read_table(path)
    values = pa.array(fn(table[name].to_pylist()), table[name].type)
    pq.write_table(table.set_column(table.column_names.index(name), name, values), path)
