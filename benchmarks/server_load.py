"""Good, bad and cancelled requests from several OpenAI clients at once. Exit code 1 if a job is lost or mixed up.

python benchmarks/server_load.py --requests 200 --clients 8
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import av
import openai

SMALL = {"size": "32x32", "num_frames": 5, "num_inference_steps": 3}
BAD = (
    {"prompt": " "},
    {"size": "wide"},
    {"size": "63x33"},
    {"num_frames": -5},
    {"seed": "seven"},
    {"colour": "red"},
    {"task": "fl2va"},
    {"input_reference": "data:image/png;base64,AAAA"},
)


@contextmanager
def serving(*words):
    """Run `h3gen serve` on a free port of this machine."""
    command = [sys.executable, "-m", "h3gen.cli", "serve", "--port", "0", *map(str, words)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        try:
            if not (url := process.stdout.readline().decode().strip()):
                log.seek(0)
                raise RuntimeError(f"the server did not start: {log.read()}")
            yield SimpleNamespace(url=url, process=process)
        finally:
            process.kill()


def connect(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


def wait(client, video_id, until=lambda video: video.status in ("completed", "failed")):
    deadline = time.monotonic() + 300
    while not until(video := client.videos.retrieve(video_id)):
        assert time.monotonic() < deadline, f"{video_id} is stuck: {video}"
        time.sleep(0.05)
    return video


def one_request(client, number, kind, tally):
    """Send one request. Return the id of its job, if that must still be there at the end."""
    fields = SMALL | {"prompt": f"clip {number}", "seed": number}
    fields |= {"bad": BAD[number % len(BAD)], "cancelled running": {"num_inference_steps": 200}}.get(kind, {})
    while True:
        try:
            video = client.videos.create(prompt=fields["prompt"], extra_body=fields)
            break
        except openai.RateLimitError:
            tally.append("turned away with 429, and sent again")
            time.sleep(0.2)
        except openai.BadRequestError:
            assert kind == "bad", f"request {number} was refused"
            return None
    assert kind != "bad", f"request {number} was accepted"
    if kind == "good":
        assert wait(client, video.id).status == "completed", client.videos.retrieve(video.id)
        asked = client.get(f"/videos/{video.id}/record", cast_to=object)["request"]
        assert (asked["prompt"], asked["seed"]) == (fields["prompt"], number), f"request {number} got another's clip"
        with av.open(io.BytesIO(client.videos.download_content(video.id).read())) as clip:
            assert sum(1 for _ in clip.decode(video=0)) == video.num_frames
        return video.id
    if kind == "cancelled running":
        wait(client, video.id, lambda video: video.progress > 0 or video.status == "failed")
    assert client.videos.delete(video.id).deleted
    return None


def run(url, folder, requests, clients, key="none"):
    """Send all the requests. Afterwards the list, and the folder, must have gained the good jobs and nothing else."""
    shares = ["good", "bad", "good", "cancelled at once", "good", "bad", "good", "cancelled running"]
    kinds = [shares[number % len(shares)] for number in range(requests)]
    random.Random(0).shuffle(kinds)
    tally, auditor = list(kinds), connect(url, key)
    before = {video.id for video in auditor.videos.list()}

    def client_loop(first):
        with connect(url, key) as client:
            return [one_request(client, number, kinds[number], tally) for number in range(first, requests, clients)]

    with ThreadPoolExecutor(clients) as pool:
        kept = {video_id for own in pool.map(client_loop, range(clients)) for video_id in own if video_id}
    last = one_request(auditor, requests, "good", [])  # once it is done, every cancelled job has stopped
    assert len(kept) == kinds.count("good")
    assert {video.id for video in auditor.videos.list(limit=7)} == before | kept | {last}
    assert {path.name for path in Path(folder).glob("video_*")} == before | kept | {last}
    return Counter(tally)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="synthetic:tiny")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--max-queue", type=int, default=4, help="under --clients, so that the queue fills")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # the client's, about OpenAI's own service
    with tempfile.TemporaryDirectory() as folder:
        words = "--model", options.model, "--device", "cpu", "--folder", folder, "--max-queue", options.max_queue
        with serving(*words) as server:
            print(json.dumps(run(server.url, folder, options.requests, options.clients), indent=1))


if __name__ == "__main__":
    main()
