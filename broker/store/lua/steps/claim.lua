-- claim: move ready messages to pending lists, sharing them among the takers in the order given.
-- The takers may be only the first few of the node's `want.weight` consumers.
-- op: queue; want, see demand.lua; count and size, the most to move in all;
--     takers, each {holder, pending, count, size}. A size may be passed by one message.
-- Returns {messages still ready that this node may take, messages left for other nodes,
--          1 if other nodes consume too, the queue's `dispatched` counter,
--          for each taker its envelopes, or 0 if its holder is gone}.

-- Across all the claims of this batch.
local bytes_left = 2 * SLICE_BYTES

local function move(queue, pending, count, size)
  local items, bytes = {}, 0
  for i = 1, count do
    local item = redis.call('LMOVE', queue.ready, pending, 'RIGHT', 'LEFT')
    changed = true
    if not envelope.is_whole(item) then
      item = envelope.wrap(item)
      write('LSET', pending, 0, item)
    end
    items[i], bytes = item, bytes + #item
    if bytes >= size then break end
  end
  return items, bytes
end

steps.claim = {check = steps.attach.check}

function steps.claim.run(op)
  local queue = Queue.open(op.queue)
  local available = (queue:get('closing') or 0) == 0 and queue:length() or 0
  local turn = demand.begin(queue, op.want, available)
  local count, size, taken, claimed = math.min(turn.share, op.count), op.size, 0, {}
  for i, taker in ipairs(op.takers) do
    claimed[i] = {}
    if taken < count and size > 0 and bytes_left > 0 or not turn.mine then
      if read('HGET', queue.holders, taker.holder) == 'open' then
        local even_part = math.ceil((count - taken) / (op.want.weight - i + 1))
        local items, bytes =
          move(queue, KEYS[taker.pending], math.min(even_part, taker.count), math.min(size, taker.size))
        claimed[i], taken, size, bytes_left = items, taken + #items, size - bytes, bytes_left - bytes
      else
        claimed[i] = 0
      end
    end
  end
  demand.finish(queue, turn, taken)
  local dispatched = taken > 0 and queue:count('dispatched', taken) or queue:get('dispatched') or 0
  return {turn.share - taken, available - turn.share, turn.contested and 1 or 0, dispatched, claimed}
end
