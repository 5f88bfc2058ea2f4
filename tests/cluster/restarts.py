"""Counts containers' restarts as they happen, so that those of a pod that is gone count too."""

import subprocess
import threading

LINE = r'{.metadata.name} {.status.containerStatuses[*].restartCount}{"\n"}'


class Restarts:
    """Watches the pods in a thread, and counts the restarts of each."""

    def __init__(self, cluster):
        self._command = cluster.kubectl_command("get", "pods", "--watch", f"--output=jsonpath={LINE}")
        self._counts, self._stopped, self._watch = {}, threading.Event(), None
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self):
        while not self._stopped.wait(1):  # a watch ends with the API server
            with subprocess.Popen(
                self._command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            ) as self._watch:
                for name, *counts in map(str.split, self._watch.stdout):
                    self._counts[name] = max(self._counts.get(name, 0), sum(map(int, counts)))

    def take(self):
        """By pod, since the last call."""
        counts, self._counts = self._counts, {}
        return {name: count for name, count in counts.items() if count}

    def stop(self):
        self._stopped.set()
        while self._thread.is_alive():
            if self._watch:
                self._watch.kill()
            self._thread.join(0.1)
