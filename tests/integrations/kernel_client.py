"""Drives a real ipykernel, as a notebook does."""

import contextlib
import os
import sys
from typing import NamedTuple

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager


class Reply(NamedTuple):
    error: str | None
    text: str
    shown: list[dict]
    traceback: str


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, interrupt_at=None):
        """Run a cell. Interrupt it once it has printed `interrupt_at`."""
        request, text, shown = self.client.execute(code, stop_on_error=False), "", []
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            content = message["content"]
            if "data" in content:
                shown.append(content["data"])  # also by tasks of earlier cells
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                break
            text += content.get("text") or content.get("data", {}).get("text/plain", "")
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()
        while (message := self.client.get_shell_msg(timeout=60))["msg_type"] != "execute_reply":
            pass
        reply = message["content"]
        error = f"{reply['ename']}: {reply['evalue']}" if reply["status"] != "ok" else None
        return Reply(error, text, shown, "".join(reply.get("traceback", ())))


@contextlib.contextmanager
def notebook(**env):
    manager = KernelManager()
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command)  # this Python, whatever kernels are installed
    manager.start_kernel(env={**os.environ, **env})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
