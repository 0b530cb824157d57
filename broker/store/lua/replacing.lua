-- Makes way for a new item, by removing the waiting message that has its replace id.
--
-- Returns true if the item has taken that one's place in a ready list. It does not if it `is_delayed`, has another
-- priority, or has a group, whose earlier messages it must not overtake. The caller then adds it as usual.

local common, delayed, envelope = require('common'), require('delayed'), require('envelope')
local batch, replace_ids, waiting = require('batch'), require('replace_ids'), require('waiting')

-- A bookmark falls back only when something behind it is removed, so the first read nearly always finds it.
local function find_ready(queue, list, entry)
  local from, count = math.max(0, entry.bookmark - (queue:get(list.shift) or 0)), 1
  while from < list.length do
    local items = common.read_list(list.key, from, count, batch.SLICE_BYTES)
    for i, item in ipairs(items) do
      if envelope.identity(item) == entry.id then return item, from + i - 1 end
    end
    from, count = from + #items, math.min(8 * count, batch.SLICE_ITEMS)
  end
end

local function count_replaced(queue)
  queue:count('replaced', 1)
  queue:count('unclaimed', 1)
end

return function(queue, item, is_delayed)
  local entry = replace_ids.find(queue, item)
  if not entry then return false end
  replace_ids.forget(queue, item) -- Another program may have popped the message.
  if entry.due then
    local member = delayed.at(queue, delayed.index_of(queue, tonumber(entry.due), entry.sequence))
    if member and delayed.split(member) == entry.sequence then
      waiting.undelay(queue, member)
      count_replaced(queue)
    end
    return false
  end
  local list = waiting.list_for(queue, entry.priority)
  local old, position = find_ready(queue, list, entry)
  if not old then return false end
  count_replaced(queue)
  local has_same_priority = not (queue.policy.ranked or queue.numbers.ranked) or envelope.priority(item) == list.priority
  if has_same_priority and not (is_delayed or envelope.group(item)) then
    waiting.overwrite(queue, list, position, old, item)
    return true
  end
  waiting.extract(queue, list, position, {old}, function() return true end)
  return false
end
