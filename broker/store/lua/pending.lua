-- Removals from pending lists. A list has one writer, so the node works out the positions (pending.py).
-- Position 0 is the oldest entry.
--
-- A removal has: count, of messages; trim, how many of the oldest entries to drop; holes, any positions to blank after
-- that; and compact, whether to remove the blanks then. If any are in groups, `groups` is the place of a
-- payload that names those (see groups.note_settled). `replaceable` has the positions of any that have a replace id.
--
-- A section's `acks` has a SectionAcks (see records.py) for each list. Its removal is only a count if there is nothing to do
-- but trim.

local write = require('batch').write

local pending, NONE = {}, {}

local FREED_AT_ONCE = 64 -- UNLINK frees a longer list later, and the rest of the batch may need its room.

-- Whether a queue has to see each message that leaves a consumer.
local function reads_removals(queue)
  return queue.numbers.stubs or queue.numbers.metered or queue.traced
end

-- Counts off items that have left a pending list, where their queue counts stubs or meters its senders.
function pending.count_off(queue, items)
  if queue.numbers.stubs then require('stubs').count_each(queue, items, -1) end
  if queue.numbers.metered then require('meters').count_each(queue, items, 1, #items, -1) end
end

local function note_consumed(queue, items)
  pending.count_off(queue, items)
  if queue.traced then require('trace').note_each(queue, WHAT.ACKNOWLEDGED, items, 1, #items) end
end

local function items_removed(key, removal)
  local items = removal.trim > 0 and redis.call('LRANGE', key, -removal.trim, -1) or {}
  for _, position in ipairs(removal.holes or NONE) do
    items[#items + 1] = redis.call('LINDEX', key, -1 - removal.trim - position) or ''
  end
  return items
end

local function remove(queue, key, removal)
  if reads_removals(queue) then
    local note = removal.positions and pending.count_off or note_consumed -- Any other fate has been traced already.
    note(queue, items_removed(key, removal))
  end
  for _, position in ipairs(removal.replaceable or NONE) do
    require('replace_ids').let_go(queue, redis.call('LINDEX', key, -1 - position) or '')
  end
  if removal.trim > 0 then write('LTRIM', key, 0, -1 - removal.trim) end
  for _, position in ipairs(removal.holes or NONE) do
    write('LSET', key, -1 - position, '')
  end
  if removal.compact then write('LREM', key, 0, '') end
end

-- Applies a removal to the pending list that has this key.
function pending.remove(queue, key, removal, scope)
  if removal.groups then require('groups').note_settled(queue, {{key, scope.args[removal.groups]}}) end
  remove(queue, key, removal)
  queue.has_settled = true
end

-- Returns whether the lists that these ACKs are for are open, and as long as the node believes.
function pending.are_as_expected(queue, acks)
  local holders = {}
  for at = 0, #acks - 1, #RECORD.SectionAcks do
    local length = redis.pcall('LLEN', KEYS[acks[at + RECORD.SectionAcks.key]])
    if length ~= acks[at + RECORD.SectionAcks.length] then return false end
    holders[#holders + 1] = acks[at + RECORD.SectionAcks.holder]
  end
  local states = redis.pcall('HMGET', queue.holders, unpack(holders))
  for i = 1, #holders do
    if not tonumber(states[i]) then return false end
  end
  return not queue.is_damaged
end

local function read_into(items, key)
  for _, item in ipairs(redis.call('LRANGE', key, '0', '-1')) do
    items[#items + 1] = item
  end
end

-- Applies a section's ACKs.
function pending.consume(queue, acks)
  local count, emptied, grouped, is_read = 0, {}, {}, reads_removals(queue)
  local removed = {} -- If the queue has to see them, these are the items of the emptied lists.
  for at = 0, #acks - 1, #RECORD.SectionAcks do
    local key = KEYS[acks[at + RECORD.SectionAcks.key]]
    local length, removal = acks[at + RECORD.SectionAcks.length], acks[at + RECORD.SectionAcks.removal]
    if type(removal) == 'number' then removal = {count = removal, trim = removal} end
    if removal.groups then grouped[#grouped + 1] = {key, ARGV[removal.groups]} end
    if removal.trim == length and length <= FREED_AT_ONCE and not removal.replaceable then
      if is_read then read_into(removed, key) end
      emptied[#emptied + 1] = key
    else
      remove(queue, key, removal)
    end
    count = count + removal.count
  end
  if removed[1] then note_consumed(queue, removed) end
  if grouped[1] then require('groups').note_settled(queue, grouped) end
  if emptied[1] then write('UNLINK', unpack(emptied)) end
  queue:sample()
  queue:count('acked', count)
  queue.has_settled = true
end

return pending
