#!lua flags=allow-oom
-- Run on each new connection: keep the node's lease if that is safe, or else take a new one.
-- The lease is kept only if its serial number shows that Redis is just as the node last saw it.
-- KEYS: format, nodes, lapsed, the old lease's record, the new lease's record, totals.
-- ARGV: the format version, the old lease, its serial number, the new lease, its period in ms.
-- Returns {"format", the version found}, having done nothing, or {the lease, its serial number}.

local format, nodes, lapsed, old_record, new_record, totals = unpack(KEYS)
local version, old, serial, new, period = unpack(ARGV)

local found = redis.call('GET', format)
if found and found ~= version then return {'format', found} end
if not found then
  redis.call('SET', format, version)
  redis.call('HSETNX', totals, 'enqueued', 0)
end

if redis.call('HEXISTS', nodes, old) == 1 then
  if redis.call('HGET', old_record, 'serial') == serial then
    return {old, redis.call('HINCRBY', old_record, 'serial', 1)}
  end
  redis.call('SADD', lapsed, old)
  redis.call('HDEL', nodes, old)
end
redis.call('HSET', nodes, new, 0)
redis.call('HSET', new_record, 'period', period)
return {new, redis.call('HINCRBY', new_record, 'serial', 1)}
