-- Removals from pending lists. A list has one writer, so the node works out the positions (pending.py).
-- Position 0 is the oldest entry.
--
-- A removal has: holder; pending, the place of the list's key; length, what the node believes that to be; count, of
-- messages; trim, how many of the oldest entries to drop; holes, any positions to blank after that; and
-- compact, whether to remove the blanks then. `grouped` has the positions of any that are in groups.

local write = require('batch').write

local pending = {}

function pending.remove(queue, key, removal)
  for i = 1, removal.grouped and #removal.grouped or 0 do
    local item = redis.call('LINDEX', key, -1 - removal.grouped[i])
    require('groups').note_settled(queue, item or '', string.match(key, '[^:]*$'))
  end
  if removal.trim > 0 then write('LTRIM', key, 0, -1 - removal.trim) end
  for i = 1, removal.holes and #removal.holes or 0 do
    write('LSET', key, -1 - removal.holes[i], '')
  end
  if removal.compact then write('LREM', key, 0, '') end
end

-- For a section's removals.
function pending.are_as_expected(queue, removals)
  local holders = {}
  for i = 1, #removals do
    if redis.pcall('LLEN', KEYS[removals[i].pending]) ~= removals[i].length then return false end
    holders[i] = removals[i].holder
  end
  local states = redis.pcall('HMGET', queue.holders, unpack(holders))
  for i = 1, #removals do
    if not tonumber(states[i]) then return false end
  end
  return not queue.is_damaged
end

function pending.consume(queue, removals)
  local count = 0
  for i = 1, #removals do
    pending.remove(queue, KEYS[removals[i].pending], removals[i])
    count = count + removals[i].count
  end
  queue:sample()
  queue:count('acked', count)
end

return pending
