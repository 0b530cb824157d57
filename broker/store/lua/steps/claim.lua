-- claim: move ready messages to pending lists, sharing them among the takers in the order given.
-- op: queue; want, see demand.lua; count and size, the most to move in all;
--     takers, each {holder, pending, count, size}. A size may be passed by one message.
-- The takers may be only the first few of the node's `want.weight` consumers.
-- Returns {what demand.finish does, messages still ready that this node may take, messages left
--          for other nodes, 1 if it stopped at a message with a group,
--          for each taker its envelopes, or 0 if its holder is gone}.

-- Across all the claims of this batch.
local bytes_left = 2 * SLICE_BYTES

local function move(queue, pending, count, size)
  local items, bytes, weighs = {}, 0, queue.policy.max_bytes
  for _, list in ipairs(queue:lists()) do
    local before = #items
    while #items < count and bytes < size and not queue.met_group do
      local item = redis.call('LMOVE', list.key, pending, 'RIGHT', 'LEFT')
      if not item then break end
      changed = true
      local whole, grouped = envelope.inspect(item)
      if not whole then
        item = envelope.wrap(item)
        write('LSET', pending, 0, item)
      end
      if grouped then
        write('LMOVE', pending, list.key, 'LEFT', 'RIGHT')
        queue.met_group = true
      else
        items[#items + 1], bytes = item, bytes + #item
        if weighs and (whole or queue.policy.raw) then queue:weigh(item, -1) end
      end
    end
    queue:note_removed(list, #items - before)
  end
  return items, bytes
end

steps.claim = {check = check_queue}

function steps.claim.run(op)
  local queue = Queue.open(op.queue)
  if queue.policy.group then
    local wanted = 0
    for _, taker in ipairs(op.takers) do
      wanted = wanted + taker.count
    end
    streams.top_up(queue, math.min(wanted, op.count), math.min(op.size, bytes_left))
  end
  local turn = demand.begin(queue, op.want)
  local count, size, taken, claimed = math.min(turn.share, op.count), op.size, 0, {}
  for i, taker in ipairs(op.takers) do
    claimed[i] = {}
    if taken < count and size > 0 and bytes_left > 0 or not turn.mine then
      if is_open(queue, taker.holder) then
        local even_part = math.ceil((count - taken) / math.max(1, op.want.weight - i + 1))
        local items, bytes =
          move(queue, KEYS[taker.pending], math.min(even_part, taker.count), math.min(size, taker.size))
        claimed[i], taken, size, bytes_left = items, taken + #items, size - bytes, bytes_left - bytes
      else
        claimed[i] = 0
      end
    end
  end
  return {demand.finish(queue, turn, taken), turn.share - taken, turn.available - turn.share,
    queue.met_group and 1 or 0, claimed}
end
