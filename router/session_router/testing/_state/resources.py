"""Converts the `resources` of a create-session request to the objects that the session returns."""

from .files import UPLOAD_DIRECTORY
from .protocol import JsonObject, require
from .runtime import SimRuntime

_MAX_INSTRUCTIONS_LENGTH = 4096


def build_resource(runtime: SimRuntime, params: JsonObject) -> JsonObject:
    """The resource with its defaults. `authorization_token` is write-only, so it is omitted."""
    fields = {name: value for name, value in params.items() if value is not None and name != "authorization_token"}
    if params["type"] == "memory_store":
        is_within_limit = len(fields.get("instructions", "")) <= _MAX_INSTRUCTIONS_LENGTH
        require(is_within_limit, f"instructions must have at most {_MAX_INSTRUCTIONS_LENGTH} characters")
        name = params["memory_store_id"]  # the simulator has no memory stores to read a name from
        defaults = {"access": "read_write", "instructions": None, "description": "", "name": name}
        return defaults | {"mount_path": f"/mnt/memory/{name}"} | fields
    now = runtime.generate_timestamp()
    record = {"id": runtime.generate_id("sesrsc"), "created_at": now, "updated_at": now}
    if params["type"] == "file":
        path = str(fields.get("mount_path", params["file_id"])).removeprefix(f"{UPLOAD_DIRECTORY}/")
        return record | fields | {"mount_path": f"{UPLOAD_DIRECTORY}/{path.lstrip('/')}"}
    repository_name = params["url"].rstrip("/").rpartition("/")[2].removesuffix(".git")
    return record | {"mount_path": f"/workspace/{repository_name}", "checkout": None} | fields
