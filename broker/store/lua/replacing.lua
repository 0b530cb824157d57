-- Finds the waiting messages that have a replace id, and removes them or puts a new one in their place.

local common, delayed, envelope = require('common'), require('delayed'), require('envelope')
local batch, replace_ids, waiting = require('batch'), require('replace_ids'), require('waiting')

local replacing = {}

local NEAR = 16
-- Removing a message's namesakes takes time, so a batch's SENDs share a number of `spare_removals`. Once those are used up,
-- each may still remove a FEW.
local FEW, spare_removals = 8, replace_ids.MOST_AT_ONCE

-- Returns the item with this id between two positions, and its position. Those are within the sublist.
local function scan(sublist, id, from, to)
  local count = 2
  while from < math.min(to, sublist.span) do
    local items = common.read_list(sublist.key, from, count, batch.SLICE_BYTES)
    if #items == 0 then return end -- Another program has shortened the list.
    for i, item in ipairs(items) do
      if envelope.identity(item) == id then return item, from + i - 1 end
    end
    from, count = from + #items, math.min(4 * count, batch.SLICE_ITEMS)
  end
end

-- Returns when the first message in this entry's place was sent, and its id. A list is mostly in that order.
local function age_of(entry)
  if entry.first then return unpack(entry.first) end
  return entry.sent, entry.id
end

local function is_older(queue, item, sent, id)
  local entry, fields = replace_ids.find(queue, item), envelope.fields(item)
  local own_sent, own_id = fields.enqueued, fields.id
  if entry and entry.id == own_id then own_sent, own_id = age_of(entry) end
  return own_sent < sent or own_sent == sent and own_id < id
end

-- Returns about where an entry's message is, going by its age.
local function bisect(queue, sublist, entry, low)
  local high = sublist.span
  while high - low > NEAR do
    local middle = math.floor((low + high) / 2)
    local item = redis.call('LINDEX', sublist.key, -1 - middle)
    item = envelope.inspect(item) and item or redis.call('LINDEX', sublist.key, -middle)
    if envelope.inspect(item) and is_older(queue, item, age_of(entry)) then low = middle else high = middle end
  end
  return low
end

-- Returns the item that an entry of the index names, and its position. The entry's bookmark falls short by one for each
-- message behind it that has been removed.
local function find_ready(queue, list, sublist, entry)
  local from = math.max(0, entry.bookmark - (queue:get(list.shift) or 0) - sublist.from)
  local item, position = scan(sublist, entry.id, from, from + NEAR)
  if item then return item, position end
  local guess = bisect(queue, sublist, entry, from)
  item, position = scan(sublist, entry.id, guess, guess + NEAR + 1)
  if item then return item, position end
  -- Nodes that send at once leave the list a little out of order.
  item, position = scan(sublist, entry.id, math.max(from, guess - batch.SLICE_ITEMS), guess + 4 * batch.SLICE_ITEMS)
  if item then return item, position end
  return scan(sublist, entry.id, from, sublist.span)
end

-- Returns where the message of an entry in the index is, or nothing if another program has taken it. It is delayed, as
-- {item, member, due}; ready, as {item, list, position}; or out in a page, as {list, segment}.
function replacing.locate(queue, entry)
  if entry.due then
    local member, due = delayed.at(queue, delayed.index_of(queue, tonumber(entry.due), entry.sequence))
    local sequence, item = delayed.split(member or '')
    return sequence == entry.sequence and {item = item, member = member, due = due} or nil
  end
  local list = waiting.list_for(queue, entry.priority)
  local sublist = waiting.sublist(queue, list, entry.segment and require('segments').get(queue, entry.segment))
  if sublist.segment and sublist.segment.is_out then return {list = list, segment = sublist.segment} end
  local item, position = find_ready(queue, list, sublist, entry)
  return item and {item = item, list = list, position = sublist.from + position}
end

local function count_gone(queue, entry, found, cause)
  if queue.traced then require('trace').note(queue, cause, found.item or envelope.new(entry.id, entry.sent, '', '')) end
  queue:count(cause, 1)
  queue:count('unclaimed', 1)
end

-- Removes the message of an entry, which has the item's replace id. `found` is what `locate` has returned for it, and the
-- `cause` is the counter's name.
function replacing.remove(queue, item, entry, found, cause)
  if not found then return replace_ids.forget(queue, item, entry.id) end
  if found.member then
    waiting.undelay(queue, found.member)
  elseif found.segment then
    replace_ids.forget(queue, item, entry.id)
    waiting.remove_from_page(queue, found.list, found.segment, entry)
  else
    waiting.extract(queue, found.list, found.position, {found.item}, function() return true end)
  end
  count_gone(queue, entry, found, cause)
end

-- Whether a new item may have the place of a ready one. It may not if it has another priority, or is of another group, whose
-- earlier messages it must not overtake.
local function may_take_place(queue, item, found)
  local has_priorities = queue.policy.priority or queue.numbers.has_priorities
  if has_priorities and envelope.priority(item) ~= found.list.priority then return false end
  return not envelope.group(item) or envelope.group(item) == envelope.group(found.item)
end

-- Returns the entries of the messages that a new item will replace, whatever else its batch does.
function replacing.sure_to_go(queue, item)
  return replace_ids.find_all(queue, item, FEW)
end

-- Makes way for a new item, by removing the waiting messages that have its replace id. Returns true if the item has taken
-- the place of the only one in a ready list, which it cannot if it `is_delayed`. Otherwise the caller adds it as usual, and
-- so behind any namesakes that were too many to remove.
function replacing.make_way(queue, item, is_delayed)
  local entries = replace_ids.find_all(queue, item, math.max(FEW, spare_removals))
  for _, entry in ipairs(entries) do
    local found = replacing.locate(queue, entry)
    if #entries == 1 and not is_delayed and found and found.position and may_take_place(queue, item, found) then
      count_gone(queue, entry, found, 'replaced')
      waiting.overwrite(queue, found.list, found.position, found.item, item, {age_of(entry)})
      return true
    end
    replacing.remove(queue, item, entry, found, 'replaced')
  end
  if entries[2] then spare_removals = spare_removals - (#entries - 1) end
  return false
end

return replacing
