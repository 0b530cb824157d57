-- The messages that this batch brings for the back of a queue.
--
-- They reach its ready list only when a step looks at that, or at the end of the batch. So a claim can
-- put them straight into a pending list, and need not send back what the node has only just sent.
-- A queue's `arrivals` are spans of the batch's own ARGV, each {first, last}, and `arriving` counts them.

local arrivals = {}
do
  local payloads, expecting = ARGV, {}

  -- Adds items[first..last] to the back of a queue that has one ready list. The queue must have passed its
  -- `check`, since the push may come when no step can be refused any more.
  function arrivals.add(queue, items, first, last)
    if items ~= payloads then
      arrivals.store(queue)
      return push('LPUSH', queue.ready, items, first, last)
    end
    if not queue.arrivals then
      queue.arrivals, expecting[#expecting + 1] = {}, queue
    end
    local newest = queue.arrivals[#queue.arrivals]
    if newest and newest[2] == first - 1 then
      newest[2] = last
    else
      queue.arrivals[#queue.arrivals + 1] = {first, last}
    end
    queue.arriving = queue.arriving + last - first + 1
  end

  function arrivals.store(queue)
    if not queue.arrivals then return end
    for _, span in ipairs(queue.arrivals) do
      push('LPUSH', queue.ready, payloads, span[1], span[2])
    end
    queue.arrivals, queue.arriving = nil, 0
  end

  function arrivals.store_all()
    for _, queue in ipairs(expecting) do
      arrivals.store(queue)
    end
    expecting = {}
  end

  -- Moves up to `count` of the oldest to a pending list, and no more once they pass `size` bytes. It stops
  -- short of one that has a group or is not whole. Appends their spans to `spans`.
  -- Returns their number and size, and whether it stopped short.
  function arrivals.hand_over(queue, pending, count, size, spans)
    local moved, bytes, inspect = 0, 0, envelope.inspect
    while queue.arriving > 0 and moved < count and bytes < size do
      local span = queue.arrivals[1]
      local first, following = span[1], span[1]
      local last = math.min(span[2], first + count - moved - 1)
      while following <= last and bytes < size do
        local whole, grouped = inspect(payloads[following])
        if grouped or not whole then break end
        following, bytes = following + 1, bytes + #payloads[following]
      end
      if following == first then return moved, bytes, true end
      push('LPUSH', pending, payloads, first, following - 1)
      spans[#spans + 1], span[1] = {first, following - 1}, following
      moved, queue.arriving = moved + following - first, queue.arriving - (following - first)
      if following > span[2] then table.remove(queue.arrivals, 1) end
    end
    return moved, bytes, false
  end
end
