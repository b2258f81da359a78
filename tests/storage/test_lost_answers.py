"""An exclusive upload whose answer is lost is sent again, and then meets its own object."""

from pathlib import Path

import numpy as np
from support.servers import BucketHandler, file_server, s3_options

import shardpipes as sp


class ForgetfulBucket(BucketHandler):
    """Stores each exclusive upload, and hangs up without an answer."""

    def answer(self, path, sent):
        answer = super().answer(path, sent)
        if answer[0] == 412:
            self.server.refused.append(Path(path).suffix)
        elif "If-None-Match" in self.headers:
            raise ConnectionResetError
        return answer


def test_a_write_finishes_though_its_marker_and_its_shard_seem_to_exist(tmp_path):
    (folder := tmp_path / "bucket/set").mkdir(parents=True)
    with file_server(tmp_path, ForgetfulBucket) as server:
        server.refused = []
        options = {**s3_options(server.url), "disable_bulk_delete": "true"}
        written = sp.write_paged({"x": np.arange(5)}, "s3://bucket/set", storage_options=options)
    assert server.refused == [".json", ".pages"]
    assert written.finished and not (folder / "paged-unfinished.json").exists()
    assert [sample["x"] for sample in sp.open_dataset(folder)] == list(range(5))
