-- publish: add messages to the back of a queue, now or later.
-- op: queue; first and last, the envelopes' places in ARGV; ranked, whether priority counts here;
--     expires, the earliest expiry among them, or 0; delay (ms) or at (ms since 1970), if later;
--     bound, if they are copies that a binding asked for.

local FULL = 'Redis is full (maxmemory), so the message was not stored; consumers can still drain it'

steps.publish = {}

function steps.publish.check(op)
  return batch.full and FULL or Queue.open(op.queue):check()
end

function steps.publish.run(op)
  local queue = Queue.open(op.queue)
  local temporary, abandoned = locks.is_temporary(queue)
  -- A binding that this very batch removed or changed was still in the node's table.
  if abandoned or (op.bound and queue.deleted) then return end
  queue:enrol()
  if temporary then queue:tend_by(now + batch.idle_ms) end
  if op.ranked then queue:rank() end
  if op.delay or op.at then
    for i = op.first, op.last do
      queue:delay(ARGV[i], op.at or after(op.delay))
    end
  else
    queue:append(ARGV, op.first, op.last)
    queue:note_expiry(op.expires)
  end
end

-- relay: pass a topic's messages to the other nodes, as "<time in µs> <topic>\n<envelopes>".
-- op: topic; first and last.

local other_nodes

steps.relay = {}

function steps.relay.run(op)
  other_nodes = other_nodes or read('HKEYS', keys.nodes)
  if #other_nodes == 1 then return end
  local payload = integer(microseconds) .. ' ' .. op.topic .. '\n' .. table.concat(ARGV, '', op.first, op.last)
  for _, lease in ipairs(other_nodes) do
    if lease ~= batch.lease then redis.call('PUBLISH', batch.channels.topics .. lease, payload) end
  end
end

-- retain: keep a topic's message for later subscribers, or forget the one kept.
-- op: retained, the hash's key; topic; item, the envelope's place in ARGV, or false to forget.

steps.retain = {}

function steps.retain.check(op)
  return batch.full and op.item and FULL or wrong_type(KEYS[op.retained], 'hash')
end

function steps.retain.run(op)
  if op.item then
    write('HSET', KEYS[op.retained], op.topic, ARGV[op.item])
  else
    write('HDEL', KEYS[op.retained], op.topic)
  end
end

-- clock: returns the time in µs, by which a new subscriber tells earlier relays from later.

steps.clock = {}

function steps.clock.run()
  return microseconds
end
