"""The Hugging Face Hub, through `huggingface_hub`."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from loader_workers.errors import require
from loader_workers.store.base import Stat, Store
from loader_workers.store.retries import FileChanged, asked_by
from loader_workers.store.throttling import Patience
from loader_workers.store.web import file_size, range_headers


class Hub(Store):
    def prepare_child(self) -> None:
        """The library would sleep through a rate limit silently and without a bound, so a hook waits first.

        The hook is on the library's one client, which in this process serves no other code.
        """
        patience = defaultdict[int, Patience](Patience)  # of each thread's request

        def wait_if_limited(response: Any) -> None:
            if (asked := asked_by(response.status_code, response.headers)) is None:
                patience.pop(threading.get_ident(), None)
                return
            self.hold_back(asked, patience[threading.get_ident()], self.origin)
            self.wait_for_turn(threading.Event())
            for name in "Retry-After", "RateLimit":
                response.headers.pop(name, None)

        # Before version 1 the client is from `requests`, and has no such hooks.
        if hooks := getattr(require("huggingface_hub", "tokenizers").get_session(), "event_hooks", None):
            hooks["response"].append(wait_if_limited)

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        """One request. The library's file would also list the folder in each loader, and retry by itself."""
        hub, fs = require("huggingface_hub", "tokenizers"), self._fs
        headers = hub.utils.build_hf_headers(token=fs.token) | range_headers(start, stop)
        seconds = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = hub.get_session().get(self._url(path), headers=headers, timeout=seconds)
        response.raise_for_status()
        # The Hub's own answer, which redirects to the content, has the file's hash.
        version = [*response.history, response][0].headers.get("X-Linked-Etag", "").strip('"')
        is_another = len(version) == len(stat.version) and version != stat.version
        if is_another or file_size(response.headers) != stat.size:
            raise FileChanged
        parts.append(response.content if response.status_code == 206 else response.content[start:stop])

    def _url(self, path: str) -> str:
        hub, fs = require("huggingface_hub", "tokenizers"), self._fs
        if path.startswith("buckets/"):
            return fs.url(path)
        at = fs.resolve_path(path)
        return hub.hf_hub_url(
            at.repo_id, at.path_in_repo, repo_type=at.repo_type, revision=at.revision, endpoint=fs.endpoint
        )

    def _version(self, info: Mapping[str, Any]) -> str:
        """The `blob_id` of a large file is only the hash of its LFS pointer."""
        return info["lfs"]["sha256"] if info.get("lfs") else super()._version(info)
