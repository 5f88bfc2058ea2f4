"""Runs inside vLLM, and lets one server try several `--max-num-batched-tokens`, since a start takes minutes."""

import os
import threading
import time
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class Scheduler(AsyncScheduler):
    """vLLM's default scheduler, whose budget of tokens is the number in the file that $CHUNK_FILE names."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        threading.Thread(target=self._follow, args=[Path(os.environ["CHUNK_FILE"])], daemon=True).start()

    def _follow(self, path: Path) -> None:
        while True:
            if text := path.read_text():
                self.max_num_scheduled_tokens = int(text)
            time.sleep(0.2)
