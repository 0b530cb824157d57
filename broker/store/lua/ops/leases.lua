-- The ops on leases.

local batch, common = require('batch'), require('common')

local call, write, own_lease = redis.call, batch.write, batch.request.lease
local ops = {}

local STAMPS = batch.slot_key('stamps')

-- renew: show that this node is alive. It does not count as a change, so that a renewal whose
-- reply is lost does not cost the node its lease.
-- op: stamp (see upkeep/registrar.py).
-- Returns a Renewal.
ops.renew = {}

function ops.renew.run(op)
  call('HINCRBY', KEYS[KEY.NODES], own_lease, 1)
  if call('HGET', STAMPS, own_lease) ~= op.stamp then call('HSET', STAMPS, own_lease, op.stamp) end
  for _, lease in ipairs(call('HKEYS', STAMPS)) do
    if call('HEXISTS', KEYS[KEY.NODES], lease) == 0 then call('HDEL', STAMPS, lease) end
  end
  return RECORD.Renewal{
    beats = call('HGETALL', KEYS[KEY.NODES]),
    lapsed = call('SMEMBERS', KEYS[KEY.LAPSED]),
    queue_count = require('home').count_queues(),
    time = batch.now,
    register_version = call('HGET', batch.slot_key('register'), 'version') or '0',
    stamps = call('HGETALL', STAMPS),
  }
end

-- revoke: end a lease, unless it has been renewed since it was last seen.
-- op: lease; beat, as last seen, or false to end it regardless;
--     lease_key and waited (ms), since its node may have a longer period than this one.
-- Returns 1 if it ended the lease.
ops.revoke = {}

function ops.revoke.run(op, scope)
  local beat = call('HGET', KEYS[KEY.NODES], op.lease)
  if not beat or (op.beat and tonumber(beat) ~= op.beat) then return 0 end
  if op.beat and op.waited < (tonumber(call('HGET', scope.keys[op.lease_key], 'period')) or 0) then return 0 end
  write('SADD', KEYS[KEY.LAPSED], op.lease)
  return write('HDEL', KEYS[KEY.NODES], op.lease)
end

-- forget: drop the record of a lapsed lease, once all that it held has been given back.
-- op: lease; lease_key; bundles, those that its node had begun to write.
ops.forget = {}

function ops.forget.run(op, scope)
  if call('HEXISTS', KEYS[KEY.NODES], op.lease) == 1 then return end
  for _, bundle in ipairs(op.bundles) do
    require('stubs').give_up_if_unused(bundle)
  end
  write('UNLINK', scope.keys[op.lease_key])
  write('SREM', KEYS[KEY.LAPSED], op.lease)
end

-- resign: end this node's own lease. No batch runs under it after this one.
-- op: if_idle, to do nothing if its record names anything; or else the next node to look clears it,
--     as it also does with `lapse`.
-- Returns 1 if it ended.
ops.resign = {}

function ops.resign.run(op)
  -- A decision that `decision` wrote only stops a commit that is under way, and an idle node has none.
  if op.if_idle and call('HLEN', KEYS[KEY.LEASE]) <= batch.SLICE_ITEMS then
    for field, value in pairs(common.as_table(call('HGETALL', KEYS[KEY.LEASE]))) do
      if value == '0 ' then write('HDEL', KEYS[KEY.LEASE], field) end
    end
  end
  local holds = call('HLEN', KEYS[KEY.LEASE]) > 3 + call('HEXISTS', KEYS[KEY.LEASE], 'ids')
  if holds and op.if_idle then return 0 end
  write('HDEL', KEYS[KEY.LEASE], 'serial', 'ids', 'period', 'bundles')
  -- Whoever clears a lapsed lease also takes up the outboxes.
  local leaves_work = holds or not op.if_idle and call('EXISTS', KEYS[KEY.OUTBOXES]) == 1
  if leaves_work or op.lapse then write('SADD', KEYS[KEY.LAPSED], own_lease) end
  write('HDEL', KEYS[KEY.NODES], own_lease)
  write('HDEL', STAMPS, own_lease)
  batch.resigned = true
  return 1
end

return ops
