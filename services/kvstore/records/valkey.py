"""Records in Valkey or Redis: a hash for each, and a script for each call, which makes it atomic."""

import asyncio
import logging
import math
import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from valkey import exceptions
from valkey.asyncio import Valkey

from kvbaton.errors import StartupError
from kvbaton.rpc.server import join_address
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest, WriteResponse

from .service import BROKEN, FORMAT, FULL, RECORD_BYTES, WAIT_SECONDS, Unavailable, folder_of, other_format

log = logging.getLogger(__name__)
SCHEMES = {"valkey": False, "valkeys": True, "redis": False, "rediss": True}  # whether it means TLS
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
STORE, RECORD = "kvbaton:store", "kvbaton:record:"
AGES, SIZES = "kvbaton:evictable:ages", "kvbaton:evictable:sizes"

# A record's hash has `version`, and its fields with a dot before their names.
# Every call checks the format, since the server may have been away at start-up.
_CHECK = f"""
local format = redis.call('HGET', KEYS[1], 'format')
if format and format ~= '{FORMAT}' then return redis.error_reply('FORMAT ' .. format) end
"""
_OPEN = _CHECK + f"if not format then redis.call('HSET', KEYS[1], 'format', '{FORMAT}') end"
_READ = f"""{_CHECK}
local version = redis.call('HGET', KEYS[2], 'version') or '0'
local fields = {{}}
if version == '0' or version == ARGV[1] then return {{version, fields}} end
if #ARGV == 1 then return {{version, redis.call('HGETALL', KEYS[2])}} end
for i = 2, #ARGV do
  local value = redis.call('HGET', KEYS[2], '.' .. ARGV[i])
  if value then
    fields[#fields + 1] = '.' .. ARGV[i]
    fields[#fields + 1] = value
  end
end
return {{version, fields}}
"""
# A record that has expired counts towards the quota until its turn comes, which is soon, since it is among the oldest.
_EVICTION = f"""
local ages, total = '{AGES}' .. ARGV[5], 'evictable' .. ARGV[5]
local function forget(key)
  local size = redis.call('HGET', '{SIZES}', key)
  redis.call('ZREM', ages, key)
  if size then
    redis.call('HDEL', '{SIZES}', key)
    redis.call('HINCRBY', KEYS[1], total, -size)
  end
end
local function evict_for(key, version, quota)
  local size = {RECORD_BYTES}
  for _, name in ipairs(redis.call('HKEYS', key)) do size = size + redis.call('HSTRLEN', key, name) end
  forget(key)
  while size + (redis.call('HGET', KEYS[1], total) or 0) > quota do
    local oldest = redis.call('ZRANGE', ages, 0, 0)[1]
    if not oldest then break end
    redis.call('DEL', oldest)
    forget(oldest)
  end
  redis.call('ZADD', ages, version, key)
  redis.call('HSET', '{SIZES}', key, size)
  redis.call('HINCRBY', KEYS[1], total, size)
end
"""
# ARGV: version, delete, lifetime in ms, quota, folder, number of names to remove, those names, then names and values.
_WRITE = f"""{_CHECK}{_EVICTION}
local version = redis.call('HGET', KEYS[2], 'version') or '0'
if version ~= ARGV[1] then return {{0, version}} end
if ARGV[2] == '1' then
  redis.call('DEL', KEYS[2])
  forget(KEYS[2])
  return {{1, '0'}}
end
local now, latest = redis.call('TIME'), redis.call('HGET', KEYS[1], 'latest') or 0
version = string.format('%.0f', math.max(latest + 1, now[1] * 1000000 + now[2]))
redis.call('HSET', KEYS[1], 'format', '{FORMAT}', 'latest', version)
redis.call('HSET', KEYS[2], 'version', version)
for i = 7, 6 + ARGV[6] do redis.call('HDEL', KEYS[2], '.' .. ARGV[i]) end
for i = 7 + ARGV[6], #ARGV, 2 do redis.call('HSET', KEYS[2], '.' .. ARGV[i], ARGV[i + 1]) end
if ARGV[3] == '0' then redis.call('PERSIST', KEYS[2]) else redis.call('PEXPIRE', KEYS[2], ARGV[3]) end
if ARGV[4] ~= '0' then evict_for(KEYS[2], version, tonumber(ARGV[4])) end
return {{1, version}}
"""


class Refused(Unavailable):
    """The server is there, and waiting will not change its answer."""

    def __init__(self, message: str) -> None:
        super().__init__(message, BROKEN)


class ValkeyRecords:
    """A `Database` on a Valkey or Redis server."""

    def __init__(self, url: str) -> None:
        self.name, options = _parse(url)
        self._password = options["password"]
        self._client = Valkey(**options)

    async def open(self) -> None:
        try:
            await self._run(_OPEN, "")
        except Refused as error:
            await self.close()
            raise StartupError(f"--records {error}") from None
        except Unavailable as error:
            log.warning("starting without records: %s", error)

    async def read(self, request: ReadRequest) -> ReadResponse:
        version, flat = await self._run(_READ, request.key, request.unless_version, *request.names)
        pairs = zip(flat[::2], flat[1::2], strict=True)
        fields = {name[1:].decode(): value for name, value in pairs if name.startswith(b".")}
        return ReadResponse(version=int(version), fields=fields)

    async def write(self, request: WriteRequest) -> WriteResponse:
        written, version = await self._run(
            _WRITE,
            request.key,
            request.version,
            int(request.delete),
            math.ceil(request.lifetime_seconds * 1000),
            request.quota_bytes,
            folder_of(request.key),
            len(request.remove),
            *request.remove,
            *(part for item in request.put.items() for part in item),
        )
        return WriteResponse(written=bool(written), version=int(version))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, script: str, key: str, *arguments: object) -> Any:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                return await self._client.execute_command("EVAL", script, 2, STORE, RECORD + key, *arguments)
        except TimeoutError:
            raise Unavailable(f"{self.name}: no answer in {WAIT_SECONDS:g} s") from None
        except (exceptions.ValkeyError, OSError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> Unavailable:
        reason = str(error)
        if reason.startswith("FORMAT "):
            return Refused(f"{self.name}: {other_format(reason.split()[1])}")
        if isinstance(error, exceptions.AuthenticationError):
            return Refused(f"{self.name}: the user or password is wrong or missing")
        if reason.startswith("CROSSSLOT") or isinstance(error, exceptions.ClusterCrossSlotError):
            return Refused(f"{self.name}: cluster mode is not supported")
        # MISCONF is its word for a disk that it cannot write to.
        if isinstance(error, exceptions.OutOfMemoryError) or reason.startswith(("OOM", "MISCONF")):
            return Unavailable(f"{self.name}: {reason}", FULL)
        passing = isinstance(error, exceptions.ReadOnlyError)
        passing |= reason.startswith(("BUSY", "MASTERDOWN", "NOREPLICAS"))
        refused = isinstance(error, exceptions.ResponseError | exceptions.InvalidResponse) and not passing
        refused |= "CERTIFICATE_VERIFY_FAILED" in reason
        if self._password:  # a server quotes the arguments of a command that it does not know
            reason = reason.partition(", with args")[0].replace(self._password, "***")
        return (Refused if refused else Unavailable)(f"{self.name}: {reason}")


def _parse(url: str) -> tuple[str, dict[str, Any]]:
    """Return a name that is safe to print, and the client's options. No error quotes the URL."""
    malformed = StartupError(
        f"--records must be a file, or SCHEME://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE] with one of "
        f"{', '.join(SCHEMES)} as the scheme and the password percent-encoded"
    )
    try:
        parts = urlsplit(url.strip())
        port = parts.port or 6379
    except ValueError:
        raise malformed from None
    if parts.scheme not in SCHEMES or not parts.hostname or parts.port == 0 or parts.fragment:
        raise malformed
    if not re.fullmatch("/?[0-9]{0,9}", parts.path) or "@" in parts.query:
        raise malformed
    files, tls = dict(parse_qsl(parts.query, keep_blank_values=True)), SCHEMES[parts.scheme]
    if files.keys() - set(TLS_FILES if tls else ()):
        raise StartupError(f"--records takes no URL parameter but {', '.join(TLS_FILES)}, and those with TLS")
    try:
        if files:
            context = ssl.create_default_context(cafile=files.get("ssl_ca_certs"))
            if files.keys() - {"ssl_ca_certs"}:
                context.load_cert_chain(files.get("ssl_certfile", ""), files.get("ssl_keyfile"), password="")
    except OSError as error:
        raise StartupError(f"--records: {', '.join(files)} must name PEM files: {error}") from None
    database = int(parts.path.lstrip("/") or 0)
    return f"{parts.scheme}://{join_address(parts.hostname, port)}/{database}", {
        "host": parts.hostname,
        "port": port,
        "db": database,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "ssl": tls,
        "ssl_check_hostname": True,
        **files,
    }
