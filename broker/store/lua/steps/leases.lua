-- renew: show that this node is alive. It does not count as a change, so that a renewal whose
-- reply is lost does not cost the node its lease.
-- Returns {every lease and its beat, the lapsed leases that are still to be cleared, how many queues are listed,
--          the time}.

steps.renew = {}

function steps.renew.run()
  redis.call('HINCRBY', keys.nodes, batch.lease, 1)
  local listed = check_indexes() and 0 or read('ZCARD', keys.queues) + read('ZCARD', keys.streams)
  return {read('HGETALL', keys.nodes), read('SMEMBERS', keys.lapsed), listed, now}
end

-- revoke: end a lease, unless it has been renewed since it was last seen.
-- op: lease; beat, as last seen, or false to end it regardless;
--     lease_key and waited (ms), since its node may have a longer period than this one.
-- Returns 1 if it ended the lease.

steps.revoke = {}

function steps.revoke.run(op)
  local beat = read('HGET', keys.nodes, op.lease)
  if not beat or (op.beat and tonumber(beat) ~= op.beat) then return 0 end
  if op.beat and op.waited < (tonumber(read('HGET', KEYS[op.lease_key], 'period')) or 0) then return 0 end
  write('SADD', keys.lapsed, op.lease)
  return write('HDEL', keys.nodes, op.lease)
end

-- forget: drop the record of a lapsed lease, once all that it held has been given back.
-- op: lease; lease_key.

steps.forget = {}

function steps.forget.run(op)
  if read('HEXISTS', keys.nodes, op.lease) == 1 then return end
  write('UNLINK', KEYS[op.lease_key])
  write('SREM', keys.lapsed, op.lease)
end

-- resign: end this node's own lease. No batch runs under it after this one.
-- op: if_idle, to do nothing if its record names anything; or else the next node to look clears it,
--     as it also does with `lapse`.
-- Returns 1 if it ended.

steps.resign = {}

function steps.resign.run(op)
  -- A verdict that `verdict` wrote only stops a crossing that is under way, and an idle node has none.
  local fields = op.if_idle and read('HLEN', keys.lease) <= SLICE_ITEMS and read('HGETALL', keys.lease)
  for field, value in pairs(as_table(fields or {})) do
    if value == '0 ' then write('HDEL', keys.lease, field) end
  end
  local holds = read('HLEN', keys.lease) > 2 + read('HEXISTS', keys.lease, 'ids')
  if holds and op.if_idle then return 0 end
  write('HDEL', keys.lease, 'serial', 'ids', 'period')
  if holds or op.lapse then write('SADD', keys.lapsed, batch.lease) end
  write('HDEL', keys.nodes, batch.lease)
  batch.resigned = true
  return 1
end
