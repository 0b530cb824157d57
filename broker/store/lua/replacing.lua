-- Makes way for a new item, by removing the waiting message that has its replace id.
--
-- Returns true if the item has taken that one's place in a ready list. It does not if it `is_delayed`, has another
-- priority, or is of another group, whose earlier messages it must not overtake. The caller then adds it as usual.

local common, delayed, envelope = require('common'), require('delayed'), require('envelope')
local batch, replace_ids, waiting = require('batch'), require('replace_ids'), require('waiting')

local NEAR = 8

local function scan(list, id, from, to)
  local count = 1
  while from < math.min(to, list.length) do
    local items = common.read_list(list.key, from, count, batch.SLICE_BYTES)
    for i, item in ipairs(items) do
      if envelope.identity(item) == id then return item, from + i - 1 end
    end
    from, count = from + #items, math.min(4 * count, batch.SLICE_ITEMS)
  end
end

-- About where those that were sent at this time begin, since a list is mostly in that order.
local function bisect(list, sent, low)
  local high = list.length
  while high - low > NEAR do
    local middle = math.floor((low + high) / 2)
    local item = redis.call('LINDEX', list.key, -1 - middle)
    item = envelope.inspect(item) and item or redis.call('LINDEX', list.key, -middle)
    if envelope.inspect(item) and envelope.fields(item).enqueued < sent then low = middle else high = middle end
  end
  return low
end

-- The bookmark is exact, unless messages behind it have been removed.
local function find_ready(queue, list, entry)
  local from = math.max(0, entry.bookmark - (queue:get(list.shift) or 0))
  local item, position = scan(list, entry.id, from, from + 1)
  if item then return item, position end
  local guess = bisect(list, entry.sent, from)
  item, position = scan(list, entry.id, guess, guess + 4 * batch.SLICE_ITEMS)
  if item then return item, position end
  return scan(list, entry.id, from, list.length)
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
  if has_same_priority and not is_delayed and (not envelope.group(item) or envelope.group(item) == envelope.group(old)) then
    waiting.overwrite(queue, list, position, old, item)
    return true
  end
  waiting.extract(queue, list, position, {old}, function() return true end)
  return false
end
