#!lua flags=allow-oom
-- Run on each new connection: register a lease in a slot, or confirm it. One that is registered is kept
-- only if its serial number shows that the slot is just as the node last saw it.
-- KEYS: format, nodes, lapsed, the lease's record, totals, absent, bundles, given_up.
-- ARGV: the format version, or "" away from home; the lease; its serial number; 1 if it is registered;
--       its period in ms; how many bundles its node has written in the slot; one for a batch whose reply was lost, or "".
-- Returns {the new serial number, how many times nodes have run this at home, or 0 elsewhere}; or 0 if the lease has
-- ended; or, having done nothing, another format version.

local format, nodes, lapsed, record, totals, _, bundles, given_up = unpack(KEYS)
local version, lease, serial, registered, period, bundle_count, bundle = unpack(ARGV)

if version ~= '' then
  local found = redis.call('GET', format)
  if found and found ~= version then return found end
  if not found then
    redis.call('SET', format, version)
    redis.call('HSETNX', totals, 'enqueued', 0)
  end
end

-- That batch cannot run after this script, so if it has not, its bundle is rubbish.
if bundle ~= '' and redis.call('HEXISTS', bundles, bundle) == 0 then
  redis.call('HSET', given_up, bundle, string.match(bundle, '%d+$'))
end

if redis.call('HEXISTS', nodes, lease) == 0 then
  if registered == '1' or redis.call('EXISTS', record) == 1 then return 0 end
  redis.call('HSET', nodes, lease, 0)
  redis.call('HSET', record, 'period', period, 'serial', serial)
elseif registered == '1' and redis.call('HGET', record, 'serial') ~= serial then
  redis.call('SADD', lapsed, lease)
  redis.call('HDEL', nodes, lease)
  return 0
end
redis.call('HSET', record, 'bundles', bundle_count)
local taken = 0
if version ~= '' then taken = redis.call('HINCRBY', totals, 'leases', 1) end
return {redis.call('HINCRBY', record, 'serial', 1), taken}
