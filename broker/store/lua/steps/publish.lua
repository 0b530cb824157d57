-- publish: add messages to the back of a queue, now or later.
-- op: queue; first and last, the envelopes' places in ARGV; expires, the earliest expiry among them,
--     or 0; delay (ms) or at (ms since 1970), if later; bound, if a binding asked for these copies.

steps.publish = {}

function steps.publish.check(op, plan)
  local queue = Queue.open(op.queue)
  return batch.full or queue:check() or queue:check_new(plan)
    or queue:check_room(ARGV, op.first, op.last, plan)
end

function steps.publish.run(op)
  local queue = Queue.open(op.queue)
  local temporary, abandoned = locks.is_temporary(queue)
  -- A binding that has only just been removed or changed was still in the node's table.
  if abandoned or op.bound and (queue.deleted or read('HEXISTS', keys.bindings, queue.tag) == 0) then return end
  queue:enrol()
  if temporary then queue:tend_by(now + batch.idle_ms) end
  if queue.policy.expire_after and not op.bound then queue:note_use() end
  if op.delay or op.at then
    for i = op.first, op.last do
      queue:delay(ARGV[i], op.at or after(op.delay))
    end
  else
    queue:append(ARGV, op.first, op.last, op.expires)
  end
end

-- offer: one queue's copy of a broadcast. It neither creates the queue nor counts as using it, and a
-- full queue misses it without holding up the rest.
-- op: as for publish; also, ops to run if it is stored.
-- Returns 1 if it was stored, 2 if there was no room, or 0 if there is no such queue.

steps.offer = {}

function steps.offer.check(op, plan)
  return batch.full or check_all(op.also, plan)
end

function steps.offer.run(op)
  local queue = Queue.open(op.queue)
  if queue:check() or read('EXISTS', queue.meta, queue.ready) == 0 then return 0 end
  if queue:check_room(ARGV, op.first, op.last, {}) then
    queue:count('missed', 1)
    return 2
  end
  queue:append(ARGV, op.first, op.last, op.expires)
  run_all(op.also)
  return 1
end

-- declare: set the limits that a client has asked for.
-- op: queue; limits, of max_length and ttl; more, how many messages come with them.

steps.declare = {}

function steps.declare.check(op, plan)
  local queue, max_length = Queue.open(op.queue), op.limits.max_length
  return queue:check() or queue:check_new(plan) or max_length and queue:check_new_cap(max_length, op.more or 0)
end

function steps.declare.run(op)
  local queue = Queue.open(op.queue)
  if select(2, locks.is_temporary(queue)) then return end
  queue:enrol()
  for name, value in pairs(op.limits) do
    queue:declare(name, value)
  end
end

-- once: run some ops, unless they have run under the same id within a window.
-- op: seen, a sorted set's key; id; window (ms); ops.
-- Returns their results, or 0 for a repeat.

steps.once = {}

local function is_repeat(op)
  return (tonumber(read('ZSCORE', KEYS[op.seen], op.id)) or 0) > now
end

local function expire_with_newest(seen)
  write('PEXPIREAT', seen, integer(read('ZRANGE', seen, -1, -1, 'WITHSCORES')[2] + 0))
end

function steps.once.check(op, plan)
  return wrong_type(KEYS[op.seen], 'zset') or not is_repeat(op) and check_all(op.ops, plan)
end

function steps.once.run(op)
  if is_repeat(op) then
    -- WAIT covers only what its connection wrote, and the replicas may not have the original yet.
    expire_with_newest(KEYS[op.seen])
    return 0
  end
  local seen, results = KEYS[op.seen], run_all(op.ops)
  -- A queue that missed a broadcast should get the retry.
  if op.ops[1] and op.ops[1].op == 'offer' and results[1] ~= 1 then return results end
  local stale = math.min(read('ZCOUNT', seen, '-inf', integer(now)), SLICE_ITEMS)
  if stale > 0 then write('ZREMRANGEBYRANK', seen, 0, stale - 1) end
  write('ZADD', seen, integer(now + op.window), op.id)
  expire_with_newest(seen)
  return results
end

-- relay: pass a topic's messages to the other nodes, as "<time in µs> <topic>\n<envelopes>".
-- op: topic; first and last, unless the node will send them itself.
-- Returns the time, or 0 if there is no other node.

local other_nodes

steps.relay = {}

function steps.relay.run(op)
  other_nodes = other_nodes or read('HKEYS', keys.nodes)
  if #other_nodes == 1 then return end
  if not op.first then return microseconds end
  local payload = integer(microseconds) .. ' ' .. op.topic .. '\n' .. table.concat(ARGV, '', op.first, op.last)
  for _, lease in ipairs(other_nodes) do
    if lease ~= batch.lease then redis.call('PUBLISH', batch.channels.topics .. lease, payload) end
  end
  return microseconds
end

-- retain: keep a topic's message for later subscribers, or forget the one kept.
-- op: retained, the hash's key; topic; item, the envelope's place in ARGV, or false to forget.

steps.retain = {}

function steps.retain.check(op)
  return op.item and batch.full or wrong_type(KEYS[op.retained], 'hash')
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
