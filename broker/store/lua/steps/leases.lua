-- renew: show that this node is alive. It does not count as a change, so that a renewal whose
-- reply is lost does not cost the node its lease.
-- Returns {every lease and its beat, the lapsed leases that are still to be cleared}.

steps.renew = {}

function steps.renew.run()
  redis.call('HINCRBY', keys.nodes, batch.lease, 1)
  return {read('HGETALL', keys.nodes), read('SMEMBERS', keys.lapsed)}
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
  write('UNLINK', KEYS[op.lease_key])
  write('SREM', keys.lapsed, op.lease)
end

-- resign: end this node's own lease. If its record still names anything, the next node to look
-- clears it. No batch of this node runs after this one.

steps.resign = {}

function steps.resign.run()
  write('HDEL', keys.lease, 'serial', 'ids', 'period')
  if read('EXISTS', keys.lease) == 1 then write('SADD', keys.lapsed, batch.lease) end
  write('HDEL', keys.nodes, batch.lease)
  batch.resigned = true
end
