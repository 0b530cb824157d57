-- Names that one connection holds at a time, across nodes: client ids, and the right to a
-- connection's temporary queues. A lock's value is "<lease> <connection>", and it ends with the lease.
-- A client id's is at home, and a token's is in the slot of its queues.

local locks = {}

function locks.owner(name)
  local owner = redis.call('HGET', KEYS[KEY.LOCKS], name)
  return owner and redis.call('HEXISTS', KEYS[KEY.NODES], string.match(owner, '^%S*')) == 1 and owner
end

-- Whether a queue is temporary, and if so whether its connection has gone.
function locks.is_temporary(queue)
  local token = string.match(queue:tag(), '^~remote%-temp%-queue/([^}]*)')
  return token ~= nil, token ~= nil and not locks.owner('temporary/' .. token)
end

return locks
